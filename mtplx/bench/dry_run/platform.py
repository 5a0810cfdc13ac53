"""The Metal platform with a device that records its work instead of running it."""

from collections.abc import Callable, Hashable
from typing import Any

import mlx.core as mx

from mtplx.bench.dry_run.stand_ins import call_kernel
from mtplx.bench.dry_run.weights import replace_with_placeholders
from mtplx.kernels.device import Device
from mtplx.kernels.interface import ArrayFunction, arrays_in
from mtplx.kernels.metal.registry import MetalKernels
from mtplx.kernels.platform import Platform, metal_platform
from mtplx.kernels.validator import KernelValidator


class DryDevice(Device):
    """Dispatches, waits and reads are inherited. The recorder catches them inside MLX's own
    functions, and so it also sees any that bypass the device."""

    def __init__(self) -> None:
        super().__init__(is_asynchronous=True)
        self.weights: list[mx.array] = []

    def materialize(self, module: Any) -> None:
        arrays = arrays_in(module.state)
        replace_with_placeholders(arrays)
        self.weights += arrays


class TrustingValidator(KernelValidator):
    """Takes every kernel to be right, since none can be run."""

    def run(
        self,
        name: str,
        case: Hashable,
        kernel: ArrayFunction,
        reference: ArrayFunction,
        *arguments: Any,
    ) -> list[mx.array]:
        if not self.is_on(name):
            return reference(*arguments)
        return call_kernel(kernel, *arguments)

    def run_trace(
        self, trace: Callable[..., Any], function: Callable[..., Any], *arguments: Any
    ) -> Any:
        return trace(*arguments)


def dry_platform(device: DryDevice) -> Platform:
    return metal_platform(device, MetalKernels(TrustingValidator()))
