"""The round: speculation changes the speed and nothing else."""

import random

import mlx.core as mx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtplx.types import Grammar
from tests.support import tiny
from tests.support.conversations import PROMPT
from tests.support.drafters import Scripted, generate_with
from tests.support.models import generate_in_chunks
from tests.support.replies import BFLOAT16_TOLERANCE, WIDE_MARGINS, assert_same_reply, examples

GRAMMARS = [
    None,
    Grammar("gbnf", 'root ::= ("item " [a-c]+ ", ")+ "done"'),
    Grammar(
        "json_schema",
        '{"properties": {"name": {"maxLength": 5}, "ok": {"type": "boolean"}}, "required": ["ok"], "type": "object"}',
    ),
]


@pytest.mark.parametrize(
    "sampled", [{}, {"temperature": 0.3, "top_k": 40, "top_p": 0.95, "min_p": 0.02}]
)
def test_every_depth_and_gate_gives_the_same_tokens(model, sampled):
    options = {"max_tokens": 18, "ignore_eos": True, "seed": 3, **sampled}
    plain = model.generate(PROMPT, depth=0, **options)
    assert (plain.stats.forwards, plain.stats.drafted, plain.finish_reason) == (18, 0, "length")
    for drafting in [
        *({"depth": depth} for depth in (1, 2, 3)),
        {"depth": 8, "experimental": True, "spec_draft_sampling": "greedy"},
        {"spec_type": "draft-mtp", "spec_draft_n_max": 16, "spec_draft_p_min": 0.15},
        {"generation_mode": "mtp"},
        {"generation_mode": "auto"},
    ]:
        result = model.generate(PROMPT, **drafting, **options)
        assert (result.tokens, result.text) == (plain.tokens, plain.text)
        assert result.stats.accepted > 0, drafting
        assert result.stats.forwards + result.stats.accepted == 18


@pytest.mark.parametrize(
    "drafting", [{"depth": 3}, {"depth": 3, "spec_draft_sampling": "greedy"}, {}]
)
def test_drafts_change_nothing_in_bfloat16(bfloat16, drafting):
    """With these margins, coupled drafts are nearly all accepted and greedy ones rejected."""
    options = {
        "max_tokens": 12,
        "ignore_eos": True,
        "seed": 3,
        "presence_penalty": 1,
        **WIDE_MARGINS,
    }
    result = bfloat16.generate(PROMPT, **drafting, **options)
    assert_same_reply(result, bfloat16.generate(PROMPT, depth=0, **options), BFLOAT16_TOLERANCE)
    assert result.stats.drafted > 0


def test_seeds_differ_and_chunks_do_not(model):
    options = {"max_tokens": 12, "temperature": 1, "depth": 2, "ignore_eos": True}
    whole = generate_in_chunks(model, PROMPT, 240, seed=1, **options)
    for chunk_tokens in (1, 7, len(PROMPT) - 1):
        chunked = generate_in_chunks(model, PROMPT, chunk_tokens, seed=1, **options)
        assert (chunked.tokens, chunked.stats.accepted) == (whole.tokens, whole.stats.accepted)
    assert model.generate(PROMPT, seed=2, **options).tokens != whole.tokens


@examples(20)
@given(
    errors=st.sampled_from([0, 0.3, 1]),
    seed=st.integers(0, 99),
    thinking=st.booleans(),
    options=st.fixed_dictionaries(
        {"temperature": st.sampled_from([0, 0.8]), "grammar": st.sampled_from(GRAMMARS)},
        optional={
            "repetition_penalty": st.just(1.5),
            "presence_penalty": st.just(0.7),
            "frequency_penalty": st.just(-0.4),
            "logit_bias": st.just({97: 2.5, tiny.UNTHINK: 2}),
            "reasoning_budget": st.integers(0, 9),
            "logprobs": st.just(2),
        },
    ),
    gate=st.sampled_from(
        [{}, {"spec_draft_p_min": 0.13}, {"spec_draft_n_max": 6, "spec_draft_n_min": 2}]
    ),
)
def test_any_drafter_under_any_rules_gives_plain_tokens(
    model, errors, seed, thinking, options, gate
):
    prompt, options = PROMPT + [tiny.THINK] * thinking, {**options, "seed": seed, "max_tokens": 12}
    plain, chance = model.generate(prompt, depth=0, **options), random.Random(seed)
    drafter = Scripted(
        prompt + plain.tokens, lambda _: chance.random() < errors, lambda _: chance.randint(0, 9)
    )
    for result in (
        generate_with(model, drafter, prompt, **options),
        model.generate(prompt, **gate, **options),
    ):
        assert_same_reply(result, plain)
        if model.platform.is_batch_invariant:
            assert result.logprobs == plain.logprobs


def test_a_round_waits_for_the_device_once(stock, monkeypatch):
    model, waits = stock(), []
    options = {"ignore_eos": True, "cache_prompt": False}
    evaluate = mx.eval
    monkeypatch.setattr(mx, "eval", lambda *arrays: waits.append(1) or evaluate(*arrays))
    stats = model.generate(PROMPT, depth=3, max_tokens=15, **options).stats
    assert len(waits) == stats.forwards
    waits.clear()
    gate = {"spec_type": "draft-mtp", "spec_draft_n_max": 16, "spec_draft_p_min": 0.01}
    stats = model.generate(PROMPT, max_tokens=60, **options, **gate).stats
    assert len(waits) <= 5 * stats.forwards < stats.drafted / 2
