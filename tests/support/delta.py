"""Random inputs for the gated delta rule."""

import mlx.core as mx

from mtplx.kernels.recurrence import DeltaRule, RecurrentState

TAPS = 4
IGNORED_COLUMNS = 5  # between the convolution's input and `a`, as a joined projection has


def random_delta_case(key_heads, key_dim, value_heads, value_dim, kept, rows, dtype=mx.float32):
    """A rule, a state, `kept` rows to replay (or None), and `rows` new ones."""
    channels = 2 * key_heads * key_dim + value_heads * value_dim
    rule = DeltaRule(
        key_heads,
        key_dim,
        value_heads,
        value_dim,
        mx.random.uniform(-0.5, 0.5, (channels, TAPS, 1)).astype(dtype),
        mx.random.uniform(-3, 0, (value_heads,)),
        mx.ones(value_heads, dtype),
    )

    def inputs(count):
        return mx.random.normal((count, channels + IGNORED_COLUMNS + 2 * value_heads)).astype(dtype)

    tail = mx.random.normal((TAPS - 1, channels)).astype(dtype)
    state = RecurrentState(tail, 0.1 * mx.random.normal((1, value_heads, value_dim, key_dim)))
    return rule, state, inputs(kept) if kept else None, inputs(rows)
