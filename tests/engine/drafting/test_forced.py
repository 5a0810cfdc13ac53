"""Drafts from a grammar."""

from mtplx.types import Grammar
from tests.support.conversations import PROMPT


def test_forced_spans_are_drafted_for_free(model):
    grammar = Grammar("gbnf", 'root ::= "The answer is " [0-9] ", and that is all."')
    result = model.generate(PROMPT, grammar=grammar)
    forced = result.stats.by_source["grammar"]
    assert result.text.startswith("The answer is ")
    assert forced.accepted == forced.drafted >= 28
    assert result.stats.forwards <= 4


def test_a_grammar_for_drafts_changes_no_output(llama):
    options = {
        "max_tokens": 30,
        "ignore_eos": True,
        "logit_bias": dict.fromkeys(range(97, 123), 20),
    }
    plain = llama.generate(PROMPT, depth=0, **options)
    grammar = Grammar("gbnf", f'root ::= "{plain.text[2:14]}" "0000"')
    result = llama.generate(PROMPT, spec_type="none", draft_grammar=grammar, **options)
    assert result.tokens == plain.tokens
    assert 11 <= result.stats.by_source["grammar"].accepted < result.stats.drafted
