"""What a round costs, by its rows, draft steps and context. The policy and the tuner share it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from mtplx.settings.profiles import Profile, StoredCosts

# Before tuning, as shares of a one-row pass: each further row, what each row past the knee costs
# on top of that, and a draft step. Older profiles store their costs in this form too.
DEFAULT_SHARES = (0.12, 0.10, 0.10)
KNEE = 4  # rows; about here a pass stops being bound by memory and starts being bound by arithmetic
MIN_SHARE = 0.005
MAX_TABLE_ROWS = 33  # costs are looked up to here, and extrapolated beyond
CONTEXT_BUCKET = 512  # tokens; contexts within one bucket cost the same

# Live corrections change the cost of a row in each of these ranges of row counts.
_ROW_RANGES = tuple(pairwise((1, 2, 3, 4, 6, 9, math.inf)))
_CONTEXT_UNIT = 8192
_UPDATE_EVERY = 8  # rounds; after a pass on the CPU, none of this code is left in its caches
_NOISE = 0.12  # of one round's time, in log space


@dataclass(frozen=True)
class CostTable:
    """Times that were measured at one context length, in any one unit."""

    context: int
    by_rows: Mapping[int, float]  # a verify pass, by its rows; it has 1 and at least one more
    draft_step: float

    @classmethod
    def from_shares(cls, shares: Sequence[float]) -> "CostTable":
        row, past_knee, draft_step = shares
        counts = (1, KNEE, MAX_TABLE_ROWS)
        by_rows = {n: 1 + row * (n - 1) + past_knee * max(0, n - KNEE) for n in counts}
        return cls(0, by_rows, draft_step)

    def to_shares(self) -> list[float]:
        """The nearest that the three numbers of `from_shares` come to this table."""
        passes, last = self.passes(), max(KNEE + 1, *self.by_rows)
        row = (passes[KNEE] - passes[1]) / (KNEE - 1)
        row_past_knee = (passes[last] - passes[KNEE]) / (last - KNEE)
        costs = row, row_past_knee - row, self.draft_step
        return [round(max(MIN_SHARE, float(cost / passes[1])), 4) for cost in costs]

    @classmethod
    def from_stored(cls, stored: StoredCosts) -> "CostTable":
        by_rows = dict(zip(stored.rows, stored.pass_ms, strict=True))
        return cls(stored.context, by_rows, stored.draft_step_ms)

    def to_stored(self) -> StoredCosts:
        """For a table in seconds."""
        rows = tuple(sorted(self.by_rows))
        return StoredCosts(
            context=self.context,
            rows=rows,
            pass_ms=tuple(round(1000 * self.by_rows[count], 4) for count in rows),
            draft_step_ms=round(1000 * self.draft_step, 4),
        )

    def passes(self) -> Any:
        """The time of a pass of 0 to MAX_TABLE_ROWS rows. Between measurements it is linear, and
        after the last it grows as it did on average over the last half of the rows."""
        counts = sorted(self.by_rows)
        times = [self.by_rows[count] for count in counts]
        last, middle = counts[-1], (counts[-1] + 1) / 2
        slope = max(0.0, (times[-1] - np.interp(middle, counts, times)) / (last - middle))
        rows = np.arange(MAX_TABLE_ROWS + 1)
        return np.interp(rows, counts, times) + slope * np.maximum(0, rows - last)


class CostModel:
    """Measured tables of any shape, plus corrections that are learnt from the rounds that run.

    Costs are in units of a one-row pass at the shortest measured context. A Kalman filter tracks
    the machine's speed, which drifts, apart from the corrections, which barely do.
    """

    def __init__(self, tables: Sequence[CostTable] = ()) -> None:
        """Without tables it starts from DEFAULT_SHARES, and trusts them less."""
        self._covariance = _initial_covariance(is_measured=bool(tables))
        tables = sorted(tables or [CostTable.from_shares(DEFAULT_SHARES)], key=lambda t: t.context)
        unit = tables[0].by_rows[1]
        self._contexts = [table.context for table in tables]
        # For each context, the cost of 0 to MAX_TABLE_ROWS rows, and last that of a draft step.
        self._measured = np.array([[*t.passes(), t.draft_step] for t in tables]) / unit
        self._corrections = np.zeros(len(_terms(1, 0, 0)))
        self._lowest_corrections = self._find_lowest_corrections()
        self._log_seconds: float | None = None  # of the unit of cost
        self._unread: list[tuple[float, float, int, float]] = []
        self._by_bucket: dict[int, list[float]] = {}

    @classmethod
    def from_profile(cls, profile: Profile | None) -> "CostModel":
        if profile and profile.cost_tables:
            return cls([CostTable.from_stored(stored) for stored in profile.cost_tables])
        if profile and profile.cost_shares:
            return cls([CostTable.from_shares(profile.cost_shares)])
        return cls()

    def of(self, rows: float, steps: float = 0, context: int = 0) -> float:
        """The cost of a round with this many rows in its verify pass, after `steps` draft steps."""
        costs = self._by_bucket.get(context // CONTEXT_BUCKET) or self._tabulate(context)
        below = min(int(rows), MAX_TABLE_ROWS - 1)
        return costs[below] + (rows - below) * (costs[below + 1] - costs[below]) + steps * costs[-1]

    def of_seconds(self, seconds: float) -> float | None:
        """A measured time as a cost, or None until the machine's speed is known."""
        return None if self._log_seconds is None else seconds / math.exp(self._log_seconds)

    def _tabulate(self, context: int) -> list[float]:
        bucket = context // CONTEXT_BUCKET
        context = bucket * CONTEXT_BUCKET
        terms = _TABLE_TERMS.copy()
        terms[:, -1] *= context / _CONTEXT_UNIT
        costs = self._measured_at(context) + terms @ self._corrections
        self._by_bucket[bucket] = table = list(map(float, costs))
        return table

    def _measured_at(self, context: int) -> Any:
        """Linear between the measured contexts, and beyond the longest."""
        if len(self._contexts) == 1 or context <= self._contexts[0]:
            return self._measured[0]
        upper = min(int(np.searchsorted(self._contexts, context)), len(self._contexts) - 1)
        start, stop = self._contexts[upper - 1 : upper + 1]
        growth = self._measured[upper] - self._measured[upper - 1]
        if context > stop:  # noise must not make a long context look cheap
            return self._measured[upper] + np.maximum(0, growth) * (context - stop) / (stop - start)
        return self._measured[upper - 1] + growth * (context - start) / (stop - start)

    def _find_lowest_corrections(self) -> Any:
        """Corrections may not make a row or a step free."""
        costs = self._measured[0]
        ranges = [(low, int(min(high, MAX_TABLE_ROWS))) for low, high in _ROW_RANGES]
        rows = [(costs[high] - costs[int(low)]) / (high - low) for low, high in ranges]
        return np.minimum(0, [*(MIN_SHARE - np.array([*rows, costs[-1]])), 0])

    def observe(self, rows: float, steps: float, context: int, seconds: float) -> None:
        self._unread.append((rows, steps, context, seconds))
        if len(self._unread) < _UPDATE_EVERY:
            return
        # All are compared with the same table, so each update allows for those before it.
        start = self._corrections.copy()
        for rows, steps, context, seconds in self._unread:
            terms = np.array(_terms(rows, steps, context))
            cost = self.of(rows, steps, context) + float(terms @ (self._corrections - start))
            self._update(terms, cost, seconds)
        self._unread.clear()
        self._by_bucket.clear()

    def _update(self, terms: Any, cost: float, seconds: float) -> None:
        measured = math.log(max(seconds, 1e-9) / cost)
        if self._log_seconds is None:
            self._log_seconds = measured
        gradient = np.concatenate([[1], terms / cost])
        self._covariance += _DRIFT
        gain = self._covariance @ gradient
        variance = float(gradient @ gain) + _NOISE**2
        # A round that another process interrupted says little, so large errors are clipped.
        bound = 2 * math.sqrt(variance)
        error = min(bound, max(-bound, measured - self._log_seconds))
        change = gain * (error / variance)
        self._covariance -= np.outer(gain, gain / variance)
        self._log_seconds += float(change[0])
        self._corrections = np.maximum(self._lowest_corrections, self._corrections + change[1:])


def _terms(rows: float, steps: float, context: int) -> list[float]:
    """What each correction is multiplied by: the rows in each range, the draft steps, and the
    rows after the first times the context, since each row reads the KV cache."""
    in_ranges = [min(max(rows, low), high) - low for low, high in _ROW_RANGES]
    return [*in_ranges, steps, max(0, rows - 1) * context / _CONTEXT_UNIT]


def _covariance(speed: float, all_rows: float, past_knee: float, each: float, step: float) -> Any:
    """From standard deviations. Rows mostly cost alike, but each range may differ by `each`."""
    ranges = len(_ROW_RANGES)
    is_past_knee = np.array([low >= KNEE for low, _ in _ROW_RANGES])
    covariance = np.diag([speed, *[each] * ranges, step, each]) ** 2
    rows = slice(1, 1 + ranges)
    covariance[rows, rows] += all_rows**2 + past_knee**2 * np.outer(is_past_knee, is_past_knee)
    return covariance


def _initial_covariance(is_measured: bool) -> Any:
    if is_measured:
        return _covariance(speed=0.3, all_rows=0.03, past_knee=0.03, each=0.02, step=0.03)
    return _covariance(speed=0.3, all_rows=0.25, past_knee=0.1, each=0.06, step=0.1)


_DRIFT = _covariance(speed=0.03, all_rows=0.002, past_knee=0.002, each=0.001, step=0.002)
# The terms of each entry of a table, at a context of one unit.
_TABLE_TERMS = np.array(
    [*(_terms(rows, 0, _CONTEXT_UNIT) for rows in range(MAX_TABLE_ROWS + 1)), _terms(1, 1, 0)]
)
