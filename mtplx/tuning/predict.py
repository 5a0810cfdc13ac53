"""Measure what rounds cost, and foresee a setting's speed from that and from recorded drafts."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

import mlx.core as mx
import numpy as np

from mtplx.engine.drafting.cost_model import KNEE, MIN_SHARE
from mtplx.engine.drafting.policy import DraftBudget, RoundStats
from mtplx.engine.round.engine import Engine
from mtplx.engine.round.verify import verify
from mtplx.engine.sequence import Draft
from mtplx.engine.sequence import Sequence as Running
from mtplx.types import Options

ROWS = (1, 2, 3, 4, 6, 9, 17)
STEPS = 3  # timed together
MAX_REPEATS = 12


@dataclass(frozen=True)
class CostTable:
    """Seconds at one length of context."""

    context: int
    by_rows: dict[int, float]
    step: float

    def round(self, rows: int, steps: int) -> float:
        return float(np.interp(rows, ROWS, list(self.by_rows.values()))) + steps * self.step

    def shares(self) -> list[float]:
        """The table in the terms that live control uses."""
        one = self.by_rows[1]
        near = (self.round(KNEE, 0) - one) / (KNEE - 1)
        far = (self.by_rows[ROWS[-1]] - self.round(KNEE, 0)) / (ROWS[-1] - KNEE)
        return [round(max(MIN_SHARE, x / one), 4) for x in (near, far - near, self.step)]


def measure_costs(engine: Engine, prompt: list[int], options: Options, seconds: float) -> CostTable:
    """Passes of each size and the head's steps, in alternation."""
    sequence = engine.start(prompt, options)
    next(engine.stream(sequence))
    actions = [_pass(engine, sequence, rows) for rows in ROWS] + [_draft(engine, sequence)]
    times: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 2 or (len(times) < MAX_REPEATS and time.perf_counter() < deadline):
        times.append([action() for action in actions])
    # Noise only ever adds time, and the first repeat compiles kernels.
    *passes, step = np.percentile(times[1:], 25, axis=0).tolist()
    return CostTable(len(prompt), dict(zip(ROWS, passes, strict=True)), step)


def _pass(engine: Engine, sequence: Running, rows: int) -> Callable[[], float]:
    draft = Draft(mx.array(sequence.tokens[-1:] * (rows - 1), mx.int32), ("",) * (rows - 1))
    params, backend = [sequence.draw(row) for row in range(rows)], engine.model.backend

    def run() -> float:
        started = time.perf_counter()
        sequence.cache.begin()
        (part,) = verify(engine.model.target, [sequence], [DraftBudget()], [draft], ())
        assert part.logits is not None
        backend.evaluate([backend.sample(part.logits, params)[0]])
        sequence.cache.commit(0)
        return time.perf_counter() - started

    return run


def _draft(engine: Engine, sequence: Running) -> Callable[[], float]:
    def run() -> float:
        limits = [DraftBudget(depth=STEPS)]
        started = time.perf_counter()
        (draft,) = engine.drafter.propose([sequence], limits)
        engine.model.backend.evaluate([draft.tokens])
        seconds = (time.perf_counter() - started) / draft.steps
        engine.step([sequence])  # a plain round, which gives the head a new state to start from
        return seconds

    return run


def predicted_speed(
    outcomes: Sequence[RoundStats], tables: Sequence[CostTable], depth: int, p_min: float
) -> float:
    """Tokens a second, had the recorded rounds been cut to this depth and gate."""
    limit, tokens, rounds = DraftBudget(depth=depth, p_min=p_min), 0, []
    for recorded in outcomes:
        kept = min(recorded.verified, limit.keep(recorded.confidences[:depth]))
        tokens += 1 + min(kept, recorded.accepted)
        rounds.append((1 + kept, min(depth, kept + 1, recorded.steps)))
    costs = {shape: fmean(table.round(*shape) for table in tables) for shape in set(rounds)}
    return tokens / sum(map(costs.__getitem__, rounds)) if rounds else 0.0
