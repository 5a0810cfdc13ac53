"""Time several settings on the same reply, alternating so often that noise hits all alike."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from mtplx.engine.drafting.acceptance import RoundStats
from mtplx.engine.job import Job
from mtplx.engine.round.batch import StepOutput
from mtplx.engine.round.engine import Engine
from mtplx.engine.scheduling.batcher import Batcher
from mtplx.model import Model
from mtplx.stats import Stats
from mtplx.tuning.passes import WARM_UP_RUNS, run_until, warm_up_shapes
from mtplx.types import Options, Speculation

TOKENS_PER_SAMPLE = 12


class Timing(NamedTuple):
    tokens: int
    seconds: float


PairedSample = dict[Speculation, Timing]  # each setting's time for the same stretch of text


@dataclass
class Record:
    """All that one setting did."""

    stats: list[Stats] = field(default_factory=list)
    replies: list[list[int]] = field(default_factory=list)
    rounds: list[RoundStats] = field(default_factory=list)

    @property
    def total(self) -> Stats:
        return sum(self.stats, Stats())


class Deadline:
    def __init__(self, clock: Callable[[], float], seconds: float) -> None:
        self._clock, self._started, self._seconds = clock, clock(), seconds

    def share_spent(self) -> float:
        if not self._seconds:
            return 1.0
        return min(1.0, (self._clock() - self._started) / self._seconds)

    def has_passed(self) -> bool:
        return self.share_spent() >= 1


def fixed(model: Model, depth: int, p_min: float = 0.0, sampling: str = "coupled") -> Speculation:
    """The head alone, at a depth that does not adapt. Depth 0 is plain decoding."""
    if not depth:
        return Speculation()
    assert model.files.head_kind
    return Speculation(
        mode="mtp",
        sources=(model.files.head_kind,),
        depth=depth,
        p_min=p_min,
        sampling=sampling,
        draft_temperature=model.files.pack.file.draft_temperature,
    )


def rotated(names: Sequence[str], turn: int) -> list[str]:
    """The order in which sides run in this turn, so that each goes first equally often."""
    first = turn % len(names)
    return [*names[first:], *names[:first]]


def sequences_that_fit(model: Model, tokens: int) -> int:
    """How many sequences of this length the memory budget has room for. One always fits."""
    length = min(tokens, model.context_window)
    return max(1, model.budget.caches // max(1, model.budget.sequence(length)))


def warm_up(
    model: Model, settings: Sequence[Speculation], prompt: list[int], options: Options
) -> None:
    """Get page faults, kernel self-checks and tracing out of the way before anything is timed."""
    for speculation in settings:
        tokens = WARM_UP_RUNS * (1 + speculation.depth) + 2
        short = replace(options, speculation=speculation, max_tokens=tokens, ignore_eos=True)
        model.generate_afresh(prompt, short)
    if not model.platform.device.is_asynchronous:
        return  # nothing on a CPU is prepared for each shape
    # Settings with the same drafters meet the same shapes, up to their longest draft.
    longest: dict[tuple[str, ...], Speculation] = {}
    for speculation in sorted(settings, key=lambda each: max(each.depth, each.lookup_depth)):
        longest[speculation.sources] = speculation
    for speculation in longest.values():
        warm_up_shapes(model, prompt, replace(options, speculation=speculation))


class InterleavedBenchmark:
    def __init__(self, model: Model, options: Options) -> None:
        """`options` is what all settings share. They get one seed, and so the same text."""
        seed = options.sampling.seed or 0
        self._model = model
        self.options = replace(options, sampling=replace(options.sampling, seed=seed))
        # A setting keeps its engine, and so what its policy has learnt, from reply to reply.
        self._engines: dict[Speculation, Engine] = {}
        self.records: dict[Speculation, Record] = {}
        self.ran_in_groups = False  # whether memory was ever too short for all settings at once

    def warm(self, settings: Sequence[Speculation], prompt: list[int]) -> None:
        warm_up(self._model, settings, prompt, self.options)

    def samples(
        self, prompt: list[int], settings: Callable[[], list[Speculation]]
    ) -> Iterator[PairedSample]:
        """One reply from each setting, a few tokens at a time.

        Each setting holds a sequence. If they do not all fit in the memory budget, groups that do
        fit write the reply one after another, and samples pair the same text but not the same time.
        """
        current = settings()
        reply_tokens = self.options.max_tokens or self._model.context_window
        size = sequences_that_fit(self._model, len(prompt) + reply_tokens)
        if len(current) <= size:
            yield from self._interleave(prompt, current)
            return
        self.ran_in_groups = True
        groups = [current[start : start + size] for start in range(0, len(current), size)]
        by_group = [list(self._interleave(prompt, group)) for group in groups]
        for parts in itertools.zip_longest(*by_group):
            yield {setting: timing for part in parts if part for setting, timing in part.items()}

    def _interleave(self, prompt: list[int], settings: list[Speculation]) -> Iterator[PairedSample]:
        """The first setting always runs first, and the order of the others rotates."""
        batchers = {setting: self._new_batcher(setting) for setting in settings}
        try:
            jobs = {each: self._prefill(batchers[each], each, prompt) for each in settings}
            for count in itertools.count(1):
                order = [setting for setting in settings if not jobs[setting].has_ended]
                if not order:
                    break
                shift = 1 + count % max(1, len(order) - 1)
                order = order[:1] + order[shift:] + order[1:shift]
                goal = 1 + count * TOKENS_PER_SAMPLE  # prefill gave the first token
                yield {each: self._time(batchers[each], jobs[each], goal) for each in order}
            for setting, job in jobs.items():
                assert job.output.result
                self.records[setting].replies.append(job.output.result.tokens)
        finally:
            for batcher in batchers.values():
                batcher.close()

    def _new_batcher(self, setting: Speculation) -> Batcher:
        if setting not in self._engines:
            self._engines[setting], self.records[setting] = self._model.new_engine(), Record()
        rounds = self.records[setting].rounds

        def record_round(output: StepOutput) -> None:
            rounds.append(output.stats)

        return Batcher(self._engines[setting], on_step=record_round)

    def _prefill(self, batcher: Batcher, setting: Speculation, prompt: list[int]) -> Job:
        job = self._model.new_job(prompt, replace(self.options, speculation=setting))
        batcher.add(job)
        run_until(batcher, lambda: job.output.stats.generated_tokens > 0)
        self.records[setting].stats.append(job.output.stats)
        return job

    def _time(self, batcher: Batcher, job: Job, goal: int) -> Timing:
        """Decode until the reply has `goal` tokens."""
        stats, clock = job.output.stats, self._model.clock
        before, started = stats.generated_tokens, clock()
        run_until(batcher, lambda: stats.generated_tokens >= goal or job.has_ended)
        return Timing(stats.generated_tokens - before, clock() - started)
