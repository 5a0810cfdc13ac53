"""Replace modules inside a loaded model."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn


class Replaced(nn.Module):
    """Keeps a stock module's parameters and children, but runs `call(module, *inputs)`."""

    def __init__(self, stock: Any, call: Callable[..., mx.array], **attributes: Any) -> None:
        super().__init__()
        for name, value in {**stock, **attributes}.items():
            setattr(self, name, value)
        self._call = call

    def __call__(self, *inputs: mx.array) -> mx.array:
        return self._call(self, *inputs)


def replace_modules(tree: Any, choose: Callable[[Any], Any]) -> None:
    """Replace each module inside `tree` with `choose(module)`, starting with the innermost."""
    for key, child in list(tree.items() if isinstance(tree, dict) else enumerate(tree)):
        if isinstance(child, dict | list):
            replace_modules(child, choose)
        if isinstance(child, nn.Module):
            tree[key] = choose(child)
