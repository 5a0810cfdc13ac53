"""Store a real head's norms in random mixes of encodings, and count the mixes that are read right.

python benchmarks/head_norms.py smollm2-135m [MOST_MIXES]
"""

import functools
import itertools
import os
import random
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import mlx.core as mx

import mtplx
from mtplx.model import Model
from mtplx.models import loader
from mtplx.models.decoder import DecoderTarget
from mtplx.models.files.checkpoint import Checkpoint
from mtplx.models.heads import norm_trial
from mtplx.models.heads.norms import ABSOLUTE, DELTA, OFFSETS, TWICE, Encodings, read_norms
from mtplx.models.weights import Weights

PROMPTS = ["Explain how a bicycle pump works.", "Write a Python function that merges two lists."]


def shifted(weights: Weights, shifts: dict[str, int]) -> Weights:
    return weights | {name: weights[name].astype(mx.float32) + by for name, by in shifts.items()}


def as_stored(weights: Weights, mix: Encodings) -> Weights:
    return shifted(weights, {name: -OFFSETS[encoding] for name, encoding in mix.items()})


def save(model: Model, path: Path, weights: Weights, **declared: str) -> Path:
    assert model.files.head
    metadata = {"mtplx_taps": model.files.head.declared.get("mtplx_taps", ""), **declared}
    mx.save_safetensors(str(path), {f"mtp.{name}": w for name, w in weights.items()}, metadata)
    return path


def count_mixes(model: Model, folder: Path, mixes: list[Encodings]) -> None:
    """A score depends only on how far each norm is from its gains, so the mixes share scores."""
    source, target = model.files.head, model.loaded.target
    assert source and isinstance(target, DecoderTarget)
    weights = source.load()
    sample = norm_trial.run_target(target, norm_trial.trial_tokens(model.tokenizer))
    build = functools.partial(loader.load_head, model.files, target=target, platform=model.platform)
    current = [source]  # the copy of the head that the scorer is to build next
    scorer = norm_trial.Scorer(
        source, lambda _: build(current[0]), target, model.platform.kernels, sample
    )

    @functools.cache
    def score_of_errors(errors: tuple[tuple[str, int], ...]) -> norm_trial.Score:
        path = save(
            model,
            folder / "a.safetensors",
            shifted(weights, dict(errors)),
            mtp_norm_encoding=ABSOLUTE,
        )
        current[0] = Checkpoint(path, "mix").as_head()
        return scorer({})

    def errors_of(mix: Encodings, read: Encodings) -> tuple[tuple[str, int], ...]:
        return tuple((n, OFFSETS[read[n]] - OFFSETS[mix[n]]) for n in mix if read[n] != mix[n])

    def score(mix: Encodings, read: Encodings) -> norm_trial.Score:
        return score_of_errors(errors_of(mix, read))

    outcomes: Counter[tuple[tuple[str, int], ...]] = Counter()
    for mix in mixes:
        reading = read_norms(replace(source, declared={}), as_stored(weights, mix))
        verdict = norm_trial.best_reading(reading, functools.partial(score, mix))
        outcomes[errors_of(mix, verdict.encodings)] += 1
    for errors, count in outcomes.most_common():
        print(f"{count} of {len(mixes)}: {dict(errors) or 'right'}, {score_of_errors(errors)}")


def acceptance(name: str, head: Path) -> str:
    model = mtplx.load(name, head=head)
    options = {"max_tokens": 96, "temperature": 0, "generation_mode": "mtp", "depth": 1}
    stats = [model.generate(prompt, **options).stats for prompt in PROMPTS]
    return f"{(stats[0] + stats[1]).acceptance:.1%}"


def compare_acceptance(model: Model, folder: Path, names: list[str]) -> None:
    assert model.files.head
    weights, clean = model.files.head.load(), dict.fromkeys(names, ABSOLUTE)
    cases = {
        "clean": (clean, ABSOLUTE),
        "delta but for the last norm": (
            dict.fromkeys(names, DELTA) | {"norm.weight": ABSOLUTE},
            DELTA,
        ),
        "shifted twice before fc": (clean | {n: TWICE for n in names if "pre_fc" in n}, ABSOLUTE),
    }
    for number, (case, (mix, one_encoding)) in enumerate(cases.items()):
        stored = as_stored(weights, mix)
        alike = save(
            model, folder / f"{number}a.safetensors", stored, mtp_norm_encoding=one_encoding
        )
        tried = save(model, folder / f"{number}b.safetensors", stored)
        before, after = (acceptance(model.name, head) for head in (alike, tried))
        print(f"{case}: {before} read as {one_encoding}, {after} after the trial", flush=True)


def main(name: str, most: str = "50") -> None:
    model = mtplx.load(name)
    assert model.files.head
    names = sorted(each for each in model.files.head.names.values() if "norm" in each)
    mixes = [
        dict(zip(names, mix, strict=True)) for mix in itertools.product(OFFSETS, repeat=len(names))
    ]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MTPLX_CACHE"] = folder  # so that every trial is run, and none is kept
        compare_acceptance(model, Path(folder), names)
        count_mixes(model, Path(folder), random.Random(0).sample(mixes, min(int(most), len(mixes))))


if __name__ == "__main__":
    main(*sys.argv[1:])
