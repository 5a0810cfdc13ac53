"""Each of a head's norms has its encoding decided by itself."""

import logging
import shutil
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import pytest

from mtplx.caches import TRIALS
from mtplx.models import loader
from mtplx.models.heads.mtp_recipe import AUX_LAYERS_KEY
from mtplx.models.heads.norm_trial import Score, best_reading, read_verdict
from mtplx.models.heads.norms import (
    ABSOLUTE,
    DELTA,
    KEY_NORM,
    OFFSETS,
    QUERY_NORM,
    TWICE,
    NormReading,
    read_norms,
)
from tests.support import tiny
from tests.support.logits import draft_error, draft_logits
from tests.support.models import load_stock

FROZEN = Path(__file__).parents[1] / "frozen" / "trials"


@pytest.fixture
def passes(tmp_path, monkeypatch, caplog):
    """The trials' passes of the target model, with an empty cache of verdicts."""
    monkeypatch.setenv("MTPLX_CACHE", str(tmp_path / "cache"))
    caplog.set_level(logging.INFO, "mtplx")
    made, run_target = [], loader.run_target
    monkeypatch.setattr(loader, "run_target", lambda *a: made.append(a) or run_target(*a))
    return made


def save_with_encodings(path, source, encodings):
    """A copy of a head that holds gains. It declares no encoding."""
    weights = source.load()
    weights |= {n: weights[n].astype(mx.float32) - OFFSETS[each] for n, each in encodings.items()}
    metadata = {AUX_LAYERS_KEY: source.declared.get(AUX_LAYERS_KEY, "")}
    mx.save_safetensors(str(path), {f"mtp.{name}": w for name, w in weights.items()}, metadata)


def test_a_real_head_with_mixed_norms_drafts_as_the_clean_one(real, passes, tmp_path, caplog):
    encodings = {name: DELTA for name in real.files.head.names.values() if "norm" in name}
    encodings |= {"norm.weight": ABSOLUTE, "pre_fc_norm_hidden.weight": TWICE}
    save_with_encodings(path := tmp_path / "mixed.safetensors", real.files.head, encodings)
    files, clean = real.files.with_head(str(path), real.load_config.machine), real.loaded.head
    tokens, states = mx.arange(100, 120), mx.random.normal((20, 3 * 576), key=mx.random.key(0))
    for _ in range(2):
        head = loader.with_other_head(real.loaded, files).head
        ours, theirs = (each.features_of_every_row(tokens, states) for each in (head, clean))
        assert mx.allclose(ours, theirs, atol=1e-2)
    assert len(passes) == 1, "the verdict is remembered"
    said = "are delta, but absolute for norm and shifted twice for pre_fc_norm_hidden (by a trial"
    assert caplog.text.count(said) == 2


def reading_of(llama, means):
    norms = {name: mx.full(8, mean) for name, mean in means.items()}
    return read_norms(replace(llama.files.head, declared={}), norms)


def test_negative_gains_rule_an_encoding_out(llama):
    reading = reading_of(llama, {"a_norm": -0.5, "b_norm": 0.7, "c_norm": 2.2})
    assert [len(options) for options in reading.choices] == [1, 2, 3]
    assert reading.likeliest["a_norm"] == DELTA


@pytest.mark.parametrize(
    ("query", "key", "encodings"),
    [(1.74, 1.8, (ABSOLUTE, ABSOLUTE)), (2.74, 2.8, (TWICE, TWICE)), (0.74, 2.8, (DELTA, TWICE))],
)
def test_queries_and_keys_get_like_gains_of_the_usual_size(llama, query, key, encodings):
    likeliest = reading_of(llama, {QUERY_NORM: query, KEY_NORM: key}).likeliest
    assert (likeliest[QUERY_NORM], likeliest[KEY_NORM]) == encodings


@pytest.mark.parametrize("other", ["pre_fc_norm_hidden", "layers.0.input_layernorm"])
def test_two_errors_that_partly_cancel_are_found(llama, other):
    names = ["pre_fc_norm_embedding.weight", f"{other}.weight"]

    def score(encodings):
        divergence = {(TWICE, TWICE): 1, (ABSOLUTE, ABSOLUTE): 2}
        return Score(divergence.get(tuple(encodings[name] for name in names), 3), 0.5)

    verdict = best_reading(reading_of(llama, dict.fromkeys(names, 1.4)), score)
    assert verdict.encodings == dict.fromkeys(names, TWICE)


def test_an_untrained_head_is_read_by_its_values_and_a_damaged_verdict_is_redone(
    passes, tmp_path, caplog
):
    model = load_stock(tiny.write(tmp_path / "model", "qwen3_5"), quantize="none")
    assert draft_error(model, "qwen3_5") < 1e-4
    assert "are delta (judged from the values; a trial settled nothing" in caplog.text
    (verdict,) = TRIALS.folder.iterdir()
    verdict.write_text('{"encodings": {}')
    again = load_stock(tmp_path / "model", quantize="none")
    assert (draft_logits(again) == draft_logits(model)).all()
    assert len(passes) == 2
    assert TRIALS.clear() > 0


def test_a_declared_head_and_inspect_run_no_trial(passes, checkpoint, cli, tmp_path):
    load_stock(checkpoint("llama"))
    described = cli("inspect", str(tiny.write(tmp_path / "model", "qwen3_5"))).stdout
    assert "delta (judged from the values)" in described
    assert passes == []


def test_a_stored_verdict_still_opens(passes):
    shutil.copytree(FROZEN, TRIALS.folder)
    reading = NormReading({"norm.weight": ABSOLUTE}, [], "")
    assert read_verdict("1-0123456789abcdef.json", reading) == ({"norm.weight": TWICE}, 0.5)
