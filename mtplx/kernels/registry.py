"""Which kernel serves which shape. This base registry has only stock MLX operations."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import activations, gemma4_text
from mlx_lm.models.prism_hadamard_qwen35 import hadamard_rotate
from mlx_lm.models.switch_layers import SwitchLinear

from mtplx.kernels import attention, recurrence, streams
from mtplx.kernels.attention import AttentionInputs
from mtplx.kernels.encoder import EncoderKernels
from mtplx.kernels.interface import (
    DecoderWeights,
    HeadInput,
    HeadInputWeights,
    Layer,
    Projection,
    Stack,
)
from mtplx.kernels.quantization import Quantization, format_of, group_size_for
from mtplx.kernels.recurrence import DeltaRule, DeltaWeights, RecurrentState
from mtplx.kernels.selection import Selection
from mtplx.kernels.streams import StreamUpdate
from mtplx.kernels.validator import KernelValidator


class KernelRegistry:
    names: tuple[str, ...] = ()  # the kernels that check themselves, and that the tuner compares

    def __init__(self, validator: KernelValidator | None = None) -> None:
        self.validator = validator or KernelValidator()
        self.selection = Selection()
        self.encoder = EncoderKernels()  # for vision towers

    def select(self, selection: Selection) -> None:
        """Use these kernels from now on. A registry with nothing to choose ignores it."""

    @contextlib.contextmanager
    def restoring_selection(self) -> Iterator[None]:
        """Whatever is selected inside this block is undone at its end."""
        selection = self.selection
        try:
            yield
        finally:
            self.select(selection)

    def warn_of_unpinned_layers(self) -> None:
        """Say which linear layers a pinned selection cannot reach."""

    def prepare(self, module: Any, quantization: Quantization | None, revision: str = "") -> None:
        """Put a module's weights into the form that the kernels take, quantizing those that are
        floats. Given a `revision` to know them by, a registry may keep that form on disk."""

        def layout(path: str, child: Any) -> bool | dict[str, int]:
            size = group_size_for(child.weight) if hasattr(child, "to_quantized") else None
            if quantization and size and path not in quantization.floats:
                return {"group_size": size, "bits": quantization.bits_for(path)}
            return False

        nn.quantize(module, class_predicate=layout)
        has_float_experts = any(type(child) is SwitchLinear for child in module.modules())
        if has_float_experts and mx.default_device() == mx.cpu:
            module.set_dtype(mx.float32)  # the only type that MLX's CPU has expert matmuls for

    def register(self, module: Any) -> None:
        """Note a target model whose layers are final, so that `select` can reach them."""

    def fuse_experts(self, mlp: Any, norm: Any) -> Any:
        """A mixture of experts and the norm before it, for a fused layer to end in, or None."""
        return None

    def fuse_layer(self, weights: DecoderWeights) -> Layer | None:
        """A whole attention layer as one kernel, where there is one."""
        return None

    def fuse_delta_layer(self, weights: DeltaWeights) -> Layer | None:
        """A whole gated delta layer as one kernel, where there is one."""
        return None

    def fuse_stack(self, layers: Sequence[Layer]) -> Stack | None:
        """All layers as one kernel, where there is one."""
        return None

    def fuse_head_input(self, weights: HeadInputWeights) -> HeadInput | None:
        """An MTP head's embedding, input norms and projections as one kernel, if there is one."""
        return None

    @property
    def compiles(self) -> bool:
        """Whether `compile` does anything at present."""
        return False

    def compile(self, function: Callable[..., Any]) -> "Compiled":
        """For a pure function whose shapes do not grow with the context."""
        return Compiled(function)

    def slice_lm_head(self, output: Any, ids: mx.array) -> Projection:
        """An output layer (or a tied embedding) that scores only the given tokens."""
        parts = [output[name][ids] for name in ("weight", "scales", "biases") if name in output]
        if "scales" not in output:
            return lambda x: x @ parts[0].T
        layout = format_of(output)
        if "signs" in output:  # its weights are stored in a rotated basis
            rotation = output.block, output.signs
            return lambda x: mx.quantized_matmul(hadamard_rotate(x, *rotation), *parts, **layout)
        return lambda x: mx.quantized_matmul(x, *parts, **layout)

    def swiglu(self, gate: mx.array, x: mx.array) -> mx.array:
        product: mx.array = activations.swiglu(gate, x)
        return product

    def scale(self, x: mx.array, factor: float) -> mx.array:
        return x * factor

    def soft_cap(self, x: mx.array, cap: float) -> mx.array:
        """`cap` times the tanh of x over `cap`."""
        capped: mx.array = gemma4_text.logit_softcap(cap, x)
        return capped

    def add_and_norm(self, x: mx.array, update: mx.array, norm: Any) -> list[mx.array]:
        """The residual stream after an update, and its RMS norm."""
        x = x + update
        return [x, norm(x)]

    def add_and_norm_streams(
        self, x: mx.array, update: StreamUpdate | None, gain: mx.array, eps: float
    ) -> list[mx.array]:
        """See `streams.add_and_norm`."""
        return streams.add_and_norm(x, update, gain, eps)

    def gated_norm(
        self, x: mx.array, gates: mx.array, start: int, weight: mx.array, eps: float
    ) -> mx.array:
        """The RMS norm of x [rows, heads, head_dim], times the SiLU of its gate. The gate is in
        `gates` [rows, *] from column `start` on, so a joined projection need not be copied."""
        gate = gate_in(gates, start, x)
        product: mx.array = activations.precise_swiglu(x, gate, mx.fast.rms_norm(x, weight, eps))
        return product

    def head_input(
        self, tokens: mx.array, states: mx.array, embedding: Any, token_norm: Any, state_norm: Any
    ) -> mx.array:
        """An MTP head's input: the normed embedding beside the normed hidden state."""
        return mx.concatenate([token_norm(embedding(tokens)), state_norm(states)], axis=-1)

    def attend(self, inputs: AttentionInputs) -> mx.array:
        """Attention over a KV cache. The result has the shape of the queries."""
        return attention.stock(inputs)

    def delta_rule(
        self,
        rule: DeltaRule,
        state: RecurrentState,
        replay: mx.array | None,
        inputs: mx.array,
        advance: bool,
    ) -> tuple[mx.array, RecurrentState]:
        """See `recurrence.replay_and_run`."""
        return recurrence.replay_and_run(rule, state, replay, inputs, advance)


def gate_in(gates: mx.array, start: int, like: mx.array) -> mx.array:
    """The gate that `gated_norm` is given, in the shape of its input."""
    return gates[:, start : start + like.shape[1] * like.shape[2]].reshape(like.shape)


class Compiled:
    """A function of arrays that a registry may compile. This one is called as it is."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def for_shapes(self, key: Hashable) -> Callable[..., Any]:
        """What to call now. `key` stands for the shapes and types of the arguments."""
        return self.function
