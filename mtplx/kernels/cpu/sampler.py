"""The sampler of the CPU kernels."""

from collections.abc import Sequence
from types import ModuleType

import mlx.core as mx

from mtplx.kernels.sampler import Sampler
from mtplx.kernels.sampling import SamplingParams


class CpuSampler(Sampler):
    def __init__(self, library: ModuleType) -> None:
        self._library = library

    def sample(
        self, logits: mx.array, params: Sequence[SamplingParams], ids: mx.array | None = None
    ) -> tuple[mx.array, mx.array]:
        tokens, confidences = self._library.sample(logits, params, ids)
        return tokens, confidences

    def distribution(self, logits: mx.array, params: Sequence[SamplingParams]) -> mx.array:
        probabilities: mx.array = self._library.distribution(logits, params)
        return probabilities

    def favour_copies(
        self, logits: mx.array, ids: mx.array, context: mx.array, bonuses: mx.array, vocabulary: int
    ) -> mx.array:
        favoured: mx.array = self._library.favour_copies(logits, ids, context, bonuses, vocabulary)
        return favoured
