"""From a round's tokens to pieces of text."""

from dataclasses import replace

import pytest

from mtplx.engine.output.processor import RoundTokens
from mtplx.engine.output.text import Detokenizer
from mtplx.types import LineLimits
from tests.support import tiny
from tests.support.conversations import PROMPT


def test_a_stop_string_in_the_thinking_does_not_end_the_answer(llama):
    options = {"reasoning_budget": 3, "logit_bias": {97: 50}, "stop": "aa"}
    result = llama.generate([*PROMPT, tiny.THINK], **options)
    assert (result.text, result.stop_string) == ("aaa</think>", "aa")


def output_after(model, rounds, **options):
    """`rounds` are the tokens and the finish reason of each."""
    output = model.new_job(PROMPT, model.options(**options)).output
    output.start(0.0, cached_tokens=0)
    for tokens, finish_reason in rounds:
        output.append(RoundTokens(list(tokens), (), 0, (), finish_reason, 1.0))
    return output


def test_rounds_that_ran_past_a_stop_string_are_dropped(llama):
    output = output_after(llama, [(b"ab", None), (b"cd", None), (b"ef", "length")], stop="bc")
    pieces = output.take_pieces()
    assert [(piece.text, bytes(piece.tokens)) for piece in pieces] == [("a", b"ab"), ("", b"c")]
    assert (output.result.finish_reason, output.result.stats.generated_tokens) == ("stop", 3)


def test_a_stop_string_in_the_text_that_was_held_to_the_end_is_the_finish_reason(
    llama, monkeypatch
):
    """A token that ends inside a character is held back whole, with any text before that."""
    monkeypatch.setattr(Detokenizer, "flush", lambda _: "b.")
    (piece,) = output_after(llama, [(b"a", "length")], stop=".").take_pieces()
    assert (piece.text, piece.result.stop_string, piece.result.finish_reason) == ("ab", ".", "stop")


@pytest.mark.parametrize(
    ("limits", "rounds", "text", "finish_reason"),
    [
        (LineLimits(min_indent=2), [b"a\n ", b"\tb\n", b" c\n  d"], "a\n \tb\n ", "length"),
        (LineLimits(min_indent=2), [b"a\n\n  b"], "a\n", "length"),
        (LineLimits(min_indent=2), [b"a\n   b\n  "], "a\n   b\n  ", "stop"),
        (LineLimits(max_seconds=1.5), [b"a\nb", b"\nc", b"d", b"e\nf"], "a\nb\ncde\n", "length"),
        (LineLimits(max_seconds=1.5), [b"a", b"b", b"c", b"d"], "abcd", "stop"),
    ],
)
def test_line_limits_end_a_reply(llama, limits, rounds, text, finish_reason):
    """Each round takes a second, after a long prefill."""
    output = llama.new_job(PROMPT, replace(llama.options(), line_limits=limits)).output
    output.start(0.0, cached_tokens=0)
    for time, tokens in enumerate(rounds, 100):
        output.append(RoundTokens(list(tokens), (), 0, (), None, time))
    output.append(RoundTokens([tiny.END], (), 0, (), "stop", 200))
    assert "".join(piece.text for piece in output.take_pieces()) == text
    assert (output.result.text, output.result.finish_reason) == (text, finish_reason)
