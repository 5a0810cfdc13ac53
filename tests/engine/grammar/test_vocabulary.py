"""Which tokens match which text."""

import json

import numpy as np
import pytest

from mtplx.types import Grammar
from tests.support.tiny import END, THINK, UNTHINK, VOCABULARY

START, CALL = 256, 260


@pytest.mark.parametrize(
    ("grammar", "tokens"),
    [
        (Grammar("gbnf", 'root ::= "<tool_call>" "a"'), [CALL, *b"a"]),
        (Grammar("lark", 'start: "<|im_start|>" "a"'), [START, *b"a"]),
        (Grammar("lark", 'start: <tool_call> "a" <[256]>'), [CALL, *b"a", START]),
        (Grammar("lark", 'start: "a<|im_end|>b"'), [*b"a<|im_end|>b"]),
        (
            Grammar("json_schema", json.dumps({"const": "a <tool_call> b"})),
            [*b'"a ', CALL, *b' b"'],
        ),
    ],
)
def test_an_added_token_in_a_literal_is_written_once(llama, grammar, tokens):
    result = llama.generate("Hi", grammar=grammar, max_tokens=30)
    assert [token for token in result.tokens if token != END] == tokens


def test_free_text_allows_every_added_token_but_ends_only_where_it_may(matcher):
    free = matcher(r'start: /[^!]*/ "!"', "lark")
    assert set(range(256, VOCABULARY)) - set(np.flatnonzero(free.allowed())) == {END}
    assert free.advance(THINK) and free.advance(START)


def test_an_added_token_counts_as_all_of_its_characters(matcher):
    assert matcher("start: /.{0,7}/", "lark").allowed()[[THINK, UNTHINK]].tolist() == [True, False]


def test_lark_that_names_a_token_matches_added_tokens_by_name_only(matcher, accepts):
    named = matcher(r'start: /(.|\n)*/ </think> "a"', "lark")
    assert accepts(named, [*b"hm", UNTHINK, *b"a"])
    assert not accepts(named, [THINK, UNTHINK, *b"a"])
    assert not accepts(named, "</think>a")
