"""Sampling, and which drafts are accepted."""

from collections import Counter

import mlx.core as mx
import numpy as np

from mtplx.kernels import sampling
from mtplx.kernels.sampling import SamplingParams, noise_key
from tests.support import tiny
from tests.support.conversations import PROMPT
from tests.support.drafters import Scripted, generate_with
from tests.support.models import batcher_for, load


def test_the_noise_never_changes():
    assert noise_key(1, 2) == 0xBCD9DBB49673066B
    assert (
        sampling.uniform(*sampling.split_keys([noise_key(1, 2)]), mx.arange(3))[0] * 2**24
    ).tolist() == [
        4316167,
        1960489,
        16616733,
    ]


def test_samples_follow_the_filtered_distribution(model):
    probabilities = np.array([0.4, 0.25, 0.15, 0.1, 0.06, 0.04])
    logits = mx.broadcast_to(mx.log(mx.array(probabilities, mx.float32)), (4000, 6))
    for draw, kept in [
        ((1, 0, 1, 0), 6),
        ((1, 4, 1, 0), 4),
        ((1, 0, 0.7, 0), 3),
        ((1, 0, 1, 0.5), 2),
    ]:
        params = [SamplingParams(*draw, noise_key(7, row)) for row in range(4000)]
        counts = np.bincount(model.platform.sampler.sample(logits, params)[0], minlength=6)
        assert not counts[kept:].any()
        assert (
            np.abs(counts[:kept] / 4000 - probabilities[:kept] / probabilities[:kept].sum()).max()
            < 0.025
        )


def test_nothing_follows_an_end_inside_an_accepted_draft(model):
    letters = {"logit_bias": dict.fromkeys(range(97, 123), 20), "temperature": 1, "seed": 1}
    letters["logit_bias"][tiny.END] = 20
    endless = model.generate(PROMPT, depth=0, max_tokens=80, ignore_eos=True, **letters).tokens
    end = endless.index(tiny.END)
    assert end > 6
    text = bytes(endless[:end]).decode()
    for length in (1, 3, 32):
        perfect = Scripted(PROMPT + endless, length=lambda position, length=length: length)
        result = generate_with(model, perfect, PROMPT, **letters)
        assert (result.tokens, result.text, result.finish_reason) == (
            endless[: end + 1],
            text,
            "stop",
        )
        result = generate_with(model, perfect, PROMPT, stop=text[3:6], **letters)
        assert (result.tokens, result.text, result.stop_string) == (
            endless[:6],
            text[:3],
            text[3:6],
        )
        result = generate_with(model, perfect, PROMPT, max_tokens=4, stop=text[3:6], **letters)
        assert (result.tokens, result.text, result.finish_reason) == (
            endless[:4],
            text[:4],
            "length",
        )


def chi_square(model, samples=600):
    """Pairs of tokens after a fixed first, against their exact probabilities."""
    options = {"temperature": 1, "top_k": 3, "ignore_eos": True, "logit_bias": {97: 1, 98: 1}}
    counts = Counter()
    for seed in range(samples):
        drafting = model.options(
            seed=seed, max_tokens=4, depth=2, spec_draft_sampling="probabilistic", **options
        )
        job = model.new_job(PROMPT[:2], drafting)
        batcher = batcher_for(model, [job])
        batcher.step()
        job.sequence.tokens[-1] = 99
        while not job.has_ended:
            batcher.step()
        counts[tuple(job.output.result.tokens[1:3])] += 1

    def following(tokens):
        top = model.generate(tokens, depth=0, max_tokens=1, logprobs=3, **options).logprobs[0].top
        return {token: np.exp(value) / np.exp([v for _, v in top]).sum() for token, value in top}

    start = [*PROMPT[:2], 99]
    expected = {
        (a, b): samples * p * q
        for a, p in following(start).items()
        for b, q in following([*start, a]).items()
    }
    assert set(counts) <= set(expected)
    return sum((counts[pair] - count) ** 2 / count for pair, count in expected.items())


def test_rejection_sampling_keeps_the_distribution(tmp_path, monkeypatch):
    (config, weights), _ = tiny.parts("llama")
    tiny.make_agreeable("llama", weights, None)
    weights["mtp.norm.weight"] = weights["mtp.norm.weight"] * 6  # a head that is too sure of itself
    head = {name: weights.pop(name) for name in list(weights) if name.startswith("mtp.")}
    tiny.save(
        tmp_path,
        None,
        head | {"draft_vocab": np.arange(5, 270, dtype=np.int32)},
        file="mtp.safetensors",
    )
    model = load(
        tiny.save_tokenizer(
            tiny.save(tmp_path, {**config, "mtp_norm_encoding": "absolute"}, weights)
        )
    )
    critical = 26.1  # 8 degrees of freedom, p = 0.001
    assert chi_square(model) < critical
    monkeypatch.setattr("mtplx.engine.round.accept.residual", lambda target, drafted: target)
    assert chi_square(model) > critical
