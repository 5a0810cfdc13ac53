"""Where mtplx keeps its files."""

import os
from pathlib import Path

_PACKAGE = Path(__file__).parent
# Inside the package in a wheel, beside it in a checkout.
PACKS = next(p for p in (_PACKAGE / "model_packs", _PACKAGE.parent / "model_packs") if p.is_dir())


def _path(variable: str, base_variable: str, base: str, name: str) -> Path:
    default = Path(os.environ.get(base_variable) or base, name)
    return Path(os.environ.get(variable) or default).expanduser()


def config_file() -> Path:
    return _path("MTPLX_CONFIG", "XDG_CONFIG_HOME", "~/.config", "mtplx/config.toml")


def cache_folder() -> Path:
    return _path("MTPLX_CACHE", "XDG_CACHE_HOME", "~/.cache", "mtplx")


def state_folder() -> Path:
    return _path("MTPLX_STATE", "XDG_STATE_HOME", "~/.local/state", "mtplx")
