"""Plain decoding's speed as a share of the limit that memory bandwidth sets."""

import statistics
import time
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from mtplx.model import Model
from mtplx.stats import Piece
from mtplx.tuning.limits import limits_probe

TURNS, TOKENS_PER_TURN = 25, 6


class Turn(NamedTuple):
    bytes_per_second: float
    seconds_per_token: float


def start_reply(model: Model, prompt: list[int]) -> Iterator[Piece]:
    """Start a reply without drafts, and wait for its first token."""
    length = 2 + TURNS * TOKENS_PER_TURN  # the first and the last token are not timed
    pieces = model.stream(prompt, generation_mode="ar", max_tokens=length, ignore_eos=True, seed=0)
    next(pieces)
    return pieces


def time_per_token(pieces: Iterator[Piece]) -> float:
    started = time.perf_counter()
    tokens = sum(len(piece.tokens) for piece in islice(pieces, TOKENS_PER_TURN))
    return (time.perf_counter() - started) / tokens


def print_decoding(model: Model, pieces: Iterator[Piece], bytes_per_token: float) -> None:
    """A shared machine's bandwidth can change by half within a second. So each turn of a few tokens
    is compared with the higher of the bandwidths just before and just after it."""
    probe, turns = limits_probe(model), []
    before = probe.measure(trials=1).bytes_per_second
    for _ in range(TURNS):
        seconds = time_per_token(pieces)
        after = probe.measure(trials=1).bytes_per_second
        turns.append(Turn(max(before, after), seconds))
        before = after
    bandwidth, seconds = map(statistics.median, zip(*turns, strict=True))
    shares = [bytes_per_token / turn.bytes_per_second / turn.seconds_per_token for turn in turns]
    low, middle, high = statistics.quantiles(shares, n=4)
    print(f"  a token reads {bytes_per_token / 1e6:.0f} MB, at {bandwidth / 1e9:.1f} GB a second")
    print(f"  decoding: {1 / seconds:.1f} tokens a second")
    print(f"  share of the limit: {middle:.0%}, with quartiles of {low:.0%} and {high:.0%}")
