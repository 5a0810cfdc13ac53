"""The MTP head that Qwen, GLM, DeepSeek and our own forged heads all have."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from mtplx.kernels.interface import Cache, HeadInput, HeadInputWeights, Span
from mtplx.kernels.platform import Platform
from mtplx.kernels.quantization import Quantization
from mtplx.kernels.registry import KernelRegistry
from mtplx.models.heads.base import Head, HeadOutput, last_rows
from mtplx.models.heads.mtp_module import HeadModule
from mtplx.models.heads.mtp_recipe import HeadParts, HeadRecipe
from mtplx.models.layers.kv_cache import ChainedKVCache, KVCache
from mtplx.models.layers.model_cache import ModelCache
from mtplx.models.layers.stack import MAX_COMPILED_ROWS, build_stack
from mtplx.models.target import HiddenStates


class MtpHead(Head):
    """A projection of the token and the hidden state before it, then one decoder layer."""

    module: HeadModule

    def __init__(
        self,
        recipe: HeadRecipe,
        platform: Platform,
        quantization: Quantization | None,
        parts: HeadParts | None = None,
    ) -> None:
        """`parts` are used in place of those in the head's files."""
        target, kernels = recipe.target, platform.kernels
        parts = parts or recipe.read()
        recipe.check_extras(parts)
        self.recipe, self._platform, self.output = recipe, platform, target.output
        self.module, self.vocabulary, self.copy_bonuses = parts
        self._aux_layers = recipe.aux_layers
        pre_norm = (len(target.layers) - 1,) if self.module.wiring.reads_pre_norm else ()
        self.hidden_layers = pre_norm + self._aux_layers
        kernels.prepare(self.module, quantization)
        self._layer = recipe.make_layer(self.module.layers[0], kernels)
        self._stack = build_stack([self._layer], platform)
        self._project_input = _input_function(self.module, target.embedding, kernels)
        self._compiled_input = kernels.compile(self._project_input)

    def new_cache(self, target_cache: ModelCache) -> Cache:
        cache = self._layer.new_cache()
        if isinstance(cache, KVCache) and self._platform.device.is_asynchronous:
            return ChainedKVCache()
        return cache

    def read(self, hidden: HiddenStates) -> mx.array:
        if not self._aux_layers:
            return super().read(hidden)
        return mx.concatenate([hidden.final, *(hidden.aux[i] for i in self._aux_layers)], axis=-1)

    def fill(self, tokens: mx.array, states: mx.array, spans: Sequence[Span]) -> None:
        self._layer.fill(self._project_input(tokens, states), spans)

    def step(self, tokens: mx.array, states: mx.array, spans: Sequence[Span]) -> HeadOutput:
        project: Callable[..., mx.array] = self._project_input
        if len(tokens) <= MAX_COMPILED_ROWS:
            project = self._compiled_input.for_shapes(states.shape)
        own = [span.with_cache([span.cache]) for span in spans]
        x = self._stack(project(tokens, states), own, ())[0]
        return self.module.finish(last_rows(x, spans))

    def features_of_every_row(self, tokens: mx.array, states: mx.array) -> mx.array:
        """The first draft step at each position of one sequence."""
        span = Span([self._layer.new_cache()], len(tokens), 0)
        x = self._stack(self._project_input(tokens, states), [span], ())[0]
        return self.module.finish(x).features


def _input_function(module: HeadModule, embedding: Any, kernels: KernelRegistry) -> HeadInput:
    """It is not a method, since a reference cycle would keep a replaced head in memory."""
    weights = HeadInputWeights(
        embedding, module.input_norms, module.fc, module.get("tap_fc"), module.wiring.hidden_first
    )
    return kernels.fuse_head_input(weights) or functools.partial(
        _project_input, module, embedding, kernels
    )


def _project_input(
    module: HeadModule, embedding: Any, kernels: KernelRegistry, tokens: mx.array, states: mx.array
) -> mx.array:
    """`states` has the auxiliary hidden states beside it only if it comes from the target."""
    norms = module.pre_fc_norm_embedding, module.pre_fc_norm_hidden
    parts = states.shape[1] // module.pre_fc_norm_hidden.weight.size
    states, *aux_states = mx.split(states, parts, axis=-1) if parts > 1 else [states]
    return module.project(kernels.head_input(tokens, states, embedding, *norms), aux_states)
