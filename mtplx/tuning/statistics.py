"""Speeds and their ratios from paired samples, with 95% bootstrap intervals.

In a paired sample, each of several settings generates the same stretch of text.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

RESAMPLES = 400
MIN_SAMPLES = 6  # a bootstrap over fewer gives intervals that are far too narrow
MIN_CLEAR_GAIN = 1.02
BUSY_SLOWDOWN = 1.3  # plain decoding that is this much slower than usual shows other work

Key = TypeVar("Key", bound=Hashable)
Timings = Mapping[Key, tuple[int, float]]  # one paired sample: each setting's tokens and seconds


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def times(self, factor: float) -> "Estimate":
        return Estimate(self.value * factor, self.low * factor, self.high * factor)

    @property
    def is_clear_gain(self) -> bool:
        """For a speedup: it is large enough to matter, and noise does not explain it."""
        return self.value >= MIN_CLEAR_GAIN and self.low > 1


def _bootstrap(
    samples: Sequence[Timings[Key]], keys: list[Key], statistic: Callable[..., Any]
) -> Estimate:
    """`statistic` takes the speed of each key. Only samples that have all the keys count."""
    complete = [sample for sample in samples if all(key in sample for key in keys)]
    table = np.array([[sample[key] for key in keys] for sample in complete], float)
    if not complete or not table.sum(axis=0).all():
        return Estimate(0.0, 0.0, 0.0)
    count = len(complete)
    resampled = np.random.default_rng(0).multinomial(count, [1 / count] * count, RESAMPLES)
    weights = np.vstack([np.ones(count), resampled])  # the first row is the data as measured
    tokens, seconds = np.einsum("rs,skv->vkr", weights, table) + 1e-12  # [keys, 1 + RESAMPLES]
    values = statistic(*(tokens / seconds))
    low, high = np.percentile(values[1:], [2.5, 97.5])
    return Estimate(float(values[0]), float(low), float(high))


def speed(samples: Sequence[Timings[Key]], key: Key) -> Estimate:
    """Tokens a second."""
    return _bootstrap(samples, [key], lambda own: own)


def speedup(samples: Sequence[Timings[Key]], key: Key, over: Key) -> Estimate:
    """The ratio of two speeds, over the samples that have both."""
    return _bootstrap(samples, [key, over], lambda own, other: own / other)


def is_clearly_faster(samples: Sequence[Timings[Key]], key: Key, over: Key) -> bool:
    shared = [sample for sample in samples if key in sample and over in sample]
    return len(shared) >= MIN_SAMPLES and speedup(shared, key, over).is_clear_gain


def median(values: Sequence[float]) -> Estimate:
    resampled = np.random.default_rng(0).choice(values, (RESAMPLES, len(values)))
    low, high = np.percentile(np.median(resampled, axis=1), [2.5, 97.5])
    return Estimate(float(np.median(values)), float(low), float(high))


def _token_times(samples: Sequence[Timings[Key]], plain: Key) -> Any:
    """Plain decoding's seconds for a token in each sample, or NaN where it has no token."""
    timings = [sample.get(plain, (0, 0.0)) for sample in samples]
    return np.array([seconds / tokens if tokens else np.nan for tokens, seconds in timings])


def quiet_samples(samples: Sequence[Timings[Key]], plain: Key) -> list[Timings[Key]]:
    """The samples in which plain decoding ran at its usual speed, as it did in the next one.

    Pairing cancels other work only if that slows all settings alike, and losing a core does not.
    """
    times = _token_times(samples, plain)
    if np.isfinite(times).sum() < MIN_SAMPLES:
        return list(samples)
    is_busy = times > BUSY_SLOWDOWN * np.nanpercentile(times, 20)
    quiet = [sample for i, sample in enumerate(samples) if not is_busy[i : i + 2].any()]
    return quiet if len(quiet) >= MIN_SAMPLES else list(samples)


def drift(samples: Sequence[Timings[Key]], plain: Key) -> float:
    """How much slower plain decoding was, at its best, in the last third than in the first."""
    times = _token_times(samples, plain)
    times = times[np.isfinite(times)]
    third = len(times) // 3
    if third < MIN_SAMPLES:
        return 0.0
    return float(np.percentile(times[-third:], 25) / np.percentile(times[:third], 25) - 1)
