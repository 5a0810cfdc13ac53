"""Compare each Metal kernel with stock MLX inside the whole model, since a kernel that wins alone
can lose there."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from mtplx.kernels.metal.matmul import ROW_COUNTS
from mtplx.kernels.registry import KernelRegistry
from mtplx.model import Model
from mtplx.tuning import statistics
from mtplx.tuning.passes import WARM_UP_RUNS, PassTimer
from mtplx.tuning.statistics import MIN_SAMPLES, Estimate
from mtplx.tuning.timing import Deadline
from mtplx.types import Options

MATMUL = "matmul"
MAX_PAIRS = 30

Timer = Callable[[], float]  # does some work, and returns its seconds


@dataclass
class KernelChoice:
    """Our matmul is used only where it clearly wins. Other kernels are on unless they clearly
    lose. The speedups are those of the model with the kernel over the model without it."""

    disabled: set[str] = field(default_factory=set)
    matmul_rows: set[int] = field(default_factory=set)
    speedups: dict[str, float] = field(default_factory=dict)  # of a draft and a verify pass
    matmul_speedups: dict[int, float] = field(default_factory=dict)  # of a pass, by its rows


def compare_kernels(
    model: Model, prompt: list[int], options: Options, seconds: float
) -> KernelChoice:
    """Neither `--spec-pin` nor an earlier profile bears on the result. The kernels that are
    selected are the same afterwards as before."""
    kernels, choice = model.platform.kernels, KernelChoice()
    if not kernels.names:
        return choice
    with kernels.restoring_selection():
        kernels.select()
        with PassTimer(model, prompt, options) as timer:
            _compare_default_kernels(model, timer, options.speculation.depth, seconds / 3, choice)
            _compare_matmul(model, timer, seconds * 2 / 3, choice)
    return choice


def _compare_default_kernels(
    model: Model, timer: PassTimer, depth: int, seconds: float, choice: KernelChoice
) -> None:
    kernels = model.platform.kernels

    def time_round(disabled: Collection[str]) -> float:
        kernels.select(disabled)
        return timer.time_draft(depth)[0] + timer.time_pass(1 + depth)

    names = [name for name in kernels.names if name != MATMUL]
    for name in names:
        on = functools.partial(time_round, frozenset(choice.disabled))
        off = functools.partial(time_round, choice.disabled | {name})
        _warm_up(on, off)
        if _is_in_use(kernels, name):
            gain_from_off = _confirmed_speedup(model, off, on, seconds / len(names))
            choice.speedups[name] = 1 / gain_from_off.value
            if gain_from_off.is_clear_gain:
                choice.disabled.add(name)


def _compare_matmul(model: Model, timer: PassTimer, seconds: float, choice: KernelChoice) -> None:
    kernels = model.platform.kernels

    def time_pass(rows: int, matmul_rows: Collection[int]) -> float:
        kernels.select(choice.disabled, matmul_rows)  # with no rows, the layers are stock MLX's
        return timer.time_pass(rows)

    for rows in ROW_COUNTS:
        ours = functools.partial(time_pass, rows, ROW_COUNTS)
        stock = functools.partial(time_pass, rows, ())
        _warm_up(ours, stock)
        if not _is_in_use(kernels, MATMUL):
            choice.matmul_rows, choice.matmul_speedups = set(), {}
            return
        gain = _confirmed_speedup(model, ours, stock, seconds / len(ROW_COUNTS))
        choice.matmul_speedups[rows] = gain.value
        if gain.is_clear_gain:
            choice.matmul_rows.add(rows)


def _is_in_use(kernels: KernelRegistry, name: str) -> bool:
    """Whether this model has run the kernel, and the kernel has passed every self-check."""
    return kernels.validator.passed[name] > 0 and name not in kernels.validator.failures


def _warm_up(*timers: Timer) -> None:
    for timer in timers * WARM_UP_RUNS:
        timer()


def _confirmed_speedup(model: Model, change: Timer, default: Timer, seconds: float) -> Estimate:
    """Among many comparisons one will look like a gain by luck, so a gain is measured again, and
    the second measurement counts."""
    first = _speedup(change, default, Deadline(model.clock, seconds))
    if not first.is_clear_gain:
        return first
    return _speedup(change, default, Deadline(model.clock, seconds))


def _speedup(change: Timer, default: Timer, deadline: Deadline) -> Estimate:
    ratios: list[float] = []
    while len(ratios) < MIN_SAMPLES or (len(ratios) < MAX_PAIRS and not deadline.has_passed()):
        if len(ratios) % 2:  # going first may help or hurt
            with_change, with_default = change(), default()
        else:
            with_default, with_change = default(), change()
        ratios.append(with_default / with_change)
    return statistics.median(ratios)
