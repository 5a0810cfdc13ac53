"""A quantized matmul for the few rows of a verify pass."""

from typing import Any

import mlx.core as mx

from mtplx.kernels.metal.launch import SIMD_WIDTH, launch

MAX_ROWS = 17
TILE_ROWS = 9  # beyond this, the sums no longer fit in registers beside the weights
OUTPUTS = 4  # for each SIMD group


def is_affine(module: Any) -> bool:
    return "biases" in module and module.mode == "affine" and module.bits in (4, 8)


def reference(x: mx.array, module: Any) -> list[mx.array]:
    parts = module.weight, module.scales, module.biases
    return [mx.quantized_matmul(x, *parts, group_size=module.group_size, bits=module.bits)]


def kernel(x: mx.array, module: Any) -> list[mx.array]:
    rows, outputs = len(x), module.scales.shape[0]
    tiles = -(-rows // TILE_ROWS)
    return launch(
        "matmul",
        {"x": x, "codes": module.weight, "scales": module.scales, "biases": module.biases},
        {"y": ((rows, outputs), x.dtype)},
        {"T": x.dtype, "BITS": module.bits, "GROUP": module.group_size, "ROWS": -(-rows // tiles)},
        grid=(SIMD_WIDTH, -(-outputs // OUTPUTS), tiles),
        group=(SIMD_WIDTH, 2, 1),
    )
