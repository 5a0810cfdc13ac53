"""The gated-delta rule with its convolution, on stock MLX."""

from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.gated_delta import gated_delta_update, normalize_qk

from mtplx.kernels.interface import copy_of


class DeltaInputs(NamedTuple):
    """A layer's projections of some rows: all that replaying them takes."""

    mixed: mx.array  # [rows, channels], before the convolution
    a: mx.array  # [rows, heads], which sets the decay
    b: mx.array  # [rows, heads], which sets how strongly to write

    def first(self, count: int) -> "DeltaInputs":
        return DeltaInputs(*(part[:count] for part in self))


class RecurrentState(NamedTuple):
    tail: mx.array  # the convolution's last inputs, [taps - 1, channels]
    state: mx.array  # [1, heads, value_dim, key_dim], in float32


def blank(net: Any, dtype: mx.Dtype) -> RecurrentState:
    tail = mx.zeros((net.conv_kernel_size - 1, net.conv_dim), dtype)
    return RecurrentState(tail, mx.zeros((1, net.num_v_heads, net.head_v_dim, net.head_k_dim)))


def advance(net: Any, memory: RecurrentState, rows: DeltaInputs) -> tuple[mx.array, RecurrentState]:
    """The output [rows, heads, value_dim], and the memory after it."""
    extended = mx.concatenate([memory.tail, rows.mixed])
    q, k, v = mx.split(nn.silu(net.conv1d(extended[None])), [net.key_dim, 2 * net.key_dim], axis=-1)
    q, k = (mx.unflatten(x, -1, (net.num_k_heads, -1)) for x in (q, k))
    q, k = normalize_qk(q, k, inv_scale=net.head_k_dim**-0.5, eps=1e-6)
    v = mx.unflatten(v, -1, (net.num_v_heads, -1))
    out, state = gated_delta_update(
        q, k, v, rows.a[None], rows.b[None], net.A_log, net.dt_bias, memory.state
    )
    return out.squeeze(0), RecurrentState(copy_of(extended[len(rows.mixed) :]), state)
