"""Replace a loaded model's matrices, and whole layers where possible, with the C++ kernels."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import gemma3_text

from mtplx.kernels.cpu.encoder import LANES, CpuEncoderKernels
from mtplx.kernels.cpu.experts import fuse_mixture
from mtplx.kernels.cpu.hybrid import HybridStack, fuse_delta_layer
from mtplx.kernels.cpu.modules import FusedLayer, FusedStack, PackedMatrix, fuse_head_input
from mtplx.kernels.cpu.packing import pack_matrices
from mtplx.kernels.interface import (
    DecoderWeights,
    HeadInput,
    HeadInputWeights,
    Layer,
    Projection,
    Stack,
)
from mtplx.kernels.modules import Replaced, replace_modules
from mtplx.kernels.quantization import Quantization
from mtplx.kernels.recurrence import DeltaRule, DeltaWeights, RecurrentState
from mtplx.kernels.registry import KernelRegistry, gate_in


class CpuKernels(KernelRegistry):
    def __init__(self, library: ModuleType) -> None:
        super().__init__()
        self.library = library
        self.encoder = CpuEncoderKernels(library)

    def prepare(self, module: Any, quantization: Quantization | None, revision: str = "") -> None:
        module.set_dtype(mx.float32)
        pack_matrices(self.library, module, quantization, revision)
        replace_modules(module, self._with_faster_norm)
        super().prepare(module, quantization)

    def _with_faster_norm(self, stock: Any) -> Any:
        """MLX's own norm is many small operations on a CPU."""
        if type(stock) not in (nn.RMSNorm, gemma3_text.RMSNorm) or stock.weight.size % LANES:
            return stock
        if type(stock) is gemma3_text.RMSNorm:  # it stores its gain less one
            stock.weight += 1
        norm = self.library.norm
        return Replaced(stock, lambda module, x: norm(x, module.weight, module.eps), eps=stock.eps)

    def fuse_experts(self, mlp: Any, norm: Any) -> Any:
        return fuse_mixture(self.library, mlp, norm)

    def fuse_layer(self, weights: DecoderWeights) -> Layer | None:
        return FusedLayer(self.library, weights) if FusedLayer.covers(weights) else None

    def fuse_delta_layer(self, weights: DeltaWeights) -> Layer | None:
        return fuse_delta_layer(self.library, weights)

    def fuse_stack(self, layers: Sequence[Layer]) -> Stack | None:
        if HybridStack.covers(layers):
            return HybridStack(self.library, layers)
        fused = [layer for layer in layers if isinstance(layer, FusedLayer)]
        if len(fused) < len(layers) or len({layer.window for layer in fused}) > 1:
            return None
        return FusedStack(self.library, fused)

    def fuse_head_input(self, weights: HeadInputWeights) -> HeadInput | None:
        return fuse_head_input(self.library, weights)

    def slice_lm_head(self, output: Any, ids: mx.array) -> Projection:
        if not isinstance(output, PackedMatrix):
            return super().slice_lm_head(output, ids)
        projection: Projection = output.matrix.gather(ids.tolist()).multiply
        return projection

    def swiglu(self, gate: mx.array, x: mx.array) -> mx.array:
        product: mx.array = self.library.swiglu(gate, x)
        return product

    def scale(self, x: mx.array, factor: float) -> mx.array:
        scaled: mx.array = self.library.scale(x, factor)
        return scaled

    def soft_cap(self, x: mx.array, cap: float) -> mx.array:
        capped: mx.array = self.library.soft_cap(x, cap)
        return capped

    def gated_norm(
        self, x: mx.array, gates: mx.array, start: int, weight: mx.array, eps: float
    ) -> mx.array:
        if weight.size % LANES:
            return super().gated_norm(x, gates, start, weight, eps)
        return self.swiglu(gate_in(gates, start, x), self.library.norm(x, weight, eps))

    def delta_rule(
        self,
        rule: DeltaRule,
        state: RecurrentState,
        replay: mx.array | None,
        inputs: mx.array,
        advance: bool,
    ) -> tuple[mx.array, RecurrentState]:
        weights = rule.conv_weight.squeeze(-1).T, rule.log_rate, rule.a_bias
        rows = inputs[:0] if replay is None else replay, inputs
        output, *after = self.library.delta(*state, *rows, *weights, rule.key_heads, advance)
        return output, RecurrentState(*after)
