"""The C++ matrix and decoder layer, in the shapes that models expect."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.rope_utils import Llama3RoPE, ProportionalRoPE, SuScaledRoPE, YarnRoPE

from mtplx.kernels.cpu.paged_cache import PagedCache, PagedWindowCache
from mtplx.kernels.interface import (
    DecoderWeights,
    GemmaParts,
    GridPositions,
    HeadInput,
    HeadInputWeights,
    Span,
)

ATTENTION_MATRICES = 4  # the first of a layer's matrices, which alone may have biases


class PackedMatrix(nn.Module):
    """Stands in for a linear layer or an embedding."""

    def __init__(self, matrix: Any, bias: mx.array | None, embeds: bool) -> None:
        super().__init__()
        self.matrix, self.embeds = matrix, embeds
        if bias is not None:
            self.bias = bias

    def __call__(self, x: mx.array) -> mx.array:
        y: mx.array = self.matrix.lookup(x) if self.embeds else self.as_linear(x)
        return y

    def as_linear(self, x: mx.array) -> mx.array:
        y: mx.array = self.matrix.multiply(x)
        return y + self.bias if "bias" in self else y

    @property
    def weight(self) -> mx.array:
        """For the few models that read a weight directly."""
        rows: mx.array = self.matrix.lookup(mx.arange(self.matrix.outputs))
        return rows


class RopeTable(NamedTuple):
    frequencies: list[float]  # one for each rotated pair
    factor: float  # on the rotated part of queries and keys
    is_interleaved: bool


def _rope_table(rope: Any) -> RopeTable | None:
    """None if the frequencies change with the length."""
    is_interleaved = bool(getattr(rope, "traditional", False))
    if type(rope) is nn.RoPE:
        frequencies = [rope.scale * rope.base ** (-i / rope.dims) for i in range(0, rope.dims, 2)]
        return RopeTable(frequencies, 1.0, is_interleaved)
    if type(rope) in (Llama3RoPE, ProportionalRoPE):
        factor = 1.0
    elif type(rope) is YarnRoPE:
        factor = rope.mscale
    elif type(rope) is SuScaledRoPE:
        factor, is_interleaved = rope._scale, False  # it ignores the attribute
    else:
        return None
    # mlx-lm's table holds the reciprocals.
    return RopeTable((1 / rope._freqs).tolist(), factor, is_interleaved)


def _gain(norm: Any) -> list[float]:
    return [] if norm is None else list(norm.weight.tolist())


def _mlp(library: ModuleType, weights: DecoderWeights) -> Any:
    matrices, norm = [m.matrix for m in weights.matrices[ATTENTION_MATRICES:]], weights.norms[1]
    output_gain = _gain(weights.gemma and weights.gemma.mlp_norm)
    return library.dense_mlp(*matrices, _gain(norm), norm.eps, bool(weights.gemma), output_gain)


def _complete_gemma(kernel: Any, gemma: GemmaParts) -> None:
    if gemma.output_scale is not None:
        kernel.output_scale = gemma.output_scale.item()
    if gemma.sees_images_both_ways:
        kernel.see_images_both_ways(gemma.window_cuts_images)
    if gemma.per_layer_matrices:
        matrices = [m.matrix for m in gemma.per_layer_matrices]
        kernel.take_per_layer_input(*matrices, _gain(gemma.per_layer_norm), gemma.layer_index)


def fuse_head_input(library: ModuleType, weights: HeadInputWeights) -> HeadInput | None:
    modules = weights.embedding, weights.projection, weights.aux_projection
    if not all(m is None or (isinstance(m, PackedMatrix) and "bias" not in m) for m in modules):
        return None
    matrices = [None if m is None else m.matrix for m in modules]
    gains, eps = [_gain(norm) for norm in weights.norms], weights.norms[0].eps
    kernel: HeadInput = library.head_input(*matrices, gains, eps, weights.hidden_first)
    return kernel


class FusedLayer:
    """An attention layer with its MLP as one primitive."""

    @staticmethod
    def covers(weights: DecoderWeights) -> bool:
        matrices, gemma = list(weights.matrices), weights.gemma
        if gemma:  # its layers may lack keys and values
            matrices = [m for m in (*matrices, *gemma.per_layer_matrices) if m is not None]
        return (
            all(isinstance(m, PackedMatrix) for m in matrices)
            and not any("bias" in m for m in weights.matrices[ATTENTION_MATRICES:])
            and _rope_table(weights.rope) is not None
            and weights.head_dim % 16 == 0
        )

    def __init__(self, library: ModuleType, weights: DecoderWeights) -> None:
        rope, gemma = _rope_table(weights.rope), weights.gemma
        assert rope is not None
        projections = weights.matrices[:ATTENTION_MATRICES]
        matrices: list[Any] = [None if m is None else m.matrix for m in projections]
        _, key, _, output = matrices
        attention_norm, _, query_norm, key_norm = weights.norms
        value_gain = [1.0] * weights.head_dim if gemma and gemma.norms_values else []
        self.window, self.writes_cache = weights.window, key is not None
        self.rotated_pairs: int = len(rope.frequencies)
        self.kernel = library.layer(
            matrices,
            [_gain(query_norm), _gain(key_norm), value_gain, _gain(gemma and gemma.output_norm)],
            [m.bias.tolist() if m is not None and "bias" in m else [] for m in projections],
            _gain(attention_norm),
            weights.experts or _mlp(library, weights),
            rope,
            output.inputs // weights.head_dim,
            gemma.kv_heads if gemma else key.outputs // weights.head_dim,
            attention_norm.eps,
            gemma.query_scale if gemma else None,
            weights.window or 0,
        )
        if gemma:
            _complete_gemma(self.kernel, gemma)
        self._alone = FusedStack(library, [self])

    def new_cache(self) -> PagedCache:
        return self._alone.new_caches()[0]

    def __call__(self, x: mx.array, spans: Sequence[Span], *side_inputs: mx.array) -> mx.array:
        return self._alone.run(x, spans, [span.cache for span in spans], (), side_inputs)[0]

    def fill(self, x: mx.array, spans: Sequence[Span]) -> None:
        self._alone.run(x, spans, [span.cache for span in spans], fill_only=True)


class FusedStack:
    """Fused layers in a row, with one cache and one primitive, which spares Python a loop.

    The layers have the same window, or none.
    """

    def __init__(self, library: ModuleType, layers: Sequence[FusedLayer]) -> None:
        self._library = library
        self._kernel = library.layer_stack([layer.kernel for layer in layers])
        self._page_sizes = [layer.kernel.page_size for layer in layers]
        self._rotated_pairs = layers[0].rotated_pairs
        self._window, self._writes_cache = layers[0].window, layers[0].writes_cache

    def _by_pair(self, grid: GridPositions) -> list[int]:
        """[rows, rotated pairs], flattened: the position that each pair of each row turns by."""
        return list(grid.coordinates[grid.axes_of(self._rotated_pairs)].T.ravel().tolist())

    def new_caches(self) -> list[PagedCache]:
        if self._window:
            return [PagedWindowCache(self._library.page, self._page_sizes, self._window)]
        return [PagedCache(self._library.page, self._page_sizes)]

    def __call__(
        self, x: mx.array, spans: Sequence[Span], aux_layers: Sequence[int], *side_inputs: mx.array
    ) -> list[mx.array]:
        return self.run(x, spans, [span.cache[0] for span in spans], aux_layers, side_inputs)

    def place(self, span: Span, cache: PagedCache) -> tuple[Any, ...]:
        """Make room for a span in its cache. Returns its `SequenceRows`; see stack.h."""
        _, rows, position, grid, images = span
        if self._writes_cache:
            cache.reserve(rows)
            cache.offset += rows
        pair_positions = self._by_pair(grid) if grid else ()
        blocks = [(block.start, block.stop) for block in images]
        offset = cache.used_slots - rows
        return cache.buffers(self._library), offset, rows, position, pair_positions, blocks

    def run(
        self,
        x: mx.array,
        spans: Sequence[Span],
        caches: Sequence[PagedCache],
        aux_layers: Sequence[int] = (),
        side_inputs: Sequence[mx.array] = (),
        fill_only: bool = False,
    ) -> list[mx.array]:
        sequences = list(map(self.place, spans, caches))
        last_writes = [cache.last_write for cache in caches]
        outputs: list[mx.array] = self._kernel(
            x, sequences, last_writes, side_inputs, aux_layers, fill_only
        )
        for cache in reversed(caches) if self._writes_cache else ():
            cache.last_write = outputs.pop()
        return outputs
