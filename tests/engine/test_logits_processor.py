"""Penalties, grammar masks and the reasoning budget."""

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtplx.engine.logits_processor import REPETITION_WINDOW
from mtplx.types import Grammar
from tests.support import tiny
from tests.support.conversations import PROMPT
from tests.support.replies import examples


def test_penalties_and_logprobs_have_their_stated_values(llama):
    def scores(prompt, **options):
        entries = llama.generate(prompt, depth=0, logprobs=20, ignore_eos=True, **options).logprobs
        return [entry.token for entry in entries], dict(entries[-1].top)

    bias = {"logit_bias": {97: 30, 98: 20}, "max_tokens": 3}
    (tokens, before), (_, after) = (
        scores(PROMPT, **bias),
        scores(PROMPT, presence_penalty=0.5, frequency_penalty=0.25, **bias),
    )
    assert tokens == [97] * 3
    assert (before[97] - before[98]) - (after[97] - after[98]) == pytest.approx(
        0.5 + 2 * 0.25, abs=1e-4
    )
    assert np.exp(list(before.values())).sum() == pytest.approx(1, abs=1e-4)
    repeated = llama.generate(PROMPT, max_tokens=40, repetition_penalty=10, ignore_eos=True).tokens
    assert len(set(repeated) - set(PROMPT)) == 40


@pytest.mark.parametrize("budget", [0, 5])
def test_the_budget_closes_the_thinking_and_then_the_grammar_holds(model, budget):
    options = {"reasoning_budget": budget, "grammar": Grammar("gbnf", 'root ::= "yes"')}
    result = model.generate([*PROMPT, tiny.THINK, 10], **options)
    assert result.tokens[budget:] == [tiny.UNTHINK, *b"yes", tiny.END]


def penalized_by_hand(logits, prompt, reply, penalties):
    logits = logits.astype(np.float64)
    for token in set((prompt + reply)[-REPETITION_WINDOW:]):
        logits[token] *= 1 / penalties.repetition if logits[token] > 0 else penalties.repetition
    for token in set(reply):
        logits[token] -= penalties.presence + penalties.frequency * reply.count(token)
    for token, bias in penalties.logit_bias.items():
        logits[token] += bias
    return logits


FEW_TOKENS = st.integers(0, 3)  # so that a draft repeats itself and the reply


@examples(100)
@given(
    # Each token of the prompt is its own, so it shows when that leaves the window.
    prompt=st.sampled_from([1, 5, 55, 60, 63, 64, 70]).map(lambda size: list(range(3, 3 + size))),
    reply=st.lists(FEW_TOKENS, max_size=6),
    unconfirmed=st.lists(FEW_TOKENS, max_size=6),
    runs_ahead=st.booleans(),
    dtype=st.sampled_from([mx.float32, mx.bfloat16]),
    options=st.fixed_dictionaries(
        {
            "repetition_penalty": st.sampled_from([1, 1.5, 0.5]),
            "presence_penalty": st.sampled_from([0, 0.7]),
            "frequency_penalty": st.sampled_from([0, -0.4]),
            "logit_bias": st.sampled_from([None, {1: 2.5, 200: -3}]),
        }
    ),
)
def test_penalties_on_the_device_equal_those_by_hand(
    llama, prompt, reply, unconfirmed, runs_ahead, dtype, options
):
    """A verify pass has a row for each prefix of the draft. A round that runs ahead has one row,
    which follows the token that is in flight."""
    options = llama.options(reasoning_budget=99, **options)
    processor = llama.new_job(prompt, options).sequence.logits_processor
    processor.advance(reply)
    unconfirmed = unconfirmed[:1] if runs_ahead else unconfirmed
    seen = [unconfirmed] if runs_ahead else [unconfirmed[:n] for n in range(len(unconfirmed) + 1)]
    logits = mx.array(np.random.RandomState(0).randn(len(seen), tiny.VOCABULARY)).astype(dtype)
    rows = np.array(logits.astype(mx.float32))
    expected = [
        penalized_by_hand(row, prompt, reply + tokens, options.penalties)
        for row, tokens in zip(rows, seen, strict=True)
    ]
    penalized = processor.penalize(logits, mx.array(unconfirmed, mx.int32))
    np.testing.assert_allclose(np.array(penalized), expected, atol=1e-5)
