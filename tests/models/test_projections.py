"""Joined projections give what the separate ones gave."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models.switch_layers import SwitchGLU

from mtplx.models.layers.mlp import ExpertsMlp
from mtplx.models.layers.projections import Projections


@pytest.mark.parametrize(
    ("layouts", "matmuls"),
    [
        ([(16, 4), (8, 4), (8, 4)], 1),
        ([(16, 4), (8, 4), (8, 8)], 2),  # another bit width
        ([(16, 4), (8, None), (8, None)], 2),  # floats
        ([(16, 4), (1, 4)], 2),  # 17 outputs would lose Metal's fast kernel
    ],
)
def test_neighbours_of_one_format_are_joined(layouts, matmuls):
    owner, x = {}, mx.random.normal((3, 64))
    for index, (outputs, bits) in enumerate(layouts):
        layer = nn.Linear(64, outputs)
        owner[str(index)] = layer.to_quantized(32, bits) if bits else layer
    expected = [layer(x) for layer in owner.values()]
    outputs = Projections(owner, list(owner))(x)
    assert len(owner) == matmuls
    assert all(mx.allclose(a, b, atol=1e-5) for a, b in zip(outputs, expected, strict=True))


@pytest.mark.parametrize("rows", [3, 40])  # the latter are sorted by expert
def test_experts_with_a_joined_gate_and_up(rows):
    stock = SwitchGLU(32, 16, num_experts=5)
    x, experts = mx.random.normal((rows, 32)), mx.random.randint(0, 5, (rows, 2)).astype(mx.uint32)
    assert mx.allclose(ExpertsMlp(stock)(x, experts), stock(x, experts), atol=1e-5)
