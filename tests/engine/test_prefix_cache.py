"""Prefixes are reused, within a budget, and never change the text."""

import logging
import stat
import threading
from dataclasses import replace

import mlx.core as mx
import pytest

import mtplx
from mtplx.engine.caching.disk import DiskStore
from mtplx.engine.caching.prefix_cache import MAX_STATES, STATE, PrefixCache
from mtplx.engine.scheduling.scheduler import Scheduler
from mtplx.engine.scheduling.thread import EngineThread
from tests.support.conversations import OPTIONS, ask, turns, words
from tests.support.models import batcher_for, load_stock, run_to_the_end


def restart(model, folder=None, capacity=10**9, maker="us"):
    if model.engine.prefix_cache.disk:
        model.engine.prefix_cache.disk.close()
    model.engine.prefix_cache = PrefixCache(model.budget, model.tokenizer)
    if folder:
        model.engine.prefix_cache.attach(DiskStore(folder, maker, capacity))
    return model.engine.prefix_cache


@pytest.mark.parametrize(
    ("family", "load", "options"),
    [
        ("llama", mtplx.load, {}),
        ("llama", load_stock, {"kv_bits": 8}),
        ("qwen3_5", mtplx.load, {}),
        ("qwen3_5", load_stock, {}),
        ("gemma4_small", load_stock, {}),
    ],
)
def test_turns_edits_and_restarts(checkpoint, tmp_path, family, load, options):
    model = load(checkpoint(family, "bfloat16"), **options)
    restart(model, tmp_path)
    first = model.encode(turns(words(0, 55)))
    assert ask(model, first) == 0
    continued = first + model.generate(first, **OPTIONS).tokens + list(b" and so on")
    assert ask(model, continued) == len(first) + 11
    reply_start = len(first) - len("assistant\n") - 1
    second = turns(words(0, 55), "A reply without its reasoning.", words(1))
    assert ask(model, second) >= reply_start
    restart(model, tmp_path)
    edited = [*second[:2], *turns(words(2))]
    assert ask(model, edited) >= len(model.encode(second[:2])) - len("assistant\n") - 1
    assert ask(model, turns(words(3))) == 0


def test_a_miss_is_logged_without_the_prompt(llama, caplog):
    caplog.set_level(logging.INFO, "mtplx")
    restart(llama)
    for last in ("secret one", "secret two"):
        llama.generate(turns(words(0), "Yes.", last), **OPTIONS)
    position = len(llama.encode(turns(words(0), "Yes.", "secret "))) - 13
    assert (
        f"differs from the nearest cached prompt at token {position}, in message 3" in caplog.text
    )
    assert "secret" not in caplog.text


@pytest.mark.parametrize("damage", ["flip", "truncate", "header", "swap", "foreign"])
def test_a_damaged_or_foreign_entry_is_never_used(llama, tmp_path, damage):
    folder = tmp_path / "prefixes"
    restart(llama, folder)
    for seed in (0, 1):
        ask(llama, [seed, *words(seed, 60).encode()])
    restart(llama)
    one, two = folder.iterdir()
    assert {stat.S_IMODE(path.stat().st_mode) for path in (one, two)} == {0o600}
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    contents = {path: path.read_bytes() for path in (one, two)}
    for path, data in contents.items():
        flipped = data[:-999] + bytes([data[-999] ^ 1]) + data[-998:]
        other = contents[two if path == one else one]
        path.write_bytes(
            {
                "flip": flipped,
                "truncate": data[:-50],
                "header": b"\xff" + data,
                "swap": other,
                "foreign": data,
            }[damage]
        )
    restart(llama, folder, maker="others" if damage == "foreign" else "us")
    assert ask(llama, [0, *words(0, 60).encode()]) == 0
    assert ask(llama, [0, *words(0, 60).encode()]) > 290


def test_both_tiers_keep_to_their_sizes_and_to_the_latest(llama, tmp_path):
    prefixes = restart(llama, tmp_path, capacity=1_500_000)
    prefixes.shrink(900_000)
    prompts = [[seed, *words(seed, 60).encode()] for seed in range(6)]
    for prompt in prompts:
        llama.generate(prompt, **OPTIONS)
        assert 0 < prefixes.used <= 900_000
    restart(llama, tmp_path, capacity=1_500_000)
    assert 1_000_000 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= 1_500_000
    assert (ask(llama, prompts[5]) > 290, ask(llama, prompts[0])) == (True, 0)


def test_snapshots_share_their_entries_and_are_thinned(checkpoint):
    model, texts = mtplx.load(checkpoint("qwen3_5")), [words(0)]
    prefixes = model.engine.prefix_cache
    for turn in range(12):
        model.generate(turns(*texts), **{**OPTIONS, "max_tokens": 1})
        texts += ["ok", words(turn, 6)]
    length = len(model.encode(turns(*texts)))
    entries = sum(
        a.nbytes
        for name, arrays in prefixes._memory.items()
        if not name.endswith(STATE)
        for a in arrays.values()
    )
    assert (
        entries < 2.5 * length * model.budget.footprint.per_token
    )  # unshared, it would be over 15
    assert sum(name.endswith(STATE) for name in prefixes._memory) <= MAX_STATES + 2
    assert ask(model, turns(words(0), "ok", "A different second question.")) > 100


def test_under_a_small_budget_requests_wait_or_pause_and_keep_their_text(llama):
    restart(llama)
    jobs = [
        (list(words(i).encode()), llama.options(**{**OPTIONS, "max_tokens": 900, "seed": i}))
        for i in range(3)
    ]
    small = replace(
        llama.budget,
        total=llama.budget.weights + int(llama.budget.sequence(100 + 512) * 2.05 / 0.65),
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
    model = mtplx.load(checkpoint("qwen3_5"))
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


def test_the_engines_thread_leaves_nothing_to_free_after_it_is_joined(llama, monkeypatch):
    """MLX would take the GIL for that, which aborts a process that is ending."""
    clearing, clear = [], mx.clear_streams
    monkeypatch.setattr(
        mx, "clear_streams", lambda: clearing.append(threading.current_thread().name) or clear()
    )
    EngineThread(llama.new_engine, Scheduler(16), 0).stop()
    assert clearing == ["engine"]


def test_the_budget_sets_the_context_window(llama):
    budget = replace(llama.budget, total=llama.budget.weights + 4_000_000)
    window = budget.context_window(8192, None)
    assert budget.sequence(window) <= budget.caches < budget.sequence(window + 2)
    with pytest.raises(mtplx.OptionError, match=f"room for {window} tokens"):
        budget.context_window(8192, window + 1)


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_a_paused_reply_goes_on_from_the_cache(checkpoint, family):
    model = mtplx.load(checkpoint(family))
    request = list(words(0).encode()), model.options(**OPTIONS)
    job = model.new_job(*request)
    batcher = batcher_for(model, [job], engine=model.engine)
    while job.output.stats.generated_tokens < 4:
        batcher.step()
    model.engine.cache_prefix(job.sequence)
    model.engine.release(job.sequence)
    assert batcher.step()[0].event.tokens, "one pass is enough"
    run_to_the_end(batcher)
    assert job.output.result.tokens == model.generate_afresh(*request).tokens
