import pytest

from mtplx.engine.grammar import Matcher
from mtplx.types import Grammar
from tests.support.tiny import VOCABULARY


@pytest.fixture
def matcher(llama):
    """Makes a matcher over the tiny vocabulary, in which a byte's token is its value."""
    return lambda text, kind="gbnf": Matcher(Grammar(kind, text), llama.tokenizer, VOCABULARY)


@pytest.fixture
def accepts(llama):
    """Whether the matcher takes all of a text or a list of tokens, and can end there."""

    def check(matcher, text):
        matcher.rewind(0)
        tokens = text.encode() if isinstance(text, str) else text
        taken = all(matcher.advance(token) for token in tokens)
        return taken and bool(matcher.allowed()[min(llama.tokenizer.end_tokens)])

    return check
