"""Drafts by lookup: alone, after a head's tokens, and from other conversations."""

import random
from dataclasses import replace

import mlx.core as mx
import pytest

from mtplx.engine.drafting.acceptance import AcceptanceEstimator
from mtplx.engine.drafting.budget import DraftBudget
from mtplx.engine.drafting.drafter import NO_DRAFT, Draft
from mtplx.engine.drafting.ngram import NgramDrafter
from mtplx.engine.drafting.registry import DrafterSet
from mtplx.kernels.device import Device
from mtplx.types import Speculation
from tests.support.drafters import Scripted
from tests.support.models import restart_prefix_cache
from tests.support.replies import assert_same_reply

PASSAGE = list(range(100, 140))
BUDGET = DraftBudget(2, 8, row_prices=[0.05] * 8, head_gain=1.7, head_rates=[0.95] * 2)


def draft_for(model, tokens, from_head, budget=BUDGET):
    """The round's draft after `tokens`, where a head would draft `from_head`."""
    head = Scripted(tokens + from_head, length=lambda _: len(from_head))
    drafters = DrafterSet(model.loaded, {"scripted": lambda *_: head, "ngram": NgramDrafter})
    options = replace(model.options(), speculation=Speculation(sources=("scripted", "ngram")))
    sequence = model.new_job(tokens, options).sequence
    drafters.attach(sequence)
    return drafters.propose({sequence: budget})[sequence]


def test_a_heads_tokens_are_continued_where_they_start_a_copy(llama):
    draft = draft_for(llama, [*PASSAGE, 1, 2, PASSAGE[4]], PASSAGE[5:7])
    assert draft.tokens.tolist() == PASSAGE[5:13]
    assert draft.sources == ("scripted",) * 2 + ("ngram",) * 6


def test_a_copy_is_taken_up_again_after_the_head_has_drafted_past_an_edit(llama):
    draft = draft_for(llama, [*PASSAGE, 1, *PASSAGE[:10], 2], PASSAGE[11:13])
    assert draft.tokens.tolist() == PASSAGE[11:17]


def test_a_continuation_may_loop_through_the_heads_own_tokens(llama):
    budget = BUDGET._replace(head_gain=9)
    assert draft_for(llama, [1, 2, 3] * 4, [1, 2], budget).tokens.tolist() == [1, 2, 3] * 2 + [1, 2]


def test_a_gpu_continues_the_heads_tokens_without_waiting_for_them(stock, monkeypatch):
    model = stock()
    monkeypatch.setattr(Device, "wait", None)
    draft = draft_for(model, [*PASSAGE, 1, *PASSAGE[:6]], PASSAGE[6:8])
    assert draft.host_tokens is None
    assert draft.tokens.tolist() == PASSAGE[6:14]
    assert draft.sources == ("scripted",) * 2 + ("ngram",) * 6


def test_a_lookup_guesses_once_in_a_round_on_a_gpu(stock, monkeypatch):
    calls, guess = [], NgramDrafter.guess
    monkeypatch.setattr(NgramDrafter, "guess", lambda *args: calls.append(args) or guess(*args))
    draft = draft_for(stock(), [*PASSAGE, 1, *PASSAGE[:6]], PASSAGE[6:8])
    assert set(draft.sources) == {"scripted", "ngram"}
    assert len(calls) == 1


def test_a_long_match_takes_the_whole_round_from_the_head(llama):
    draft = draft_for(llama, [*PASSAGE, 1, *PASSAGE[:32]], [7, 7], BUDGET._replace(head_gain=1))
    assert (draft.tokens.tolist(), set(draft.sources)) == (PASSAGE[32:], {"ngram"})


@pytest.mark.parametrize(
    "change", [{"head_rates": [0.2, 0.2]}, {"row_prices": [0.6] * 8}, {"p_min": 0.7}]
)
def test_a_continuation_that_is_not_worth_its_rows_is_left_out(llama, change):
    draft = draft_for(llama, [*PASSAGE, 1, 2, PASSAGE[4]], PASSAGE[5:7], BUDGET._replace(**change))
    assert draft.sources == ("scripted",) * 2


def test_a_lookup_fills_a_round_in_which_the_head_had_no_confident_token(llama, monkeypatch):
    monkeypatch.setattr(Scripted, "_draft", lambda *_: NO_DRAFT._replace(steps=1))
    budget = BUDGET._replace(estimator=AcceptanceEstimator())
    assert draft_for(llama, [*PASSAGE, 1, *PASSAGE[:4]], [], budget).tokens.tolist()[:2] == [
        104,
        105,
    ]


@pytest.mark.parametrize(
    ("from_head", "confidence", "sent", "expected", "credited"),
    [
        pytest.param([104, 105], 0.15, 0, [104, 105, 106], 2, id="dropped tokens come back"),
        pytest.param([7, 8], 0.35, 2, [104, 105, 106], 0, id="an unsure head is outvoted"),
        pytest.param([104, 8], 0.35, 2, [104, 105, 106], 1, id="from where it differs"),
        pytest.param([7, 8], 0.95, 2, [7, 8], 2, id="a sure head outvotes the match"),
    ],
)
def test_the_head_and_a_match_vote_on_each_token(
    llama, monkeypatch, from_head, confidence, sent, expected, credited
):
    proposed = Draft(
        mx.array(from_head[:sent], mx.int32),
        ("scripted",) * sent,
        confidences=(mx.array([confidence] * 2),),
        steps=2,
        head_tokens=tuple(from_head),
        head_source="scripted",
    )
    monkeypatch.setattr(Scripted, "_draft", lambda *_: proposed)
    budget = BUDGET._replace(lookup_depth=3, estimator=AcceptanceEstimator())
    draft = draft_for(llama, [*PASSAGE, 1, *PASSAGE[:4]], [], budget)
    assert draft.tokens.tolist() == draft.host_tokens == expected
    assert draft.sources == ("scripted",) * credited + ("ngram",) * (len(expected) - credited)


def test_a_fixed_depth_keeps_the_heads_tokens_against_a_match(llama):
    assert draft_for(llama, [*PASSAGE, 1, *PASSAGE[:4]], [7, 8]).tokens.tolist() == [7, 8]


def test_a_copy_ends_where_its_rows_cost_more_than_in_another_round():
    """Rows 5 to 9 pay at the average time of a token, but not at this copy's."""
    budget = DraftBudget(row_prices=[0.2] * 3 + [0.7] * 5, round_price=2.0)
    assert budget.best_length([0.97] * 8)[0] == 8
    assert budget.copy_length([0.97] * 8)[0] == 3
    assert budget.copy_length_after([0.97], [0.97] * 7)[0] == 2


def test_a_copy_is_not_followed_where_no_row_could_pay(llama, monkeypatch):
    budget = DraftBudget(0, 8, row_prices=[0.9, 0.6] + [0.7] * 6, round_price=1.5)
    assert budget.copy_length([0.99 * budget.min_copy_chance()] + [1.0] * 7)[0] == 0
    assert draft_for(llama, [*PASSAGE, 1, *PASSAGE[:32]], [], budget).sources
    monkeypatch.setattr(NgramDrafter, "guess", None)
    assert not draft_for(llama, [*PASSAGE, 1, PASSAGE[0]], [], budget).sources


@pytest.mark.parametrize("mode", [{"depth": 1}, {"generation_mode": "auto"}])
def test_mixed_drafts_leave_the_text_as_it_is(model, mode):
    prompt, options = list(b"abc abc ab"), {"max_tokens": 60, "ignore_eos": True, "temperature": 0}
    plain = model.generate(prompt, depth=0, cache_prompt=False, **options)
    mixed = model.generate(prompt, speculative_ngram=True, cache_prompt=False, **mode, **options)
    assert_same_reply(mixed, plain)
    assert set(mixed.stats.by_source) == {"draft-mtp", "ngram"}


@pytest.mark.parametrize(("first", "second"), [(True, True), (True, False), (False, True)])
def test_another_conversation_is_drawn_on_only_if_both_use_the_prefix_cache(llama, first, second):
    restart_prefix_cache(llama)
    prompt = random.Random(0).choices(range(200), k=20)
    options = {"max_tokens": 60, "ignore_eos": True, "temperature": 100, "seed": 1}
    before, again = (
        llama.generate(prompt, spec_type="ngram", cache_prompt=use, **options)
        for use in (first, second)
    )
    assert_same_reply(again, before)
    assert before.stats.accepted < 5
    assert again.stats.accepted > 40 if first and second else again.stats.accepted < 5
