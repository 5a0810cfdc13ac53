"""All that is needed to run `mtplx serve` later, as it would have run in the user's shell."""

import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

from mtplx.background.storage import read_state, write_state
from mtplx.types import ConfigError

# With -P, a Python file in the working folder cannot take the place of a module.
PYTHON_MODULE = (sys.executable, "-P", "-m")


@dataclass(frozen=True, kw_only=True)
class ServerSpec:
    host: str
    port: int  # 0 is any free port
    arguments: list[str]  # the other options of `serve`. The API key is among the variables.
    folder: str  # what relative paths are relative to
    variables: dict[str, str] = field(repr=False)
    log_json: bool = False
    at_login: bool = False


def write_spec(path: Path, spec: ServerSpec) -> None:
    write_state(path, asdict(spec))


def read_spec(path: Path) -> ServerSpec:
    try:
        return ServerSpec(**read_state(path))
    except TypeError as error:
        raise ConfigError(f"{path} is damaged. Run `mtplx start` again.") from error


def supervisor_command(spec_file: Path) -> list[str]:
    return [*PYTHON_MODULE, "mtplx.background", str(spec_file)]
