"""SmolLM2-135M's real weights, with the head that we ship."""

import json
import sys

import mlx.core as mx
import pytest
from mlx_lm.utils import load_model

import mtplx
from mtplx.bench.workloads import CODE, NEW_TEXT, RECITAL, REFACTOR
from mtplx.stats import Stats
from tests.support.logits import target_pass

pytestmark = [
    pytest.mark.real,
    pytest.mark.xdist_group("real"),
    pytest.mark.skipif(
        sys.platform != "linux", reason="bit-exactness is promised on the CPU kernels"
    ),
]


def test_logits_match_stock_mlx_lm(real):
    tokens = real.encode("Why is the sky blue?")[-16:]
    stock, _ = load_model(real.files.checkpoint.folder)
    stock.set_dtype(mx.float32)
    theirs = stock(mx.array([tokens]))[0]
    ours = target_pass(real, tokens, real.loaded.target.new_cache()).logits
    theirs, ours = (x - mx.logsumexp(x, -1, keepdims=True) for x in (theirs, ours))
    assert (mx.exp(theirs) * (theirs - ours)).sum(-1).mean() < 0.005  # nats, with our 8-bit weights


@pytest.mark.parametrize("sampled", [{"temperature": 0}, {"temperature": 0.8, "seed": 7}])
def test_every_drafter_and_depth_gives_the_same_text(real, sampled):
    options = {"max_tokens": 64, **sampled}
    plain = real.generate(CODE[1], depth=0, **options)
    for drafting in [
        *({"depth": depth} for depth in (1, 2, 3)),
        {"depth": 3, "spec_draft_sampling": "greedy"},
        {"spec_type": "draft-mtp", "spec_draft_n_max": 16, "spec_draft_p_min": 0.8},
        {"spec_type": "ngram"},
        {"generation_mode": "auto"},
    ]:
        result = real.generate(CODE[1], **drafting, **options)
        assert (result.tokens, result.text) == (plain.tokens, plain.text)
        assert result.stats.accepted > 0


def test_about_half_of_first_drafts_are_accepted_on_unseen_prompts(real):
    """A guard on the wiring, with room for a small sample. `mtplx bench` gives the figure."""
    replies = [
        real.generate(p.content, depth=1, temperature=0, max_tokens=96) for p in NEW_TEXT[:6]
    ]
    assert sum((reply.stats for reply in replies), Stats()).acceptance >= 0.45


@pytest.mark.parametrize("prompt", [RECITAL[0], REFACTOR[0]], ids=["recital", "refactor"])
def test_copying_takes_few_passes(real, prompt):
    assert real.generate(prompt, temperature=0, max_tokens=160).stats.tokens_per_forward >= 4


def test_schemas_hold_and_add_to_the_head(real):
    properties = {
        "title": {"type": "string", "maxLength": 30},
        "is_recommended": {"type": "boolean"},
    }
    properties["difficulty_level"] = {"enum": ["beginner", "intermediate", "advanced"]}
    schema = {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
    prompt, options = "Describe a cooking class as JSON.", {"json_schema": schema, "seed": 1}
    result = real.generate(prompt, **options)
    assert list(json.loads(result.text)) == list(properties)
    assert result.tokens == real.generate(prompt, depth=0, **options).tokens
    assert result.stats.by_source["grammar"].accepted > 5
    unused = mtplx.Grammar("gbnf", 'root ::= "a"')  # it turns the grammar's drafts on alone
    # A forced span is rejected only along with a wrong guess before it.
    alone = real.generate(prompt, spec_type="none", draft_grammar=unused, **options)
    assert alone.stats.by_source["grammar"].accepted == alone.stats.by_source["grammar"].drafted > 5
