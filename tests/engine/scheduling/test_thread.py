"""The thread that drives the engine for a server."""

import gc
import logging
import queue
import threading
import weakref

import mlx.core as mx
import pytest

from mtplx.engine.scheduling.batcher import Batcher
from mtplx.engine.scheduling.pool import ModelPool
from mtplx.engine.scheduling.runner import ModelRunner
from mtplx.engine.scheduling.thread import EngineThread
from mtplx.engine.sequence import Sequence
from mtplx.types import BusyError, ClusterError, EngineError, ModelError
from tests.support.conversations import PROMPT
from tests.support.models import load, load_stock
from tests.support.scenarios import assert_holds_nothing

PATIENCE = 60  # seconds, after which a thread that hangs fails the test
OPTIONS = {"max_tokens": 5, "ignore_eos": True, "depth": 2}


class Served:
    """A model behind an engine's thread."""

    def __init__(self, model, max_running=1, max_waiting=1, idle_seconds=None):
        self.model, self.unloads = model, queue.Queue()
        self.name, self.budget, self.weight_bytes = model.name, model.budget, 0
        self.runner = ModelRunner(self, max_running)
        self.thread = EngineThread(ModelPool([self.runner], idle_seconds), max_waiting)

    def load(self):
        return self.model.engine

    def unload(self):
        try:
            self.model.unload()
        finally:
            self.unloads.put(True)

    def wait_for_the_unload(self):
        self.unloads.get(timeout=PATIENCE)

    def submit(self, deliver=None, **options):
        job = self.model.new_job(PROMPT[:4], self.model.options(**OPTIONS | options))
        events = queue.Queue()
        self.thread.submit(self.runner, {job: deliver or events.put})
        return job, events

    def ask(self):
        return last_event(self.submit()[1])


class Afresh(Served):
    """Its engine is its own, so that a test may leave it broken."""

    def load(self):
        return self.model.new_engine()


def last_event(events):
    """The result, or the error."""
    while True:
        event = events.get(timeout=PATIENCE)
        if isinstance(event, Exception):
            return event
        if event.result:
            return event.result


@pytest.fixture(params=[load, load_stock], ids=["kernels", "mac"])
def served(request, checkpoint):
    served = Served(request.param(checkpoint("qwen3_5")), idle_seconds=0.001)
    served.wait_for_the_unload()
    yield served
    served.thread.stop()


def failing(error):
    def fail(*arguments, **keywords):
        raise error("planted")

    return fail


def test_an_idle_model_is_unloaded_and_comes_back_after_a_failed_reload(served, monkeypatch):
    assert not served.runner.batcher
    before = served.ask()
    served.wait_for_the_unload()
    with monkeypatch.context() as patch:
        patch.setattr("mtplx.models.loader.load", failing(ModelError))
        assert isinstance(served.ask(), ModelError)
    assert not served.runner.batcher
    assert served.ask().tokens == before.tokens


@pytest.mark.parametrize("fails", [False, True], ids=["finished", "failed"])
def test_an_unload_frees_the_weights_and_the_last_job(served, monkeypatch, fails):
    held, commit = [], failing(RuntimeError) if fails else Sequence.commit

    def noting(sequence, *arguments):
        held.extend(map(weakref.ref, [sequence, served.model.loaded.target]))
        return commit(sequence, *arguments)

    monkeypatch.setattr(Sequence, "commit", noting)
    # pytest would keep the log's record, and with that the traceback.
    monkeypatch.setattr(logging.getLogger("mtplx.engine.scheduling.thread"), "disabled", True)
    assert isinstance(served.ask(), RuntimeError) == fails
    served.wait_for_the_unload()
    gc.collect()
    assert {reference() for reference in held} == {None}


def test_requests_are_served_after_an_unload_that_failed(served, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(served.model, "unload", failing(OSError))
        before = served.ask()
        served.wait_for_the_unload()
    assert served.ask().tokens == before.tokens
    assert "could not be unloaded" in caplog.text


def test_a_full_queue_refuses_and_a_stop_leaves_nothing_in_the_engine(llama):
    served = Served(llama)
    thread = served.thread
    try:
        (_, events), (second, _) = (served.submit(max_tokens=8000) for _ in range(2))
        with pytest.raises(BusyError, match="2 requests"):
            served.submit()
        second.is_cancelled = True
        served.submit()
        events.get(timeout=PATIENCE)
    finally:
        thread.stop()
    assert_holds_nothing(llama.engine)


def test_abandoning_fails_what_is_under_way_and_not_what_has_finished(llama):
    served = Afresh(llama, max_running=2, max_waiting=0)
    thread, error = served.thread, ClusterError("planted")
    try:
        (_, endless), (short, events) = (served.submit(max_tokens=n) for n in (8000, 1))
        last_event(events)
        thread.abandon(error)
        assert last_event(endless) is error
        assert (short.error, events.empty()) == (None, True)
        with pytest.raises(ClusterError):
            served.submit()
    finally:
        thread.stop()


def test_the_engines_thread_leaves_nothing_to_free_after_it_is_joined(llama, monkeypatch):
    """MLX would take the GIL for that, which aborts a process that is ending."""
    clearing, clear = [], mx.clear_streams
    monkeypatch.setattr(
        mx, "clear_streams", lambda: clearing.append(threading.current_thread().name) or clear()
    )
    Afresh(llama).thread.stop()
    assert clearing == ["engine"]


class Panic(BaseException):
    """What a Rust library raises."""


@pytest.mark.parametrize("error", [RuntimeError, Panic])
def test_a_thread_that_cannot_go_on_fails_every_request_and_says_so(llama, monkeypatch, error):
    served = Afresh(llama)
    thread, failures = served.thread, queue.Queue()
    thread.on_failure = lambda: failures.put(thread.failure)
    (_, running), (_, waiting) = (served.submit(max_tokens=8000) for _ in range(2))
    monkeypatch.setattr(Batcher, "step", failing(error))
    failure = failures.get(timeout=PATIENCE)
    assert isinstance(failure, EngineError)
    assert error.__name__ in str(failure)
    assert last_event(running) is last_event(waiting) is failure
    with pytest.raises(EngineError):
        served.submit()
    thread.stop()
    assert failures.empty()


def test_a_receiver_that_raises_cancels_only_its_own_job(llama):
    served = Afresh(llama)
    thread = served.thread
    try:
        job, _ = served.submit(failing(OSError), max_tokens=8000)
        assert len(last_event(served.submit()[1]).tokens) == OPTIONS["max_tokens"]
        assert (job.is_cancelled, thread.failure) == (True, None)
    finally:
        thread.stop()
