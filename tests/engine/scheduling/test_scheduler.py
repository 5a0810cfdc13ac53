"""`Scheduler.schedule`, with no thread and no model."""

import copy
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtplx.engine.request import Request
from mtplx.engine.scheduling.scheduler import EXPECTED_GROWTH, MAX_SCORES, Scheduler
from mtplx.engine.sequence import Sequence
from mtplx.models.layers.model_cache import ModelCache
from mtplx.types import Options
from tests.support.replies import examples


class BytePerToken(NamedTuple):
    available: int

    def sequence(self, tokens):
        return tokens


def new(length, max_tokens=1000):
    return Sequence(Request((1,) * length, Options(), length + max_tokens, 0, frozenset()))


def prefilling(length, done=0, snapshots=(), max_tokens=1000):
    sequence = new(length, max_tokens)
    sequence.attach(ModelCache([]), done, list(snapshots))
    return sequence


def decoding(length, max_tokens=1000):
    """It has `length` tokens, of which the last is its reply's first."""
    sequence = prefilling(length - 1, max_tokens=max_tokens)
    sequence.schedule(length - 1, 0)
    sequence.commit(length - 1, 0, [2])
    return sequence


def test_there_is_nothing_to_schedule_without_sequences():
    assert Scheduler(16).schedule([], []) == ([], [], [], None, [], None)


def test_requests_are_admitted_in_order_up_to_the_limit():
    reply, first, second, third = decoding(5), new(30), new(20), new(10)
    plan = Scheduler(16, max_running=3).schedule([reply], [first, second, third])
    assert (plan.running, plan.waiting, plan.preempted) == ([reply, first, second], [third], [])
    assert (plan.to_attach, plan.batch) == (second, []), "the shortest prompt goes first"


@pytest.mark.parametrize(("allowed", "chunk"), [(None, 4), (100, 4), (3, 3), (0, None)])
def test_the_time_that_is_left_for_prefill_limits_a_shared_chunk(allowed, chunk):
    scheduler, reply, prompt = Scheduler(16, max_running=2), decoding(5), prefilling(100)
    shared = scheduler.schedule([reply, prompt], [], allowed)
    assert dict(shared.batch) == {reply: 1} | ({prompt: chunk} if chunk else {})
    assert scheduler.schedule([prompt], [], allowed).batch == [(prompt, 16)]


def test_every_reply_gets_a_row_beside_the_prompt_that_is_nearest_its_end():
    replies, far, near = [decoding(5), decoding(6)], prefilling(30), prefilling(100, done=80)
    plan = Scheduler(16, max_running=4).schedule([replies[0], far, near, replies[1]], [])
    assert plan.batch == [(replies[0], 1), (near, 4), (replies[1], 1)]
    assert plan.to_attach is None


@pytest.mark.parametrize(
    ("chunk_tokens", "prompt", "expected"),
    [
        (16, {"length": 100}, 16),
        (16, {"length": 100, "done": 95}, 5),
        (16, {"length": 100, "done": 40, "snapshots": [30, 40, 47, 50]}, 7),
        (16, {"length": 100, "done": 40, "snapshots": [90]}, 16),
        (1024, {"length": 70_000, "done": 2**16 - 1}, MAX_SCORES // 2**16 + 1),
    ],
)
def test_a_chunk_ends_at_its_limit_or_the_prompts_end_or_a_snapshot(chunk_tokens, prompt, expected):
    sequence = prefilling(**prompt)
    assert Scheduler(chunk_tokens).schedule([sequence], []).batch == [(sequence, expected)]


def test_a_shared_chunk_is_never_empty():
    reply, prompt = decoding(5), prefilling(30)
    assert Scheduler(1, 2).schedule([reply, prompt], []).batch == [(reply, 1), (prompt, 1)]


@pytest.mark.parametrize(("max_tokens", "runs_ahead"), [(2, False), (3, True)])
def test_no_round_runs_ahead_of_a_replys_last_token(max_tokens, runs_ahead):
    reply = decoding(5, max_tokens)
    reply.schedule(1, 0)
    assert Scheduler(16).schedule([reply], []).batch == ([(reply, 1)] if runs_ahead else [])


def test_admission_leaves_room_for_each_reply_to_grow():
    reply, long, short = decoding(100), new(50), new(50, max_tokens=10)

    def admitted(caches, waiting):
        return Scheduler(16, 3, BytePerToken(caches)).schedule([reply], waiting).running[1:]

    needed = 150 + 2 * EXPECTED_GROWTH
    assert admitted(needed, [long]) == [long]
    assert admitted(needed - 1, [long]) == []
    assert admitted(160 + EXPECTED_GROWTH, [short]) == [short]
    assert admitted(needed - 1, [long, short]) == [], "a later request must not overtake"


def test_the_youngest_are_preempted_and_wait_at_the_front():
    oldest, middle, youngest, queued = decoding(100), decoding(100), decoding(100), new(1, 1)
    plan = Scheduler(16, 4, BytePerToken(199)).schedule([oldest, middle, youngest], [queued])
    assert (plan.running, plan.preempted) == ([oldest], [middle, youngest])
    assert (plan.waiting, plan.batch) == ([middle, youngest, queued], [(oldest, 1)])
    assert plan.free_bytes == 99
    assert not Scheduler(16, 4, BytePerToken(200)).schedule([oldest, middle], []).preempted


def test_a_sequence_that_is_alone_runs_whatever_the_memory():
    scheduler, reply, prompt = Scheduler(16, 2, BytePerToken(10)), decoding(100), new(100)
    plan = scheduler.schedule([reply], [])
    assert (plan.batch, plan.free_bytes) == ([(reply, 1)], 0)
    assert scheduler.schedule([], [prompt]).to_attach is prompt


LENGTHS = st.integers(2, 400)


@examples(50)
@given(
    running=st.lists(
        st.one_of([LENGTHS.map(make) for make in (new, prefilling, decoding)]), max_size=4
    ),
    waiting=st.lists(LENGTHS.map(new), max_size=3),
    caches=st.integers(0, 3000),
)
def test_scheduling_changes_nothing_and_loses_no_sequence(running, waiting, caches):
    def state():
        fields = [vars(sequence) for sequence in running + waiting]
        copies = [
            {k: copy.copy(v) if isinstance(v, list) else v for k, v in f.items()} for f in fields
        ]
        return list(running), list(waiting), copies

    scheduler, before = Scheduler(16, 4, BytePerToken(caches)), state()
    plan = scheduler.schedule(running, waiting)
    assert state() == before
    assert scheduler.schedule(running, waiting) == plan
    assert plan.running + plan.waiting == running + waiting
    assert all(sequence in plan.running and count > 0 for sequence, count in plan.batch)
