"""How much one sequence may draft in one round, and which draft tokens are worth verifying.

A draft token is worth a row of the verify pass when its chance of being accepted, times the time
that a token takes at present, exceeds the time of the row. So prices are given in tokens.
"""

import math
import operator
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from mtplx.engine.drafting.acceptance import AcceptanceEstimator

# How far a copy's own speed sets the price of its rows, against the average speed. At 1, short and
# long drafts of a sure copy tie. Noise can then end the long ones, and their cost is not relearnt.
COPY_SPEED_WEIGHT = 0.8


class DraftBudget(NamedTuple):
    depth: int = 0  # the most tokens from the head
    lookup_depth: int = 0  # the most tokens from the context or a grammar
    n_min: int = 0
    p_min: float = 0.0
    row_prices: Sequence[float] = ()  # of verifying each draft token in turn
    step_price: float = 0.0  # of a step of the head
    head_gain: float = 0.0  # the tokens that the head usually nets; a lookup must promise more
    estimator: AcceptanceEstimator | None = None  # set if confidences decide the depth
    head_rates: Sequence[float] = ()  # the head's acceptance rates, by position in its draft
    round_price: float = 1.0  # of a round without drafts

    @property
    def reads_confidences(self) -> bool:
        """Whether the host must wait for the head's confidences before the verify pass."""
        return self.p_min > 0 or self.estimator is not None

    def at_most(self, tokens: int) -> "DraftBudget":
        if max(self.depth, self.lookup_depth) <= tokens:
            return self
        return self._replace(
            depth=min(self.depth, tokens), lookup_depth=min(self.lookup_depth, tokens)
        )

    def best_length(self, chances: Sequence[float], step_price: float = 0.0) -> tuple[int, float]:
        """How many draft tokens to verify, and the tokens that they are expected to net.

        A costly row can pay when cheap ones follow, so every length is considered.
        """
        survival, gain, best = 1.0, 0.0, (0, 0.0)
        for position, chance in enumerate(chances):
            survival *= chance
            gain += survival - self.row_prices[position] - step_price
            if gain >= best[1]:
                best = position + 1, gain
        return best

    def copy_length(self, chances: Sequence[float]) -> tuple[int, float]:
        """`best_length` for a copy.

        What a round leaves of a copy, the next can draft as cheaply. So a copied token is worth
        about the time that tokens take in this copy, not the time that they take on average.
        """
        return self.copy_length_after((), chances)

    def copy_length_after(
        self, head_chances: Sequence[float], chances: Sequence[float]
    ) -> tuple[int, float]:
        """`copy_length` for tokens that follow the head's, which are verified in any case."""
        count = len(head_chances)
        survivals = list(accumulate([*head_chances, *chances], operator.mul))
        price_factor = self._best_speed(survivals) ** COPY_SPEED_WEIGHT
        gain, value, best_value, best = 0.0, 0.0, 0.0, (0, 0.0)
        for position in range(count, len(survivals)):
            gain += survivals[position] - self.row_prices[position]
            value += survivals[position] - price_factor * self.row_prices[position]
            if value >= best_value:
                best_value, best = value, (position + 1 - count, gain)
        return best

    def min_copy_chance(self) -> float:
        """A copy whose first token is less likely than this has a `copy_length` of 0."""
        return min(self.row_prices, default=0.0) / math.pow(self.round_price, COPY_SPEED_WEIGHT)

    def _best_speed(self, survivals: Sequence[float]) -> float:
        """The highest speed that any prefix of this draft gives, relative to the average speed."""
        tokens = accumulate(survivals, initial=1.0)
        prices = accumulate(self.row_prices, initial=self.round_price)
        return max(count / price for count, price in zip(tokens, prices, strict=False))

    def gain_of(self, chances: Sequence[float]) -> float:
        """The tokens that a draft is expected to net."""
        return sum(accumulate(chances, operator.mul)) - sum(self.row_prices[: len(chances)])

    def head_chances(self, count: int, confidences: Sequence[float] = ()) -> Sequence[float]:
        """Of the head's first `count` tokens: by their confidences, if those are known."""
        if self.estimator and confidences:
            return [self.estimator.chance(confidence) for confidence in confidences[:count]]
        return self.head_rates[:count]

    def num_to_verify(self, confidences: Sequence[float]) -> int:
        """How many of the head's tokens to verify."""
        confident = self.above_threshold(confidences)
        if self.estimator:
            return self.best_length([self.estimator.chance(c) for c in confident])[0]
        return len(confident)

    def above_threshold(self, confidences: Sequence[float]) -> Sequence[float]:
        """Those before the first that is below p-min."""
        below = (i for i, confidence in enumerate(confidences) if confidence < self.p_min)
        return confidences[: next(below, len(confidences))]

    def wants_another_step(self, confidences: Sequence[float]) -> bool:
        """Whether to go on after head tokens with these confidences."""
        drafted = len(confidences)
        if drafted >= self.depth or self.num_to_verify(confidences) < drafted:
            return False
        if not self.estimator:
            return True
        survival = math.prod(map(self.estimator.chance, confidences))
        # The next row may share its price with cheaper rows after it.
        totals = accumulate(self.row_prices[drafted : self.depth])
        price = min(total / rows for rows, total in enumerate(totals, start=1))
        levels = self.estimator.levels()
        gain = sum(share * max(0, survival * chance - price) for share, chance in levels)
        return gain > self.step_price


NO_BUDGET = DraftBudget()
