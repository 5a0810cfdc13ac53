"""The limits of the store behind `previous_response_id`."""

import json

import pytest

from mtplx.server.response_store import NotStored, ResponseStore


def add(store, name, previous=None, text="x"):
    """`previous` is a turn."""
    store.add({"id": name, "output": [{"id": f"item of {name}"}]}, previous, [{"content": text}])


def texts(store, name):
    return [item["content"] for item in store.turn(name).conversation()]


def test_the_least_recently_used_response_is_evicted_with_its_items():
    store = ResponseStore(max_responses=2)
    add(store, "a")
    add(store, "b")
    store.turn("a")
    add(store, "c")
    assert [json.loads(store.response(name))["id"] for name in "ac"] == ["a", "c"]
    assert (store.item("item of a"), store.item("item of b")) == (b'{"id": "item of a"}', None)
    with pytest.raises(NotStored, match=r"evicted, since .* 2 responses"):
        store.turn("b")


def test_a_long_chain_is_held_once_and_outlives_its_evicted_responses():
    store, previous = ResponseStore(max_responses=2), None
    for number in range(2000):
        add(store, str(number), previous, f"{number:0100}")
        previous = store.turn(str(number))
    assert texts(store, "1999") == [f"{number:0100}" for number in range(2000)]
    assert 2000 * 100 < store.used_bytes < 2000 * 120
    store.delete("1999")
    store.delete("1998")
    assert store.used_bytes == 0


def test_the_byte_limit_evicts_and_a_conversation_over_it_evicts_nothing():
    store = ResponseStore(max_bytes=2500)
    for name in "abc":
        add(store, name, text="x" * 1000)
    add(store, "long", store.turn("c"), "x" * 2000)
    assert [len(texts(store, name)) for name in "bc"] == [1, 1]
    for name, reason in (("a", "It was evicted"), ("long", "too large")):
        with pytest.raises(NotStored, match=reason):
            store.turn(name)


def test_a_turn_that_was_let_go_during_a_request_is_counted_again():
    store = ResponseStore()
    add(store, "a", text="x" * 1000)
    previous = store.turn("a")
    store.delete("a")
    add(store, "b", previous)
    assert (len(texts(store, "b")), store.used_bytes > 1000) == (2, True)
    store.delete("b")
    assert store.used_bytes == 0
