"""The round: speculation changes the speed and nothing else."""

import random
from collections import Counter

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mtplx
from mtplx.engine.drafting.budget import DraftBudget
from mtplx.engine.drafting.ngram import SuffixAutomaton
from mtplx.engine.output.text import StopStrings
from mtplx.kernels import sampling
from mtplx.kernels.sampling import SamplingParams, noise_key
from mtplx.types import Grammar
from tests.support import tiny
from tests.support.drafters import Scripted, generate_with
from tests.support.models import batcher_for, generate_in_chunks, load_stock

PROMPT = list(b"one two three, one two three, one two")
quick = settings(derandomize=True, deadline=None, max_examples=25, database=None)


def with_drafter(model, drafter, prompt=PROMPT, **options):
    return generate_with(model, drafter, prompt, **options)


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


@pytest.mark.parametrize(
    "sampled", [{}, {"temperature": 0.3, "top_k": 40, "top_p": 0.95, "min_p": 0.02}]
)
def test_every_depth_and_gate_gives_the_same_tokens(model, sampled):
    options = {"max_tokens": 60, "ignore_eos": True, "seed": 3, **sampled}
    plain = model.generate(PROMPT, depth=0, **options)
    assert (plain.stats.forwards, plain.stats.drafted, plain.finish_reason) == (60, 0, "length")
    for drafting in [
        *({"depth": depth} for depth in (1, 2, 3)),
        {"depth": 8, "experimental": True, "spec_draft_sampling": "greedy"},
        {"spec_type": "draft-mtp", "spec_draft_n_max": 16, "spec_draft_p_min": 0.15},
        {"generation_mode": "mtp"},
        {"generation_mode": "auto"},
    ]:
        result = model.generate(PROMPT, **drafting, **options)
        assert (result.tokens, result.text) == (plain.tokens, plain.text)
        assert result.stats.accepted > 0, drafting
        assert result.stats.forwards + result.stats.accepted == 60


def test_seeds_differ_and_chunks_do_not(model):
    options = {"max_tokens": 20, "temperature": 1, "depth": 2, "ignore_eos": True}
    whole = generate_in_chunks(model, PROMPT, 240, seed=1, **options)
    for chunk_tokens in (1, 7, len(PROMPT) - 1):
        chunked = generate_in_chunks(model, PROMPT, chunk_tokens, seed=1, **options)
        assert (chunked.tokens, chunked.stats.accepted) == (whole.tokens, whole.stats.accepted)
    assert model.generate(PROMPT, seed=2, **options).tokens != whole.tokens


def test_nothing_follows_an_end_inside_an_accepted_draft(model):
    letters = {"logit_bias": dict.fromkeys(range(97, 123), 20), "temperature": 1, "seed": 1}
    letters["logit_bias"][tiny.END] = 20
    endless = model.generate(PROMPT, depth=0, max_tokens=150, ignore_eos=True, **letters).tokens
    end = endless.index(tiny.END)
    assert end > 6
    text = bytes(endless[:end]).decode()
    for length in (1, 3, 32):
        perfect = Scripted(PROMPT + endless, length=lambda position, length=length: length)
        result = with_drafter(model, perfect, **letters)
        assert (result.tokens, result.text, result.finish_reason) == (
            endless[: end + 1],
            text,
            "stop",
        )
        result = with_drafter(model, perfect, stop=text[3:6], **letters)
        assert (result.tokens, result.text, result.stop_string) == (
            endless[:6],
            text[:3],
            text[3:6],
        )
        result = with_drafter(model, perfect, max_tokens=4, stop=text[3:6], **letters)
        assert (result.tokens, result.text, result.finish_reason) == (
            endless[:4],
            text[:4],
            "length",
        )


@quick
@given(st.text("ab\n", max_size=20), st.lists(st.text("ab\n", min_size=1, max_size=4), max_size=3))
def test_stop_strings_cut_at_the_first_to_end(text, stops):
    matcher, sent = StopStrings(stops), ""
    for index, letter in enumerate(text, start=1):
        sent += matcher.add(letter)
        if matcher.matched:
            assert sent + matcher.matched == text[:index]
            assert not any(stop in text[: index - 1] for stop in stops)
            return
    assert sent + matcher.flush() == text
    assert not any(stop in text for stop in stops)


def test_characters_are_streamed_whole(llama):
    text = "é 日本 🙂"
    pieces = list(llama.stream(PROMPT, grammar=Grammar("gbnf", f'root ::= "{text}"'), depth=0))
    assert [piece.text for piece in pieces if piece.text] == list(text)


GRAMMARS = [
    None,
    Grammar("gbnf", 'root ::= ("item " [a-c]+ ", ")+ "done"'),
    Grammar(
        "json_schema",
        '{"properties": {"name": {"maxLength": 5}, "ok": {"type": "boolean"}}, "required": ["ok"], "type": "object"}',
    ),
]


@quick
@given(
    errors=st.sampled_from([0, 0.3, 1]),
    seed=st.integers(0, 99),
    thinking=st.booleans(),
    options=st.fixed_dictionaries(
        {"temperature": st.sampled_from([0, 0.8]), "grammar": st.sampled_from(GRAMMARS)},
        optional={
            "repetition_penalty": st.just(1.5),
            "presence_penalty": st.just(0.7),
            "frequency_penalty": st.just(-0.4),
            "logit_bias": st.just({97: 2.5, tiny.UNTHINK: 2}),
            "reasoning_budget": st.integers(0, 9),
            "logprobs": st.just(2),
        },
    ),
    gate=st.sampled_from(
        [{}, {"spec_draft_p_min": 0.13}, {"spec_draft_n_max": 6, "spec_draft_n_min": 2}]
    ),
)
def test_any_drafter_under_any_rules_gives_plain_tokens(
    model, errors, seed, thinking, options, gate
):
    prompt, options = PROMPT + [tiny.THINK] * thinking, {**options, "seed": seed, "max_tokens": 24}
    plain, chance = model.generate(prompt, depth=0, **options), random.Random(seed)
    drafter = Scripted(
        prompt + plain.tokens, lambda _: chance.random() < errors, lambda _: chance.randint(0, 9)
    )
    for result in (
        with_drafter(model, drafter, prompt, **options),
        model.generate(prompt, **gate, **options),
    ):
        assert (result.tokens, result.logprobs) == (plain.tokens, plain.logprobs)


def test_penalties_and_logprobs_have_their_stated_values(llama):
    def scores(prompt, **options):
        entries = llama.generate(prompt, depth=0, logprobs=20, ignore_eos=True, **options).logprobs
        return [entry.token for entry in entries], dict(entries[-1].top)

    bias = {"logit_bias": {97: 30, 98: 20}, "max_tokens": 3}
    (tokens, before), (_, after) = (
        scores(PROMPT, **bias),
        scores(PROMPT, presence_penalty=0.5, frequency_penalty=0.25, **bias),
    )
    assert tokens == [97] * 3
    assert (before[97] - before[98]) - (after[97] - after[98]) == pytest.approx(
        0.5 + 2 * 0.25, abs=1e-4
    )
    assert np.exp(list(before.values())).sum() == pytest.approx(1, abs=1e-4)
    repeated = llama.generate(PROMPT, max_tokens=40, repetition_penalty=10, ignore_eos=True).tokens
    assert len(set(repeated) - set(PROMPT)) == 40


@pytest.mark.parametrize("budget", [0, 5])
def test_the_budget_closes_the_thinking_and_then_the_grammar_holds(model, budget):
    options = {"reasoning_budget": budget, "grammar": Grammar("gbnf", 'root ::= "yes"')}
    result = model.generate([*PROMPT, tiny.THINK, 10], **options)
    assert result.tokens[budget:] == [tiny.UNTHINK, *b"yes", tiny.END]


def test_a_stop_string_in_the_thinking_does_not_end_the_answer(llama):
    options = {"reasoning_budget": 3, "logit_bias": {97: 50}, "stop": "aa"}
    result = llama.generate([*PROMPT, tiny.THINK], **options)
    assert (result.text, result.stop_string) == ("aaa</think>", "aa")


def test_forced_spans_are_drafted_for_free(model):
    grammar = Grammar("gbnf", 'root ::= "The answer is " [0-9] ", and that is all."')
    result = model.generate(PROMPT, grammar=grammar)
    forced = result.stats.by_source["grammar"]
    assert result.text.startswith("The answer is ")
    assert forced.accepted == forced.drafted >= 28
    assert result.stats.forwards <= 4


def test_a_grammar_for_drafts_changes_no_output(llama):
    options = {
        "max_tokens": 30,
        "ignore_eos": True,
        "logit_bias": dict.fromkeys(range(97, 123), 20),
    }
    plain = llama.generate(PROMPT, depth=0, **options)
    grammar = Grammar("gbnf", f'root ::= "{plain.text[2:14]}" "0000"')
    result = llama.generate(PROMPT, spec_type="none", draft_grammar=grammar, **options)
    assert result.tokens == plain.tokens
    assert 11 <= result.stats.by_source["grammar"].accepted < result.stats.drafted


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"grammar": Grammar("gbnf", "root ::= missing")}, "missing"),
        ({"json_schema": {"type": "nonsense"}}, "nonsense"),
        ({"json_schema": Grammar("json_schema", "{")}, "not valid"),
        ({"grammar": GRAMMARS[1], "json_schema": {}}, "not both"),
        ({"logit_bias": {9999: 1}}, "9999"),
        ({"depth": 4}, "cap of 3.*--experimental"),
        ({"depth": 9, "experimental": True}, "limit of 8"),
        ({"spec_draft_n_max": 33}, "from 0 to 32"),
        ({"spec_draft_n_max": 2, "spec_draft_n_min": 3}, "n-min"),
        ({"spec_type": "draft-simple"}, "small model"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"temprature": 1}, "Did you mean temperature"),
    ],
)
def test_bad_options_are_refused_before_anything_is_generated(llama, options, cause):
    with pytest.raises(mtplx.OptionError, match=cause):
        llama.stream(PROMPT, **options)


def test_the_context_window_is_refused_or_filled(checkpoint):
    model = mtplx.load(checkpoint(), context_window=40)
    assert len(model.generate(PROMPT, ignore_eos=True, max_tokens=999).tokens) == 40 - len(PROMPT)
    for prompt in ([1] * 40, "x" * 10**7):
        with pytest.raises(mtplx.ContextError, match="window of 40"):
            model.generate(prompt)


def test_gates_shorten_and_discard_drafts(model):
    def stats(**gate):
        return model.generate(
            PROMPT, spec_type="draft-mtp", max_tokens=60, ignore_eos=True, **gate
        ).stats

    ungated, gated = stats(spec_draft_n_max=6), stats(spec_draft_n_max=6, spec_draft_p_min=0.17)
    assert 0 < gated.mean_draft_length < ungated.mean_draft_length - 1
    assert stats(spec_draft_n_max=6, spec_draft_p_min=1).drafted == 0
    long_only = stats(spec_draft_n_max=6, spec_draft_p_min=0.17, spec_draft_n_min=3)
    assert long_only.drafting_rounds < gated.drafting_rounds
    assert long_only.drafted >= 3 * long_only.drafting_rounds


def test_greedy_drafts_become_coupled_past_the_fence(llama):
    def accepted(how, **fence):
        options = {"temperature": 1, "seed": 1, "max_tokens": 80, "ignore_eos": True, "depth": 2}
        return llama.generate(PROMPT, spec_draft_sampling=how, **options, **fence).stats.accepted

    assert (
        accepted("greedy") == accepted("greedy", greedy_max_context="off") < accepted("coupled") / 2
    )
    assert accepted("greedy", greedy_max_context=len(PROMPT) - 1) == accepted("coupled")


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
    model = mtplx.load(
        tiny.save_tokenizer(
            tiny.save(tmp_path, {**config, "mtp_norm_encoding": "absolute"}, weights)
        )
    )
    critical = 26.1  # 8 degrees of freedom, p = 0.001
    assert chi_square(model) < critical
    monkeypatch.setattr("mtplx.engine.round.accept.residual", lambda target, drafted: target)
    assert chi_square(model) > critical


def test_the_heads_cache_is_right_whoever_drafted(model):
    """After rounds of n-grams, rejections and no drafts at all, the head says what a fresh one does."""
    options = {"generation_mode": "auto", "depth": 2, "ignore_eos": True}
    job = model.new_job(PROMPT, model.options(logit_bias={97: 3.0, 98: 3.0}, **options))
    batcher = batcher_for(model, [job])
    while len(job.sequence.tokens) < 160:
        batcher.step()
    batcher.drain()
    assert set(job.output.stats.by_source) == {"draft-mtp", "ngram"}
    fresh = model.new_job(job.sequence.tokens[:-1], model.options(**options))
    fresh_batcher = batcher_for(model, [fresh], engine=batcher.engine)
    fresh_batcher.step()
    fresh_batcher.drain()
    fresh.sequence.tokens[-1] = job.sequence.tokens[-1]
    used, clean = (
        batcher.engine.drafters.propose({each.sequence: DraftBudget(depth=3)})[each.sequence]
        for each in (job, fresh)
    )
    assert mx.array_equal(
        mx.concatenate(list(used.confidences)), mx.concatenate(list(clean.confidences))
    )


@quick
@given(st.lists(st.integers(0, 2), max_size=40))
def test_the_index_finds_the_longest_repeated_suffix(tokens):
    index = SuffixAutomaton()
    for size, token in enumerate(tokens, start=1):
        index.append(token)
        text, (length, end) = bytes(tokens[:size]), index.match
        assert length == max(n for n in range(size) if text[size - n :] in text[:-1])
        assert not length or (end < size and text[end - length : end] == text[-length:])


def test_the_index_grows_linearly_to_128k():
    index, chance = SuffixAutomaton(), random.Random(0)
    for position in range(131072):
        index.append(position % 50 if position % 4000 < 3000 else chance.randrange(500))
    assert len(index._next) <= 2 * 131072
    assert sum(map(len, index._next)) <= 3 * 131072


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "gemma4"])
def test_a_small_model_drafts(checkpoint, tmp_path, family):
    (config, weights), assistant = tiny.parts(family)
    tiny.make_agreeable(family, weights, assistant and assistant[1])
    small = tiny.save_tokenizer(
        tiny.save(tmp_path, config, {n: w for n, w in weights.items() if "mtp" not in n})
    )
    model = mtplx.load(
        checkpoint(family), head=small, max_tokens=41, ignore_eos=True, temperature=1, seed=1
    )
    result = generate_in_chunks(model, PROMPT, 16, spec_type="draft-simple", depth=4)
    assert result.tokens == model.generate(PROMPT, depth=0).tokens
    assert (
        result.stats.by_source["draft-simple"].accepted == result.stats.drafted == 32
    )  # the same weights
    tiny.save_tokenizer(small, special=tiny.SPECIAL[::-1])
    with pytest.raises(mtplx.ModelError, match="another vocabulary"):
        mtplx.load(checkpoint(family), head=small)


def test_a_round_waits_for_the_device_once(checkpoint, monkeypatch):

    model, waits = load_stock(checkpoint("qwen3_5"), cache_prompt=False), []
    evaluate = mx.eval
    monkeypatch.setattr(mx, "eval", lambda *arrays: waits.append(1) or evaluate(*arrays))
    stats = model.generate(PROMPT, depth=3, max_tokens=30, ignore_eos=True).stats
    assert len(waits) == stats.forwards
    waits.clear()
    gate = {"spec_type": "draft-mtp", "spec_draft_n_max": 16, "spec_draft_p_min": 0.01}
    stats = model.generate(PROMPT, max_tokens=60, ignore_eos=True, **gate).stats
    assert len(waits) <= 5 * stats.forwards < stats.drafted / 2


def test_a_trimmed_draft_vocabulary_keeps_the_contexts_tokens(model):
    options = {"depth": 2, "max_tokens": 80, "ignore_eos": True, "temperature": 0.1, "seed": 1}
    whole = model.generate(PROMPT, **options)
    trimmed = model.generate(PROMPT, draft_vocab=32, **options)
    assert trimmed.tokens == whole.tokens
    assert trimmed.stats.accepted < whole.stats.accepted
    everything = [*range(256), *PROMPT]
    assert (
        len(
            {
                model.generate(everything, draft_vocab=size, **options).stats.accepted
                for size in (0, 32)
            }
        )
        == 1
    )
