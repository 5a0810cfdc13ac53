"""Qwen's gated-delta layer, with a rollback that replays the recurrence and no weights."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.gated_delta import gated_delta_update, normalize_qk

from mtplx.kernels.interface import Arrays, Footprint, Run, Snapshot, Span
from mtplx.models.attention import by_sequence


class DeltaCache:
    """A state for each drafted row would be too large, so rows are recorded and replayed."""

    def __init__(self, net: Any) -> None:
        self._net = net
        self._tail: mx.array | None = None  # the convolution's last inputs, [1, kernel - 1, *]
        self._state: mx.array | None = None  # float32
        self._saved: tuple[mx.array | None, mx.array | None] | None = None
        self._recorded: list[tuple[mx.array, ...]] = []

    def advance(self, mixed: mx.array, a: mx.array, b: mx.array) -> mx.array:
        """Convolve and recur over [1, rows, *]; the result is [rows, heads, value_dim]."""
        net = self._net
        convolved = nn.silu(net.conv1d(self._extend_tail(mixed)))
        q, k, v = mx.split(convolved, [net.key_dim, 2 * net.key_dim], axis=-1)
        q, k = (mx.unflatten(x, -1, (net.num_k_heads, -1)) for x in (q, k))
        q, k = normalize_qk(q, k, inv_scale=net.head_k_dim**-0.5, eps=1e-6)
        inputs = q, k, mx.unflatten(v, -1, (net.num_v_heads, -1)), a, b
        if self._saved:
            self._recorded.append((mixed, *inputs))
        return self._recur(inputs).squeeze(0)

    def _extend_tail(self, mixed: mx.array) -> mx.array:
        held = self._net.conv_kernel_size - 1
        tail = (
            mx.zeros((1, held, mixed.shape[2]), mixed.dtype) if self._tail is None else self._tail
        )
        extended = mx.concatenate([tail, mixed], axis=1)
        self._tail = mx.contiguous(extended[:, -held:])  # a view would pin a whole prefill chunk
        return extended

    def _recur(self, inputs: Sequence[mx.array]) -> mx.array:
        out: mx.array
        out, self._state = gated_delta_update(
            *inputs, self._net.A_log, self._net.dt_bias, self._state
        )
        return out

    def begin(self) -> None:
        self._saved = self._tail, self._state

    def commit(self, kept: int) -> None:
        assert self._saved is not None
        if kept < sum(record[0].shape[1] for record in self._recorded):
            self._tail, self._state = self._saved
            if kept:
                parts = zip(*self._recorded, strict=True)
                mixed, *inputs = (mx.concatenate(list(part), axis=1)[:, :kept] for part in parts)
                self._extend_tail(mixed)
                self._recur(inputs)
        self._saved, self._recorded = None, []

    def arrays(self) -> list[mx.array]:
        return [array for array in (self._tail, self._state) if array is not None]

    def footprint(self) -> Footprint:
        """A verify pass holds the state before it as well as after."""
        return Footprint(fixed=2 * sum(array.nbytes for array in self.arrays()))

    def snapshot(self, start: int) -> Snapshot:
        return Snapshot({}, dict(zip(("tail", "state"), self.arrays(), strict=True)))

    def restore(self, runs: Sequence[Run], state: Arrays) -> None:
        self._tail, self._state = state["tail"], state["state"]


class DeltaLayer:
    def __init__(self, block: Any) -> None:
        self._block, self._net = block, block.linear_attn

    def new_cache(self) -> DeltaCache:
        return DeltaCache(self._net)

    def _project(self, x: mx.array) -> tuple[mx.array, ...]:
        """The convolution's input, the output gate, and the decay and write strengths."""
        net = self._net
        if "in_proj_qkv" in net:
            return net.in_proj_qkv(x), net.in_proj_z(x), net.in_proj_a(x), net.in_proj_b(x)
        # Qwen3-Next interleaves the same projections by key head.
        *qkv, z, b, a = net.fix_query_key_value_ordering(
            net.in_proj_qkvz(x[None]), net.in_proj_ba(x[None])
        )
        return mx.concatenate([part.reshape(len(x), -1) for part in qkv], axis=-1), z, a[0], b[0]

    def __call__(self, x: mx.array, spans: Sequence[Span]) -> mx.array:
        block, net = self._block, self._net
        mixed, gate, a, b = self._project(block.input_layernorm(x))
        out = mx.concatenate(
            [
                cache.advance(*(part[None] for part in parts))
                for cache, *parts in by_sequence(spans, mixed, a, b)
            ]
        )
        x = x + net.out_proj(net.norm(out, gate.reshape(out.shape)).reshape(len(x), -1))
        return mx.add(x, block.mlp(block.post_attention_layernorm(x)))

    def fill(self, x: mx.array, spans: Sequence[Span]) -> None:
        self(x, spans)
