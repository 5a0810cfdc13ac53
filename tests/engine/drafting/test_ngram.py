"""Drafts from the context."""

import random

from hypothesis import given
from hypothesis import strategies as st

from mtplx.engine.drafting.ngram import SuffixAutomaton
from tests.support.replies import examples


@examples(25)
@given(st.lists(st.integers(0, 2), max_size=40))
def test_the_index_finds_the_longest_repeated_suffix(tokens):
    index = SuffixAutomaton()
    for size, token in enumerate(tokens, start=1):
        index.append(token)
        text, (length, end) = bytes(tokens[:size]), index.match
        assert length == max(n for n in range(size) if text[size - n :] in text[:-1])
        assert not length or (end < size and text[end - length : end] == text[-length:])


def test_the_index_grows_linearly_to_128k():
    index, chance = SuffixAutomaton(), random.Random(0)
    for position in range(131072):
        index.append(position % 50 if position % 4000 < 3000 else chance.randrange(500))
    assert len(index._next) <= 2 * 131072
    assert sum(map(len, index._next)) <= 3 * 131072
