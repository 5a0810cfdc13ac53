"""The model whose words we keep: our layer loop over mlx-lm's modules."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from mtplx.kernels.interface import Cache, Layer, Span, Stack
from mtplx.models.layers.caches import ModelCache


class Segment(NamedTuple):
    """One sequence's share of a pass."""

    cache: ModelCache
    rows: int


class HiddenStates(NamedTuple):
    """What a pass leaves for the output layer and the drafters, a row for each token."""

    hidden: mx.array  # after the final norm
    taps: Mapping[int, mx.array]  # the outputs of the layers that were asked for

    def rows(self, start: int, stop: int) -> "HiddenStates":
        if (start, stop) == (0, len(self.hidden)):
            return self
        return HiddenStates(
            self.hidden[start:stop], {i: x[start:stop] for i, x in self.taps.items()}
        )

    def tapped(self, layers: Sequence[int]) -> mx.array:
        return mx.concatenate([self.taps[index] for index in layers], axis=-1)


class SequentialStack:
    """The plain `Stack`."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self._layers = layers

    def new_caches(self) -> list[Cache]:
        return [layer.new_cache() for layer in self._layers]

    def __call__(self, x: mx.array, spans: Sequence[Span], taps: Sequence[int]) -> list[mx.array]:
        tapped = {}
        for index, layer in enumerate(self._layers):
            x = layer(x, [Span(caches[index], rows) for caches, rows in spans])
            if index in taps:
                tapped[index] = x
        return [x, *(tapped[index] for index in taps)]


class Target:
    def __init__(self, model: Any, layers: Sequence[Layer], stack: Stack | None = None) -> None:
        """`model` is mlx-lm's text model, and `layers` run its blocks."""
        self.model, self.layers = model, layers
        self._stack = stack or SequentialStack(layers)

    @functools.cached_property
    def output(self) -> Any:
        """The module that holds the output layer's weights."""
        return self.model.get("lm_head", self.model.model.embed_tokens)

    @property
    def dtype(self) -> mx.Dtype:
        dtype: mx.Dtype = self.model.model.norm.weight.dtype
        return dtype

    def new_cache(self) -> ModelCache:
        return ModelCache(self._stack.new_caches())

    def embed(self, tokens: mx.array) -> mx.array:
        embedded: mx.array = self.model.model.embed_tokens(tokens)
        return embedded

    def forward(
        self, tokens: mx.array, segments: Sequence[Segment], taps: Sequence[int] = ()
    ) -> HiddenStates:
        """One pass over all segments' tokens, which follow one another in `tokens`."""
        spans = [Span(cache.layers, rows) for cache, rows in segments]
        x, *tapped = self._stack(self.embed(tokens), spans, taps)
        return HiddenStates(self.model.model.norm(x), dict(zip(taps, tapped, strict=True)))

    def logits(self, hidden: mx.array) -> mx.array:
        logits: mx.array = getattr(self.output, "as_linear", self.output)(hidden)
        return logits
