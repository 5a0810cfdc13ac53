"""Logits to tokens."""

from collections.abc import Sequence

import mlx.core as mx

from mtplx.kernels import copies, sampling
from mtplx.kernels.sampling import SamplingParams


class Sampler:
    """The reference, on stock MLX. The Metal and CPU samplers give the same tokens."""

    def sample(
        self, logits: mx.array, params: Sequence[SamplingParams], ids: mx.array | None = None
    ) -> tuple[mx.array, mx.array]:
        """Each row's token and confidence. `ids` gives the token of each column, where the logits
        cover only part of the vocabulary."""
        return sampling.sample(logits, params, ids)

    def distribution(self, logits: mx.array, params: Sequence[SamplingParams]) -> mx.array:
        """The probabilities that `sample` draws from, in the shape of `logits`."""
        return sampling.distribution(logits, params)

    def favour_copies(
        self, logits: mx.array, ids: mx.array, context: mx.array, bonuses: mx.array, vocabulary: int
    ) -> mx.array:
        """Raise the draft logits of tokens that continue a repeat of the context."""
        return copies.favour_copies(logits, ids, context, bonuses, vocabulary)
