"""What models ask of a backend: layers that take every sequence's rows packed together."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, cast

import mlx.core as mx
import numpy as np

Projection = Callable[[mx.array], mx.array]
Arrays = dict[str, mx.array]


def to_list(array: mx.array) -> list[Any]:
    """Bring an array to the host. If it is not evaluated yet, this waits for the device."""
    return cast(list[Any], array.tolist())


def to_numpy(array: mx.array) -> Any:
    """A copy. NumPy alone would wait for a lazy array without letting other threads run."""
    mx.eval(array)
    return np.array(array)


def release_thread() -> None:
    """Left alone, MLX frees a thread's compiled functions after `join` has returned. That takes
    the GIL, which aborts the process if it is ending by then."""
    mx.synchronize()
    mx.clear_streams()


class Cache(Protocol):
    """One layer's memory of one sequence."""

    def begin(self) -> None:
        """The rows that follow may be taken back."""

    def commit(self, kept: int) -> None:
        """Keep the first `kept` rows since `begin`, and forget the rest."""

    def arrays(self) -> list[mx.array]:
        """What must be evaluated for the cache to be up to date."""

    def footprint(self) -> "Footprint":
        """Known once it has held a row."""

    def snapshot(self, start: int) -> "Snapshot":
        """Copies, which later rows will not disturb."""

    def restore(self, runs: Sequence["Run"], state: Arrays) -> None:
        """Fill an empty cache from runs that follow one another, and the state at their end."""


class Footprint(NamedTuple):
    """In bytes."""

    per_token: int = 0
    fixed: int = 0  # a state or a window; with one, a cache resumes only where it was saved


class Snapshot(NamedTuple):
    entries: Arrays  # for the positions from its start on; later snapshots build on them
    state: Arrays  # what holds at its end alone


class Run(NamedTuple):
    """A snapshot's entries, and how far they are used."""

    start: int
    stop: int
    entries: Arrays


def copy_of(array: mx.array) -> mx.array:
    """A slice shares its whole buffer, and `mx.contiguous` may leave it so."""
    return mx.concatenate([array, array[:0]])


class Span(NamedTuple):
    """One sequence's share of a pass through one layer."""

    cache: Any
    rows: int


class Layer(Protocol):
    def new_cache(self) -> Cache: ...

    def __call__(self, x: mx.array, spans: Sequence[Span]) -> mx.array:
        """[rows, width] to [rows, width], with the spans' rows one after another."""

    def fill(self, x: mx.array, spans: Sequence[Span]) -> None:
        """Extend the caches without computing an output."""


class Stack(Protocol):
    """All of a model's layers. Each span's `cache` is a list from `new_caches`."""

    def new_caches(self) -> Sequence[Cache]: ...

    def __call__(self, x: mx.array, spans: Sequence[Span], taps: Sequence[int]) -> list[mx.array]:
        """The last layer's output, then those of the layers in `taps`."""


class AppendOnlyCache:
    """Rollback for a cache with an entry for each position: move the end back."""

    def __init__(self) -> None:
        self.offset = 0
        self._mark: int | None = None

    def begin(self) -> None:
        self._mark = self.offset

    def commit(self, kept: int) -> None:
        assert self._mark is not None and self._mark + kept <= self.offset
        self.offset, self._mark = self._mark + kept, None
