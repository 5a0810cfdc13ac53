"""Rank 0's target, which tells the other ranks what it does, and the loop in which they obey.

A message is a list of orders: changes to caches since the last one, then perhaps a pass. Caches
and snapshots are known by number. Drafts, sampling and the output layer stay on rank 0.
"""

import itertools
import signal
import time
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from mtplx.cluster.communicator import BEAT, Communicator
from mtplx.kernels.interface import Arrays, Run, Snapshot, to_list
from mtplx.models.layers.caches import ModelCache
from mtplx.models.target import HiddenStates, Segment, Target

TAG = "number"  # within a snapshot


class Orders:
    def __init__(self) -> None:
        self._waiting: deque[list[Any]] = deque()  # the collector adds to it, on any thread
        self._numbers = itertools.count()

    def add(self, *order: Any) -> None:
        self._waiting.append(list(order))

    def take(self) -> list[list[Any]]:
        return [self._waiting.popleft() for _ in range(len(self._waiting))]

    def number(self) -> int:
        return next(self._numbers)

    def drop_with(self, owner: Any, number: int) -> None:
        weakref.finalize(owner, self.add, "drop", number)


class MirroredCache(ModelCache):
    def __init__(self, own: ModelCache, orders: Orders) -> None:
        super().__init__(own.layers)
        self._orders, self.number = orders, orders.number()
        orders.add("new", self.number)
        orders.drop_with(self, self.number)

    def begin(self) -> None:
        super().begin()
        self._orders.add("begin", self.number)

    def commit(self, kept: int) -> None:
        super().commit(kept)
        self._orders.add("commit", self.number, kept)

    def snapshot(self, start: int) -> Snapshot:
        """Each half carries a tag, and the other ranks keep theirs for as long as it lives."""
        snapshot = super().snapshot(start)
        numbers = [self._orders.number() for _ in snapshot]
        self._orders.add("snapshot", self.number, start, *numbers)
        for half, number in zip(snapshot, numbers, strict=True):
            half[TAG] = mx.array(number)
            self._orders.drop_with(half[TAG], number)
        return snapshot

    def restore(self, runs: Sequence[Run], state: Arrays) -> None:
        def untagged(arrays: Arrays) -> Arrays:
            return {name: array for name, array in arrays.items() if name != TAG}

        super().restore([r._replace(entries=untagged(r.entries)) for r in runs], untagged(state))
        numbered = [[run.start, run.stop, run.entries[TAG].item()] for run in runs]
        self._orders.add("restore", self.number, numbered, state[TAG].item() if state else None)


class TensorParallelTarget(Target):
    def __init__(self, share: Target, communicator: Communicator) -> None:
        super().__init__(share.model, share.layers)
        self._communicator, self._orders = communicator, Orders()
        communicator.keep_alive(self._orders.take)

    def new_cache(self) -> ModelCache:
        return MirroredCache(super().new_cache(), self._orders)

    def forward(
        self, tokens: mx.array, segments: Sequence[Segment], taps: Sequence[int] = ()
    ) -> HiddenStates:
        """Not lazy: a rank that skipped an unused sum would leave the others waiting for it."""
        caches: list[Any] = [segment.cache for segment in segments]
        order = [
            "pass",
            to_list(tokens),
            [[c.number, s.rows] for c, s in zip(caches, segments, strict=True)],
        ]
        with self._communicator.exchange():
            self._communicator.broadcast([*self._orders.take(), order])
            features = super().forward(tokens, segments, taps)
            mx.eval(features.hidden)
        return features


def follow(share: Target, communicator: Communicator) -> None:
    """Until rank 0 closes the link."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # rank 0 may have replies to finish
    held: dict[int, Any] = {}
    while True:
        with communicator.exchange():
            if (orders := communicator.broadcast()) is None:
                return
            for order in orders:
                _obey(share, held, *order)
        if not orders:
            time.sleep(BEAT)  # waiting inside MLX keeps a core busy


def _obey(share: Target, held: dict[int, Any], kind: str, *details: Any) -> None:
    match kind, details:
        case "pass", (tokens, rows):
            segments = [Segment(held[number], count) for number, count in rows]
            mx.eval(share.forward(mx.array(tokens, mx.int32), segments).hidden)
        case "new", (number,):
            held[number] = share.new_cache()
        case "drop", (number,):
            del held[number]
        case "begin", (number,):
            held[number].begin()
        case "commit", (number, kept):
            held[number].commit(kept)
        case "snapshot", (number, start, entries, state):
            held[entries], held[state] = held[number].snapshot(start)
            mx.eval(held[entries], held[state])
        case "restore", (number, runs, state):
            own = [Run(start, stop, held[entries]) for start, stop, entries in runs]
            held[number].restore(own, held.get(state, {}))
        case _:
            raise ValueError(f"unknown order {kind}")
