"""Evaluation and memory. Every wait and every dispatch in a round goes through a `Device`."""

from typing import Any, cast

import mlx.core as mx
from mlx.utils import tree_flatten


class Device:
    def __init__(self, is_asynchronous: bool | None = None) -> None:
        """An asynchronous device works while the host runs Python. By default, only a GPU is."""
        if is_asynchronous is None:
            is_asynchronous = mx.default_device() == mx.gpu
        self.is_asynchronous = is_asynchronous

    def materialize(self, module: Any) -> None:
        """Read a module's weights into memory."""
        # One at a time, so that the float weights of a model that is being quantized are never all
        # in memory together. Private arrays too: one left lazy could be used only on this thread.
        for _, array in tree_flatten(module.state):
            mx.eval(array)
        mx.clear_cache()

    def dispatch(self, arrays: list[mx.array]) -> None:
        """Start to evaluate the arrays, and return without waiting for them."""
        mx.async_eval(arrays)

    def dispatch_early(self, arrays: list[mx.array]) -> None:
        """Dispatch where that overlaps with the host. On a CPU it would only take Python's core."""
        if self.is_asynchronous:
            self.dispatch(arrays)

    def wait(self, arrays: list[mx.array], brief: bool = False) -> None:
        """Block until the arrays are evaluated. A wait for draft tokens is `brief`."""
        mx.eval(arrays)

    def read(self, array: mx.array) -> list[Any]:
        """Bring an array that has been waited for to the host."""
        return cast(list[Any], array.tolist())

    def synchronize(self) -> None:
        """Block until all dispatched work is done."""
        mx.synchronize()

    def memory_in_use(self) -> int:
        return mx.get_active_memory()

    def release_memory(self) -> None:
        mx.clear_cache()
