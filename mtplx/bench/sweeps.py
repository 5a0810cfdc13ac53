"""Benchmark harnesses that vary one thing. The settings are interleaved on the same replies."""

import argparse
import inspect
from dataclasses import replace
from itertools import accumulate

from mtplx.bench.base import Bench, Run
from mtplx.bench.workloads import CODE, SOURCE
from mtplx.tuning.race import PLAIN
from mtplx.tuning.results import Row, setting_row
from mtplx.tuning.timing import fixed
from mtplx.types import OptionError, Speculation

N_MAXES, P_MINS = (4, 8, 16), (0.0, 0.4, 0.6, 0.8)
LENGTHS = (100, 500, 1000, 2000)
TEMPERATURES = (0.0, 0.5, 0.8, 1.0)
CONTEXTS = (128, 1024, 4096)


def depth_sweep(bench: Bench) -> list[Row]:
    sampling = bench.model.settings.spec_draft_sampling or "coupled"
    p_min = bench.model.settings.spec_draft_p_min or 0.0
    settings = [fixed(bench.model, depth, p_min, sampling) for depth in bench.swept_depths()]
    run = bench.run(settings, bench.mixed())
    return [run.row(setting) for setting in (PLAIN, *settings)]


def drafter_sweep(bench: Bench) -> list[Row]:
    """`auto` against each fixed depth and against n-grams alone, on each kind of text."""
    depths = bench.swept_depths() if bench.model.files.head_kind else []
    settings_by_name = {"plain": PLAIN} | {
        f"depth {depth}": fixed(bench.model, depth) for depth in depths
    }
    settings_by_name["ngram"] = bench.drafting(generation_mode="auto", spec_type="ngram")
    settings_by_name["auto"] = bench.drafting(generation_mode="auto")
    kinds = bench.workloads("code", "prose", "refactor", "recital")
    runs = {kind: bench.run(list(settings_by_name.values()), prompts) for kind, prompts in kinds}
    rows = [
        {"workload": kind, "drafter": name, **run.row(setting)}
        for kind, run in runs.items()
        for name, setting in settings_by_name.items()
    ]
    samples = [sample for run in runs.values() for sample in run.samples]
    for name, setting in settings_by_name.items():
        first, *rest = (run.benchmark.records[setting].total for run in runs.values())
        same = all(row["same_text"] for row in rows if row["drafter"] == name)
        whole = setting_row(samples, setting, sum(rest, first))
        rows.append({"workload": "all", "drafter": name, **whole, "same_text": same})
    return rows


def p_min_sweep(bench: Bench) -> list[Row]:
    head = bench.head_at_depth()
    settings = [replace(head, depth=n, p_min=p) for n in bench.depths or N_MAXES for p in P_MINS]
    rows = []
    for kind, prompts in bench.workloads("refactor", "recital", "new"):
        run = bench.run(settings, prompts)
        rows += [{"workload": kind, "n_max": s.depth, **run.row(s)} for s in settings]
    return rows


def sampling_sweep(bench: Bench) -> list[Row]:
    head, rows = replace(bench.head_at_depth(), greedy_fence=0), []
    settings = [replace(head, sampling=how) for how in ("greedy", "coupled", "probabilistic")]
    chosen = bench.model.settings.temperature
    for kind, prompts in bench.workloads("code", "prose"):
        for temperature in TEMPERATURES if chosen is None else [chosen]:
            run = bench.run(settings, prompts, bench.options(temperature=temperature))
            rows += [{"workload": kind, "temperature": temperature, **run.row(s)} for s in settings]
    return rows


def context_sweep(bench: Bench) -> list[Row]:
    """Ask one question after increasing amounts of source code."""
    model, options = bench.model, bench.options()
    tokenizer, max_context = (
        model.loaded.tokenizer,
        model.context_window - (options.max_tokens or 0),
    )
    contexts = bench.sizes or [context for context in CONTEXTS if context <= max_context]
    if not contexts or max(contexts) > max_context:
        raise OptionError(f"To fit the reply, the context can be at most {max_context} tokens.")
    filler = tokenizer.encode(SOURCE + inspect.getsource(argparse), special_tokens=False)
    question = next((p.content for p in bench.prompts if isinstance(p.content, str)), CODE[0])
    settings = [fixed(model, depth) for depth in bench.swept_depths()]
    rows = []
    for context in contexts:
        needed = max(0, context - len(model.encode(f"\n\n{question}")))
        padding = tokenizer.decode((filler * (needed // len(filler) + 1))[:needed])
        run = bench.run(settings, [model.encode(f"{padding}\n\n{question}")], options)
        for setting in (PLAIN, *settings):
            total = run.benchmark.records[setting].total
            timings = {"ttft_s": total.ttft_s / bench.repeats, "prompt_tok_s": total.prompt_tok_s}
            rows.append({"context": context, **run.row(setting), **timings})
    return rows


def length_sweep(bench: Bench) -> list[Row]:
    """Measure the elapsed time at several points of one reply that ignores its end token."""
    lengths, settings_by_name = sorted(bench.sizes or LENGTHS), {"plain": PLAIN}
    if bench.model.files.head_kind:
        settings_by_name["head"] = bench.head_at_depth()
    settings_by_name["ngram"] = bench.drafting(generation_mode="auto", spec_type="ngram")
    settings_by_name["auto"] = bench.drafting(generation_mode="auto")
    options = bench.options(max_tokens=lengths[-1], ignore_eos=True)
    run = replace(bench, repeats=1).run(list(settings_by_name.values()), bench.mixed()[:1], options)
    plain, rows = _wall_clock(run, PLAIN), []
    for name, setting in settings_by_name.items():
        clock, total = _wall_clock(run, setting), run.benchmark.records[setting].total
        break_even = _break_even(clock, plain)
        for length in (n for n in lengths if n <= min(len(clock), len(plain))):
            plain_tokens = (sample[PLAIN].tokens for sample in run.samples if PLAIN in sample)
            starts = accumulate(plain_tokens, initial=1)
            samples = [s for s, start in zip(run.samples, starts, strict=False) if start < length]
            timings = {"ttft_s": clock[0], "wall_s": clock[length - 1], "break_even": break_even}
            rows.append(
                {
                    "drafter": name,
                    "length": length,
                    **setting_row(samples, setting, total),
                    **timings,
                }
            )
    return rows


def _break_even(clock: list[float], plain: list[float]) -> int | None:
    """The reply length from which `clock` is never behind `plain`, or None if it ends behind."""
    behind = [n for n in range(min(len(clock), len(plain))) if clock[n] > plain[n]]
    if not behind:
        return 1
    if behind[-1] == len(clock) - 1:
        return None
    return behind[-1] + 2  # the next token, counted from 1


def _wall_clock(run: Run, setting: Speculation) -> list[float]:
    """The time at which each token arrived. Each sample's time is spread evenly over its tokens."""
    timings = [sample[setting] for sample in run.samples if setting in sample]
    gaps = [seconds / tokens for tokens, seconds in timings for _ in range(tokens)]
    return list(accumulate(gaps, initial=run.benchmark.records[setting].stats[0].ttft_s))
