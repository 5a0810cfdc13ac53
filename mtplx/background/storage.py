"""The state folder. Its files can hold API keys, so only their owner may read them."""

import json
import os
from pathlib import Path
from typing import Any

from mtplx.files import read_json, replacing
from mtplx.paths import state_folder
from mtplx.types import ConfigError

STATE_FORMAT = 1


def private_folder(name: str) -> Path:
    folder = state_folder().absolute() / name
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def ports_in(name: str, suffix: str) -> list[int]:
    """The ports that have a file in this part of the state folder, the last written first."""
    paths = [path for path in (state_folder() / name).glob(f"*{suffix}") if path.stem.isdecimal()]
    return [int(path.stem) for path in sorted(paths, key=os.path.getmtime, reverse=True)]


def private_opener(path: str, flags: int) -> int:
    """An `opener` for `open`."""
    return os.open(path, flags, 0o600)


def state_json(fields: dict[str, Any]) -> str:
    return json.dumps({"format": STATE_FORMAT, **fields}, indent=2)


def write_state(path: Path, fields: dict[str, Any]) -> None:
    with replacing(path) as temporary, open(temporary, "w", opener=private_opener) as file:
        file.write(state_json(fields))


def read_state(path: Path) -> dict[str, Any]:
    fields = read_json(path)
    if (version := fields.pop("format", None)) != STATE_FORMAT:
        raise ConfigError(
            f"{path} has format {version!r}; this mtplx reads {STATE_FORMAT}. Upgrade it."
        )
    return fields
