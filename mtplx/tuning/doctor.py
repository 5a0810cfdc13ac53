"""Is speculation healthy here, and if not, why?"""

import platform
from dataclasses import replace
from importlib.metadata import version
from typing import NamedTuple

from mtplx.engine.round.engine import Engine
from mtplx.engine.scheduling.batcher import Batcher
from mtplx.kernels.metal.matmul import ROW_COUNTS
from mtplx.model import Model
from mtplx.models.heads.mtp import norm_encoding
from mtplx.models.loader import load_head
from mtplx.stats import Logprob, Stats
from mtplx.tuning import statistics
from mtplx.tuning.predict import measure_costs
from mtplx.tuning.prompts import TUNING_PROMPTS
from mtplx.tuning.race import PLAIN
from mtplx.tuning.timing import InterleavedBenchmark, fixed
from mtplx.types import MTP, Options, Sampling, Speculation

MIN_ACCEPTANCE, MIN_SPEEDUP = 0.2, 1.05
PROMPTS, REPLY_TOKENS = 4, 64


class Check(NamedTuple):
    name: str
    ok: bool
    detail: str


def examine(model: Model) -> list[Check]:
    backend, files, setup = model.platform, model.files, model.setup
    system = f"{platform.system()} {platform.release()}, Python {platform.python_version()}"
    packages = ", ".join(f"{name} {version(name)}" for name in ("mtplx", "mlx", "mlx-lm"))
    fast = backend.name != "mlx" or backend.device.is_asynchronous
    slow = "stock MLX on a CPU, where no draft can pay. Install a C++ compiler; unset MTPLX_KERNELS"
    tuned = model.profile and f"depth {model.profile.depth}, tuned on {model.profile.tuned_at}"
    checks = [
        Check("machine", True, f"{model.load_config.machine}; {system}"),
        Check("backend", True, f"{backend.name}; {packages}"),
        Check("kernels", fast, backend.description if fast else slow),
        Check("model", True, f"{model.name}; {files.checkpoint.model_type}, {setup.quantization}"),
    ]
    if not files.head_kind:
        return [*checks, Check("head", False, files.no_head())]
    checks.append(Check("head", True, f"{files.head_kind}, revision {setup.head}"))
    checks.append(Check("profile", True, tuned or model.advice() or "none stored"))
    return checks + _trial(model)


def examine_kernels(model: Model) -> list[Check]:
    """Put every kernel through the gate, and compare logits across depths bit for bit."""
    backend, checks = model.platform, []
    depths = range(model.files.depth_max + 1) if model.files.head_kind else [0]
    prompt = model.encode(TUNING_PROMPTS[0].content)

    def replies(temperature: float) -> list[list[Logprob]]:
        sampling = Sampling(temperature=temperature, top_k=20, top_p=0.95, seed=0)
        options = Options(sampling=sampling, max_tokens=REPLY_TOKENS // 2, logprobs=5)
        return [
            model.generate_afresh(prompt, replace(options, speculation=fixed(model, d))).logprobs
            for d in depths
        ]

    if (kernels := backend.kernels).names:
        validator = kernels.validator
        disabled, matmul_rows = validator.disabled, kernels.matmul_rows
        kernels.select((), ROW_COUNTS)
        replies(0.7)
        kernels.select(disabled, matmul_rows)
        for name in kernels.names:
            is_on = bool(matmul_rows) if name == "matmul" else name not in disabled
            detail = "not used by this model"
            if cases := validator.passed[name]:
                detail = f"matches its reference in {cases} cases; {'on' if is_on else 'off'}"
            failure = validator.failures.get(name)
            checks.append(Check(f"kernel {name}", not failure, failure or detail))
    plain, *drafted = replies(0.0)
    same = all(reply == plain for reply in drafted)
    detail = (
        f"log probabilities at depths 0 to {max(depths)} are {'' if same else 'not '}bit-identical"
    )
    return [*checks, Check("bit_identical", same or not backend.is_batch_invariant, detail)]


def _trial(model: Model) -> list[Check]:
    """A short greedy run with and without drafts."""
    chosen = model.options(generation_mode="mtp").speculation
    drafting = fixed(model, chosen.depth or 1, chosen.p_min)
    prompts = [model.encode(prompt.content) for prompt in TUNING_PROMPTS[:PROMPTS]]
    benchmark = InterleavedBenchmark(model, Options(max_tokens=REPLY_TOKENS))
    benchmark.warm([PLAIN, drafting], prompts[0])
    samples = [
        sample
        for prompt in prompts
        for sample in benchmark.samples(prompt, lambda: [PLAIN, drafting])
    ]
    total = benchmark.records[drafting].total
    first = (total.acceptance_by_depth or [0.0])[0]
    gain = statistics.speedup(statistics.quiet_samples(samples, PLAIN), drafting, PLAIN)
    accepts, pays = first >= MIN_ACCEPTANCE, gain.value >= MIN_SPEEDUP
    acceptance = (
        f"{first:.0%} of first drafts, {total.acceptance:.0%} of all, at depth {drafting.depth}"
    )
    speed = f"{gain.value:.2f}x plain decoding ({gain.low:.2f} to {gain.high:.2f})"
    if not accepts:
        acceptance += f". {_why_rejected(model, drafting, prompts)}"
    if not pays:
        why = _why_slow(model, drafting, prompts[0]) if accepts else "Too few drafts are accepted."
        speed += f". {why}"
    pairs = zip(benchmark.records[PLAIN].replies, benchmark.records[drafting].replies, strict=True)
    differing = sum(plain != drafted for plain, drafted in pairs)
    agreement = (
        f"{PROMPTS - differing} of {PROMPTS} replies equal plain decoding's, token for token"
    )
    # Stock kernels round by the shape of a pass, so there a near tie may fall either way.
    excused = differing and not model.platform.is_batch_invariant
    if excused:
        agreement += (
            ". This backend's rounding depends on the rows in a pass, so near ties can flip"
        )
    return [
        Check("acceptance", accepts, acceptance),
        Check(
            "tokens_per_forward", total.tokens_per_forward > 1, f"{total.tokens_per_forward:.2f}"
        ),
        Check("speedup", pays, speed),
        Check("agreement", not differing or bool(excused), agreement),
    ]


def _why_rejected(model: Model, drafting: Speculation, prompts: list[list[int]]) -> str:
    source, loaded = model.files.head, model.loaded
    if source and model.files.head_kind == MTP and any("pre_fc" in name for name in source.names):
        other = "delta" if norm_encoding(source, source.load())[0] == "absolute" else "absolute"
        reread = replace(source, declared={**source.declared, "mtplx_mtp_norm_encoding": other})
        head = load_head(model.files, reread, loaded.target, loaded.platform)
        batcher = Batcher(Engine(replace(loaded, head=head), model.new_policy()))
        options = Options(speculation=replace(drafting, depth=1, p_min=0), max_tokens=REPLY_TOKENS)
        jobs = [model.new_job(prompt, options) for prompt in prompts[:2]]
        total = sum((batcher.generate(job).stats for job in jobs), Stats())
        if total.acceptance >= MIN_ACCEPTANCE:
            return (
                f"Cause: the norm encoding. Read as {other}, the head gets {total.acceptance:.0%}. "
                f'Set "mtplx_mtp_norm_encoding": "{other}" in the config.json beside it.'
            )
    if source and (source.bits or 8) <= 4:
        return "Likely cause: the head is 4-bit. Use an 8-bit or unquantized one."
    return (
        "Likely cause: the head is untrained, was made for another trunk, or had its norms "
        "shifted twice. Use the head that was published with this model."
    )


def _why_slow(model: Model, drafting: Speculation, prompt: list[int]) -> str:
    options = Options(speculation=replace(drafting, depth=0), ignore_eos=True)
    table = measure_costs(model, prompt, options, seconds=3)
    rows, step = table.by_rows[4] / table.by_rows[1], table.draft_step / table.by_rows[1]
    cause = (
        "Likely cause: slow multi-row passes"
        if rows - 1 > 3 * step
        else "Likely cause: slow drafts"
    )
    return f"{cause} (4 rows cost {rows:.1f} times one; a draft, {step:.2f}). Run `mtplx tune`."
