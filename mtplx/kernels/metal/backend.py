"""Stock MLX on Metal, with our kernels wherever the gate lets them in."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map

from mtplx.kernels import sampling
from mtplx.kernels.metal import delta, head_input, matmul, sample
from mtplx.kernels.recurrence import DeltaInputs, RecurrentState
from mtplx.kernels.stock import StockBackend
from mtplx.kernels.validator import Form, KernelValidator

MIN_VOCABULARY = 8  # MLX puts smaller arrays in an address space that the sampler cannot take
MAX_COMPILED_ROWS = 8


class GatedMatmul(nn.Module):
    """Stands in for a quantized linear layer or embedding, with the same tensors."""

    def __init__(self, stock: Any, gate: KernelValidator) -> None:
        super().__init__()
        for name, tensor in stock.parameters().items():
            self[name] = tensor
        self.bits, self.group_size, self.mode, self.gate = (
            stock.bits,
            stock.group_size,
            stock.mode,
            gate,
        )
        self.embeds = isinstance(stock, nn.QuantizedEmbedding)

    def __call__(self, x: mx.array) -> mx.array:
        if not self.embeds:
            return self.as_linear(x)
        return mx.dequantize(
            self.weight[x], self.scales[x], self.biases[x], self.group_size, self.bits
        )

    def as_linear(self, x: mx.array) -> mx.array:
        rows = x.size // x.shape[-1]
        if 0 < rows <= matmul.MAX_ROWS and x.dtype == self.scales.dtype:
            case = rows, self.weight.shape, self.bits, self.group_size, x.dtype
            flat = x if x.ndim == 2 else x.reshape(rows, -1)
            (y,) = self.gate.run("matmul", case, matmul.kernel, matmul.reference, flat, self)
            y = y if x.ndim == 2 else y.reshape(*x.shape[:-1], -1)
        else:
            (y,) = matmul.reference(x, self)
        return y + self.bias if "bias" in self else y


class MetalBackend(StockBackend):
    kernels = ("matmul", "head_input", "delta", "sample", "compile")

    def __init__(self) -> None:
        super().__init__()
        self.description = f"{self.name} with kernels"
        self._noise = self.compiled(lambda *arrays: [sampling.gumbel(*arrays)])

    def prepare(self, module: Any, bits: int | None, revision: str = "") -> None:
        def gated(leaf: Any) -> Any:
            quantized = type(leaf) in (nn.QuantizedLinear, nn.QuantizedEmbedding)
            return GatedMatmul(leaf, self.gate) if quantized and matmul.is_affine(leaf) else leaf

        super().prepare(module, bits)
        module.update_modules(tree_map(gated, module.leaf_modules(), is_leaf=nn.Module.is_module))

    def choose_kernels(self, slower: Sequence[str] | None, pin: bool | None) -> None:
        self.gate.unused |= set(slower or ())
        if pin:
            self.gate.unused.discard("matmul")
        elif pin is False and slower is None:
            self.gate.unused.add("matmul")

    def compiled(self, function: Form) -> Form:
        """The plain call comes first for each shape, so the gate never evaluates in a trace."""
        traces: dict[frozenset[str], Callable[..., Any]] = {}

        def call(*arrays: mx.array) -> list[mx.array]:
            if len(arrays[0]) > MAX_COMPILED_ROWS:
                return function(*arrays)
            off = frozenset({*self.gate.unused, *self.gate.failures})
            if off not in traces:  # a trace holds the kernels that were on when it was made
                traces[off] = mx.compile(lambda *inputs: function(*inputs))
            case = function, off, *((array.shape, array.dtype) for array in arrays)
            return self.gate.run("compile", case, traces[off], function, *arrays)

        return call

    def head_input(
        self, tokens: mx.array, states: mx.array, embedding: Any, token_norm: Any, state_norm: Any
    ) -> mx.array:
        arguments = tokens, states, embedding, token_norm, state_norm
        stock = super().head_input
        if not isinstance(embedding, GatedMatmul):
            return stock(*arguments)
        case = len(tokens) == 1, len(tokens) < 8, states.shape[1], states.dtype, embedding.bits
        return self.gate.run(
            "head_input", case, head_input.kernel, lambda *given: [stock(*given)], *arguments
        )[0]

    def replays(self, net: Any, rows: int) -> bool:
        return self.gate.is_on("delta") and rows <= delta.MAX_ROWS and delta.covers(net)

    def replay(
        self,
        net: Any,
        memory: RecurrentState,
        old: DeltaInputs,
        kept: int,
        fresh: DeltaInputs,
        settle: bool,
    ) -> tuple[mx.array, RecurrentState]:
        case = memory.state.shape, fresh.mixed.dtype, len(fresh.mixed) > 1, min(kept, 2), settle
        out, *after = self.gate.run(
            "delta", case, delta.kernel, delta.reference, net, memory, old, kept, fresh, settle
        )
        return out, RecurrentState(*after)

    def sample(
        self,
        logits: mx.array,
        params: Sequence[sampling.SamplingParams],
        ids: mx.array | None = None,
    ) -> tuple[mx.array, mx.array]:
        if logits.shape[1] < MIN_VOCABULARY or not self.gate.is_on("sample"):
            return sampling.sample(logits, params, ids, lambda *arrays: self._noise(*arrays)[0])
        d = params[0]
        switches = d.temperature > 0, d.top_k > 0, d.top_p < 1, d.min_p > 0, ids is None
        case = switches, min(len(logits), 3), logits.shape[1].bit_length(), logits.dtype
        tokens, confidence = self.gate.run(
            "sample", case, sample.kernel, sample.reference, logits, params, ids
        )
        return tokens, confidence
