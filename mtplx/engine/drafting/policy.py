"""How far to draft, from costs and acceptance as plain numbers.

A draft is worth verifying when its chance of being accepted, times the time that a token takes at
present, exceeds the time of one more row. Prices here are in tokens for that reason.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from mtplx.engine.drafting.cost_model import KNEE, CostModel
from mtplx.types import MAX_DRAFTS, Speculation

BINS = 10
TRIAL_ROUNDS = 16  # before a head can be found not to pay
PROBE_GAIN = 0.6  # tokens that another source must promise to take a probe's round
PROBE_GAPS = (2, 48)  # rounds between attempts to draft again: the first and the longest
PLAIN_GAPS = (8, 128)  # rounds between plain rounds, which show what drafting is up against


class AcceptanceEstimator:
    """How a head's confidence is spread, and how often each level of it proves right."""

    def __init__(self) -> None:
        self._seen = [1 / BINS] * BINS
        self._steps = 0
        self._hits, self._tries = [0.0] * BINS, [0.0] * BINS
        # A few early misses are no reason to distrust a head, so its record starts out good.
        self._all_hits = self._all_promised = 8.0

    @staticmethod
    def _bin(confidence: float) -> int:
        return int(confidence * BINS) if 0 <= confidence < 1 else (BINS - 1) * (confidence >= 1)

    def chance(self, confidence: float) -> float:
        """Where a level has few trials, confidence stands in, scaled by the head's whole record."""
        level = self._bin(confidence)
        prior = min(0.97, (level + 0.5) / BINS * self._all_hits / self._all_promised)
        return (self._hits[level] + 8 * prior) / (self._tries[level] + 8)

    def spread(self) -> list[tuple[float, float]]:
        """Each level's share of drafts, and its chance."""
        return [(seen, self.chance((i + 0.5) / BINS)) for i, seen in enumerate(self._seen)]

    def observe(self, confidences: Sequence[float], verified: int, accepted: int) -> None:
        for place, confidence in enumerate(confidences):
            level = self._bin(confidence)
            self._steps += 1
            rate = max(0.04, 1 / (self._steps + 4))
            self._seen = [seen * (1 - rate) for seen in self._seen]
            self._seen[level] += rate
            if place < verified and place <= accepted:
                hit = place < accepted
                self._hits = [hits * 0.995 for hits in self._hits]
                self._tries = [tries * 0.995 for tries in self._tries]
                self._hits[level] += hit
                self._tries[level] += 1
                self._all_hits = self._all_hits * 0.98 + hit
                self._all_promised = self._all_promised * 0.98 + (level + 0.5) / BINS


@dataclass(frozen=True, kw_only=True)
class DraftBudget:
    """One sequence's allowance for one round."""

    feed: int = 1  # pending tokens to pass to the target
    depth: int = 0
    lookup_depth: int = 0
    n_min: int = 0
    p_min: float = 0.0
    row_prices: Sequence[float] = ()  # of each draft in turn
    step_price: float = 0.0
    head_gain: float = 0.0  # what the head usually nets; another source must promise more
    odds: AcceptanceEstimator | None = None  # set when the head is steered live

    @property
    def gated(self) -> bool:
        return self.p_min > 0 or self.odds is not None

    def keep(self, confidences: Sequence[float]) -> int:
        """How many of a head's drafts to verify."""
        if self.odds:
            return self.worth([self.odds.chance(c) for c in self._confident(confidences)])[0]
        return len(self._confident(confidences))

    def worth(self, chances: Sequence[float]) -> tuple[int, float]:
        """How many drafts pay for their rows, and the tokens that they net."""
        survival, gain = 1.0, 0.0
        for place, chance in enumerate(chances):
            survival *= chance
            if survival < self.row_prices[place] or (chance < self.p_min and not self.odds):
                return place, gain
            gain += survival - self.row_prices[place]
        return len(chances), gain

    def wants_more(self, confidences: Sequence[float]) -> bool:
        """Whether another step of the head is worth taking."""
        if len(confidences) >= self.depth or self.keep(confidences) < len(confidences):
            return False
        if not self.odds:
            return True
        survival = math.prod(map(self.odds.chance, confidences))
        price = self.row_prices[len(confidences)]
        gains = (share * max(0, survival * chance - price) for share, chance in self.odds.spread())
        return sum(gains) > self.step_price

    def _confident(self, confidences: Sequence[float]) -> Sequence[float]:
        stop = next((i for i, c in enumerate(confidences) if c < self.p_min), len(confidences))
        return confidences[:stop]


class RoundStats(NamedTuple):
    """One sequence's round, as numbers."""

    verified: int  # drafts from any source
    accepted: int
    steps: int = 0
    confidences: Sequence[float] = ()
    from_head: int = 0  # how many of the verified drafts, from the first


class Backoff:
    """Says yes now and then, each time after twice the wait."""

    def __init__(self, first: int, longest: int) -> None:
        self._first, self._longest = first, longest
        self.reset()

    def reset(self) -> None:
        self._gap = self._wait = self._first

    def due(self) -> bool:
        self._wait -= 1
        if self._wait > 0:
            return False
        self._gap = self._wait = min(2 * self._gap, self._longest)
        return True


class DraftPolicy:
    def __init__(self, shares: Sequence[float] | None = None) -> None:
        self.costs, self.odds = CostModel(shares), AcceptanceEstimator()
        self._speedup = 1.0  # of recent rounds over plain decoding
        self._head_rounds = 0
        self._head_means = [0.6, 1.0, 1.0]  # accepted, verified and steps in the head's rounds
        self._probe, self._plain = Backoff(*PROBE_GAPS), Backoff(*PLAIN_GAPS)

    def plan(
        self, wishes: Sequence[tuple[Speculation, int]], other_rows: int = 0
    ) -> list[DraftBudget]:
        """Limits for the sequences that are decoding, given each one's settings and room."""
        if not any(speculation.sources for speculation, _ in wishes):
            return [DraftBudget()] * len(wishes)
        priced = self._prices(len(wishes), other_rows)
        steerings = {speculation.steering for speculation, _ in wishes} - {"fixed"}
        resting = {
            steering for steering in steerings if not self._pays(steering, priced, len(wishes))
        }
        probing = bool(resting) and self._probe.due()
        comparing = bool(steerings - resting) and self._plain.due()
        limits = []
        for speculation, room in wishes:
            live = speculation.steering == "live"
            depth = speculation.depth
            if speculation.steering in resting:
                depth, live = probing * (min(depth, 1) if live else depth), False
            elif speculation.steering in steerings and comparing:
                depth = 0
            limits.append(
                replace(
                    priced,
                    depth=min(depth, room),
                    lookup_depth=min(speculation.lookup_depth, room),
                    n_min=speculation.n_min,
                    p_min=speculation.p_min,
                    head_gain=bool(depth) * (PROBE_GAIN if probing else priced.head_gain),
                    odds=self.odds if live else None,
                )
            )
        return limits

    def _prices(self, count: int, other_rows: int) -> DraftBudget:
        """Sequences draft alike, so each further draft adds `count` rows, and they share steps."""
        costs, rows = self.costs, count + other_rows
        plain_round = costs.of(count) / max(1.0, self._speedup)  # the time of `count` tokens
        totals = [costs.of(rows + drafts * count) for drafts in range(KNEE + 2)]
        prices = [(more - fewer) / plain_round for fewer, more in pairwise(totals)]
        step_price = (costs.of(rows, 1) - costs.of(rows)) / plain_round
        accepted, verified, steps = self._head_means
        return DraftBudget(
            row_prices=prices + prices[-1:] * MAX_DRAFTS,
            step_price=step_price,
            head_gain=max(0.0, accepted - verified * prices[0] - steps * step_price),
        )

    def _pays(self, steering: str, priced: DraftBudget, count: int) -> bool:
        if self._head_rounds < TRIAL_ROUNDS:
            return True
        if steering == "live":
            return replace(priced, depth=1, odds=self.odds).wants_more(())
        accepted, verified, steps = self._head_means
        drafting = self.costs.of(count * (1 + verified), steps)
        return (1 + accepted) * self.costs.of(count) >= drafting

    def observe(self, outcomes: Sequence[RoundStats], seconds: float | None) -> None:
        """`seconds` is None for a round that also held some prompt."""
        for outcome in outcomes:
            if outcome.steps:
                accepted = min(outcome.accepted, outcome.from_head)
                self.odds.observe(outcome.confidences, outcome.from_head, accepted)
                self._head_rounds += 1
                rate = max(0.04, 1 / (self._head_rounds + 4))
                latest = accepted, outcome.from_head, outcome.steps
                means = zip(self._head_means, latest, strict=True)
                self._head_means = [mean + rate * (value - mean) for mean, value in means]
        if outcomes and seconds is not None:
            rows = sum(1 + outcome.verified for outcome in outcomes)
            steps = max(outcome.steps for outcome in outcomes)
            self.costs.observe(rows, steps, seconds)
            tokens = sum(1 + outcome.accepted for outcome in outcomes) / len(outcomes)
            speedup = tokens * self.costs.of(len(outcomes)) / self.costs.of(rows, steps)
            self._speedup += 0.05 * (speedup - self._speedup)
            if steps and speedup > 1:  # the whole round paid, not just one sequence in it
                self._probe.reset()
