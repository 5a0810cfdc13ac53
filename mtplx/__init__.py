"""Faster local language models on MLX, with the same words.

model = mtplx.load("smollm2-135m")
print(model.generate("Why is the sky blue?", max_tokens=200).text)
"""

import os
from typing import TYPE_CHECKING, Any

from mtplx.stats import Piece, Result, Stats, ToolCall
from mtplx.types import ConfigError, ContextError, Grammar, ModelError, MtplxError, OptionError

if TYPE_CHECKING:
    from mtplx.model import Model

__version__ = "0.1.0"
__all__ = [
    "ConfigError",
    "ContextError",
    "Grammar",
    "Model",
    "ModelError",
    "MtplxError",
    "OptionError",
    "Piece",
    "Result",
    "Stats",
    "ToolCall",
    "load",
]


def load(model: str | os.PathLike[str] | None = None, **options: Any) -> "Model":
    """Load a pack, Hub id or folder. `options` become the defaults of every generation."""
    from mtplx.machine import check_platform

    check_platform()  # before MLX is imported, which fails obscurely on a Mac that it does not suit
    from mtplx.load_config import LoadConfig
    from mtplx.model import Model
    from mtplx.settings import schema, sources

    return Model(LoadConfig(sources.parse(schema.ModelSettings, {"model": model, **options})))


def __getattr__(name: str) -> Any:
    if name == "Model":  # it brings in MLX, which `mtplx --help` should not wait for
        from mtplx.model import Model

        return Model
    raise AttributeError(f"module 'mtplx' has no attribute {name!r}")
