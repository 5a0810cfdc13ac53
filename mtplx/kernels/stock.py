"""The backend of stock MLX operations. Macs run on it, and others improve on parts of it."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models.switch_layers import SwitchLinear

from mtplx.kernels import copies, sampling
from mtplx.kernels.interface import Layer, Projection, Stack
from mtplx.kernels.recurrence import DeltaInputs, RecurrentState
from mtplx.kernels.training import Training
from mtplx.kernels.validator import KernelValidator


def group_size_for(weight: mx.array) -> int | None:
    """The quantization group that suits a matrix, if any does."""
    return next((size for size in (64, 32) if weight.shape[-1] % size == 0), None)


def bits_for(path: str, bits: int) -> int:
    """Expert routers are small and sensitive, so they never go below 8 bits."""
    return 8 if path.endswith(("mlp.gate", "shared_expert_gate", "router.proj")) else bits


class StockBackend:
    exact = False  # whether a row's logits are the same, bit for bit, in a pass of any size
    kernels: tuple[str, ...] = ()  # those that must pass the gate, and that the tuner races

    def __init__(self) -> None:
        self.on_gpu = mx.default_device() == mx.gpu
        self.name = "metal" if self.on_gpu and mx.metal.is_available() else "mlx"
        self.description = self.name  # all that decides its speed
        self.gate = KernelValidator()

    def prepare(self, module: Any, bits: int | None, revision: str = "") -> None:
        """Read a module's weights into memory, quantizing those that are still floats. With a
        `revision` to know them by, a backend may keep its own form of them on disk."""

        def choose(path: str, child: Any) -> bool | dict[str, Any]:
            size = hasattr(child, "to_quantized") and group_size_for(child.weight)
            return {"group_size": size, "bits": bits_for(path, bits)} if bits and size else False

        nn.quantize(module, class_predicate=choose)
        if not self.on_gpu and any(type(child) is SwitchLinear for child in module.modules()):
            module.set_dtype(mx.float32)  # the only type that MLX's CPU has expert matmuls for
        # One at a time, so that the float weights are never all in memory together.
        # Private arrays too: one left lazy could be used only on this thread.
        for _, array in tree_flatten(module.state):
            mx.eval(array)
        mx.clear_cache()

    def choose_kernels(self, slower: Sequence[str] | None, pin: bool | None) -> None:
        """`slower` are those that lost when tuning raced them, if it has."""

    def evaluate(self, arrays: list[mx.array], brief: bool = False) -> None:
        """`mx.eval`, for the waits within a round. A draft's is `brief`."""
        mx.eval(arrays)

    def memory_in_use(self) -> int:
        return mx.get_active_memory()

    def release_memory(self) -> None:
        mx.clear_cache()

    def fuse(self, block: Any) -> Layer | None:
        """A faster equivalent of one of mlx-lm's attention blocks, where there is one."""
        return None

    def fuse_stack(self, layers: Sequence[Layer]) -> Stack | None:
        """A faster way than one layer after another, where there is one."""
        return None

    def slice_lm_head(self, output: Any, ids: mx.array) -> Projection:
        """An output layer (or a tied embedding) that scores only the given tokens."""
        parts = [output[name][ids] for name in ("weight", "scales", "biases") if name in output]
        if "scales" not in output:
            return lambda x: x @ parts[0].T
        layout = {"group_size": output.group_size, "bits": output.bits, "mode": output.mode}
        return lambda x: mx.quantized_matmul(x, *parts, **layout)

    def output_rows(self, output: Any, ids: mx.array) -> mx.array:
        """Those tokens' rows of an output layer, in float32."""
        rows: mx.array = output.weight[ids]
        if "scales" in output:
            parts = [output[name][ids] for name in ("scales", "biases") if name in output]
            layout = {"group_size": output.group_size, "bits": output.bits, "mode": output.mode}
            rows = mx.dequantize(rows, *parts, **layout)
        return rows.astype(mx.float32)

    def training(self) -> Training:
        return Training()

    def compiled(self, function: Callable[..., list[mx.array]]) -> Callable[..., list[mx.array]]:
        """For a function of arrays whose shapes do not grow with the context."""
        return function

    def head_input(
        self, tokens: mx.array, states: mx.array, embedding: Any, token_norm: Any, state_norm: Any
    ) -> mx.array:
        return mx.concatenate([token_norm(embedding(tokens)), state_norm(states)], axis=-1)

    def replays(self, net: Any, rows: int) -> bool:
        """Whether `replay` takes a pass of this many rows through this gated-delta layer."""
        return False

    def replay(
        self,
        net: Any,
        memory: RecurrentState,
        old: DeltaInputs,
        kept: int,
        fresh: DeltaInputs,
        settle: bool,
    ) -> tuple[mx.array, RecurrentState]:
        raise NotImplementedError

    def favour_copies(
        self, logits: mx.array, ids: mx.array, context: mx.array, bonuses: mx.array, vocabulary: int
    ) -> mx.array:
        return copies.favour_copies(logits, ids, context, bonuses, vocabulary)

    def sample(
        self,
        logits: mx.array,
        params: Sequence[sampling.SamplingParams],
        ids: mx.array | None = None,
    ) -> tuple[mx.array, mx.array]:
        return sampling.sample(logits, params, ids)

    def distribution(self, logits: mx.array, params: Sequence[sampling.SamplingParams]) -> mx.array:
        return sampling.distribution(logits, params)
