"""The planner that decides which models are in memory."""

from hypothesis import given, settings
from hypothesis import strategies as st

from mtplx.engine.caching.budget import cache_room
from mtplx.engine.scheduling.residency import Demand, ResidencyPlanner

GB = 10**9
PLANNER = ResidencyPlanner(total=40 * GB, process=0)  # about 3.2 GB of it is to work in


def idle(weights, last_used=0, prefixes=0):
    return Demand(
        weights=weights * GB, is_loaded=True, last_used=last_used, prefix_bytes=prefixes * GB
    )


def running(weights, since, caches=1, waiting_since=None, wanted=None):
    return Demand(
        weights=weights * GB,
        is_loaded=True,
        running_since=since,
        running_bytes=caches * GB,
        waiting_since=waiting_since,
        wanted_bytes=(wanted or caches) * GB,
    )


def waiting(weights, since, is_loaded=False):
    return Demand(weights=weights * GB, is_loaded=is_loaded, waiting_since=since, wanted_bytes=GB)


def test_only_the_least_recently_used_idle_model_makes_room():
    old, recent, new = idle(12, last_used=1), idle(12, last_used=2), waiting(20, since=3)
    plan = PLANNER.plan([old, recent, new])
    assert (plan.admitted, set(plan.cache_limits)) == ([new], {recent, new})


def test_a_running_model_is_not_unloaded_for_a_waiting_one_but_takes_no_later_request():
    first, second = running(20, since=1, waiting_since=3), waiting(20, since=2)
    plan = PLANNER.plan([first, second])
    assert (plan.admitted, set(plan.cache_limits)) == ([], {first})


def test_a_running_model_takes_a_request_that_came_before_the_waiting_models():
    first = running(20, since=1, waiting_since=2)
    assert PLANNER.plan([first, waiting(20, since=3)]).admitted == [first]


def test_a_small_model_that_is_in_nobodys_way_need_not_wait():
    small = waiting(2, since=3, is_loaded=True)
    assert PLANNER.plan([running(20, since=1), waiting(20, since=2), small]).admitted == [small]


def test_two_models_cannot_take_turns_to_block_a_third():
    """It fits beside either of them, and not beside both."""
    for times in [(4, 5), (5, 4)]:
        smaller, larger = (
            running(9, 1, waiting_since=times[0]),
            running(10, 2, waiting_since=times[1]),
        )
        assert PLANNER.plan([larger, smaller, waiting(20, since=3)]).admitted == [smaller]


def test_the_model_that_started_last_is_preempted_when_caches_outgrow_the_budget():
    first, second = running(15, since=1, caches=6), running(15, since=2, waiting_since=3)
    plan = PLANNER.plan([second, first])
    assert (plan.admitted, set(plan.cache_limits)) == ([], {first})


def test_a_new_request_waits_rather_than_preempt_another_model():
    first, second = running(15, since=1, waiting_since=3, wanted=6), running(15, since=2)
    plan = PLANNER.plan([first, second])
    assert (plan.admitted, set(plan.cache_limits)) == ([], {first, second})


def test_a_model_alone_has_all_the_memory_for_caches():
    alone = running(20, since=1)
    assert PLANNER.plan([alone]).cache_limits == {alone: cache_room(40 * GB, 20 * GB)}


def test_an_idle_models_prefixes_give_way_to_a_busy_models():
    resting, busy = idle(10, prefixes=5), running(20, since=1, caches=2)
    limits = PLANNER.plan([resting, busy]).cache_limits
    spare = cache_room(40 * GB, 20 * GB) - 10 * GB
    assert limits == {busy: spare, resting: spare - 4 * GB}


times, sizes = st.integers(0, 9), st.integers(1, 12)
demands = st.one_of(
    st.builds(idle, sizes, times),
    st.builds(running, sizes, times, sizes, st.none() | times),
    st.builds(waiting, sizes, times, st.booleans()),
)


@settings(derandomize=True, database=None)
@given(st.lists(demands, min_size=1, max_size=6))
def test_every_plan_fits_the_budget_and_makes_progress(models):
    plan = PLANNER.plan(models)
    busy = [m for m in plan.cache_limits if m.running_since is not None or m in plan.admitted]
    assert set(plan.admitted) <= set(plan.cache_limits)
    weights = sum(model.weights for model in plan.cache_limits)
    assert weights + sum(plan.cache_limits[model] for model in busy) <= 37 * GB
    assert all(plan.cache_limits[model] >= model.running_bytes for model in busy)
    has_requests = any((m.running_since, m.waiting_since) != (None, None) for m in models)
    assert bool(busy) == has_requests
