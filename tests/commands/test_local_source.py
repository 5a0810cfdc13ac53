"""Replies from a model in the command's own process."""

import signal

import pytest

from mtplx.background.messages import ReplyRequest
from mtplx.commands.local_source import LocalSource
from mtplx.engine.round.engine import Engine
from mtplx.settings.schema import GenerationSettings


@pytest.fixture
def source(checkpoint):
    return LocalSource({"model": str(checkpoint()), "seed": "1", "max_tokens": "9", "depth": "2"})


@pytest.mark.parametrize(("presses", "is_cached"), [(1, True), (2, False)])
def test_a_reply_that_is_stopped_inside_a_round(source, monkeypatch, presses, is_cached):
    """One Ctrl-C lets the round finish, so its prompt is cached. A second does not wait."""
    request, finish = ReplyRequest("A long question. " * 10), Engine.finish

    def interrupted(engine, in_flight):
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)
        return finish(engine, in_flight)

    pieces = source.stream(request)
    first = next(pieces)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Engine, "finish", interrupted)
        next(pieces)
    *_, last = source.stream(request)
    assert last.result.tokens[0] == first.tokens[0]
    assert (last.result.stats.cached_tokens > 170) == is_cached


def test_a_later_change_wins_and_can_ask_for_the_default(source):
    changes = [GenerationSettings(**each) for each in ({"depth": 0}, {"seed": -1}, {"depth": 1})]
    options = source.check(changes).options
    assert (options.sampling.seed, options.speculation.depth, options.max_tokens) == (None, 1, 9)
