"""The sampler on Metal: tokens and confidences in one launch."""

from collections.abc import Sequence

import mlx.core as mx

from mtplx.kernels import sampling
from mtplx.kernels.metal import sample
from mtplx.kernels.registry import KernelRegistry
from mtplx.kernels.sampler import Sampler
from mtplx.kernels.sampling import SamplingParams

MIN_VOCABULARY = 8  # MLX puts smaller arrays in an address space that the kernel cannot take


class MetalSampler(Sampler):
    def __init__(self, kernels: KernelRegistry) -> None:
        self._validator = kernels.validator
        self._noise = kernels.compile(sampling.gumbel)

    def sample(
        self, logits: mx.array, params: Sequence[SamplingParams], ids: mx.array | None = None
    ) -> tuple[mx.array, mx.array]:
        rows, size = logits.shape
        if size < MIN_VOCABULARY or not self._validator.is_on("sample"):
            return sampling.sample(logits, params, ids, self._compiled_noise)
        first = params[0]
        switches = first.temperature > 0, first.top_k > 0, first.top_p < 1, first.min_p > 0
        case = switches, ids is None, min(rows, 3), size.bit_length(), logits.dtype
        tokens, confidences = self._validator.run(
            "sample", case, sample.kernel, sample.reference, logits, params, ids
        )
        return tokens, confidences

    def _compiled_noise(self, low: mx.array, high: mx.array, ids: mx.array) -> mx.array:
        noise: mx.array = self._noise.for_shapes((len(low), len(ids), ids.dtype))(low, high, ids)
        return noise
