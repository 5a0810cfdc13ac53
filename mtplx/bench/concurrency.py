"""Several replies that share each pass, against one alone."""

import time
from dataclasses import replace

import mlx.core as mx

from mtplx.bench.base import Bench
from mtplx.engine.round.engine import Engine
from mtplx.engine.sequence import Sequence
from mtplx.stats import Stats
from mtplx.tuning import statistics
from mtplx.tuning.race import PLAIN
from mtplx.tuning.results import Row, interval
from mtplx.tuning.timing import TOKENS_PER_SAMPLE, Timing

STREAMS = (1, 2, 4)


class Side:
    """Works through every prompt, a fixed number at a time."""

    def __init__(self, engine: Engine, sequences: list[Sequence], streams: int) -> None:
        self._engine, self.sequences, self._streams = engine, sequences, streams
        self._done = 0

    def turn(self, goal: int) -> Timing | None:
        """Prompts are read off the clock. Once too few replies are left, the side runs no more."""
        before, seconds = self._done, 0.0
        while self._done < goal:
            running = [each for each in self.sequences if not each.ended][: self._streams]
            if len(running) < self._streams:
                return None
            if prompts := [sequence for sequence in running if not sequence.decoding]:
                self._engine.step(prompts)
                mx.synchronize()
                continue
            started = time.perf_counter()
            self._done += sum(len(piece.tokens) for piece in self._engine.step(running))
            seconds += time.perf_counter() - started
        return Timing(self._done - before, seconds)


def concurrency(bench: Bench) -> list[Row]:
    """Speeds are totals over the streams. Speedups are over one plain stream."""
    model, counts = bench.model, sorted({1, *(bench.sizes or STREAMS)})
    prompts = [model.encode(prompt.content) for prompt in bench.mixed()] * bench.repeats
    prompts *= -(-counts[-1] // len(prompts))
    named, sides = {"plain": PLAIN, "auto": bench.drafting(generation_mode="auto")}, {}
    for streams in counts:
        for name, speculation in named.items():
            engine, options = model.new_engine(), replace(bench.options(), speculation=speculation)
            sides[streams, name] = Side(
                engine, [engine.start(p, options) for p in prompts], streams
            )
    samples: list[dict[tuple[int, str], Timing]] = []
    bench.progress("Timing in turns")
    while True:
        turns = {
            key: side.turn((len(samples) + 1) * TOKENS_PER_SAMPLE * counts[-1] // 2)
            for key, side in sides.items()
        }
        if not (sample := {key: turn for key, turn in turns.items() if turn}):
            break
        samples.append(sample)
    rows = []
    for (streams, name), side in sides.items():
        pairs = zip(side.sequences, sides[1, "plain"].sequences, strict=True)
        total = sum((sequence.stats for sequence in side.sequences), Stats())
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
