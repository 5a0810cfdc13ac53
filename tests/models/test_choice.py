"""A model's own section of the config file."""

import shutil
from pathlib import Path

import pytest

from mtplx.load_config import LoadConfig
from mtplx.machine import this_machine
from mtplx.models.choice import section_for
from mtplx.models.files.packs import find_pack
from mtplx.settings import schema, sources
from mtplx.settings.config_file import read_config
from mtplx.types import ConfigError

FROZEN = Path(__file__).parents[1] / "frozen"


def settings_for(folder, **given):
    return LoadConfig(sources.parse(schema.ModelSettings, {"model": folder, **given})).settings


def section(config, name):
    return section_for(find_pack(name), read_config(config), this_machine()).given()


def test_a_section_goes_over_the_file_and_under_variables_and_flags(
    config, checkpoint, monkeypatch
):
    own, other = checkpoint("llama"), checkpoint("qwen3_5")
    config.write_text(f'top_k = 1\nseed = 1\n[models."{own}"]\ntop_k = 2\ndepth = 2\nmin_p = 0.2')
    monkeypatch.setenv("DRAFT", "3")
    expected = {"model": str(own), "seed": 1, "top_k": 2, "depth": 3, "min_p": 0.4}
    assert settings_for(own, min_p=0.4).given() == expected
    assert settings_for(other).given() == {"model": str(other), "seed": 1, "top_k": 1, "depth": 3}


def test_a_sections_head_is_used_although_the_file_has_another_default(config, checkpoint):
    own = checkpoint("llama")
    config.write_text(f'model = "smollm2-135m"\nhead = "x/y"\n[models."{own}"]\nhead = "{own}"')
    assert settings_for(own).head == str(own)


@pytest.mark.parametrize(
    "heading",
    ['models."qwen-3.8-27b"', "models.qwen-3.8-27b", "Models.Qwen-3.8-27B", 'models."qwen-3.8b"'],
)
def test_a_section_is_found_however_the_model_is_spelt(config, heading):
    config.write_text(f"\ufeff[{heading}]\r\nTop-K = 7\r\nLogit-Bias = {{5 = 1}}\r\n")
    assert section(config, "qwen-3.8-27b") == {"top_k": 7, "logit_bias": {5: 1}}
    assert section(config, "qwen-3.8-27b-bare") == {}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("models = 3", "under .models"),
        ("[models]\ntop_k = 3", "under .models"),
        ("[models.smollm2-135m]\nport = 1", "port is not one model's setting"),
        ("[models.smollm2-135m]\nmemory_budget = 1", "memory_budget is not one model's"),
        ("[models.smollm2-135m]\ntopk = 1", 'smollm2-135m". topk is not.*Did you mean top_k'),
        ("[models.smollm2-135m]\ntop_k = 1\n[models.SMOLLM2-135M]\nseed = 1", "the same model"),
        ('[models.a.b]\ntop_k = 1\n[models."a.b"]\nseed = 1', "two sections for a.b"),
    ],
)
def test_a_faulty_section_is_refused(config, text, message):
    config.write_text(text)
    with pytest.raises(ConfigError, match=message):
        section(config, "smollm2-135m")


def test_a_section_for_no_model_gets_a_warning(config, caplog):
    config.write_text("[models.smolm2-135m]\ntop_k = 1")
    assert section(config, "smollm2-135m") == {}
    assert "Did you mean smollm2-135m?" in caplog.text


def test_the_frozen_sample_opens(config):
    shutil.copy(FROZEN / "config-sections.toml", config)
    assert section(config, "smollm2-135m") == {"temperature": 0.2, "context_window": 4096}
    assert section(config, "qwen-3.5-4b") == {"kv_bits": 8}
