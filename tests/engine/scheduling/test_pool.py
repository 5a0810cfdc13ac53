"""Several tiny models, whose sizes are made up, under one budget."""

import itertools
from concurrent.futures import Future

import pytest

from mtplx.engine.caching.budget import MemoryBudget, cache_room
from mtplx.engine.scheduling.pool import ModelPool
from mtplx.engine.scheduling.runner import ModelRunner
from mtplx.kernels.interface import Footprint
from mtplx.types import ModelError
from tests.support.conversations import PROMPT
from tests.support.models import load, load_stock

GB = 10**9
TOTAL = 40 * GB
MAX_STEPS = 5000


class Source:
    def __init__(self, model, name, weights, log, bytes_per_token=1):
        self.model, self.name, self.weight_bytes, self.log = model, name, weights, log
        self.budget = MemoryBudget(TOTAL, weights, Footprint(fixed=0, per_token=bytes_per_token))
        self.error = None

    def load(self):
        if self.error:
            raise self.error
        self.log.append(f"+{self.name}")
        return self.model.new_engine()

    def unload(self):
        self.log.append(f"-{self.name}")


class Rig:
    """Models a and b, of which a is loaded."""

    def __init__(self, models, weights, **source):
        self.log, self._arrivals = [], itertools.count()
        self.a, self.b = (
            ModelRunner(Source(model, name, weights, self.log, **source), max_running=2)
            for model, name in zip(models, "ab", strict=True)
        )
        self.pool = ModelPool([self.a, self.b])

    def submit(self, runner, tokens):
        job = new_job(runner.source.model, tokens)
        runner.waiting[job] = next(self._arrivals)
        return job

    def step(self):
        return list(self.pool.step())

    def run_until(self, is_done):
        for _ in range(MAX_STEPS):
            self.step()
            if is_done():
                return
            assert self.pool.has_work, "the engine's thread would now wait for ever"
        raise AssertionError("it did not end")


def new_job(model, tokens):
    options = model.options(max_tokens=tokens, ignore_eos=True, depth=2, seed=3, temperature=1)
    return model.new_job(PROMPT[:8], options)


def alone(model, tokens):
    request = new_job(model, tokens).sequence.request
    return model.generate_afresh(request.prompt, request.options).tokens


@pytest.fixture(scope="module", params=[load, load_stock], ids=["kernels", "mac"])
def models(request, checkpoint):
    return [request.param(checkpoint(family)) for family in ("llama", "qwen3_5")]


def test_a_model_that_always_has_new_requests_does_not_starve_the_other(models):
    rig = Rig(models, 20 * GB)
    jobs = [rig.submit(rig.a, 12)]
    rig.step()
    other = rig.submit(rig.b, 6)

    def is_answered():
        jobs.append(rig.submit(rig.a, 2))
        return other.has_ended

    rig.run_until(is_answered)
    assert [job.has_ended for job in jobs[:2]] == [True, False]
    rig.run_until(lambda: all(job.has_ended for job in jobs))
    assert rig.log == ["+a", "-a", "+b", "-b", "+a"]
    assert other.output.result.tokens == alone(models[1], 6)


def test_models_that_both_fit_answer_at_the_same_time(models):
    rig = Rig(models, 10 * GB)
    long, short = rig.submit(rig.a, 4000), rig.submit(rig.b, 6)
    rig.run_until(lambda: short.has_ended)
    assert (long.has_ended, rig.log) == (False, ["+a", "+b"])
    assert short.output.result.tokens == alone(models[1], 6)


def test_a_preempted_model_goes_on_with_the_same_text(models, monkeypatch):
    monkeypatch.setattr("mtplx.engine.scheduling.pool.TURN_SECONDS", 0)
    rig = Rig(models, 10 * GB)
    first, second = rig.submit(rig.a, 60), rig.submit(rig.b, 60)
    rig.run_until(lambda: len(second.sequence.tokens) > 16)
    # As if the first model's reply had grown very long.
    rig.a.source.budget.footprint = Footprint(fixed=cache_room(TOTAL, 10 * GB) - GB, per_token=1)
    rig.a.waiting[extra := new_job(models[0], 1)] = -1
    rig.run_until(lambda: first.has_ended and second.has_ended and extra.has_ended)
    assert rig.log[:4] == ["+a", "+b", "-b", "+b"]
    assert [job.output.result.tokens for job in (first, second)] == [alone(m, 60) for m in models]


def test_a_failed_load_fails_only_that_models_requests(models):
    rig = Rig(models, 20 * GB)
    rig.b.source.error = ModelError("planted")
    failed, later = rig.submit(rig.b, 2), rig.submit(rig.a, 2)
    assert rig.step() == [(failed, rig.b.source.error)]
    rig.run_until(lambda: later.has_ended)
    assert (later.error, failed.error) == (None, rig.b.source.error)


def test_a_cancelled_request_loads_nothing(models):
    rig = Rig(models, 20 * GB)
    rig.submit(rig.b, 2).is_cancelled = True
    rig.step()
    assert (rig.log, rig.pool.has_work) == (["+a"], False)


def test_a_model_that_was_loaded_for_a_request_stays_until_that_request_has_run(models):
    rig, loaded = Rig(models, 20 * GB), Future()
    rig.b.loads[loaded] = -1
    other = rig.submit(rig.a, 2)
    rig.run_until(loaded.done)
    rig.step()
    assert not rig.pool.has_work
    own = rig.submit(rig.b, 2)
    rig.run_until(lambda: other.has_ended)
    assert (own.has_ended, rig.log) == (True, ["+a", "-a", "+b", "-b", "+a"])
