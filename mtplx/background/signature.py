"""What a server and a command compare to learn whether they would load the same model."""

import os
from pathlib import Path
from typing import Any

from mtplx import __version__
from mtplx.models.files.packs import Pack
from mtplx.settings.config_file import Config
from mtplx.settings.schema import LoadSettings, ModelSettings
from mtplx.settings.sources import flag
from mtplx.types import MODEL_DRAFTERS, MTP

ROUTES = "/mtplx/v2"  # private to `run` and `chat`; a change in their bodies needs a new number
KERNEL_VARIABLES = ("MTPLX_KERNELS", "MTPLX_THREADS", "MLX_ENABLE_TF32")


def load_signature(pack: Pack, settings: ModelSettings, config: Config) -> dict[str, str]:
    """All that decides how `pack` is loaded. Each key is what a message calls that part."""
    parts: dict[str, Any] = {
        flag(name): getattr(settings, name) for name in LoadSettings.model_fields if name != "model"
    }
    profiles = [profile for profile in config.profiles if profile.setup.model == pack.name]
    parts |= {
        "--head": _location(settings.head),
        "--quantize": settings.quantize or pack.file.quantize,
        "--spec-pin": bool(settings.spec_pin),
        "--spec-type": _head_choice(settings, any(profile.drafter for profile in profiles)),
        "tuning": [profile.to_dict() for profile in profiles],
        "pack.toml": pack.file.model_dump(),
        "version": __version__,
    }
    parts |= {name: os.environ.get(name, "").strip() for name in KERNEL_VARIABLES}
    return {name: repr(value) for name, value in parts.items()}


def _location(name: str | None) -> str | None:
    """Two processes may have different working folders."""
    if name and (path := Path(name).expanduser()).exists():
        return str(path.resolve())
    return name


def _head_choice(settings: ModelSettings, has_tuned_drafter: bool) -> list[str] | None:
    """As much of --spec-type as bears on which head is loaded. None leaves the usual one."""
    if settings.head or not settings.spec_type:
        return None
    kinds = sorted(MODEL_DRAFTERS.keys() & settings.spec_type)
    return None if kinds in ([], [MTP]) and not has_tuned_drafter else kinds
