"""Prefixes are reused, within a budget, and never change the text."""

import logging

import pytest

from mtplx.engine.caching.prefix_cache import MAX_STATES, STATE
from tests.support.conversations import OPTIONS, ask, turns, words
from tests.support.models import (
    load,
    load_stock,
    restart_prefix_cache,
)
from tests.support.replies import WIDE_MARGINS


@pytest.mark.parametrize(
    ("family", "dtype", "load", "options"),
    [
        ("llama", "bfloat16", load, {}),
        ("llama", "float32", load_stock, {"kv_bits": 8}),
        ("qwen3_5", "float32", load, {}),
        ("qwen3_5", "bfloat16", load, {}),
        ("qwen3_5", "float32", load_stock, {}),
        ("qwen3_5", "bfloat16", load_stock, {}),
        ("gemma4_small", "float32", load_stock, {}),
    ],
)
def test_turns_edits_and_restarts(checkpoint, tmp_path, family, dtype, load, options):
    model = load(checkpoint(family, dtype), **options)
    is_exact = dtype == "float32" or model.platform.is_batch_invariant
    margins = {} if is_exact else WIDE_MARGINS
    restart_prefix_cache(model, tmp_path)
    first = model.encode(turns(words(0, 55)))
    assert ask(model, first, **margins) == 0
    continued = first + model.generate(first, **OPTIONS | margins).tokens + list(b" and so on")
    assert ask(model, continued, **margins) == len(first) + 11
    reply_start = len(first) - len("assistant\n") - 1
    second = turns(words(0, 55), "A reply without its reasoning.", words(1))
    assert ask(model, second, **margins) >= reply_start
    restart_prefix_cache(model, tmp_path)
    edited = [*second[:2], *turns(words(2))]
    assert ask(model, edited, **margins) >= len(model.encode(second[:2])) - len("assistant\n") - 1
    assert ask(model, turns(words(3, 6)), **margins) == 0


def test_a_miss_is_logged_without_the_prompt(llama, caplog):
    caplog.set_level(logging.INFO, "mtplx")
    restart_prefix_cache(llama)
    for last in ("secret one", "secret two"):
        llama.generate(turns(words(0), "Yes.", last), **OPTIONS)
    position = len(llama.encode(turns(words(0), "Yes.", "secret "))) - 13
    assert (
        f"differs from the nearest cached prompt at token {position}, in message 3" in caplog.text
    )
    assert "secret" not in caplog.text


def test_snapshots_share_their_entries_and_are_thinned(checkpoint):
    model, texts = load(checkpoint("qwen3_5")), [words(0)]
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
