"""The n-gram index, and the store that keeps such indexes between requests."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtplx.engine.caching.ngram_index import ORDERS, NgramIndex, bytes_for
from mtplx.engine.caching.ngram_store import MAX_CONVERSATIONS, NgramStore
from tests.support.replies import examples


def text_of(seed, length):
    return random.Random(seed).choices(range(250_000), k=length)


def index_of(tokens):
    index = NgramIndex()
    index.extend(tokens)
    return index


def follower(index, context):
    length, end = index.find(context)
    return index.tokens[end] if length else None


def converse(store, prompt, reply):
    """Returns how many tokens were indexed already."""
    index = store.take(prompt)
    indexed = len(index.tokens)
    index.extend(prompt[indexed:] + reply)
    store.put(index, len(prompt))
    return indexed


@examples(25)
@given(st.lists(st.integers(0, 2), min_size=1, max_size=40))
def test_it_finds_the_latest_copy_of_the_longest_repeated_ngram(tokens):
    text, (length, end) = bytes(tokens), index_of(tokens).find(tokens)
    repeated = [n for n in ORDERS if n < len(text) and text[-n:] in text[:-1]]
    if not repeated:
        assert length == 0
        return
    assert length >= repeated[-1]
    assert end == text[:-1].rfind(text[-repeated[-1] :]) + repeated[-1]
    assert text[end - length : end] == text[-length:]


def test_tokens_are_indexed_alike_one_at_a_time_and_all_at_once():
    tokens = text_of(0, 300)
    singly, in_parts = NgramIndex(), index_of(tokens[:100])
    for token in tokens:
        singly.extend([token])
    in_parts.extend(tokens[100:])
    for end in range(ORDERS[-1], len(tokens)):
        assert singly.find(tokens[:end]) == in_parts.find(tokens[:end]) == (min(end, 32), end)


@pytest.mark.parametrize("size", [5, 17, 5000])
def test_the_table_does_not_depend_on_the_size_of_the_parts(size):
    tokens, singly, in_parts = [-1, *text_of(0, 5000)], NgramIndex(), NgramIndex()
    for token in tokens:
        singly.extend([token])
    for start in range(0, len(tokens), size):
        in_parts.extend(tokens[start : start + size])
    assert in_parts._slots == singly._slots


def test_nearly_all_of_a_full_table_can_be_found_and_its_size_is_as_stated():
    tokens = text_of(0, 2**17)
    index = index_of(tokens[:1000])
    index.extend(tokens[1000:])
    ends = range(20, len(tokens), 101)
    found = [end for end in ends if follower(index, tokens[end - 20 : end]) == tokens[end]]
    assert len(found) > 0.95 * len(ends)
    assert index.nbytes == bytes_for(len(tokens))


def test_text_that_was_cut_off_is_not_found():
    tokens, other = text_of(0, 200), text_of(1, 200)
    index = index_of(tokens)
    index.truncate(100)
    assert follower(index, tokens[:150]) is None
    index.extend(other)
    assert follower(index, tokens[:150]) is None
    assert follower(index, other[:150]) == other[150]


def test_a_conversation_keeps_its_index_and_shares_its_replies():
    store, first, reply = NgramStore(10**7), text_of(0, 900), text_of(1, 100)
    assert converse(store, first, reply) == 0
    assert converse(store, first[:200] + text_of(2, 300), []) == 0, "a sub-agent leaves it alone"
    assert converse(store, first + text_of(3, 100), []) == len(first)
    assert follower(store.shared, reply[:50]) == reply[50], "a dropped reply can still be copied"
    assert follower(store.shared, first) == reply[0]
    assert follower(store.shared, first[:50]) is None


def test_the_store_drops_the_oldest_text_to_stay_within_its_memory():
    store = NgramStore(limit := 600_000)
    for seed in range(3 * MAX_CONVERSATIONS):
        converse(store, [1], text_of(seed, 700))
        assert store.used <= limit
    oldest, newest = text_of(0, 700), text_of(seed, 700)
    assert follower(store.shared, oldest[:50]) is None
    assert follower(store.shared, newest[:50]) == newest[50]
    store.shrink(0)
    converse(store, [1], newest)
    assert store.used == 0
