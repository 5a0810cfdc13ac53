"""Several replies that share each pass, against one alone."""

from dataclasses import replace

from mtplx.bench.base import Bench
from mtplx.engine.job import Job
from mtplx.engine.scheduling.batcher import Batcher
from mtplx.engine.scheduling.scheduler import Scheduler, default_chunk_tokens
from mtplx.model import Model
from mtplx.stats import Stats
from mtplx.tuning import statistics
from mtplx.tuning.race import PLAIN
from mtplx.tuning.results import Row, interval
from mtplx.tuning.timing import TOKENS_PER_SAMPLE, Timing, run_until

STREAMS = (1, 2, 4)


class Side:
    """Works through every prompt, a fixed number at a time."""

    def __init__(self, model: Model, jobs: list[Job], streams: int) -> None:
        self.jobs, self._streams, self._clock = jobs, streams, model.clock
        scheduler = Scheduler(default_chunk_tokens(model.platform.device), streams)
        self._batcher = Batcher(model.new_engine(), scheduler)
        self._timed_tokens = 0
        for job in jobs:
            self._batcher.add(job)

    def time_until(self, goal: int) -> Timing | None:
        """Only rounds in which every stream decodes are timed. Once too few replies are left, the
        side runs no more."""
        before, seconds = self._timed_tokens, 0.0
        while self._timed_tokens < goal:
            run_until(self._batcher, lambda: self._is_full() or self._is_exhausted())
            if self._is_exhausted():
                return None
            seconds += self._decode(goal - self._timed_tokens)
        return Timing(self._timed_tokens - before, seconds)

    def _decode(self, tokens: int) -> float:
        before, started = self._generated(), self._clock()
        run_until(
            self._batcher, lambda: self._generated() >= before + tokens or not self._is_full()
        )
        self._timed_tokens += self._generated() - before
        return self._clock() - started

    def _generated(self) -> int:
        return sum(job.output.stats.generated_tokens for job in self.jobs)

    def _is_full(self) -> bool:
        decoding = [job for job in self.jobs if job.sequence.is_decoding and not job.has_ended]
        return len(decoding) == self._streams

    def _is_exhausted(self) -> bool:
        return len([job for job in self.jobs if not job.has_ended]) < self._streams


def concurrency(bench: Bench) -> list[Row]:
    """Speeds are totals over the streams. Speedups are over one plain stream."""
    model, counts = bench.model, sorted({1, *(bench.sizes or STREAMS)})
    prompts = [model.encode(prompt.content) for prompt in bench.mixed()] * bench.repeats
    prompts *= -(-counts[-1] // len(prompts))
    named, sides = {"plain": PLAIN, "auto": bench.drafting(generation_mode="auto")}, {}
    for streams in counts:
        for name, speculation in named.items():
            options = replace(bench.options(), speculation=speculation)
            jobs = [model.new_job(prompt, options) for prompt in prompts]
            sides[streams, name] = Side(model, jobs, streams)
    samples: list[dict[tuple[int, str], Timing]] = []
    bench.progress("Timing in turns")
    while True:
        turns = {
            key: side.time_until((len(samples) + 1) * TOKENS_PER_SAMPLE * counts[-1] // 2)
            for key, side in sides.items()
        }
        if not (sample := {key: turn for key, turn in turns.items() if turn}):
            break
        samples.append(sample)
    rows = []
    for (streams, name), side in sides.items():
        pairs = [
            (ours.sequence, solo.sequence)
            for ours, solo in zip(side.jobs, sides[1, "plain"].jobs, strict=True)
        ]
        total = sum((job.output.stats for job in side.jobs), Stats())
        rows.append(
            {
                "streams": streams,
                "drafter": name,
                **interval("tok_s", statistics.speed(samples, (streams, name))),
                **interval("speedup", statistics.speedup(samples, (streams, name), (1, "plain"))),
                **interval(
                    "over_plain", statistics.speedup(samples, (streams, name), (streams, "plain"))
                ),
                "acceptance": total.acceptance,
                "tokens_per_forward": total.tokens_per_forward,
                "same_text": all(
                    ours.tokens == solo.tokens[: len(ours.tokens)] for ours, solo in pairs
                ),
            }
        )
    return rows
