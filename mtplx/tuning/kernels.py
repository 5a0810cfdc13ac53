"""Race each Metal kernel inside the whole model, since one that wins alone can lose there."""

from statistics import median

from mtplx.engine.scheduling.batcher import Batcher
from mtplx.kernels.metal.matmul import ROW_COUNTS
from mtplx.model import Model
from mtplx.tuning.timing import run_until
from mtplx.types import Options

WARM_PAIRS, MIN_PAIRS, MAX_PAIRS = 3, 5, 30


def compare_kernels(
    model: Model, prompt: list[int], options: Options, seconds: float
) -> dict[str, float]:
    """Each working kernel's speedup of a round. The slower ones are left turned off."""
    kernels, clock, speedups = model.platform.kernels, model.clock, {}
    batcher, job, slower = Batcher(model.new_engine()), None, {"matmul"}

    def select(disabled: set[str]) -> None:
        kernels.select(disabled, () if "matmul" in disabled else ROW_COUNTS)

    def timed_round(disabled: set[str]) -> float:
        nonlocal job
        select(disabled)
        if job is None or job.sequence.remaining_tokens < 32:
            batcher.close()
            batcher.add(job := model.new_job(prompt, options))
        stats = job.output.stats
        before = stats.forwards
        run_until(batcher, lambda: stats.forwards > before)  # it replays what the other side left
        started, before = clock(), stats.forwards
        run_until(batcher, lambda: stats.forwards > before)
        return (clock() - started) / (stats.forwards - before)

    for name in kernels.names:
        deadline, ratios = clock() + seconds / len(kernels.names), list[float]()
        while len(ratios) < WARM_PAIRS + MIN_PAIRS or (
            len(ratios) < MAX_PAIRS and clock() < deadline
        ):
            ratios.append(timed_round(slower | {name}) / timed_round(slower - {name}))
        if kernels.validator.passed[name] and name not in kernels.validator.failures:
            speedups[name] = median(ratios[WARM_PAIRS:])
            slower = slower | {name} if speedups[name] < 1 else slower - {name}
    batcher.close()
    select(slower)
    if model.settings.spec_pin:
        kernels.pin_matmul()
    return speedups
