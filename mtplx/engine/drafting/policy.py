"""Decides how many tokens to draft in each round, from costs and acceptance rates.

A request's `steering` picks one of three rules:

- "fixed" always drafts to the given depth.
- "guarded" does so too, but backs off while drafting is slower than plain decoding.
- "live" is adaptive: it chooses the depth of each round, and also backs off.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from mtplx.engine.drafting.acceptance import AcceptanceEstimator, RoundStats
from mtplx.engine.drafting.backoff import Backoff, ProbeAllowance
from mtplx.engine.drafting.batch_costs import BatchCosts
from mtplx.engine.drafting.budget import NO_BUDGET, DraftBudget
from mtplx.engine.drafting.cost_model import CONTEXT_BUCKET, CostModel
from mtplx.types import BLOCK_DRAFTERS, FORCED, Speculation

TRIAL_ROUNDS = 16  # the head drafts this often before it can be found too slow
PROBE_GAIN = 0.6  # tokens that a lookup must promise to take a probe's round from the head
# Estimates move slowly, so a plan serves this many rounds, which are then learnt from together.
PLAN_ROUNDS = 8
# While nothing is drafted, rounds are all alike, and only one in this many is learnt from.
PLAIN_SAMPLE_ROUNDS = 4
# The first and the longest gap, in rounds, between plain rounds. Those show the cost model what
# drafting is compared with.
PLAIN_GAPS = (8, 128)
# On a CPU, sequences share only the reading of the head's weights. Each adds this share of a step.
CPU_FURTHER_STEP_SHARE = 0.8
# Where a row costs this many tokens, only a long copy pays, and little is lost by finding it late.
COSTLY_ROW = 0.25
LOOKUP_GAPS = (1, 16)  # between lookups there, while the head is backed off


class _Plan(NamedTuple):
    """A batch's usual budgets, and the indexes of the sequences that sometimes get others."""

    budgets: Sequence[DraftBudget] = ()
    drafting: Sequence[int] = ()  # their heads pay, and sit out the plain rounds
    backed_off: Sequence[int] = ()  # their heads draft only in probes
    seldom_looking_up: Sequence[int] = ()


def _drafts_blocks(request: Speculation) -> bool:
    return any(source in BLOCK_DRAFTERS for source in request.sources)


def _without_head(budget: DraftBudget) -> DraftBudget:
    return budget._replace(depth=0, estimator=None, head_gain=0.0)


def _for_probe(request: Speculation, budget: DraftBudget) -> DraftBudget:
    drafts_one = request.steering == "live" and not _drafts_blocks(request)
    return budget._replace(depth=1 if drafts_one else request.depth, head_gain=PROBE_GAIN)


class DraftPolicy:
    def __init__(
        self,
        costs: CostModel | None = None,
        waits_are_cheap: bool = True,
        shares_passes: bool = True,
        max_folded_rows: int | None = None,
    ) -> None:
        """Where `waits_are_cheap`, as on a CPU, the adaptive rule reads the head's confidence
        after each step. Elsewhere it chooses the depth before drafting, from acceptance rates.
        The other arguments are the target model's."""
        self.costs, self.estimator = costs or CostModel(), AcceptanceEstimator()
        further_step_share = CPU_FURTHER_STEP_SHARE if waits_are_cheap else 0.0
        self._batch = BatchCosts(self.costs, shares_passes, max_folded_rows, further_step_share)
        self._waits_are_cheap = waits_are_cheap
        self._speedup = 1.0  # of recent rounds over plain decoding
        self._probes, self._plain_rounds = ProbeAllowance(), Backoff(*PLAIN_GAPS)
        self._lookups = Backoff(*LOOKUP_GAPS)
        self._plan, self._plan_age = _Plan(), 0
        self._planned_for: tuple[list[Speculation], int, int] | None = None
        self._plain_streak = 0  # rounds since the last draft
        self._unlearnt: list[tuple[Sequence[RoundStats], float | None, int]] = []

    def plan(
        self, requests: Sequence[Speculation], context: int = 0, prefill_rows: int = 0
    ) -> list[DraftBudget]:
        """A budget for each sequence that is decoding. `context` is their mean length."""
        batch = list(requests), context // CONTEXT_BUCKET, prefill_rows
        if batch != self._planned_for or self._plan_age >= PLAN_ROUNDS:
            self._learn()
            self._plan = self._new_plan(requests, context, prefill_rows)
            self._planned_for, self._plan_age = batch, 0
        plan, budgets = self._plan, list(self._plan.budgets)
        if plan.drafting and self._plain_rounds.is_due():
            for index in plan.drafting:
                budgets[index] = _without_head(budgets[index])
        if plan.backed_off and self._probes.is_due():
            for index in plan.backed_off:
                budgets[index] = _for_probe(requests[index], budgets[index])
        elif plan.seldom_looking_up and not self._lookups.is_due():
            for index in plan.seldom_looking_up:
                budgets[index] = NO_BUDGET
        return budgets

    def _new_plan(self, requests: Sequence[Speculation], context: int, prefill_rows: int) -> _Plan:
        longest = max((max(each.depth, each.lookup_depth) for each in requests), default=0)
        if not longest:
            return _Plan([NO_BUDGET] * len(requests))
        prices = self.prices(longest, len(requests), context, prefill_rows)
        budgets = [self._budget(each, prices) for each in requests]
        # A GPU's lookups are free, since it works meanwhile.
        lookups_seldom_pay = self._waits_are_cheap and prices.row_prices[0] >= COSTLY_ROW
        drafting, backed_off, seldom_looking_up = [], [], []
        for index, request in enumerate(requests):
            if request.steering == "fixed" or not request.depth:
                continue
            if self._drafting_pays(request, budgets[index], len(requests), context):
                drafting.append(index)
                continue
            budgets[index] = _without_head(budgets[index])
            backed_off.append(index)
            if lookups_seldom_pay and FORCED not in request.sources:
                seldom_looking_up.append(index)
        return _Plan(budgets, drafting, backed_off, seldom_looking_up)

    def prices(
        self, length: int, sequences: int = 1, context: int = 0, prefill_rows: int = 0
    ) -> DraftBudget:
        """A budget with only its prices set, for drafts of up to `length` tokens.

        The sequences are taken to draft alike, so each further draft token adds a row for each of
        them.
        """
        estimator, round_price = self.estimator, max(1.0, self._speedup)
        shared_rows = prefill_rows if self._batch.shares_passes else 0

        def cost(drafts: float, steps: float = 0) -> float:
            rows = shared_rows + (1 + drafts) * sequences
            return self._batch.of(sequences, rows, steps, context)

        token_cost = self._batch.of(sequences, sequences, 0, context) / round_price
        totals = [cost(drafts) for drafts in range(length + 1)]
        row_prices = [(more - fewer) / token_cost for fewer, more in pairwise(totals)]
        step_price = (cost(0, steps=1) - totals[0]) / token_cost
        usual = cost(estimator.mean_verified, estimator.mean_steps)
        head_gain = max(0.0, estimator.mean_accepted - (usual - totals[0]) / token_cost)
        return DraftBudget(
            row_prices=row_prices,
            step_price=step_price,
            head_gain=head_gain,
            round_price=round_price,
        )

    def _budget(self, request: Speculation, prices: DraftBudget) -> DraftBudget:
        """What a sequence may draft while drafting pays."""
        depth, estimator = request.depth, None
        if request.steering == "live" and (self._waits_are_cheap or request.reads_confidences):
            estimator = self.estimator
        elif request.steering == "live":
            best = self._best_depth(request, prices)
            is_on_trial = self.estimator.rounds < TRIAL_ROUNDS
            depth = min(depth, max(best, request.n_min, 1)) if best or is_on_trial else 0
        return DraftBudget(
            depth,
            request.lookup_depth,
            request.n_min,
            request.p_min,
            prices.row_prices,
            prices.step_price,
            prices.head_gain if depth else 0.0,
            estimator,
            self.estimator.rates(request.depth),
            prices.round_price,
        )

    def _best_depth(self, request: Speculation, prices: DraftBudget) -> int:
        """By acceptance rates. A block drafter takes one step, however many tokens it drafts."""
        rates = self.estimator.rates(request.depth)
        if not _drafts_blocks(request):
            return prices.best_length(rates, prices.step_price)[0]
        depth, gain = prices.best_length(rates)
        return depth if gain > prices.step_price else 0

    def _drafting_pays(
        self, request: Speculation, budget: DraftBudget, sequences: int, context: int
    ) -> bool:
        estimator = self.estimator
        if estimator.rounds < TRIAL_ROUNDS:
            return True
        if request.steering == "live" and _drafts_blocks(request):
            return self._best_depth(request, budget) > 0
        if request.steering == "live":
            return budget.wants_another_step(())
        rows = sequences * (1 + estimator.mean_verified)
        plain = (1 + estimator.mean_accepted) * self._batch.of(sequences, sequences, 0, context)
        return plain >= self._batch.of(sequences, rows, estimator.mean_steps, context)

    def observe(
        self, rounds: Sequence[RoundStats], seconds: float | None, context: int = 0
    ) -> None:
        """Take in one round of each sequence. `seconds` is None if the pass had prefill too."""
        has_drafts = any(stats.verified or stats.steps for stats in rounds)
        self._plain_streak = 0 if has_drafts else self._plain_streak + 1
        if self._plain_streak > PLAN_ROUNDS and self._plain_streak % PLAIN_SAMPLE_ROUNDS:
            return
        self._unlearnt.append((rounds, seconds, context))
        self._plan_age += 1
        plan = self._plan
        if plan.seldom_looking_up and any(stats.accepted > stats.from_head for stats in rounds):
            self._lookups.reset()  # a copy may have begun
        # A probe's result decides whether the next round is one too.
        was_probe = plan.backed_off and any(stats.steps for stats in rounds)
        if was_probe or len(self._unlearnt) >= PLAN_ROUNDS:
            self._learn()

    def _learn(self) -> None:
        unlearnt, self._unlearnt = self._unlearnt, []
        for rounds, seconds, context in unlearnt:
            for stats in rounds:
                self.estimator.observe(stats)
            if rounds and seconds is not None:
                self._learn_costs(rounds, seconds, context)

    def _learn_costs(self, rounds: Sequence[RoundStats], seconds: float, context: int) -> None:
        plain_cost = self._batch.of(len(rounds), len(rounds), 0, context)
        cost = self._batch.observe(rounds, context, seconds) / plain_cost  # in plain rounds
        tokens = sum(1 + stats.accepted for stats in rounds) / len(rounds)
        self._speedup += 0.05 * (tokens / cost - self._speedup)
        if any(stats.steps for stats in rounds):
            # A probe often takes longer than predicted, so it is charged its measured time.
            if self._plan.backed_off and (measured := self.costs.of_seconds(seconds)):
                cost = measured / plain_cost
            self._probes.record(tokens - cost)
