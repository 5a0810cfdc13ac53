"""Qwen's gated delta layer in C++, and the stack that runs such layers between attention layers."""

from collections.abc import Sequence
from itertools import accumulate, islice
from types import ModuleType
from typing import Any

import mlx.core as mx
import numpy as np

from mtplx.kernels.cpu.encoder import LANES
from mtplx.kernels.cpu.experts import fuse_mixture, mlp_matrices, plain_matrices
from mtplx.kernels.cpu.modules import FusedLayer, FusedStack
from mtplx.kernels.interface import Cache, Layer, Span
from mtplx.kernels.recurrence import DeltaWeights, RecurrentState
from mtplx.kernels.recurrent_cache import RecurrentCache

RECURRENT_ARRAYS = 3  # of a sequence: its tails, its states and its pending rows


class FusedDeltaLayer:
    """A gated delta layer with its MLP as one primitive."""

    def __init__(self, library: ModuleType, kernel: Any, empty: RecurrentState) -> None:
        self.kernel, self.state_shapes = kernel, [array.shape for array in empty]
        self._alone = HybridStack(library, [self])

    def new_cache(self) -> Cache:
        return self._alone.new_caches()[0]

    def __call__(self, x: mx.array, spans: Sequence[Span], *side_inputs: mx.array) -> mx.array:
        return self._alone(x, [span.with_cache([span.cache]) for span in spans], ())[0]

    def fill(self, x: mx.array, spans: Sequence[Span]) -> None:
        self(x, spans)


def _fuse_mlp(library: ModuleType, mlp: Any, norm: Any) -> Any:
    if matrices := mlp_matrices(mlp):
        return library.dense_mlp(*matrices, norm.weight.tolist(), norm.eps)
    return fuse_mixture(library, mlp, norm)


def fuse_delta_layer(library: ModuleType, weights: DeltaWeights) -> FusedDeltaLayer | None:
    rule, (input_norm, output_norm, mlp_norm) = weights.rule, weights.norms
    matrices = plain_matrices([*weights.projections, weights.output])
    mlp = _fuse_mlp(library, weights.mlp, mlp_norm)
    if not (matrices and mlp) or rule.value_dim % LANES:
        return None
    *projections, output = matrices
    ends = list(accumulate(matrix.outputs for matrix in projections[:-1]))
    columns = [part.tolist() for part in np.split(np.argsort(weights.sources()), ends)]
    gains, taps = (input_norm.weight, output_norm.weight), rule.conv_weight.squeeze(-1).T
    kernel = library.delta_layer(
        projections,
        columns,
        output,
        mlp,
        [*gains, taps, rule.log_rate, rule.a_bias],
        rule.key_heads,
        rule.key_dim,
        input_norm.eps,
    )
    return FusedDeltaLayer(library, kernel, rule.empty_state(mx.float32))


class StackedDeltaCache(RecurrentCache):
    """The states of all of a stack's gated delta layers, along a first axis.

    A pending row holds the layers' inputs side by side.
    """

    def __init__(
        self, library: ModuleType, kernels: Sequence[Any], shapes: Sequence[tuple[int, ...]]
    ) -> None:
        super().__init__()
        self._library, self._kernels, self._shapes = library, kernels, shapes

    def empty_state(self, dtype: mx.Dtype) -> RecurrentState:
        return RecurrentState(*(mx.zeros((len(self._kernels), *shape)) for shape in self._shapes))

    def state_after(self, state: RecurrentState, inputs: mx.array) -> RecurrentState:
        return RecurrentState(*self._library.replay_layers(self._kernels, *state, inputs))

    def kernel_inputs(self) -> list[mx.array]:
        """The kernel reads only `pending_rows` of the last array, so that is not cut or copied."""
        tails, states = self._state or self.empty_state(mx.float32)
        return [tails, states, tails if self._pending_replay is None else self._pending_replay]


class HybridStack:
    """Fused layers of both kinds as one primitive.

    A sequence has a `StackedDeltaCache`, and then a KV cache if there are attention layers.
    """

    @staticmethod
    def covers(layers: Sequence[Layer]) -> bool:
        return {type(layer) for layer in layers} - {FusedLayer} == {FusedDeltaLayer}

    def __init__(self, library: ModuleType, layers: Sequence[Layer]) -> None:
        recurrent = [layer for layer in layers if isinstance(layer, FusedDeltaLayer)]
        attention = [layer for layer in layers if isinstance(layer, FusedLayer)]
        self._library, self._state_shapes = library, recurrent[0].state_shapes
        self._recurrent = [layer.kernel for layer in recurrent]
        self._attention = FusedStack(library, attention) if attention else None
        self._kernel = library.hybrid_stack(
            self._recurrent,
            [layer.kernel for layer in attention],
            [isinstance(layer, FusedDeltaLayer) for layer in layers],
        )

    def new_caches(self) -> list[Cache]:
        recurrent = StackedDeltaCache(self._library, self._recurrent, self._state_shapes)
        return [recurrent, *(self._attention.new_caches() if self._attention else ())]

    def __call__(
        self, x: mx.array, spans: Sequence[Span], aux_layers: Sequence[int], *side_inputs: mx.array
    ) -> list[mx.array]:
        progress, states, sequences, last_writes = [], [], [], []
        for span in spans:
            recurrent = span.cache[0]
            progress.append((span.rows, recurrent.pending_rows, recurrent.advances(span.rows)))
            states += recurrent.kernel_inputs()
            if self._attention:
                sequences.append(self._attention.place(span, span.cache[1]))
                last_writes.append(span.cache[1].last_write)
        outputs = iter(self._kernel(x, progress, states, sequences, last_writes, aux_layers))
        hidden = list(islice(outputs, 1 + len(aux_layers)))
        for span in spans:
            tails, states, pending = islice(outputs, RECURRENT_ARRAYS)
            span.cache[0].write(RecurrentState(tails, states), pending if len(pending) else None)
        for span in spans if self._attention else ():
            span.cache[1].last_write = next(outputs)
        return hidden
