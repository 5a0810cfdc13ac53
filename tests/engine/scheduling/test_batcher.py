"""Continuous batching: requests share rounds, wait and are preempted, and keep their text."""

from dataclasses import replace

import pytest

from tests.support.conversations import OPTIONS, ask, words
from tests.support.models import batcher_for, load, load_stock, restart_prefix_cache, run_to_the_end


def test_under_a_small_budget_requests_wait_or_pause_and_keep_their_text(llama, monkeypatch):
    monkeypatch.setattr("mtplx.engine.scheduling.scheduler.EXPECTED_GROWTH", 4)
    restart_prefix_cache(llama)
    jobs = [
        (list(words(i).encode()), llama.options(**{**OPTIONS, "max_tokens": 30, "seed": i}))
        for i in range(3)
    ]
    small = replace(
        llama.budget,
        total=llama.budget.weights + int(llama.budget.sequence(100 + 12) * 2 / 0.65),
    )
    running = [llama.new_job(*request) for request in jobs]
    batcher, seen = batcher_for(llama, running, engine=llama.engine, memory=small), set()
    while not batcher.is_idle:
        batcher.step()
        used = sum(small.sequence(len(sequence.tokens)) for sequence in batcher.running)
        assert used + llama.engine.prefix_cache.used <= small.caches * 1.01
        seen.add((len(batcher.running), len(batcher.waiting)))
    assert {(2, 1), (1, 2)} <= seen
    for job, request in zip(running, jobs, strict=True):
        assert job.output.result.tokens == llama.generate_afresh(*request).tokens


def test_replies_flow_while_a_long_prompt_is_read_and_a_cancel_keeps_its_progress(checkpoint):
    model = load(checkpoint("qwen3_5"))
    prompt, progress = list(words(0, 80).encode()), []
    short = model.new_job([1, 2], model.options(depth=0, max_tokens=12, ignore_eos=True))
    long = model.new_job(prompt, model.options(**OPTIONS))
    batcher = batcher_for(model, [short], chunk_tokens=64, engine=model.engine, max_running=2)
    while not short.has_ended:
        (update,) = batcher.step()
        assert update.job is short
        if not progress:
            batcher.add(long)
        progress.append(long.sequence.num_computed)
        long.is_cancelled = long.is_cancelled or long.sequence.num_computed >= 96
    assert progress[:8] == [0, 16, 32, 48, 64, 80, 96, 0]
    assert ask(model, prompt) == 96


@pytest.mark.parametrize(
    ("family", "load"), [("llama", load), ("qwen3_5", load), ("qwen3_5", load_stock)]
)
def test_a_paused_reply_goes_on_from_the_cache(checkpoint, family, load):
    model = load(checkpoint(family))
    request = list(words(0).encode()), model.options(**OPTIONS)
    job = model.new_job(*request)
    batcher = batcher_for(model, [job], engine=model.engine)
    while job.output.stats.generated_tokens < 4:
        batcher.step()
    batcher.drain()
    model.engine.cache_prefix(job.sequence)
    model.engine.release(job.sequence)
    (update,) = batcher.step() + batcher.drain()
    assert update.event.tokens, "one pass is enough"
    run_to_the_end(batcher)
    assert job.output.result.tokens == model.generate_afresh(*request).tokens


def test_a_lone_reply_is_scheduled_again_only_as_it_grows_or_its_memory_changes(llama, monkeypatch):
    job = llama.new_job([1, 2], llama.options(depth=0, max_tokens=60, ignore_eos=True))
    batcher, fitted_at = batcher_for(llama, [job], memory=llama.budget), []
    tokens = job.sequence.tokens
    monkeypatch.setattr(batcher.engine, "fit_in", lambda *_: fitted_at.append(len(tokens)))
    while len(tokens) < 40:
        batcher.step()
    batcher.schedule_again()
    run_to_the_end(batcher)
    assert [length for length in fitted_at if 2 < length < 62] == [3, 19, 35, 40, 56]
