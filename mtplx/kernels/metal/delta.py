"""Replay the kept rows of a gated-delta layer and run the new ones, in one launch.

Both forms return the new rows' output [rows, heads, value_dim], then the tail and the state: after
the new rows if `settle`, and otherwise before them.
"""

from typing import Any

import mlx.core as mx

from mtplx.kernels import recurrence
from mtplx.kernels.metal.launch import SIMD_WIDTH, launch
from mtplx.kernels.recurrence import DeltaInputs, RecurrentState

MAX_ROWS = 33
VALUES = 8  # for each SIMD group


def covers(net: Any) -> bool:
    return bool(
        net.head_k_dim % SIMD_WIDTH == 0
        and net.head_v_dim % VALUES == 0
        and net.conv_kernel_size > 1
    )


def reference(
    net: Any, memory: RecurrentState, old: DeltaInputs, kept: int, fresh: DeltaInputs, settle: bool
) -> list[mx.array]:
    if kept:
        _, memory = recurrence.advance(net, memory, old.first(kept))
    out, after = recurrence.advance(net, memory, fresh)
    return [out, *(after if settle else memory)]


def kernel(
    net: Any, memory: RecurrentState, old: DeltaInputs, kept: int, fresh: DeltaInputs, settle: bool
) -> list[mx.array]:
    dtype, heads, value_dim = fresh.mixed.dtype, net.num_v_heads, net.head_v_dim
    return launch(
        "delta",
        {
            **memory._asdict(),
            **dict(zip(("old", "old_a", "old_b"), old, strict=True)),
            **dict(zip(("fresh", "fresh_a", "fresh_b"), fresh, strict=True)),
            **{"taps": net.conv1d.weight, "log_rate": net.A_log, "a_bias": net.dt_bias},
            "counts": mx.array([kept, int(settle)]),
        },
        {
            "y": ((len(fresh.mixed), heads, value_dim), dtype),
            "next_tail": (memory.tail.shape, dtype),
            "next_state": (memory.state.shape, mx.float32),
        },
        {
            **{"T": dtype, "TAPS": net.conv_kernel_size, "KEY_HEADS": net.num_k_heads},
            **{"KEY_DIM": net.head_k_dim, "VALUE_HEADS": heads, "VALUE_DIM": value_dim},
        },
        grid=(SIMD_WIDTH, value_dim // VALUES, heads),
        group=(SIMD_WIDTH, 2, 1),
    )
