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
        self._page = page
        self.pages = mx.zeros((0, page_size), mx.float16)

    def reserve(self, rows: int) -> mx.array:
        held, needed = self.pages.shape[0], -(-(self.offset + rows) // self._page)
        if needed > held:
            self.pages = mx.pad(
                self.pages, [(0, needed - held + max(SPARE_PAGES, needed // 4)), (0, 0)]
            )
        return self.pages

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
        self.pages = mx.concatenate(
            [*parts, mx.zeros((SPARE_PAGES, self.pages.shape[1]), mx.float16)]
        )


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
        self._page: int = library.page
        self._page_size: int = library.page * 2 * attention.k_proj.matrix.outputs
        self._kernel = library.layer(
            [packed.matrix for packed in _matrices(block)],
            [[] if norm is None else norm.weight.tolist() for norm in norms],
            [rope.scale * rope.base ** (-i / rope.dims) for i in range(0, rope.dims, 2)],
            attention.o_proj.matrix.inputs // attention.head_dim,
            attention.k_proj.matrix.outputs // attention.head_dim,
            block.input_layernorm.eps,
        )

    def new_cache(self) -> PagedCache:
        return PagedCache(self._page, self._page_size)

    def __call__(self, x: mx.array, spans: Sequence[Span], fill_only: bool = False) -> mx.array:
        outputs: list[mx.array] = self._kernel.run(
            x,
            [cache.reserve(rows) for cache, rows in spans],
            [cache.offset for cache, _ in spans],
            [rows for _, rows in spans],
            fill_only,
        )
        for (cache, rows), pages in zip(spans, outputs[1:], strict=True):
            cache.pages = pages
            cache.offset += rows
        return outputs[0]

    def fill(self, x: mx.array, spans: Sequence[Span]) -> None:
        self(x, spans, fill_only=True)
