"""Notes what a decode loop hands to the device, and the host time in between."""

import contextlib
import copy
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import mlx.core as mx

from mtplx.kernels.interface import arrays_in


@dataclass(frozen=True)
class Call:
    """A dispatch, a wait or the end of a round."""

    round: int
    host_ms: float  # thread CPU time since the call before
    arrays: list[mx.array]
    waits: bool


class Recorder:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.rows: list[int] = []  # for each finished round, the rows of its target pass
        self._resumed = time.thread_time()

    def dispatch(self, *arrays: Any) -> None:
        self._note(arrays, waits=False)

    def wait(self, *arrays: Any) -> None:
        self._note(arrays, waits=True)

    def end_round(self, rows: int) -> None:
        self._note([], waits=False)
        self.rows.append(rows)

    def _note(self, tree: Any, waits: bool) -> None:
        host_ms = (time.thread_time() - self._resumed) * 1000
        # The copies keep today's graph when a cache is later assigned to in place.
        arrays = [copy.copy(array) for array in arrays_in(tree)]
        self.calls.append(Call(len(self.rows), host_ms, arrays, waits))
        self._resumed = time.thread_time()

    @contextlib.contextmanager
    def intercepting(self, values: Callable[[mx.array], Any]) -> Iterator[None]:
        """Record MLX's own ways to evaluate and to read. `values` makes up what is read."""

        def read(array: mx.array) -> Any:
            self.wait(array)
            return values(array)

        with (
            mock.patch.multiple(mx, eval=self.wait, async_eval=self.dispatch),
            mock.patch.multiple(mx.array, item=read, tolist=read),
        ):
            yield
