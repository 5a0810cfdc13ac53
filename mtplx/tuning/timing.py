"""Time several settings on the same reply, in turns short enough that noise hits all alike."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import mlx.core as mx

from mtplx.engine.drafting.policy import RoundStats
from mtplx.engine.round.engine import Engine, outcome
from mtplx.engine.sequence import Sequence
from mtplx.model import Model
from mtplx.stats import Stats
from mtplx.types import Options, Speculation

TOKENS_PER_SAMPLE = 12


class Timing(NamedTuple):
    tokens: int
    seconds: float


PairedSample = dict[Speculation, Timing]  # one turn each, over the same stretch of text


@dataclass
class Record:
    """All that one setting did."""

    stats: list[Stats] = field(default_factory=list)
    replies: list[list[int]] = field(default_factory=list)
    outcomes: list[RoundStats] = field(default_factory=list)

    @property
    def total(self) -> Stats:
        return sum(self.stats, Stats())


def fixed(model: Model, depth: int, p_min: float = 0.0, sampling: str = "coupled") -> Speculation:
    """The head alone, exactly as set."""
    kind = model.files.head_kind
    if not depth:
        return Speculation()
    assert kind
    sharpness = model.files.pack.file.draft_temperature
    return Speculation(
        mode="mtp",
        sources=(kind,),
        depth=depth,
        p_min=p_min,
        sampling=sampling,
        draft_temperature=sharpness,
    )


class InterleavedBenchmark:
    def __init__(self, model: Model, options: Options) -> None:
        """`options` is what all settings share. They get one seed, and so the same text."""
        seed = options.sampling.seed or 0
        self._model = model
        self.options = replace(options, sampling=replace(options.sampling, seed=seed))
        self._engines: dict[Speculation, Engine] = {}
        self.records: dict[Speculation, Record] = {}

    def warm(self, settings: Iterable[Speculation], prompt: list[int]) -> None:
        """The first passes of each shape compile kernels and fault pages in."""
        for speculation in settings:
            tokens = 2 * (1 + speculation.depth) + 2
            options = replace(self.options, speculation=speculation, max_tokens=tokens)
            self._model.new_engine().generate(prompt, options)

    def samples(
        self, prompt: list[int], field: Callable[[], list[Speculation]]
    ) -> Iterator[PairedSample]:
        """One reply from each setting. `field` may drop settings from lap to lap; its first always
        runs first, and the others take turns at following it."""
        running: dict[Speculation, Sequence] = {}
        for speculation in field():
            if speculation not in self._engines:
                self._engines[speculation] = self._model.new_engine()
            engine, record = (
                self._engines[speculation],
                self.records.setdefault(speculation, Record()),
            )
            running[speculation] = engine.start(
                prompt, replace(self.options, speculation=speculation)
            )
            next(engine.stream(running[speculation]))  # the prompt, which is not timed here
            mx.synchronize()
            record.stats.append(running[speculation].stats)
        goal, sample = 1, 0
        while order := [speculation for speculation in field() if not running[speculation].result]:
            goal, sample = goal + TOKENS_PER_SAMPLE, sample + 1
            shift = 1 + sample % max(1, len(order) - 1)
            order = order[:1] + order[shift:] + order[1:shift]
            yield {
                speculation: self._turn(speculation, running[speculation], goal)
                for speculation in order
            }
        for speculation, sequence in running.items():
            self.records[speculation].replies.append(sequence.tokens[len(prompt) :])

    def _turn(self, speculation: Speculation, sequence: Sequence, goal: int) -> Timing:
        engine, stats, verdicts = self._engines[speculation], sequence.stats, []
        before, started = stats.generated_tokens, time.perf_counter()
        while stats.generated_tokens < goal and not sequence.result:
            verdicts += engine.round([sequence])[1]
            if sequence.error:
                raise sequence.error
        mx.synchronize()
        turn = Timing(stats.generated_tokens - before, time.perf_counter() - started)
        self.records[speculation].outcomes += map(outcome, verdicts)
        return turn
