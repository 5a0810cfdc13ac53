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


def table_row(row: Row, plain_tok_s: float) -> Row:
    """A row as the tuner shows and stores it. Its speed is plain decoding's times its paired
    speedup, so that rows which were timed at different moments can be compared."""
    value: float = row["speedup"]
    low, high = row.get("speedup_low", value), row.get("speedup_high", value)
    speedup = statistics.Estimate(value, low, high)
    scaled = row | interval("tok_s", speedup.times(plain_tok_s))
    return {key: _rounded(value) for key, value in scaled.items()}


def _rounded(value: Any) -> Any:
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return round(value, 3) if isinstance(value, float) else value


def tuned_row(report: Row) -> Row | None:
    """The row of the tuned depth. A profile that was edited by hand may have none."""
    rows = (row for row in report["candidates"] if row.get("depth") == report["depth"])
    return next((row for row in rows if "speedup" in row), None)


def gain(report: Row) -> Row:
    """The speedups of the tuned depth and of `auto` over the faster plain decoding: ours or
    mlx-lm's. `report` is a tuning's report or a stored profile."""
    mlx_lm_speedup = (report.get("mlx_lm") or {}).get("speedup", 0.0)
    baseline = max(1.0, mlx_lm_speedup)
    auto_speedup = (report.get("auto") or {}).get("speedup")
    return {
        "over": "mlx-lm" if mlx_lm_speedup > 1 else "mtplx",
        "speedup": (tuned_row(report) or report)["speedup"] / baseline,
        "auto_speedup": auto_speedup / baseline if auto_speedup else None,
    }
