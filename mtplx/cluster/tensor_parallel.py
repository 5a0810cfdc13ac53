"""Tensor parallelism. Rank 0's target tells the other ranks what it does, and they repeat it.

A message is a list of commands: the changes to caches since the last message, then perhaps a pass.
Caches and snapshots are known by number. Drafting, sampling and the output layer stay on rank 0.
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
from mtplx.kernels.interface import Arrays, Run, Snapshot, Span, to_list
from mtplx.models.layers.model_cache import ModelCache
from mtplx.models.target import ForwardBatch, ForwardOutput, Target
from mtplx.types import ModelError

TAG = "number"  # within a snapshot


class CommandQueue:
    def __init__(self) -> None:
        self._waiting: deque[list[Any]] = deque()  # the garbage collector adds to it, on any thread
        self._numbers = itertools.count()

    def add(self, *command: Any) -> None:
        self._waiting.append(list(command))

    def take(self) -> list[list[Any]]:
        return [self._waiting.popleft() for _ in range(len(self._waiting))]

    def number(self) -> int:
        return next(self._numbers)

    def drop_with(self, owner: Any, number: int) -> None:
        weakref.finalize(owner, self.add, "drop", number)


class MirroredCache(ModelCache):
    def __init__(self, own: ModelCache, commands: CommandQueue) -> None:
        super().__init__(own.layers)
        self._commands, self.number = commands, commands.number()
        commands.add("new", self.number)
        commands.drop_with(self, self.number)

    def begin(self) -> None:
        super().begin()
        self._commands.add("begin", self.number)

    def commit(self, kept: int) -> None:
        super().commit(kept)
        self._commands.add("commit", self.number, kept)

    def snapshot(self, start: int) -> Snapshot:
        """Each half carries a tag, and the other ranks keep theirs for as long as it lives."""
        snapshot = super().snapshot(start)
        numbers = [self._commands.number() for _ in snapshot]
        self._commands.add("snapshot", self.number, start, *numbers)
        for half, number in zip(snapshot, numbers, strict=True):
            half[TAG] = mx.array(number)
            self._commands.drop_with(half[TAG], number)
        return snapshot

    def restore(self, runs: Sequence[Run], state: Arrays) -> None:
        def untagged(arrays: Arrays) -> Arrays:
            return {name: array for name, array in arrays.items() if name != TAG}

        super().restore([r._replace(entries=untagged(r.entries)) for r in runs], untagged(state))
        numbered = [[run.start, run.stop, run.entries[TAG].item()] for run in runs]
        self._commands.add("restore", self.number, numbered, state[TAG].item() if state else None)


class TensorParallelTarget(Target):
    def __init__(self, share: Target, communicator: Communicator) -> None:
        """`share` is this rank's part of the model."""
        self._share, self._communicator, self._commands = share, communicator, CommandQueue()
        communicator.keep_alive(self._commands.take)

    def new_cache(self) -> ModelCache:
        return MirroredCache(self._share.new_cache(), self._commands)

    def forward(self, batch: ForwardBatch) -> ForwardOutput:
        """The layers are evaluated at once. If a rank skipped a sum that it had no use for, the
        others would wait for it for ever."""
        if batch.embeddings is not None:
            raise ModelError("A model that is shared between ranks takes tokens, not embeddings.")
        spans = [[cache.number, rows, position] for cache, rows, position in batch.spans]
        command = ["pass", to_list(batch.tokens), spans]
        with self._communicator.exchange():
            self._communicator.broadcast([*self._commands.take(), command])
            output = _run_layers(self._share, batch)
        return output._replace(hidden=None) if batch.hidden_layers is None else output


def _run_layers(share: Target, batch: ForwardBatch) -> ForwardOutput:
    output = share.forward(batch._replace(hidden_layers=batch.hidden_layers or ()))
    assert output.hidden
    mx.eval(output.hidden.final)
    return output


def follow(share: Target, communicator: Communicator) -> None:
    """Until rank 0 closes the link."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # rank 0 may have replies to finish
    held: dict[int, Any] = {}
    while True:
        with communicator.exchange():
            if (commands := communicator.broadcast()) is None:
                return
            for command in commands:
                _execute(share, held, *command)
        if not commands:
            time.sleep(BEAT)  # waiting inside MLX keeps a core busy


def _execute(share: Target, held: dict[int, Any], kind: str, *details: Any) -> None:
    match kind, details:
        case "pass", (tokens, numbered):
            spans = [Span(held[number], rows, position) for number, rows, position in numbered]
            _run_layers(share, ForwardBatch(mx.array(tokens, mx.int32), spans))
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
            raise ValueError(f"unknown command {kind}")
