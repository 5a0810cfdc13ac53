"""Sampling in plain MLX: Gumbel-max, with noise that depends on (seed, position, token) alone.

Users' seeded text rests on this hash. It must never change, here or in the kernels.
"""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

import mlx.core as mx

CONFIDENCE_CANDIDATES = 10
_MASK = 2**64 - 1


class SamplingParams(NamedTuple):
    """How to sample one row of logits."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    key: int


def noise_key(seed: int, position: int) -> int:
    """Fold a seed and a position into 64 bits, with SplitMix64's finalizer."""
    key = 0
    for part in (seed, position):
        key = (key + part + 0x9E3779B97F4A7C15) & _MASK
        key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 & _MASK
        key = (key ^ key >> 27) * 0x94D049BB133111EB & _MASK
        key ^= key >> 31
    return key


def _scramble(x: mx.array) -> mx.array:
    """MurmurHash3's 32-bit finalizer."""
    x = (x ^ x >> 16) * mx.array(0x85EBCA6B, mx.uint32)
    x = (x ^ x >> 13) * mx.array(0xC2B2AE35, mx.uint32)
    return x ^ x >> 16


def split_keys(keys: Sequence[int]) -> tuple[mx.array, mx.array]:
    """The low and the high words, each [keys, 1]."""
    return mx.array([[k & 0xFFFFFFFF] for k in keys], mx.uint32), mx.array(
        [[k >> 32] for k in keys], mx.uint32
    )


def uniform(low: mx.array, high: mx.array, ids: mx.array) -> mx.array:
    """Noise strictly between 0 and 1, as [keys, ids]."""
    bits = _scramble(_scramble(ids.astype(mx.uint32) ^ low) + high)
    return ((bits >> 9).astype(mx.float32) + 0.5) / 2**23


def gumbel(low: mx.array, high: mx.array, ids: mx.array) -> mx.array:
    return -mx.log(-mx.log(uniform(low, high, ids)))


def _filter(logits: mx.array, draw: SamplingParams) -> mx.array:
    """Tempered scores, -inf where a token is cut. Tokens that tie with a survivor survive."""
    scores = logits - logits.max(axis=-1, keepdims=True)
    if draw.temperature == 0:
        return mx.where(scores == 0, 0.0, -mx.inf)
    scores = scores / draw.temperature
    floor = mx.log(mx.array(draw.min_p, mx.float32))
    if 0 < draw.top_k < scores.shape[-1]:
        kth = mx.topk(scores, draw.top_k).min(axis=-1, keepdims=True)
        scores = mx.where(scores >= kth, scores, -mx.inf)
    if draw.top_p < 1:
        ranked = -mx.sort(-scores)
        mass_above = mx.cumsum(mx.softmax(ranked, axis=-1), axis=-1, inclusive=False)
        nucleus = mx.where(mass_above < draw.top_p, ranked, 0.0)
        floor = mx.maximum(floor, nucleus.min(axis=-1, keepdims=True))
    return mx.where(scores >= floor, scores, -mx.inf)


def _runs(
    logits: mx.array, params: Sequence[SamplingParams]
) -> list[tuple[mx.array, list[SamplingParams]]]:
    """Neighbouring rows that differ only in their noise, so that they share each operation."""
    runs, start = [], 0
    for _, group in groupby(params, key=lambda draw: draw._replace(key=0)):
        alike = list(group)
        runs.append((logits[start : start + len(alike)].astype(mx.float32), alike))
        start += len(alike)
    return runs


def sample(
    logits: mx.array,
    params: Sequence[SamplingParams],
    ids: mx.array | None = None,
    noise: Callable[..., mx.array] = gumbel,
) -> tuple[mx.array, mx.array]:
    """Each row's token and confidence. `ids` names the columns of a trimmed vocabulary."""
    columns = []
    for scores, alike in _runs(logits, params):
        if alike[0].temperature > 0:
            names = mx.arange(logits.shape[-1]) if ids is None else ids
            scores = _filter(scores, alike[0]) + noise(*split_keys([d.key for d in alike]), names)
        columns.append(scores.argmax(axis=-1))
    chosen = mx.concatenate(columns).astype(mx.int32)
    top = mx.topk(logits.astype(mx.float32), min(CONFIDENCE_CANDIDATES, logits.shape[-1]))
    return chosen if ids is None else ids[chosen], mx.softmax(top, axis=-1).max(axis=-1)


def distribution(logits: mx.array, params: Sequence[SamplingParams]) -> mx.array:
    """The probabilities that `sample` draws from, in the shape of `logits`."""
    filtered = [_filter(scores, alike[0]) for scores, alike in _runs(logits, params)]
    return mx.softmax(mx.concatenate(filtered), axis=-1)
