"""Llama's and Qwen's attention block on stock MLX: matmuls over all rows, attention by sequence."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import mlx.core as mx

from mtplx.kernels import Backend
from mtplx.kernels.interface import Layer, Span
from mtplx.models.layers.caches import KeyValueCache


def by_sequence(spans: Sequence[Span], *packed: mx.array) -> Iterator[tuple[Any, ...]]:
    """For each span, its cache and its rows of each packed array."""
    ends = list(accumulate(span.rows for span in spans[:-1]))
    parts = (mx.split(x, ends) if ends else [x] for x in packed)
    return zip((span.cache for span in spans), *parts, strict=True)


def heads_first(x: mx.array) -> mx.array:
    """[rows, heads, head_dim] to [1, heads, rows, head_dim]."""
    return x.swapaxes(0, 1)[None]


def attend(
    attention: Any,
    spans: Sequence[Span],
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    causal: bool = True,
) -> mx.array:
    """Rotate, cache and attend: [rows, heads, head_dim] to [rows, heads * head_dim]."""
    mixed = []
    for cache, q, k, v in by_sequence(spans, queries, keys, values):
        q, k = (attention.rope(heads_first(x), offset=cache.offset) for x in (q, k))
        cache.append(k, heads_first(v))
        heads = cache.attend(q, attention.scale, causal=causal)
        mixed.append(heads.swapaxes(1, 2).reshape(q.shape[2], -1))
    return mx.concatenate(mixed)


class AttentionLayer:
    def __init__(
        self, block: Any, kv_bits: int | None = None, gated: bool = False, causal: bool = True
    ) -> None:
        self._block, self._kv_bits, self._gated, self._causal = block, kv_bits, gated, causal
        self._before: Callable[..., list[mx.array]] = self._project
        self._after: Callable[..., list[mx.array]] = self._finish

    def compile(self, backend: Backend) -> None:
        """The parts on either side of the cache, whose shapes do not change as it grows."""
        self._before, self._after = backend.compiled(self._project), backend.compiled(self._finish)

    def new_cache(self) -> KeyValueCache:
        return KeyValueCache(bits=self._kv_bits)

    def __call__(self, x: mx.array, spans: Sequence[Span]) -> mx.array:
        q, k, v, *gate = self._before(x)
        return self._after(x, attend(self._block.self_attn, spans, q, k, v, self._causal), *gate)[0]

    def _project(self, x: mx.array) -> list[mx.array]:
        attention, normed, gate = self._block.self_attn, self._block.input_layernorm(x), []
        q, k, v = (
            attention[name](normed).reshape(len(x), -1, attention.head_dim)
            for name in ("q_proj", "k_proj", "v_proj")
        )
        if self._gated:  # each head's query is followed by its output gate
            q, *gate = mx.split(q.reshape(len(x), -1, 2 * attention.head_dim), 2, axis=-1)
        if "q_norm" in attention:
            q, k = attention.q_norm(q), attention.k_norm(k)
        return [q, k, v, *gate]

    def _finish(self, x: mx.array, mixed: mx.array, gate: mx.array | None = None) -> list[mx.array]:
        block = self._block
        if gate is not None:
            mixed = mixed * mx.sigmoid(gate.reshape(len(x), -1))
        x = x + block.self_attn.o_proj(mixed)
        return [x + block.mlp(block.post_attention_layernorm(x))]

    def fill(self, x: mx.array, spans: Sequence[Span]) -> None:
        self(x, spans)  # MLX is lazy, so the unused output is never computed


def attention_layer(
    block: Any, backend: Backend, kv_bits: int | None = None, gated: bool = False
) -> Layer:
    """The fastest form of a block. Fused layers keep their cache unquantized."""
    return (None if kv_bits else backend.fuse(block)) or AttentionLayer(block, kv_bits, gated)
