"""Turns a side's decode loop into one typical round: its host times, launches and bytes."""

import contextlib
import gc
import statistics
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import mlx.core as mx

from mtplx.bench.dry_run.counts import count_work, weights_read
from mtplx.bench.dry_run.estimate import Step, weighted_bytes
from mtplx.bench.dry_run.graph import export_graph, node_names
from mtplx.bench.dry_run.recorder import Call, Recorder
from mtplx.bench.dry_run.stand_ins import during_export, metal_operations

WARM_ROUNDS = 2  # the first holds the prefill
STEADY_ROUNDS = 3
COUNTED_ROUNDS = WARM_ROUNDS + STEADY_ROUNDS

# Records the given number of rounds of one sequence. It must build the same graphs every time.
DecodeLoop = Callable[[Recorder, int], None]


class Round(NamedTuple):
    steps: list[Step]
    rows: int
    number: int  # among the recorded rounds
    weights_read: set[int]

    @property
    def host_ms(self) -> float:
        return sum(step.host_ms for step in self.steps)

    @property
    def launches(self) -> int:
        return sum(step.work.launches.total() for step in self.steps)

    @property
    def waits(self) -> int:
        return len([step for step in self.steps if step.work.waits_for is not None])

    def timed(self, samples: Sequence[Sequence[float]]) -> "Round":
        """With each step's least time among `samples`, since noise only ever adds time."""
        least = [min(times) for times in zip(*samples, strict=True)]
        steps = [Step(ms, step.work) for ms, step in zip(least, self.steps, strict=True)]
        return self._replace(steps=steps)


def record(loop: DecodeLoop) -> Recorder:
    recorder = Recorder()
    with metal_operations(), _collector_off():
        loop(recorder, COUNTED_ROUNDS)
    return recorder


@contextlib.contextmanager
def _collector_off() -> Iterator[None]:
    """A garbage collection would be charged to whichever round happened to start it."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextlib.contextmanager
def _compilation_off() -> Iterator[None]:
    mx.disable_compile()
    try:
        yield
    finally:
        mx.enable_compile()


def _outline(calls: Sequence[Call]) -> list[object]:
    return [(call.round, call.waits, [array.shape for array in call.arrays]) for call in calls]


def count_round(
    loop: DecodeLoop,
    weights: Sequence[mx.array],
    vocabulary_size: int,
    target_weights: Collection[int] | None = None,
) -> Round:
    """The steady round with the median memory traffic, which leaves out a cache's rare growth."""
    fused = record(loop)
    with _compilation_off():
        unfused = record(loop)
    if _outline(fused.calls) != _outline(unfused.calls):
        raise RuntimeError("The decode loop did not repeat itself, so it cannot be counted.")
    with _collector_off():  # it would double the time that these many small objects take
        graph, names = export_graph(unfused.calls, weights), node_names(fused.calls)
        works = count_work(fused.calls, graph, names, vocabulary_size, target_weights)
    rounds: dict[int, list[Step]] = {}
    for call, work in zip(fused.calls, works, strict=True):
        if WARM_ROUNDS <= call.round < COUNTED_ROUNDS:
            rounds.setdefault(call.round, []).append(Step(call.host_ms, work))
    _, index = statistics.median_low(
        (sum(weighted_bytes(step.work) for step in steps), index) for index, steps in rounds.items()
    )
    return Round(rounds[index], fused.rows[index], index, weights_read(graph))


def time_round(loop: DecodeLoop, counted: Round) -> list[list[float]]:
    """Samples of the counted round's host times, from each steady round of the same form."""
    recorder = during_export(lambda: record(loop))

    def calls_of(index: int) -> list[Call]:
        return [call for call in recorder.calls if call.round == index]

    def form(index: int) -> object:
        return recorder.rows[index], [call.waits for call in calls_of(index)]

    alike = [i for i in range(WARM_ROUNDS, COUNTED_ROUNDS) if form(i) == form(counted.number)]
    return [[call.host_ms for call in calls_of(index)] for index in alike]
