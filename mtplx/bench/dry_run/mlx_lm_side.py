"""mlx-lm's own decode loop, which is the baseline and the reference for host time."""

import time
from typing import Any

import mlx.core as mx
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import make_prompt_cache

from mtplx.bench.dry_run.measure import COUNTED_ROUNDS, WARM_ROUNDS, DecodeLoop
from mtplx.bench.dry_run.recorder import Recorder
from mtplx.bench.dry_run.stand_ins import during_export, metal_operations
from mtplx.tuning.mlx_lm_baseline import mlx_lm_sampler
from mtplx.types import Sampling

REFERENCE_PACK = "qwen-3.8-27b"
REFERENCE_MS = 2.1  # published: mlx-lm builds one pass of that model in this time on an M4 Max


def mlx_lm_loop(model: Any, sampling: Sampling, context: int) -> DecodeLoop:
    sampler = mlx_lm_sampler(sampling)

    def loop(recorder: Recorder, rounds: int) -> None:
        # Each module that was built has added a lazy step to MLX's random state, and MLX would
        # overflow the stack in walking them all.
        mx.random.seed(0)
        prompt = mx.zeros(context, mx.uint32)
        with recorder.intercepting(values=lambda array: 0):
            tokens = generate_step(
                prompt,
                model,
                mx.default_stream(mx.default_device()),
                max_tokens=-1,
                sampler=sampler,
                prefill_step_size=context,
            )
            for _ in range(rounds):
                next(tokens)
                recorder.end_round(rows=1)
            tokens.close()

    return loop


def pass_times(model: Any) -> list[float]:
    """The host time, in ms, that mlx-lm takes to build each of a few one-token passes."""

    def build() -> list[float]:
        cache, token = make_prompt_cache(model), mx.array([[0]])
        passes, times = [], []
        for _ in range(COUNTED_ROUNDS):
            started = time.thread_time()
            passes.append(model(token, cache=cache))
            times.append((time.thread_time() - started) * 1000)
        return times[WARM_ROUNDS:]

    with metal_operations():
        build()  # traces the compiled functions
        return during_export(build)
