"""Where other programs keep their models. mtplx reads these folders and never changes them."""

import functools
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from mtplx.files import read_json, read_text
from mtplx.types import ConfigError

log = logging.getLogger(__name__)

Contents = TypeVar("Contents")

LM_STUDIO = "LM Studio"
UPSTREAM = "upstream MTPLX"


@dataclass(frozen=True)
class ModelLibrary:
    """A folder of models, each of which is named owner/name."""

    program: str
    folder: Path
    separator: str  # what stands for the name's slash in a model's path

    def folder_of(self, name: str) -> Path:
        return self.folder / name.replace("/", self.separator)

    def names(self) -> list[str]:
        """The name of each model's folder, whatever that folder holds."""
        names = []
        for path in self.folder.glob(f"[!.]*{self.separator}[!.]*"):
            if path.is_dir():
                names.append(str(path.relative_to(self.folder)).replace(self.separator, "/", 1))
        return sorted(names)


def libraries() -> list[ModelLibrary]:
    """The libraries that may exist, in the order in which a model is looked for."""
    lm_studio = {folder.resolve(): folder for folder in _lm_studio_folders()}
    return [
        *(ModelLibrary(LM_STUDIO, folder, "/") for folder in lm_studio.values()),
        ModelLibrary(UPSTREAM, Path.home() / ".mtplx/models", "--"),
    ]


def _lm_studio_folders() -> Iterator[Path]:
    """In each of LM Studio's homes, the models folder that the user chose and the default one."""
    homes = [Path.home() / ".lmstudio", Path.home() / ".cache/lm-studio"]
    pointer = _read(Path.home() / ".lmstudio-home-pointer", read_text) or ""
    if moved := pointer.strip():
        homes.insert(0, Path(moved).expanduser())
    for home in homes:
        chosen = (_read(home / "settings.json", read_json) or {}).get("downloadsFolder")
        if chosen and isinstance(chosen, str):
            yield Path(chosen).expanduser()
        yield home / "models"


def _read(path: Path, reader: Callable[[Path], Contents]) -> Contents | None:
    """A fault in another program's file does not stop ours."""
    try:
        return reader(path) if os.path.exists(path) else None
    except ConfigError as error:
        _warn_once(f"Some of LM Studio's models may not be found: {error}")
        return None


@functools.cache
def _warn_once(message: str) -> None:
    log.warning(message)
