"""All that is needed to run `mtplx serve` later, as it would have run in the user's shell."""

import re
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from mtplx.background.storage import read_state, write_state
from mtplx.types import ConfigError

# With -P, a Python file in the working folder cannot take the place of a module.
PYTHON_MODULE = (sys.executable, "-P", "-m")
DRAIN_SECONDS = 60  # how long a stopping server lets its replies go on
STOP_SECONDS = DRAIN_SECONDS + 15  # after which it is killed
# The variables that mtplx, MLX, the Hub's client and the compiler read. A test holds the settings'
# own variables to this.
SERVER_VARIABLE = re.compile(
    r"(MTPLX|MLX|HF|HUGGING_?FACE|TRANSFORMERS|TOKENIZERS|LLAMA_ARG|SSL_CERT|LC)_\w+"
    r"|XDG_(CONFIG|CACHE|STATE|DATA)_HOME|(?i:(HTTPS?|ALL|NO)_PROXY)"
    r"|DRAFT|GRAMMAR|SPEC_PIN|HOME|PATH|PYTHONPATH|LD_LIBRARY_PATH|CXX|LANG"
)


@dataclass(frozen=True, kw_only=True)
class ServerSpec:
    host: str
    port: int  # 0 is any free port
    arguments: list[str]  # the other options of `serve`. The API key is among the variables.
    folder: str  # what relative paths are relative to
    variables: dict[str, str] = field(repr=False)
    log_json: bool = False
    at_login: bool = False


def server_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """The part of an environment that bears on a server. No other secret of the user's is kept."""
    return {name: value for name, value in environment.items() if SERVER_VARIABLE.fullmatch(name)}


def write_spec(path: Path, spec: ServerSpec) -> None:
    write_state(path, asdict(spec))


def read_spec(path: Path) -> ServerSpec:
    try:
        return ServerSpec(**read_state(path))
    except TypeError as error:
        raise ConfigError(f"{path} is damaged. Run `mtplx start` again.") from error


def supervisor_command(spec_file: Path) -> list[str]:
    return [*PYTHON_MODULE, "mtplx.background", str(spec_file)]
