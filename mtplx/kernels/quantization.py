"""How weights that are still floats are quantized at load."""

from typing import NamedTuple

import mlx.core as mx

SENSITIVE_BITS = 8


class Quantization(NamedTuple):
    """Modules are named by the ends of their paths, which their family supplies."""

    bits: int
    routers: tuple[str, ...] = ()  # expert routers are small and sensitive, so they keep 8 bits
    output_layer: str = ""  # the CPU kernels keep it at 8 bits too

    def bits_for(self, path: str) -> int:
        return SENSITIVE_BITS if path.endswith(self.routers) else self.bits

    def is_output_layer(self, path: str) -> bool:
        return bool(self.output_layer) and path.endswith(self.output_layer)


def group_size_for(weight: mx.array) -> int | None:
    """The quantization group that suits a matrix, if any does."""
    return next((size for size in (64, 32) if weight.shape[-1] % size == 0), None)
