"""The C++ matrix and decoder layer, in the shapes that models expect."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mtplx.kernels.interface import AppendOnlyCache, Arrays, Footprint, Run, Snapshot, Span, copy_of

SPARE_PAGES = 8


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


class PagedCache(AppendOnlyCache):
    """Keys and values as attention.h lays them out. The kernel appends in place."""

    def __init__(self, page: int, page_size: int) -> None:
        super().__init__()
        self._page, self._room = page, 0  # in positions
        self.pages = mx.zeros((0, page_size), mx.float16)

    def reserve(self, rows: int) -> mx.array:
        if self.offset + rows > self._room:
            needed = -(-(self.offset + rows) // self._page)
            more = needed - len(self.pages) + max(SPARE_PAGES, needed // 4)
            self._hold(mx.pad(self.pages, [(0, more), (0, 0)]))
        return self.pages

    def _hold(self, pages: mx.array) -> None:
        self.pages, self._room = pages, len(pages) * self._page

    def arrays(self) -> list[mx.array]:
        return [self.pages]

    def footprint(self) -> Footprint:
        return Footprint(per_token=self.pages.shape[1] * self.pages.itemsize // self._page)

    def snapshot(self, start: int) -> Snapshot:
        return Snapshot(
            {"pages": copy_of(self.pages[start // self._page : -(-self.offset // self._page)])}, {}
        )

    def restore(self, runs: Sequence[Run], state: Arrays) -> None:
        """A page that two runs share is whole in the later one."""
        page, self.offset = self._page, runs[-1].stop
        ends = [run.stop // page for run in runs[:-1]] + [-(-self.offset // page)]
        parts = [
            run.entries["pages"][: end - run.start // page]
            for run, end in zip(runs, ends, strict=True)
        ]
        spare = mx.zeros((SPARE_PAGES, self.pages.shape[1]), mx.float16)
        self._hold(mx.concatenate([*parts, spare]))


def _matrices(block: Any) -> list[Any]:
    attention = [block.self_attn.get(f"{name}_proj") for name in "qkvo"]
    return attention + [block.mlp.get(f"{name}_proj") for name in ("gate", "up", "down")]


class FusedLayer:
    """A Llama or Qwen attention block as one primitive."""

    @staticmethod
    def covers(block: Any) -> bool:
        rope = block.self_attn.rope
        return (
            all(isinstance(m, PackedMatrix) and "bias" not in m for m in _matrices(block))
            and type(rope) is nn.RoPE
            and not rope.traditional
            and block.self_attn.head_dim % 16 == 0
        )

    def __init__(self, library: ModuleType, block: Any) -> None:
        attention, rope = block.self_attn, block.self_attn.rope
        norms = [block.input_layernorm, block.post_attention_layernorm]
        norms += [attention.get("q_norm"), attention.get("k_norm")]
        self._library = library
        self._page_size: int = library.page * 2 * attention.k_proj.matrix.outputs
        self.kernel = library.layer(
            [packed.matrix for packed in _matrices(block)],
            [[] if norm is None else norm.weight.tolist() for norm in norms],
            [rope.scale * rope.base ** (-i / rope.dims) for i in range(0, rope.dims, 2)],
            attention.o_proj.matrix.inputs // attention.head_dim,
            attention.k_proj.matrix.outputs // attention.head_dim,
            block.input_layernorm.eps,
        )

    def new_cache(self) -> PagedCache:
        return PagedCache(self._library.page, self._page_size)

    def __call__(self, x: mx.array, spans: Sequence[Span], fill_only: bool = False) -> mx.array:
        own = [Span([cache], rows) for cache, rows in spans]
        return run_layers(self._library, [self.kernel], x, own, (), fill_only)[0]

    def fill(self, x: mx.array, spans: Sequence[Span]) -> None:
        self(x, spans, fill_only=True)


def run_layers(
    library: ModuleType,
    kernels: list[Any],
    x: mx.array,
    spans: Sequence[Span],
    taps: Sequence[int],
    fill_only: bool = False,
) -> list[mx.array]:
    """A `Stack` of fused layers as one primitive."""
    pages = [cache.reserve(rows) for caches, rows in spans for cache in caches]
    offsets, counts = [span.cache[0].offset for span in spans], [span.rows for span in spans]
    outputs = library.run_layers(kernels, x, pages, offsets, counts, taps, fill_only)
    written = iter(outputs[1 + len(taps) :])
    for caches, rows in spans:
        for cache in caches:
            cache.pages = next(written)
            cache.offset += rows
    return list(outputs[: 1 + len(taps)])
