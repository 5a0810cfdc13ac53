"""Cost tables, and speeds that are predicted from them."""

import random

import pytest

from mtplx.engine.drafting.acceptance import RoundStats
from mtplx.engine.drafting.cost_model import CostModel, CostTable
from mtplx.settings.profiles import Profile, read_profile
from mtplx.tuning.predict import ROWS, Predictor, estimate_acceptance, measure_costs_by_context
from mtplx.tuning.timing import fixed
from mtplx.types import ConfigError, Options
from tests.support.models import load

LINEAR = CostTable(0, {rows: 1 + 0.1 * (rows - 1) for rows in ROWS}, draft_step=0.05)


def random_round(chance, depth, p_min=0.0):
    """Half of this head's tokens are right 95% of the time, and half 25%, and it knows which."""
    confidences = []
    while len(confidences) < depth and min(confidences, default=1) >= p_min:
        confidences.append(chance.choice([0.25, 0.95]))
    kept = [confidence for confidence in confidences if confidence >= p_min]
    accepted = [*(chance.random() < confidence for confidence in kept), False].index(False)
    return RoundStats(len(kept), accepted, len(confidences), confidences, len(kept))


@pytest.mark.parametrize(("depth", "p_min"), [(1, 0.0), (3, 0.0), (2, 0.5), (3, 0.3)])
def test_a_prediction_matches_a_run_with_that_depth_and_p_min(depth, p_min):
    chance = random.Random(0)
    acceptance = estimate_acceptance(random_round(chance, 3) for _ in range(4000))
    predictor = Predictor(costs=CostModel([LINEAR]), contexts=[0], acceptance=acceptance)
    run = [random_round(chance, depth, p_min) for _ in range(8000)]
    tokens = sum(1 + stats.accepted for stats in run)
    cost = sum(1 + 0.1 * stats.verified + 0.05 * stats.steps for stats in run)
    assert predictor.speed(depth, p_min) == pytest.approx(tokens / cost, rel=0.02)


def test_steps_in_the_cost_by_rows_and_context_reach_the_live_policy(checkpoint, simulated):
    def cost(rows, context):
        return 1 + 0.4 * (rows >= 4) + 1.0 * (rows > 8) + 2.0 * (rows > 16) + rows * context / 1e4

    simulated.pass_cost = cost
    model = load(checkpoint())
    tables = measure_costs_by_context(model, [1] * 20, Options(speculation=fixed(model, 3)), 1)
    assert [table.context for table in tables] == [20, 512]
    tuned = Profile(setup=model.setup, depth=3, cost_tables=[each.to_stored() for each in tables])
    model.profile = read_profile(tuned.to_dict(), "here")
    costs = model.new_policy().costs
    for context in (20, 512, 4096):
        for rows in (1, 3, 4, 8, 9, 16, 17):
            expected = cost(rows, context) / cost(1, 20)
            assert costs.of(rows, 0, context) == pytest.approx(expected, rel=0.02)
    assert costs.of(1, 2) - costs.of(1) == pytest.approx(0.1, rel=0.02)


def test_a_profile_with_only_cost_shares_still_sets_the_costs(checkpoint):
    assert LINEAR.to_shares() == [0.1, 0.005, 0.05]
    model = load(checkpoint())
    model.profile = Profile(setup=model.setup, depth=1, cost_shares=[0.3, 0.1, 0.2])
    assert model.new_policy().costs.of(6, 1) == pytest.approx(1 + 5 * 0.3 + 2 * 0.1 + 0.2)


TABLE = {"context": 9, "rows": [1, 2], "pass_ms": [5, 6], "draft_step_ms": 1}


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"cost_tables": [TABLE | {"rows": [2, 3]}]}, "cost_tables needs two or more rows"),
        ({"cost_tables": [TABLE | {"pass_ms": [0, 6]}]}, "cost_tables needs a pass_ms above 0"),
        ({"cost_tables": [TABLE | {"pass_ms": [5]}]}, "cost_tables needs a pass_ms"),
        ({"cost_tables": [TABLE, TABLE]}, "two tables for one context"),
        ({"mlx_lm": {"tok_s": 1, "speedup": "fast"}}, "mlx_lm needs numbers"),
    ],
)
def test_a_damaged_profile_names_its_fault(llama, keys, cause):
    with pytest.raises(ConfigError, match=cause):
        read_profile(Profile(setup=llama.setup, depth=1).to_dict() | keys, "here")
