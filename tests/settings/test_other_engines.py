"""Values that mean what they do in llama.cpp and Colibri, from every source."""

import json

import pytest

import mtplx
from mtplx.settings import sources
from mtplx.settings.precedence import with_defaults
from mtplx.settings.schema import ModelSettings

GBNF = 'root ::= "the only reply"'


@pytest.fixture(autouse=True)
def _no_notes_yet():
    sources.note_lowered.cache_clear()


def test_a_seed_of_minus_one_is_random_also_over_a_lower_seed(checkpoint, config):
    config.write_text("seed = -1")
    assert mtplx.load(checkpoint()).options().sampling.seed is None
    model = mtplx.load(checkpoint(), seed=3, temperature=2, max_tokens=12, ignore_eos=True)
    assert model.generate("a").tokens == model.generate("a").tokens
    assert model.generate("a", seed=-1).tokens != model.generate("a", seed=-1).tokens
    assert model.options(seed=-2).sampling.seed == -2


def test_a_flag_can_ask_for_the_default_over_the_config_file(config):
    config.write_text("seed = 3\nmax_tokens = 9\ncontext_window = 64\ntop_k = 5")
    flags = {"seed": "-1", "max_tokens": "-1", "context_window": "0"}
    settings = with_defaults(ModelSettings, sources.from_flags(ModelSettings, flags))
    assert settings.given() == {"top_k": 5}


@pytest.mark.parametrize("label", ["--spec-draft-n-max", "LLAMA_ARG_SPEC_DRAFT_N_MAX"])
def test_a_large_n_max_is_lowered_with_one_note(cli, checkpoint, monkeypatch, label):
    flags = [label, 64] if label.startswith("-") else []
    monkeypatch.setenv("LLAMA_ARG_SPEC_DRAFT_N_MAX", "" if flags else "64")
    printed = cli("run", "a", "-m", checkpoint(), "-n", 2, *flags).stderr
    assert printed.count(f"{label} is over the limit of 32, so 32 is used.") == 1
    assert "depth=32" in printed


@pytest.mark.parametrize(("asked", "notes"), [(32, 0), (33, 1), (10**30, 1)])
def test_a_requests_large_n_max_is_lowered(llama, caplog, asked, notes):
    request = sources.from_request({"spec_draft_n_max": asked}, lambda _: "speculative.n_max")
    assert llama.options_for(request).speculation.depth == 32
    assert caplog.text.count("speculative.n_max is over the limit of 32") == notes


def test_an_inline_grammar_or_schema_constrains_the_reply(llama):
    assert llama.generate("a", grammar=GBNF, max_tokens=40).text == "the only reply"
    schema = json.dumps({"const": "x", "description": "longer than a file's name / " * 200})
    assert llama.generate("a", json_schema=schema, max_tokens=40).text.strip() == '"x"'


@pytest.mark.parametrize("name", ["grammar", "draft_grammar", "json_schema"])
@pytest.mark.parametrize("path", ["absent", "absent.gbnf", "{name}.json", "~nobody-here/x"])
def test_a_mistyped_path_is_not_taken_for_inline_text(llama, name, path):
    with pytest.raises(mtplx.MtplxError, match="No such file"):
        llama.options(**{name: path})


def test_a_file_whose_name_looks_inline_is_read(llama, tmp_path):
    (tmp_path / "a::=b").write_text(GBNF)
    assert llama.options(grammar=str(tmp_path / "a::=b")).grammar.text == GBNF


def test_broken_inline_text_is_named_by_its_flag(cli, checkpoint):
    message = cli("run", "a", "-m", checkpoint(), "-j", '{"type":', code=1).stderr
    assert "--json-schema is not valid: Expecting value" in message


def test_depth_zero_keeps_grammar_drafts_and_ar_does_not(checkpoint, monkeypatch):
    monkeypatch.setenv("DRAFT", "0")
    assert not mtplx.load(checkpoint()).options(grammar=GBNF).speculation.sources
    monkeypatch.setenv("GRAMMAR", GBNF)
    model = mtplx.load(checkpoint(), grammar=GBNF, max_tokens=40)
    assert model.options().speculation.sources == ("grammar",)
    drafted, plain = model.generate("a"), model.generate("a", generation_mode="ar")
    assert drafted.text == plain.text
    assert drafted.stats.tokens_per_forward > 1 == plain.stats.tokens_per_forward
    in_ar_mode = mtplx.load(checkpoint(), generation_mode="ar")
    assert not in_ar_mode.options(depth=0).speculation.sources
