"""Where mtplx keeps its files."""

import os
from pathlib import Path


def _path(variable: str, base_variable: str, base: str, name: str) -> Path:
    default = Path(os.environ.get(base_variable) or base, name)
    return Path(os.environ.get(variable) or default).expanduser()


def config_file() -> Path:
    return _path("MTPLX_CONFIG", "XDG_CONFIG_HOME", "~/.config", "mtplx/config.toml")


def cache_folder() -> Path:
    return _path("MTPLX_CACHE", "XDG_CACHE_HOME", "~/.cache", "mtplx")
