"""One setting's measurements, as the tuner and the benchmarks report them."""

from collections.abc import Sequence
from typing import Any

from mtplx.stats import Stats
from mtplx.tuning import statistics
from mtplx.tuning.race import PLAIN
from mtplx.types import Speculation

Row = dict[str, Any]


def interval(name: str, estimate: statistics.Estimate) -> Row:
    return {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}


def setting_row(
    samples: Sequence[statistics.Timings[Speculation]], setting: Speculation, total: Stats
) -> Row:
    return {
        "depth": setting.depth,
        "p_min": setting.p_min,
        "sampling": setting.sampling,
        "draft_vocab": setting.draft_vocab,
        **interval("tok_s", statistics.speed(samples, setting)),
        **interval("speedup", statistics.speedup(samples, setting, PLAIN)),
        "acceptance": total.acceptance,
        "acceptance_by_depth": total.acceptance_by_depth,
        "tokens_per_forward": total.tokens_per_forward,
        "mean_draft_length": total.mean_draft_length,
    }
