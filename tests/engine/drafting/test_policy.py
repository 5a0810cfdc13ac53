"""The draft policy, against scripted costs and heads."""

import random
from dataclasses import dataclass, replace

import pytest

from mtplx.engine.drafting.acceptance import RoundStats
from mtplx.engine.drafting.cost_model import CostModel, CostTable
from mtplx.engine.drafting.policy import PLAN_ROUNDS, DraftPolicy
from mtplx.types import FORCED, Speculation


def at(depth, **settings):
    return Speculation(sources=("draft-mtp",), depth=depth, **settings)


LIVE, GUARDED = at(3, steering="live"), at(3, steering="guarded")
AUTO = replace(LIVE, sources=("draft-mtp", "ngram"), lookup_depth=32)
HEAD_ENTRY = 0.0145  # the arithmetic of one in SmolLM2-360M's head's cache, as a share of a row's


@dataclass
class Machine:
    """Costs are in one-row passes."""

    free_rows: int  # up to here, each further row costs `cheap_row`
    cheap_row: float
    row: float
    step: float = 0.08
    lookup: float = 0.01  # for each sequence

    def pass_of(self, rows):
        cheap = min(rows, self.free_rows)
        return 1 + self.cheap_row * (cheap - 1) + self.row * (rows - cheap)

    def tuned(self):
        return CostModel([CostTable(0, {n: self.pass_of(n) for n in range(1, 18)}, self.step)])


RECENT, OLD, NO_FREE_ROWS = Machine(4, 0.1, 0.28), Machine(1, 0, 0.52), Machine(1, 0, 1.0)


class Run:
    """Decodes with a head whose confidence is its chance, unless it is always wrong."""

    def __init__(self, request, machine=RECENT, costs=None):
        self.request, self.machine, self.policy = request, machine, DraftPolicy(costs)
        self.chance = random.Random(0)

    def speed(self, confidence, rounds=1500, streams=1, is_wrong=False):
        """Over plain decoding."""
        machine, tokens, spent = self.machine, 0, 0.0
        for _ in range(rounds):
            budgets = self.policy.plan([self.request] * streams)
            stats = [self._draft(budget, confidence, tokens, is_wrong) for budget in budgets]
            emitted = sum(1 + each.accepted for each in stats)
            cost = machine.pass_of(sum(1 + each.verified for each in stats))
            longest, *others = sorted((each.steps for each in stats), reverse=True)
            cost += machine.step * (longest + 0.8 * sum(others))
            cost += HEAD_ENTRY * machine.row * emitted
            cost += sum(machine.lookup for budget in budgets if budget.lookup_depth)
            self.policy.observe(stats, cost * self.chance.lognormvariate(0, 0.1))
            tokens, spent = tokens + emitted, spent + cost
        return tokens / streams * machine.pass_of(streams) / spent

    def _draft(self, budget, confidence, done, is_wrong):
        confidences = []
        while budget.depth and (not confidences or budget.wants_another_step(confidences)):
            confidences.append(confidence(self.chance, done))
        kept = budget.num_to_verify(confidences)
        is_right = [not is_wrong and self.chance.random() < c for c in confidences[:kept]]
        accepted = [*is_right, False].index(False)
        return RoundStats(kept, accepted, len(confidences), confidences, kept)


def around(mean):
    return lambda chance, done: chance.betavariate(3 * mean, 3 * (1 - mean))


def test_live_depth_beats_every_fixed_depth_on_a_mix():
    def mixed(chance, done):
        return chance.betavariate(*((2, 0.5) if done // 200 % 2 else (0.8, 1.4)))

    best_fixed = max(Run(at(depth)).speed(mixed) for depth in (1, 2, 3))
    assert Run(LIVE).speed(mixed) > 1.02 * best_fixed


@pytest.mark.parametrize("steered", [LIVE, GUARDED])
def test_a_confident_head_that_is_always_wrong_is_given_up(steered):
    assert Run(steered).speed(around(0.75), 3000, is_wrong=True) > 0.98


@pytest.mark.parametrize("acceptance", [0.1, 0.45, 0.7])
@pytest.mark.parametrize("streams", [1, 4])
@pytest.mark.parametrize("machine", [RECENT, OLD, NO_FREE_ROWS])
def test_auto_keeps_98_percent_of_plain_speed(machine, streams, acceptance):
    run = Run(AUTO, machine, machine.tuned())
    assert run.speed(around(acceptance), 1000, streams) >= 0.98


@pytest.mark.parametrize("machine", [OLD, NO_FREE_ROWS])
def test_an_untuned_policy_learns_that_rows_are_costly(machine):
    run = Run(AUTO, machine)
    run.speed(around(0.45), 200)
    assert run.speed(around(0.45)) >= 0.98


@pytest.mark.parametrize("steered", [LIVE, GUARDED])
def test_drafting_resumes_when_the_head_is_right_again(steered):
    run = Run(steered)
    assert run.speed(around(0.02), 1000) < 1
    run.speed(around(0.9), 500)  # the longest that a probe may wait
    assert run.speed(around(0.9), 200) > 2


def test_drafting_resumes_at_once_when_the_batch_shrinks():
    run = Run(AUTO, RECENT, RECENT.tuned())
    assert run.speed(around(0.45), 500, streams=4) < 1.02
    assert run.speed(around(0.45), 100) > 1.15


def test_on_a_cpu_each_sequence_pays_for_its_own_draft_steps():
    on_cpu, on_gpu = (DraftPolicy(RECENT.tuned(), cheap).prices(3, 4) for cheap in (True, False))
    assert on_gpu.step_price == pytest.approx(RECENT.step / RECENT.pass_of(4))
    assert on_cpu.step_price == pytest.approx(3.4 * on_gpu.step_price)


def test_a_probe_that_takes_longer_than_its_price_delays_the_next():
    def rounds_to_next_probe(slowdown):
        policy, gaps = backed_off(NO_FREE_ROWS), [0]
        while len(gaps) < 3:
            if policy.plan([LIVE])[0].depth:
                policy.observe([RoundStats(1, 1, 1, [0.1], 1)], slowdown * (2 + RECENT.step))
                gaps.append(0)
            else:
                policy.observe([RoundStats(0, 0)], 1.0)
                gaps[-1] += 1
        return gaps[1]

    assert rounds_to_next_probe(1.5) > 5 * rounds_to_next_probe(1.0)


def test_drafting_resumes_when_rows_become_cheap():
    run = Run(AUTO, NO_FREE_ROWS)
    assert run.speed(around(0.6), 500) < 1
    run.machine = RECENT
    run.speed(around(0.6), 1000)
    assert run.speed(around(0.6), 300) > 1.3


def lookups_among(policy, request, rounds, stats):
    count = 0
    for _ in range(rounds):
        count += bool(policy.plan([request])[0].lookup_depth)
        policy.observe([stats], None)
    return count


def backed_off(machine, waits_are_cheap=True):
    policy = DraftPolicy(machine.tuned(), waits_are_cheap)
    for _ in range(100):
        policy.observe([RoundStats(1, 0, 1, [0.1], 1)], machine.pass_of(2) + machine.step)
    return policy


def test_lookups_are_rare_where_rows_are_costly_until_a_copy_begins():
    policy = backed_off(OLD)
    lookups_among(policy, AUTO, 15, RoundStats(0, 0))
    assert lookups_among(policy, AUTO, 80, RoundStats(0, 0)) == 5
    policy.observe([RoundStats(3, 3)], None)
    assert lookups_among(policy, AUTO, 20, RoundStats(3, 3)) == 20


@pytest.mark.parametrize(
    ("machine", "waits_are_cheap", "change"),
    [
        pytest.param(RECENT, True, {}, id="rows are cheap"),
        pytest.param(OLD, False, {}, id="a GPU"),
        pytest.param(OLD, True, {"steering": "fixed"}, id="a fixed depth"),
        pytest.param(OLD, True, {"sources": (FORCED, "ngram")}, id="a grammar"),
    ],
)
def test_every_round_looks_up_elsewhere(machine, waits_are_cheap, change):
    policy = backed_off(machine, waits_are_cheap)
    assert lookups_among(policy, replace(AUTO, **change), 40, RoundStats(0, 0)) == 40


def test_a_plan_is_kept_for_longer_while_nothing_is_drafted():
    def plans_among(stats):
        policy, prices = DraftPolicy(), []
        for _ in range(40 * PLAN_ROUNDS):
            prices.append(policy.plan([at(1)])[0].row_prices)
            policy.observe([stats], 1.0)
        return len(set(map(id, prices)))

    assert plans_among(RoundStats(1, 1, 1, [0.9], 1)) == 40
    assert plans_among(RoundStats(0, 0)) == 11


def test_a_plan_is_kept_for_some_rounds_unless_the_batch_changes():
    policy = DraftPolicy()

    def prices_after_a_round(streams=1, context=0):
        policy.observe([RoundStats(1, 1, 1, [0.9], 1)] * streams, 1.0)
        return policy.plan([at(1)] * streams, context)[0].row_prices

    first, *kept, renewed = [prices_after_a_round() for _ in range(PLAN_ROUNDS + 1)]
    assert all(prices is first for prices in kept) and renewed != first
    assert (longer := prices_after_a_round(context=4096)) != renewed
    assert prices_after_a_round(streams=4, context=4096) != longer


@pytest.mark.parametrize("waits_are_cheap", [False, True])
@pytest.mark.parametrize(("source", "depth"), [("draft-mtp", 0), ("draft-dspark", 7)])
def test_a_block_drafter_pays_for_one_step_at_any_depth(source, depth, waits_are_cheap):
    """A step costs more than one token gains, and much less than seven do."""
    policy = DraftPolicy(CostModel([CostTable(0, {1: 1.0, 9: 1.2}, 1.1)]), waits_are_cheap)
    for _ in range(30):
        policy.observe([RoundStats(7, 7, 1, [0.95] * 7, 7)], None)
    (budget,) = policy.plan([Speculation(sources=(source,), depth=7, steering="live")])
    assert budget.depth == depth
