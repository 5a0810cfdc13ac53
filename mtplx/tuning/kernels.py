"""Race each Metal kernel inside the whole model, since one that wins alone can lose there."""

import time
from collections.abc import Callable
from statistics import median

import mlx.core as mx

from mtplx.engine.round.engine import Engine
from mtplx.types import Options

WARM_PAIRS, MIN_PAIRS, MAX_PAIRS = 3, 5, 30
# The matmul also keeps rows independent of the row count, which is worth a little time.
PIN_ALLOWANCE = 0.98


def compare_kernels(
    engine: Engine,
    prompt: list[int],
    options: Options,
    seconds: float,
    pin: bool | None,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """Each surviving kernel's speedup of a round. The losers are left turned off."""
    backend, speedups = engine.model.backend, {}
    if not backend.kernels:
        return {}
    gate, sequence = backend.gate, engine.start(prompt, options)
    gate.unused.clear()

    def timed_round(name: str, on: bool) -> float:
        nonlocal sequence
        (gate.unused.discard if on else gate.unused.add)(name)
        while not sequence.decoding or sequence.ended:
            sequence = engine.start(prompt, options) if sequence.ended else sequence
            engine.step([sequence])
        engine.step([sequence])  # it settles what the other side left to replay
        sequence = sequence if not sequence.ended else engine.start(prompt, options)
        mx.synchronize()
        started = clock()
        engine.step([sequence])
        mx.synchronize()
        return clock() - started

    for name in backend.kernels:
        deadline, ratios = clock() + seconds / len(backend.kernels), list[float]()
        while len(ratios) < WARM_PAIRS + MIN_PAIRS or (
            len(ratios) < MAX_PAIRS and clock() < deadline
        ):
            ratios.append(timed_round(name, on=False) / timed_round(name, on=True))
        if gate.passed[name] and name not in gate.failures:
            speedups[name] = median(ratios[WARM_PAIRS:])
            needed = {True: 0, None: PIN_ALLOWANCE, False: 1}[pin] if name == "matmul" else 1
            if speedups[name] < needed:
                gate.unused.add(name)
    return speedups
