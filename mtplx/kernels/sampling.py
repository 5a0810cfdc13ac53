"""Sampling in plain MLX: Gumbel-max, with noise that depends on (seed, position, token) alone.

The text that a seed gives depends on this hash, so it must never change, here or in the kernels.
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
    key: int  # from `noise_key`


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
    low = mx.array([[key & 0xFFFFFFFF] for key in keys], mx.uint32)
    high = mx.array([[key >> 32] for key in keys], mx.uint32)
    return low, high


def uniform(low: mx.array, high: mx.array, ids: mx.array) -> mx.array:
    """Noise strictly between 0 and 1, as [keys, ids]."""
    bits = _scramble(_scramble(ids.astype(mx.uint32) ^ low) + high)
    return ((bits >> 9).astype(mx.float32) + 0.5) / 2**23


def gumbel(low: mx.array, high: mx.array, ids: mx.array) -> mx.array:
    return -mx.log(-mx.log(uniform(low, high, ids)))


def _filter(logits: mx.array, params: SamplingParams) -> mx.array:
    """Apply temperature, top-k, top-p and min-p, giving -inf to each token that they exclude.

    A token that ties with a kept token is kept too.
    """
    scores = logits - logits.max(axis=-1, keepdims=True)
    if params.temperature == 0:
        return mx.where(scores == 0, 0.0, -mx.inf)
    scores = scores / params.temperature
    threshold = mx.log(mx.array(params.min_p, mx.float32))
    if 0 < params.top_k < scores.shape[-1]:
        kth = mx.topk(scores, params.top_k).min(axis=-1, keepdims=True)
        scores = mx.where(scores >= kth, scores, -mx.inf)
    if params.top_p < 1:
        ranked = -mx.sort(-scores)
        mass_above = mx.cumsum(mx.softmax(ranked, axis=-1), axis=-1, inclusive=False)
        nucleus = mx.where(mass_above < params.top_p, ranked, 0.0)
        threshold = mx.maximum(threshold, nucleus.min(axis=-1, keepdims=True))
    return mx.where(scores >= threshold, scores, -mx.inf)


def _group_rows(
    logits: mx.array, params: Sequence[SamplingParams]
) -> list[tuple[mx.array, list[SamplingParams]]]:
    """Group consecutive rows that differ only in their noise key, to sample them together."""
    groups, start = [], 0
    for _, group in groupby(params, key=lambda row: row._replace(key=0)):
        group_params = list(group)
        groups.append((logits[start : start + len(group_params)].astype(mx.float32), group_params))
        start += len(group_params)
    return groups


def sample(
    logits: mx.array,
    params: Sequence[SamplingParams],
    ids: mx.array | None = None,
    noise: Callable[..., mx.array] = gumbel,
) -> tuple[mx.array, mx.array]:
    """Sample a token from each row, and return the tokens and the rows' confidences.

    Confidence is the top probability among the CONFIDENCE_CANDIDATES highest logits. If the logits
    cover only part of the vocabulary, `ids` gives each column's token.
    """
    columns = []
    for scores, group_params in _group_rows(logits, params):
        if group_params[0].temperature > 0:
            token_ids = mx.arange(logits.shape[-1]) if ids is None else ids
            low, high = split_keys([row.key for row in group_params])
            scores = _filter(scores, group_params[0]) + noise(low, high, token_ids)
        columns.append(scores.argmax(axis=-1))
    chosen = mx.concatenate(columns).astype(mx.int32)
    top = mx.topk(logits.astype(mx.float32), min(CONFIDENCE_CANDIDATES, logits.shape[-1]))
    return chosen if ids is None else ids[chosen], mx.softmax(top, axis=-1).max(axis=-1)


def distribution(logits: mx.array, params: Sequence[SamplingParams]) -> mx.array:
    """The probabilities that `sample` draws from, in the shape of `logits`."""
    filtered = [
        _filter(scores, group_params[0]) for scores, group_params in _group_rows(logits, params)
    ]
    return mx.softmax(mx.concatenate(filtered), axis=-1)
