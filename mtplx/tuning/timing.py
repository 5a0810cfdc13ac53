"""Time several settings on the same reply, in turns short enough that noise hits all alike."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from mtplx.engine.drafting.acceptance import RoundStats
from mtplx.engine.job import Job
from mtplx.engine.round.batch import StepOutput
from mtplx.engine.scheduling.batcher import Batcher, Update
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
    rounds: list[RoundStats] = field(default_factory=list)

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


def raise_failures(updates: Iterable[Update]) -> None:
    for _, event in updates:
        if isinstance(event, Exception):
            raise event


def run_until(batcher: Batcher, is_done: Callable[[], bool]) -> None:
    """Step until `is_done`, and leave the device idle for whoever is timed next."""
    while not (is_done() or batcher.is_idle):
        raise_failures(batcher.step())
    raise_failures(batcher.drain())
    batcher.engine.device.synchronize()


class InterleavedBenchmark:
    def __init__(self, model: Model, options: Options) -> None:
        """`options` is what all settings share. They get one seed, and so the same text."""
        seed = options.sampling.seed or 0
        self._model = model
        self.options = replace(options, sampling=replace(options.sampling, seed=seed))
        self._batchers: dict[Speculation, Batcher] = {}
        self.records: dict[Speculation, Record] = {}

    def warm(self, settings: Iterable[Speculation], prompt: list[int]) -> None:
        """The first passes of each shape compile kernels and fault pages in."""
        for speculation in settings:
            tokens = 2 * (1 + speculation.depth) + 2
            options = replace(self.options, speculation=speculation, max_tokens=tokens)
            self._model.generate_afresh(prompt, options)

    def samples(
        self, prompt: list[int], settings: Callable[[], list[Speculation]]
    ) -> Iterator[PairedSample]:
        """One reply from each setting, a few tokens at a time. `settings` may drop some from one
        sample to the next. Its first always runs first, and the others take turns at following."""
        jobs = {speculation: self._start(speculation, prompt) for speculation in settings()}
        goal, count = 1, 0
        while order := [each for each in settings() if not jobs[each].has_ended]:
            goal, count = goal + TOKENS_PER_SAMPLE, count + 1
            shift = 1 + count % max(1, len(order) - 1)
            order = order[:1] + order[shift:] + order[1:shift]
            yield {each: self._time(each, jobs[each], goal) for each in order}
        for speculation, job in jobs.items():
            result = job.output.result
            reply = result.tokens if result else job.sequence.tokens[len(prompt) :]
            self.records[speculation].replies.append(reply)
            self._batchers[speculation].close()

    def _start(self, speculation: Speculation, prompt: list[int]) -> Job:
        """Prefill, which is not timed here."""
        record = self.records.setdefault(speculation, Record())

        def note(output: StepOutput) -> None:
            if job.output.stats.generated_tokens:
                record.rounds.append(output.stats)

        # A setting keeps its engine, and so what its policy has learnt, from reply to reply.
        previous = self._batchers.get(speculation)
        engine = previous.engine if previous else self._model.new_engine()
        if previous:
            previous.close()
        batcher = self._batchers[speculation] = Batcher(engine, on_step=note)
        job = self._model.new_job(prompt, replace(self.options, speculation=speculation))
        batcher.add(job)
        run_until(batcher, lambda: job.output.stats.generated_tokens > 0)
        record.stats.append(job.output.stats)
        return job

    def _time(self, speculation: Speculation, job: Job, goal: int) -> Timing:
        stats, clock = job.output.stats, self._model.clock
        before, started = stats.generated_tokens, clock()
        run_until(
            self._batchers[speculation], lambda: stats.generated_tokens >= goal or job.has_ended
        )
        return Timing(stats.generated_tokens - before, clock() - started)
