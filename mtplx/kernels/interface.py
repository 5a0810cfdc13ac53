"""The contracts between layers, caches and kernels. All sequences' rows are packed together."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, cast

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

Projection = Callable[[mx.array], mx.array]
ArrayFunction = Callable[..., list[mx.array]]
HeadInput = Callable[[mx.array, mx.array], mx.array]  # of tokens and the hidden states before them
Arrays = dict[str, mx.array]


def to_list(array: mx.array) -> list[Any]:
    """Bring an array to the host, outside a round. Inside one, use the `Device`."""
    return cast(list[Any], array.tolist())


def to_numpy(array: mx.array) -> Any:
    """A copy. NumPy alone would wait for a lazy array without letting other threads run."""
    mx.eval(array)
    return np.array(array)


def arrays_in(tree: Any) -> list[mx.array]:
    return [leaf for _, leaf in tree_flatten(tree) if isinstance(leaf, mx.array)]


def copy_of(array: mx.array) -> mx.array:
    """A slice shares its whole buffer, and `mx.contiguous` may leave it so."""
    return mx.concatenate([array, array[:0]])


def concatenate(parts: Sequence[mx.array], axis: int = 0) -> mx.array:
    """`mx.concatenate`, without its cost in the usual case of one part."""
    return parts[0] if len(parts) == 1 else mx.concatenate(list(parts), axis=axis)


def release_thread() -> None:
    """The last call on a thread that has used MLX.

    Left alone, MLX frees a thread's compiled functions after `join` has returned. That takes the
    GIL, which aborts the process if it is ending by then.
    """
    mx.synchronize()
    mx.clear_streams()


class Footprint(NamedTuple):
    """The bytes that a cache takes."""

    per_token: int = 0
    fixed: int = 0  # a recurrent state or a window; such a cache resumes only from a snapshot


class Snapshot(NamedTuple):
    entries: Arrays  # one for each position from the snapshot's start on, such as keys and values
    state: Arrays  # what holds only at the snapshot's end, such as a recurrent state


class Run(NamedTuple):
    """A snapshot's entries, and the positions that they are used for."""

    start: int
    stop: int
    entries: Arrays


class Cache(Protocol):
    """What one layer keeps of one sequence: a KV cache or a recurrent state."""

    def begin(self) -> None:
        """Start a stretch of rows that may be rolled back."""

    def commit(self, kept: int) -> None:
        """Keep the first `kept` rows since `begin`, and roll back the rest."""

    def arrays(self) -> list[mx.array]:
        """What must be evaluated for the cache to be up to date."""

    def footprint(self) -> Footprint:
        """This is known once the cache has held a row."""

    def snapshot(self, start: int) -> Snapshot:
        """Copy the cache from position `start` on. Later rows will not disturb the copy."""

    def restore(self, runs: Sequence[Run], state: Arrays) -> None:
        """Fill an empty cache from runs that follow one another, and the state at their end."""


class GridPositions(NamedTuple):
    """Multimodal RoPE: each row has a time, a height and a width, which are equal for text."""

    coordinates: Any  # [3, rows], a NumPy array of int32
    section: tuple[int, ...]  # how many of the rotated pairs follow each axis

    def axes_of(self, pairs: int) -> list[int]:
        """The axis that each pair follows. They take turns, and the time has what is left."""
        return [pair % 3 if pair < 3 * self.section[pair % 3] else 0 for pair in range(pairs)]


class Span(NamedTuple):
    """One sequence's rows in a pass. They go into `cache` after what it holds already."""

    cache: Any
    rows: int
    position: int  # of the first row, for RoPE; it need not equal the cache's length
    # Only a chunk of prompt that has rows of images has these two.
    grid: GridPositions | None = None  # it takes the place of `position`
    blocks: tuple[range, ...] = ()  # of rows that attend to each other in both directions

    def with_cache(self, cache: Any) -> "Span":
        return Span(cache, *self[1:])


class Layer(Protocol):
    def new_cache(self) -> Cache: ...

    def __call__(self, x: mx.array, spans: Sequence[Span], *side_inputs: mx.array) -> mx.array:
        """[rows, width] to [rows, width]. `side_inputs` go to every layer of a pass alike."""

    def fill(self, x: mx.array, spans: Sequence[Span]) -> None:
        """Extend the caches without computing an output."""


class Stack(Protocol):
    """All of a model's layers. Each span's `cache` is a list from `new_caches`."""

    def new_caches(self) -> Sequence[Cache]: ...

    def __call__(
        self, x: mx.array, spans: Sequence[Span], aux_layers: Sequence[int], *side_inputs: mx.array
    ) -> list[mx.array]:
        """The last layer's output, then the outputs of `aux_layers`."""


MLP_MATRICES = ("gate_proj", "up_proj", "down_proj")  # as mlx-lm names them


class GemmaParts(NamedTuple):
    """What Gemma's layer has beyond Llama's, besides GELU in place of SiLU."""

    output_norm: Any  # after attention's output projection
    mlp_norm: Any  # after the MLP
    query_scale: float
    kv_heads: int  # of the cache, which is another layer's if this one has no keys
    # The rest are Gemma 4's.
    norms_values: bool = False
    output_scale: mx.array | None = None
    sees_images_both_ways: bool = False
    window_cuts_images: bool = True
    per_layer_matrices: Sequence[Any] = ()  # the gate and the projection of per-layer inputs
    per_layer_norm: Any = None
    layer_index: int = 0  # which of the per-layer inputs is this layer's


class DecoderWeights(NamedTuple):
    """The modules of an attention layer with a gated MLP, for a kernel that runs all of it."""

    matrices: Sequence[Any]  # query, key, value, output, gate, up and down; None where missing
    norms: Sequence[Any]  # before attention, before the MLP, of queries, of keys; likewise
    rope: Any
    head_dim: int
    window: int | None = None  # how many keys a row sees, its own included
    gemma: GemmaParts | None = None
    experts: Any = None  # from `fuse_experts`, in place of the last three matrices


class HeadInputWeights(NamedTuple):
    """The modules of an MTP head that come before its decoder layer."""

    embedding: Any
    norms: Sequence[Any]  # of the embedding, the hidden state and each auxiliary hidden state
    projection: Any  # of the first two, side by side
    aux_projection: Any  # of the others, or None
    hidden_first: bool  # whether `projection` reads the hidden state before the embedding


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
