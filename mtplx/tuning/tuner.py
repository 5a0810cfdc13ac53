"""Measure costs and acceptance, predict the best settings, and confirm them in a race."""

import datetime
import itertools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mtplx.engine.drafting.cost_model import CostTable
from mtplx.model import Model
from mtplx.models.heads.mtp import MtpHead
from mtplx.settings.profiles import Profile
from mtplx.tuning import statistics
from mtplx.tuning.kernels import compare_kernels
from mtplx.tuning.predict import ROWS, measure_costs, predicted_speed, shares_of
from mtplx.tuning.prompts import Prompt
from mtplx.tuning.race import PLAIN, Race
from mtplx.tuning.results import Row, interval, setting_row
from mtplx.tuning.timing import InterleavedBenchmark, PairedSample, fixed
from mtplx.types import MtplxError, Options, Speculation

REPLY_TOKENS = 128
STATIC_DEPTH = 3  # what other engines use untuned
GATES = (0.0, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
DEEP, DEEP_GATE = 16, 0.5  # the longest gated draft, and the loosest gate that it is tried with
GATE_MARGIN = 1.02  # the predicted gain that is worth a gate's syncs
ROUNDS_TO_COMPARE = 400  # with fewer, one way of sampling drafts looks better only by luck
LONG_CONTEXT = 2048
DRAFT_VOCABULARY = 49152
KERNEL_SHARE = 0.25  # of the budget, and on top of it
COST_SHARE, SURVEY_SHARE = 0.15, 0.35  # of the budget, by the end of each stage

Progress = Callable[[str, float], None]  # the stage, and the share of the budget that is spent


@dataclass(frozen=True)
class Tuning:
    profile: Profile
    report: dict[str, Any]


class Tuner:
    def __init__(
        self, model: Model, prompts: Sequence[Prompt], budget: float, progress: Progress
    ) -> None:
        self._model, self._budget, self._progress = model, budget, progress
        options = model.options(max_tokens=model.settings.max_tokens or REPLY_TOKENS)
        self._options = Options(sampling=options.sampling, max_tokens=options.max_tokens)
        self._prompts = [model.encode(prompt.content) for prompt in prompts]
        self._started = time.monotonic()
        self._stage = ""

    def _spent(self) -> float:
        share = (time.monotonic() - self._started) / self._budget
        self._progress(self._stage, min(1.0, share))
        return share

    def tune(self, depths: Sequence[int]) -> Tuning:
        load = os.getloadavg()[0]
        kernels = self._race_kernels(max(depths))
        tables = self._measure_costs()
        by_depth, deep = self._predict(sorted(set(depths) - {0}), tables)
        static = fixed(self._model, min(STATIC_DEPTH, max(depths)))
        trimmed = self._trimmed(by_depth)
        race = Race([PLAIN, *by_depth, *trimmed], pinned=[static, *filter(None, [deep])])
        self._stage = "Timing in turns"
        benchmark = InterleavedBenchmark(self._model, self._options)
        benchmark.warm(race.field(), self._prompts[0])
        # The race always gets its share, so that a slow start cannot leave it with nothing.
        finish = max(1.0, self._spent() + 1 - SURVEY_SHARE - COST_SHARE)
        race.run(
            self._replies(benchmark, race.field),
            min(6, len(self._prompts)),
            lambda: self._spent() > finish,
        )
        if not race.samples:
            raise MtplxError(
                "The replies were too short to time. Give --prompts with longer answers."
            )
        samples, best = race.counted, race.winner()
        rows = {s: setting_row(samples, s, benchmark.records[s].total) for s in benchmark.records}
        for row in rows.values():  # settings that left early ran at other times, so scale them
            row |= {
                f"tok_s{end}": rows[PLAIN]["tok_s"] * row[f"speedup{end}"]
                for end in ("", "_low", "_high")
            }
        # The table has one row for each depth, and the winner's is among them.
        by_depth = [best if setting.depth == best.depth else setting for setting in by_depth]
        deep_pays = deep is not None and statistics.speedup(samples, deep, best).value > 1
        profile = Profile(
            setup=self._model.setup,
            depth=best.depth,
            p_min=best.p_min,
            sampling=best.sampling,
            gated_depth=deep.depth if deep and deep_pays else 0,
            draft_vocab=best.draft_vocab,
            slower_kernels=tuple(sorted(self._model.platform.kernels.validator.disabled)),
            matmul_rows=tuple(sorted(self._model.platform.kernels.matmul_rows)),
            speedup=round(rows[best]["speedup"], 3),
            cost_shares=shares_of(tables[0]),
            tuned_at=datetime.date.today().isoformat(),
            candidates=[_brief(rows[setting]) for setting in (PLAIN, *by_depth)],
        )
        report = {
            **rows[best],
            "candidates": [rows[setting] for setting in (PLAIN, *by_depth)],
            "static": rows[static],
            "over_static": interval("speedup", statistics.speedup(samples, best, static)),
            "gated": deep and rows[deep],
            "gated_depth": profile.gated_depth,
            "kernel_speedups": kernels,
            "costs": [
                {"context": t.context, "by_rows": t.by_rows, "step": t.draft_step} for t in tables
            ],
            "warnings": list(_warnings(race, load)),
        }
        return Tuning(profile, report)

    def _replies(
        self, benchmark: InterleavedBenchmark, field: Callable[[], list[Speculation]]
    ) -> Iterator[Iterator[PairedSample]]:
        return (benchmark.samples(prompt, field) for prompt in itertools.cycle(self._prompts))

    def _race_kernels(self, depth: int) -> dict[str, float]:
        model, self._stage = self._model, "Racing the kernels"
        if model.platform.kernels.names:
            self._spent()
        options = replace(
            self._options,
            speculation=fixed(model, min(STATIC_DEPTH, depth)),
            max_tokens=None,
            ignore_eos=True,
        )
        speedups = compare_kernels(
            model,
            self._prompts[0],
            options,
            self._budget * KERNEL_SHARE,
        )
        self._started = time.monotonic()  # the other stages keep their whole budget
        return speedups

    def _trimmed(self, by_depth: list[Speculation]) -> list[Speculation]:
        """A trimmed draft vocabulary can hurt other languages, so it has to win its own race."""
        loaded = self._model.loaded
        trims = isinstance(loaded.head, MtpHead) and loaded.head.vocabulary is None
        if not trims or loaded.vocabulary_size < 3 * DRAFT_VOCABULARY:
            return []
        return [replace(setting, draft_vocab=DRAFT_VOCABULARY) for setting in by_depth[-2:]]

    def _measure_costs(self) -> list[CostTable]:
        """At a prompt's own length and, as far as time allows, at a longer one."""
        self._stage = "Measuring costs"
        self._spent()
        model, prompt, seconds = self._model, self._prompts[0], self._budget * COST_SHARE / 3
        # The head follows the sequence, though its own rounds never draft.
        listening = replace(fixed(model, 1), depth=0)
        options = replace(self._options, speculation=listening, max_tokens=None, ignore_eos=True)
        tables = [measure_costs(model, prompt, options, seconds)]
        affordable = int(seconds / (tables[0].by_rows[ROWS[-1]] / ROWS[-1]))
        length = min(LONG_CONTEXT, affordable, model.context_window - 64)
        if length > 4 * len(prompt):
            padded = (prompt * (length // len(prompt) + 1))[-length:]
            tables.append(measure_costs(model, padded, options, seconds))
        return tables

    def _predict(
        self, depths: list[int], tables: list[CostTable]
    ) -> tuple[list[Speculation], Speculation | None]:
        """The most promising gate and draft sampling for each depth, and for a long draft."""
        self._stage = "Measuring acceptance"
        model = self._model
        # `probabilistic` changes the text that a seed gives, so only the user may choose it.
        samplings = ["coupled", "greedy"] if self._options.sampling.temperature else ["coupled"]
        if model.settings.spec_draft_sampling:
            samplings = [model.settings.spec_draft_sampling]
        surveys = [fixed(model, depths[-1], 0.0, sampling) for sampling in samplings]
        long = fixed(model, DEEP, DEEP_GATE, samplings[0])
        benchmark = InterleavedBenchmark(model, self._options)
        for prompt in self._prompts:
            for _ in benchmark.samples(prompt, lambda: [*surveys, long]):
                if self._spent() > SURVEY_SHARE:
                    break
            if self._spent() > SURVEY_SHARE:
                break

        def speed(survey: Speculation, depth: int, p_min: float) -> float:
            return predicted_speed(benchmark.records[survey].rounds, tables, depth, p_min)

        if len(benchmark.records[surveys[0]].rounds) < ROUNDS_TO_COMPARE:
            surveys = surveys[:1]
        by_depth = []
        for depth in depths:
            speeds = {
                fixed(model, depth, gate, survey.sampling): speed(survey, depth, gate)
                / (GATE_MARGIN if gate else 1)
                / (GATE_MARGIN if survey != surveys[0] else 1)
                for survey in surveys
                for gate in GATES
            }
            by_depth.append(max(speeds, key=speeds.__getitem__))
        long_speeds = {
            replace(long, depth=depth, p_min=gate): speed(long, depth, gate)
            for depth in (6, 8, 12, DEEP)
            for gate in GATES
            if depth > depths[-1] and gate >= DEEP_GATE
        }
        return by_depth, max(long_speeds, key=long_speeds.__getitem__, default=None)


def _brief(row: Row) -> Row:
    kept = ("depth", "p_min", "sampling", "tok_s", "speedup", "acceptance", "tokens_per_forward")
    return {key: round(row[key], 3) if isinstance(row[key], float) else row[key] for key in kept}


def _warnings(race: Race, load: float) -> Iterator[str]:
    if load > 0.75 * (os.cpu_count() or 1):
        yield f"The machine was already busy (load {load:.1f}). Tuning is surest on a quiet one."
    if (set_aside := 1 - len(race.counted) / len(race.samples)) > 0.25:
        yield f"Other work slowed {set_aside:.0%} of the turns, which were set aside."
    if (drift := statistics.drift(race.samples, PLAIN)) > 0.1:
        yield f"Plain decoding slowed by {drift:.0%} during the run: the machine may be throttling."
    if len(race.counted) < 20:
        yield f"Only {len(race.counted)} turns were timed. A larger --budget gives a surer answer."
