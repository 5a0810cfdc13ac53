"""Drafts from an MTP head or a draft model."""

import mlx.core as mx
import pytest

import mtplx
from mtplx.engine.drafting.budget import DraftBudget
from mtplx.engine.drafting.vocabulary import ContextTokens, DraftVocabulary
from tests.support import tiny
from tests.support.conversations import PROMPT
from tests.support.models import batcher_for, generate_in_chunks, load, run_to_the_end


def test_gates_shorten_and_discard_drafts(model):
    def stats(**gate):
        return model.generate(
            PROMPT, spec_type="draft-mtp", max_tokens=24, ignore_eos=True, **gate
        ).stats

    ungated, gated = stats(spec_draft_n_max=6), stats(spec_draft_n_max=6, spec_draft_p_min=0.17)
    assert 0 < gated.mean_draft_length < ungated.mean_draft_length - 1
    assert stats(spec_draft_n_max=6, spec_draft_p_min=1).drafted == 0
    long_only = stats(spec_draft_n_max=6, spec_draft_p_min=0.17, spec_draft_n_min=3)
    assert long_only.drafting_rounds < gated.drafting_rounds
    assert long_only.drafted >= 3 * long_only.drafting_rounds


def test_a_draft_carries_the_tokens_that_a_threshold_dropped(llama):
    def draft_with(budget):
        job = llama.new_job(PROMPT, llama.options(depth=3, seed=1, ignore_eos=True))
        batcher = batcher_for(llama, [job])
        while not job.sequence.is_decoding:
            batcher.step()
            batcher.drain()
        return batcher.engine.drafters.propose({job.sequence: budget})[job.sequence]

    dropped, whole = draft_with(DraftBudget(depth=3, p_min=1.0)), draft_with(DraftBudget(depth=3))
    assert (dropped.sources, dropped.head_source) == ((), "draft-mtp")
    assert list(dropped.head_tokens) == whole.tokens.tolist()[: dropped.steps] != []


def test_greedy_drafts_become_coupled_past_the_fence(llama):
    def accepted(how, **fence):
        options = {"temperature": 1, "seed": 1, "max_tokens": 80, "ignore_eos": True, "depth": 2}
        return llama.generate(PROMPT, spec_draft_sampling=how, **options, **fence).stats.accepted

    assert (
        accepted("greedy") == accepted("greedy", greedy_max_context="off") < accepted("coupled") / 2
    )
    assert accepted("greedy", greedy_max_context=len(PROMPT) - 1) == accepted("coupled")


def test_the_heads_cache_is_right_whoever_drafted(model):
    """After rounds of n-grams, rejections and no drafts at all, the head says what a fresh one does."""
    options = {"generation_mode": "auto", "depth": 2, "ignore_eos": True}
    job = model.new_job(PROMPT, model.options(logit_bias={97: 3.0, 98: 3.0}, **options))
    batcher = batcher_for(model, [job])
    while len(job.sequence.tokens) < 160:
        batcher.step()
        assert not job.has_ended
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
    used, clean = (mx.concatenate(list(draft.confidences)).tolist() for draft in (used, clean))
    assert used == pytest.approx(clean, abs=0 if model.platform.is_batch_invariant else 1e-5)


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "gemma4"])
def test_a_small_model_drafts(checkpoint, tmp_path, family):
    (config, weights), assistant = tiny.parts(family)
    tiny.make_agreeable(family, weights, assistant and assistant[1])
    small = tiny.save_tokenizer(
        tiny.save(tmp_path, config, {n: w for n, w in weights.items() if "mtp" not in n})
    )
    model = load(
        checkpoint(family), head=small, max_tokens=41, ignore_eos=True, temperature=1, seed=1
    )
    result = generate_in_chunks(model, PROMPT, 16, spec_type="draft-simple", depth=4)
    assert result.tokens == model.generate(PROMPT, depth=0).tokens
    assert (
        result.stats.by_source["draft-simple"].accepted == result.stats.drafted == 32
    )  # the same weights
    tiny.save_tokenizer(small, special=tiny.SPECIAL[::-1])
    with pytest.raises(mtplx.ModelError, match="another vocabulary"):
        load(checkpoint(family), head=small)


def test_a_draft_vocabulary_grows_without_copying_all_of_its_rows_again(llama, monkeypatch):
    monkeypatch.setattr("mtplx.engine.drafting.vocabulary.MAX_RECENT_TOKENS", 8)
    kernels, head, copied = llama.platform.kernels, llama.loaded.head, []
    vocabulary, context, cut = (
        DraftVocabulary(llama.loaded, 32),
        ContextTokens(),
        kernels.slice_lm_head,
    )
    monkeypatch.setattr(kernels, "slice_lm_head", lambda *a: copied.append(len(a[1])) or cut(*a))
    features, tokens = llama.loaded.target.embed(mx.array([5])), list(range(250, 110, -1))
    for length in range(100, len(tokens)):
        common = vocabulary.common_logits(features)
        logits, ids = vocabulary.logits(features, common, tokens[:length], context)
        assert len(set(ids.tolist())) == len(ids) and set(tokens[:length]) <= set(ids.tolist())
        assert mx.allclose(logits, head.logits(features)[:, ids], atol=1e-5)
    assert len(context.parts) <= 2 and sum(copied) < 30 * len(copied)


def test_sequences_with_different_draft_vocabularies_draft_together_as_alone(llama):
    def new_jobs():
        options = {"depth": 2, "max_tokens": 24, "ignore_eos": True, "temperature": 0.1, "seed": 1}
        return [
            llama.new_job(PROMPT[start:], llama.options(draft_vocab=size, **options))
            for start, size in enumerate((32, 0, 32, 120))
        ]

    together, alone = new_jobs(), new_jobs()
    for jobs in (together, *([job] for job in alone)):
        run_to_the_end(batcher_for(llama, jobs))
    counts = [[job.output.stats.accepted for job in jobs] for jobs in (together, alone)]
    assert counts[0] == counts[1] and all(counts[0][1::2])


def test_a_trimmed_draft_vocabulary_keeps_the_contexts_tokens(model):
    options = {"depth": 2, "max_tokens": 24, "ignore_eos": True, "temperature": 0.1, "seed": 1}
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
