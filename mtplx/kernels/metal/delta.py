"""`recurrence.replay_and_run` in one launch.

Both forms return the output [rows, value heads, value_dim], then the tail and the state.
"""

import mlx.core as mx

from mtplx.kernels import recurrence
from mtplx.kernels.metal.launch import SIMD_WIDTH, launch
from mtplx.kernels.recurrence import DeltaRule, RecurrentState

MAX_ROWS = 33
VALUES = 8  # for each SIMD group


def covers(rule: DeltaRule) -> bool:
    return rule.key_dim % SIMD_WIDTH == 0 and rule.value_dim % VALUES == 0 and rule.taps > 1


def reference(
    rule: DeltaRule, state: RecurrentState, replay: mx.array | None, inputs: mx.array, advance: bool
) -> list[mx.array]:
    output, after = recurrence.replay_and_run(rule, state, replay, inputs, advance)
    return [output, *after]


def kernel(
    rule: DeltaRule, state: RecurrentState, replay: mx.array | None, inputs: mx.array, advance: bool
) -> list[mx.array]:
    return launch(
        "delta",
        {
            "tail": state.tail,
            "state": state.state,
            "replay": inputs if replay is None else replay,
            "fresh": inputs,
            "taps": rule.conv_weight,
            "log_rate": rule.log_rate,
            "a_bias": rule.a_bias,
        },
        {
            "y": ((len(inputs), rule.value_heads, rule.value_dim), inputs.dtype),
            "next_tail": (state.tail.shape, inputs.dtype),
            "next_state": (state.state.shape, mx.float32),
        },
        {
            "T": inputs.dtype,
            "TAPS": rule.taps,
            "KEY_HEADS": rule.key_heads,
            "KEY_DIM": rule.key_dim,
            "VALUE_HEADS": rule.value_heads,
            "VALUE_DIM": rule.value_dim,
            "REPLAYS": replay is not None,
            "ADVANCES": advance,
        },
        grid=(SIMD_WIDTH, rule.value_dim // VALUES, rule.value_heads),
        group=(SIMD_WIDTH, 2, 1),
    )
