"""Speeds and their ratios from paired turns, with 95% bootstrap intervals."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

RESAMPLES = 400
BUSY = 1.3  # times the usual time of a token
MIN_QUIET_SAMPLES = 6

Key = TypeVar("Key", bound=Hashable)
Timings = Mapping[Key, tuple[int, float]]  # tokens and seconds


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def _estimate(samples: Sequence[Timings[Key]], keys: list[Key], statistic: Any) -> Estimate:
    rows = [
        [sample[key] for key in keys] for sample in samples if all(key in sample for key in keys)
    ]
    table = np.array(rows, float)  # [laps, keys, 2]
    if not rows or not table.sum(axis=0).all():
        return Estimate(0.0, 0.0, 0.0)
    weights = np.random.default_rng(0).multinomial(
        len(rows), [1 / len(rows)] * len(rows), RESAMPLES
    )
    totals = np.einsum("rl,lkv->kvr", np.vstack([np.ones(len(rows)), weights]), table) + 1e-12
    values = statistic(*(totals[:, 0] / totals[:, 1]))
    low, high = np.percentile(values[1:], [2.5, 97.5])
    return Estimate(float(values[0]), float(low), float(high))


def speed(samples: Sequence[Timings[Key]], key: Key) -> Estimate:
    """Tokens a second."""
    return _estimate(samples, [key], lambda own: own)


def speedup(samples: Sequence[Timings[Key]], key: Key, over: Key) -> Estimate:
    """The ratio of two speeds, on the laps that both ran."""
    return _estimate(samples, [key, over], lambda own, other: own / other)


def median(values: Sequence[float]) -> Estimate:
    resampled = np.random.default_rng(0).choice(values, (RESAMPLES, len(values)))
    low, high = np.percentile(np.median(resampled, axis=1), [2.5, 97.5])
    return Estimate(float(np.median(values)), float(low), float(high))


def _token_times(samples: Sequence[Timings[Key]], plain: Key) -> Any:
    turns = [sample.get(plain, (0, 0.0)) for sample in samples]
    return np.array([seconds / tokens if tokens else np.nan for tokens, seconds in turns])


def quiet_samples(samples: Sequence[Timings[Key]], plain: Key) -> list[Timings[Key]]:
    """Laps with plain decoding at its usual speed at both ends.

    Pairing cancels a slow spell only if it slows all settings alike, and losing a core does not.
    """
    times = _token_times(samples, plain)
    if np.isfinite(times).sum() < MIN_QUIET_SAMPLES:
        return list(samples)
    busy = times > BUSY * np.nanpercentile(times, 20)
    quiet = [sample for i, sample in enumerate(samples) if not busy[i : i + 2].any()]
    return quiet if len(quiet) >= MIN_QUIET_SAMPLES else list(samples)


def drift(samples: Sequence[Timings[Key]], plain: Key) -> float:
    """How much slower plain decoding was, at its best, in the last third than in the first."""
    times = _token_times(samples, plain)
    times = times[np.isfinite(times)]
    if (third := len(times) // 3) < MIN_QUIET_SAMPLES:
        return 0.0
    return float(np.percentile(times[-third:], 25) / np.percentile(times[:third], 25) - 1)
