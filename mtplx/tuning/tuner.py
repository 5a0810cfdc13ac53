"""Measure costs and acceptance rates, predict the best settings, and confirm them by timing."""

import contextlib
import datetime
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from mtplx.engine.drafting.cost_model import CostTable
from mtplx.kernels.selection import Selection
from mtplx.model import Model
from mtplx.settings.profiles import Profile
from mtplx.tuning import statistics
from mtplx.tuning.candidates import Candidates, choose_candidates
from mtplx.tuning.kernels import MATMUL, KernelChoice, compare_kernels
from mtplx.tuning.mlx_lm_baseline import MLX_LM, OURS, compare_with_mlx_lm
from mtplx.tuning.predict import measure_costs_by_context
from mtplx.tuning.prompts import Prompt
from mtplx.tuning.race import PLAIN, Race
from mtplx.tuning.results import Row, interval, setting_row, table_row
from mtplx.tuning.timing import Deadline, InterleavedBenchmark, PairedSample, fixed
from mtplx.types import MtplxError, Options, Speculation

REPLY_TOKENS = 128
STATIC_DEPTH = 3  # what other engines use without tuning
MIN_REPLIES = 6  # before the race may drop a setting
FEW_SAMPLES = 20
MLX_LM_REPLIES, MLX_LM_TOKENS = 6, 32

# Each stage's share of the budget. The kernels' share comes on top, since only Metal has any.
COSTS_SHARE, ACCEPTANCE_SHARE, RACE_SHARE, AUTO_SHARE = 0.12, 0.15, 0.55, 0.18
KERNELS_SHARE = 0.25

Progress = Callable[[str, float], None]  # the stage, and the share of its time that is spent


@dataclass(frozen=True)
class Tuning:
    profile: Profile | None  # None if the timings were too noisy to decide
    report: Row


@dataclass(frozen=True)
class _RaceResult:
    race: Race
    rows: dict[Speculation, Row]
    winner: Speculation
    static: Speculation  # the untuned setting that the winner is compared with


def timed_options(model: Model) -> Options:
    """The model's sampling with a fixed seed, and short replies."""
    options = model.options(max_tokens=model.settings.max_tokens or REPLY_TOKENS)
    sampling = replace(options.sampling, seed=options.sampling.seed or 0)
    return Options(sampling=sampling, max_tokens=options.max_tokens)


class Tuner:
    def __init__(
        self, model: Model, prompts: Sequence[Prompt], budget: float, progress: Progress
    ) -> None:
        """`budget` is in seconds of the model's clock."""
        self._model, self._budget, self._progress = model, budget, progress
        self._options = timed_options(model)
        self._prompts = [model.encode(prompt.content) for prompt in prompts]
        self._warnings: list[str] = []

    def tune(self, depths: Sequence[int], times_mlx_lm: bool = True) -> Tuning:
        """The model's profile and kernels are the same afterwards as before.

        Timing mlx-lm may unload the model for a while.
        """
        model, depths = self._model, sorted(set(depths) - {0})
        self._warn_of_load()
        untuned_depth = model.files.depth_default if model.files.block_config else STATIC_DEPTH
        static = fixed(model, min(untuned_depth, depths[-1]))
        kernels = self._compare_kernels(static)
        profile = Profile(
            setup=model.setup,
            depth=0,
            tuned_at=datetime.date.today().isoformat(),
            **kernels.for_profile(),
        )
        with self._using(profile):
            tables = self._measure_costs(static)
            is_out_of_time = self._start_stage("Measuring acceptance", ACCEPTANCE_SHARE)
            candidates = choose_candidates(
                model, self._prompts, self._options, depths, tables, is_out_of_time
            )
            result = self._race(candidates, static)
        profile = _with_result(profile, result, candidates, tables)

        is_conclusive, plain_tok_s = result.race.is_conclusive(), result.rows[PLAIN]["tok_s"]
        # If nothing is stored, users go on with the profile that they had.
        with self._using(profile if is_conclusive else model.profile):
            auto = self._time_auto(len(result.race.samples), is_conclusive, plain_tok_s)
            mlx_lm = self._time_mlx_lm(plain_tok_s) if times_mlx_lm else None
        profile = profile.model_copy(
            update={"reads_confidences": auto["reads_confidences"], "auto": auto, "mlx_lm": mlx_lm}
        )
        report = {
            **profile.to_dict(),
            **_details(result, candidates, kernels, tables),
            "mlx_lm": mlx_lm,
            "conclusive": is_conclusive,
            "warnings": self._warnings,
        }
        return Tuning(profile if is_conclusive else None, report)

    @contextlib.contextmanager
    def _using(self, profile: Profile | None) -> Iterator[None]:
        """Make the model run as it would with this profile stored."""
        model, kernels = self._model, self._model.platform.kernels
        previous, model.profile = model.profile, profile
        try:
            with kernels.restoring_selection():
                if profile:
                    kernels.select(Selection.from_profile(profile, bool(model.settings.spec_pin)))
                yield
        finally:
            model.profile = previous

    def _start_stage(self, stage: str, share: float) -> Callable[[], bool]:
        """Returns a function that shows progress, and says whether the stage's time is up."""
        deadline = Deadline(self._model.clock, self._budget * share)
        self._progress(stage, 0.0)

        def is_out_of_time() -> bool:
            spent = deadline.share_spent()
            self._progress(stage, spent)
            return spent >= 1

        return is_out_of_time

    def _compare_kernels(self, static: Speculation) -> KernelChoice:
        if self._model.platform.kernels.names:
            self._progress("Comparing kernels with stock MLX", 0.0)
        options = replace(self._options, speculation=static)
        return compare_kernels(self._model, self._prompts[0], options, self._budget * KERNELS_SHARE)

    def _measure_costs(self, static: Speculation) -> list[CostTable]:
        self._progress("Measuring costs", 0.0)
        options, seconds = replace(self._options, speculation=static), self._budget * COSTS_SHARE
        return measure_costs_by_context(self._model, self._prompts[0], options, seconds)

    def _replies(
        self, benchmark: InterleavedBenchmark, settings: Callable[[], list[Speculation]]
    ) -> Iterator[Iterator[PairedSample]]:
        return (benchmark.samples(prompt, settings) for prompt in itertools.cycle(self._prompts))

    def _race(self, candidates: Candidates, static: Speculation) -> _RaceResult:
        settings = [PLAIN, *candidates.by_depth, *candidates.variants]
        if static not in settings and any(each.depth == static.depth for each in settings):
            settings.append(static)  # it may beat what was predicted to be best at its depth
        simplest_first = sorted(settings, key=lambda each: each.depth)
        references = [static, candidates.long_draft] if candidates.long_draft else [static]
        race = Race(simplest_first, references, must_beat=candidates.variants)
        benchmark, stage = InterleavedBenchmark(self._model, self._options), "Timing each depth"
        self._progress(stage, 0.0)
        benchmark.warm(race.running(), self._prompts[0])
        race.run(
            self._replies(benchmark, race.running),
            min(MIN_REPLIES, len(self._prompts)),
            self._start_stage(stage, RACE_SHARE),
        )
        samples = race.quiet_samples
        plain = statistics.speed(samples, PLAIN)
        if not plain.value:
            raise MtplxError(
                "The replies were too short to time. Give --prompts with longer answers."
            )
        self._warn_of_noise(race, benchmark)
        rows = {
            setting: table_row(setting_row(samples, setting, record.total), plain.value)
            for setting, record in benchmark.records.items()
        }
        return _RaceResult(race, rows, race.winner(), static)

    def _time_auto(self, num_samples: int, may_change: bool, plain_tok_s: float) -> Row:
        """Time `auto` on the text that the depths were timed on. If the profile `may_change`, a GPU
        also tries it with waits for the head's confidences."""
        model, stage = self._model, "Timing auto"
        auto = model.options(generation_mode="auto").speculation
        reading = replace(auto, reads_confidences=True)
        settings = [PLAIN, auto]
        if may_change and model.platform.device.is_asynchronous and auto.steering == "live":
            settings.append(reading)
        benchmark = InterleavedBenchmark(model, self._options)
        self._progress(stage, 0.0)
        benchmark.warm(settings, self._prompts[0])
        is_out_of_time = self._start_stage(stage, AUTO_SHARE)
        timed: list[PairedSample] = []
        for sample in itertools.chain.from_iterable(self._replies(benchmark, lambda: settings)):
            timed.append(sample)
            if len(timed) >= num_samples:
                break
            if is_out_of_time() and len(timed) >= statistics.MIN_SAMPLES:
                break
        samples = statistics.quiet_samples(timed, PLAIN)
        chosen = reading if statistics.is_clearly_faster(samples, reading, auto) else auto
        row = setting_row(samples, chosen, benchmark.records[chosen].total)
        return table_row(row, plain_tok_s) | {"reads_confidences": chosen.reads_confidences}

    def _time_mlx_lm(self, plain_tok_s: float) -> Row | None:
        """Only on a GPU, since on a CPU mlx-lm takes minutes for a reply. In a cluster it would
        load the whole model on this rank."""
        model = self._model
        if not model.platform.device.is_asynchronous or model.load_config.communicator:
            return None
        self._progress("Timing mlx-lm", 0.0)
        prompts = list(itertools.islice(itertools.cycle(self._prompts), MLX_LM_REPLIES))
        max_tokens = min(MLX_LM_TOKENS, self._options.max_tokens or MLX_LM_TOKENS)
        options = replace(self._options, max_tokens=max_tokens)
        try:
            samples, is_interleaved = compare_with_mlx_lm(model, prompts, options)
        except (ValueError, KeyError, TypeError, RuntimeError) as error:
            self._warnings.append(f"The comparison with mlx-lm failed, and is left out: {error}")
            return None
        speedup = statistics.speedup(samples, MLX_LM, OURS)
        if not speedup.value:
            self._warnings.append("The replies were too short for a comparison with mlx-lm.")
            return None
        row = table_row(interval("speedup", speedup), plain_tok_s)
        return row | {"interleaved": is_interleaved}

    def _warn_of_load(self) -> None:
        load = os.getloadavg()[0]
        if load > 0.75 * (os.cpu_count() or 1):
            self._warnings.append(
                f"The machine was already busy (load {load:.1f}). Tuning is surest on a quiet one."
            )

    def _warn_of_noise(self, race: Race, benchmark: InterleavedBenchmark) -> None:
        warn, counted = self._warnings.append, len(race.quiet_samples)
        if (set_aside := 1 - counted / len(race.samples)) > 0.25:
            warn(f"Other work slowed {set_aside:.0%} of the samples, which were set aside.")
        if (drift := statistics.drift(race.samples, PLAIN)) > 0.1:
            warn(f"Plain decoding slowed by {drift:.0%} in the run: the machine may be throttling.")
        if benchmark.ran_in_groups:
            warn("The memory budget has no room for all settings at once, so they ran in groups.")
        if counted < FEW_SAMPLES:
            warn(f"The result rests on few samples ({counted}). A larger --budget gives more.")


def _rows_by_depth(result: _RaceResult, candidates: Candidates) -> list[Row]:
    """One row for each depth from 0. The winner's is among them."""
    winner = result.winner
    shown = [winner if each.depth == winner.depth else each for each in candidates.by_depth]
    return [result.rows[setting] for setting in (PLAIN, *shown)]


def _with_result(
    profile: Profile, result: _RaceResult, candidates: Candidates, tables: list[CostTable]
) -> Profile:
    winner, long_draft = result.winner, candidates.long_draft
    speedup, gated_depth = result.rows[winner]["speedup"], 0
    if long_draft and result.rows[long_draft]["speedup"] > speedup:
        gated_depth = long_draft.depth
    return profile.model_copy(
        update={
            "depth": winner.depth,
            "p_min": winner.p_min,
            "sampling": winner.sampling,
            "draft_vocab": winner.draft_vocab,
            "gated_depth": gated_depth,
            "speedup": speedup,
            "cost_tables": [table.to_stored() for table in tables],
            "cost_shares": tables[0].to_shares(),
            "candidates": _rows_by_depth(result, candidates),
        }
    )


def _over_static(result: _RaceResult) -> statistics.Estimate:
    """The ratio of the two rows' speedups, with the relative interval of their paired samples."""
    paired = statistics.speedup(result.race.quiet_samples, result.winner, result.static)
    winner, static = (result.rows[each]["speedup"] for each in (result.winner, result.static))
    if not (paired.value and static):
        return paired
    return paired.times(winner / static / paired.value)


def _details(
    result: _RaceResult, candidates: Candidates, kernels: KernelChoice, tables: list[CostTable]
) -> Row:
    """What a report has beyond the profile."""
    rows, winner, static = result.rows, result.winner, result.static
    kernel_speedups = dict(kernels.speedups)
    if kernels.matmul_speedups:
        kernel_speedups[MATMUL] = kernels.matmul_speedups[1 + static.depth]
    return {
        **rows[winner],
        "static": rows[static],
        "over_static": interval("speedup", _over_static(result)),
        "gated": candidates.long_draft and rows[candidates.long_draft],
        "kernel_speedups": kernel_speedups,
        **kernels.for_report(),
        "costs": [
            {"context": table.context, "by_rows": table.by_rows, "step": table.draft_step}
            for table in tables
        ],
    }
