"""Measure what rounds cost, and foresee a setting's speed from that and from recorded drafts."""

from collections.abc import Callable, Sequence
from statistics import fmean

import mlx.core as mx
import numpy as np

from mtplx.engine.drafting.acceptance import RoundStats
from mtplx.engine.drafting.budget import DraftBudget
from mtplx.engine.drafting.cost_model import KNEE, MIN_SHARE, CostModel, CostTable
from mtplx.engine.job import Job
from mtplx.engine.scheduling.batcher import Batcher
from mtplx.kernels.interface import Span
from mtplx.model import Model
from mtplx.models.target import ForwardBatch
from mtplx.tuning.timing import run_until
from mtplx.types import Options

ROWS = (1, 2, 3, 4, 6, 9, 17)
STEPS = 3  # timed together
MAX_REPEATS = 12


def shares_of(table: CostTable) -> list[float]:
    """The table in the three numbers that a profile stores."""
    passes, last = table.passes(), max(table.by_rows)
    near = (passes[KNEE] - passes[1]) / (KNEE - 1)
    far = (passes[last] - passes[KNEE]) / (last - KNEE)
    costs = near, far - near, table.draft_step
    return [round(max(MIN_SHARE, float(cost / passes[1])), 4) for cost in costs]


def measure_costs(model: Model, prompt: list[int], options: Options, seconds: float) -> CostTable:
    """Passes of each size and the head's steps, in alternation."""
    batcher, job = Batcher(model.new_engine()), model.new_job(prompt, options)
    batcher.add(job)
    run_until(batcher, lambda: job.sequence.is_decoding)
    actions = [_pass(batcher, job, rows) for rows in ROWS] + [_draft(batcher, job)]
    times: list[list[float]] = []
    deadline = model.clock() + seconds
    while len(times) < 2 or (len(times) < MAX_REPEATS and model.clock() < deadline):
        times.append([action() for action in actions])
    batcher.close()
    # Noise only ever adds time, and the first repeat compiles kernels.
    *passes, step = np.percentile(times[1:], 25, axis=0).tolist()
    return CostTable(len(prompt), dict(zip(ROWS, passes, strict=True)), step)


def _pass(batcher: Batcher, job: Job, rows: int) -> Callable[[], float]:
    engine, sequence = batcher.engine, job.sequence
    params = [sequence.request.sampling_params(row) for row in range(rows)]

    def run() -> float:
        started, tokens = engine.clock(), mx.array(sequence.tokens[-1:] * rows, mx.int32)
        sequence.cache.begin()
        span = Span(sequence.cache, rows, sequence.num_computed)
        logits = engine.model.target.forward(ForwardBatch(tokens, [span], range(rows))).logits
        assert logits is not None
        engine.device.wait([engine.model.platform.sampler.sample(logits, params)[0]])
        sequence.cache.commit(0)
        return engine.clock() - started

    return run


def _draft(batcher: Batcher, job: Job) -> Callable[[], float]:
    engine, sequence = batcher.engine, job.sequence

    def run() -> float:
        started = engine.clock()
        draft = engine.drafters.propose({sequence: DraftBudget(depth=STEPS)})[sequence]
        engine.device.wait([draft.tokens])
        seconds = (engine.clock() - started) / draft.steps
        # A plain round gives the head a new hidden state to start from.
        length = len(sequence.tokens)
        run_until(batcher, lambda: len(sequence.tokens) > length)
        return seconds

    return run


def predicted_speed(
    rounds: Sequence[RoundStats], tables: Sequence[CostTable], depth: int, p_min: float
) -> float:
    """Tokens for each one-row pass, had the recorded rounds been cut to this depth and p-min."""
    budget, tokens, shapes = DraftBudget(depth=depth, p_min=p_min), 0, []
    for recorded in rounds:
        kept = min(recorded.verified, budget.num_to_verify(recorded.confidences[:depth]))
        tokens += 1 + min(kept, recorded.accepted)
        shapes.append((1 + kept, min(depth, kept + 1, recorded.steps)))
    model = CostModel(tables)
    costs = {
        shape: fmean(model.of(*shape, table.context) for table in tables) for shape in set(shapes)
    }
    return tokens / sum(map(costs.__getitem__, shapes)) if shapes else 0.0
