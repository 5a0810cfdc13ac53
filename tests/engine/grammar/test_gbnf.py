"""GBNF has the language that it has in llama.cpp, or is refused with the reason."""

import itertools
import random

import pytest

from mtplx.engine.grammar import translate
from mtplx.engine.grammar.gbnf import lexemes
from mtplx.types import OptionError
from tests.engine.grammar.random_grammars import ALPHABET, as_gbnf, random_rules, sentences
from tests.support.tiny import THINK, UNTHINK


@pytest.mark.parametrize(
    ("grammar", "fits", "misfits"),
    [
        ('root ::= text "."\ntext ::= [^\\n]+', "a.b.", "a.b"),
        (r'root ::= "\u00e9\[\x41\U0001F600\x7f"', "é[A😀\x7f", "e"),
        (r"root ::= [^\u0000-\u001f]", " ", "\t"),
        (r"root ::= [a\-z] [+-]", "--", "b-"),
        ("root ::= start\r\nstart ::= . # any\r\n", "\n", "ab"),
        ('root ::= "a"\nroot ::= "b"', "b", "a"),
        ('root ::=\n | "a" |\n ("b"\n "c"){ 1 , 2 }', "bcbc", "bcbcbc"),
        ('root ::= "a" | "b" x\nx ::= "c" x', "a", "bc"),
        ("root ::= [a-z] root?", "a" * 5000, ""),
        ("root ::= [a-z ] root root | [a-z ]", "a" * 41, "a" * 40),
        ('root ::= <think> !</think>* </think> "a"', [THINK, 98, UNTHINK, 97], "<think></think>a"),
        ('root ::= <[97-98]> "x" | <[98,99]> "y"', "by", "ay"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_the_language(matcher, accepts, grammar, fits, misfits):
    assert accepts(matcher(grammar), fits)
    assert not accepts(matcher(grammar), misfits)


@pytest.mark.parametrize(
    ("grammar", "reason"),
    [
        ('root ::= root "a"', "'root' is left recursive"),
        ('root ::= x\nx ::= "a"? x x | "b"', "'x' is left recursive"),
        ('root ::= "a" root', "no text matches"),
        ("root ::= x", "'x' is not defined"),
        ('x ::= "a"', "'root' is not defined"),
        ('root ::= "a"\n | "b"', "a rule's name in line 2"),
        (r'root ::= "\d"', "escape"),
        ('root ::= ("a"', "at the end"),
        ('root ::= "a"{2001}', "2000 required repetitions"),
        ('root ::= "a"{2000}{2000}', "shortest match"),
        ("root ::= " + "(" * 257, "256 levels"),
        ('root ::= !<think>* "a"', "both possible"),
        ("root ::= <nothing>", "not one token"),
        ("root ::= <|im_end|>", "only end tokens"),
    ],
    ids=lambda value: value[:30],
)
def test_a_refusal_gives_the_reason(matcher, grammar, reason):
    with pytest.raises(OptionError, match=reason):
        matcher(grammar)


@pytest.mark.parametrize("uses_lexemes", [True, False])
def test_random_grammars_accept_exactly_their_sentences(
    matcher, accepts, monkeypatch, uses_lexemes
):
    translate.cache_clear()
    if not uses_lexemes:
        monkeypatch.setattr(lexemes, "MAX_EXPANDED_NODES", 0)
        monkeypatch.setattr(lexemes, "MAX_REGEX_NODES", 0)
    texts = ["".join(each) for n in range(5) for each in itertools.product(ALPHABET, repeat=n)]
    compared = 0
    for seed in range(150):
        rules = random_rules(random.Random(seed))
        try:
            compiled = matcher(as_gbnf(rules))
        except OptionError as error:
            assert "left recursive" in str(error) or not sentences(rules, 4)
            continue
        accepted = {text for text in texts if accepts(compiled, text)}
        assert accepted == sentences(rules, 4), as_gbnf(rules)
        compared += 1
    assert compared > 100
