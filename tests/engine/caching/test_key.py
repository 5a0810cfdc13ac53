"""A cached prompt never outlives the files and settings that made it."""

import os
import shutil

import mlx.core as mx
import pytest

import mtplx
from mtplx.engine.caching.key import prompt_cache_key
from mtplx.kernels.cpu import packing
from mtplx.kernels.platform import metal_platform, stock_platform
from mtplx.kernels.selection import Selection
from mtplx.models import converted
from mtplx.models.files import hub
from mtplx.models.files.checkpoint import Checkpoint
from tests.support import tiny
from tests.support.conversations import OPTIONS, ask, words
from tests.support.models import load

PROMPT = list(words(0, 60).encode())


@pytest.fixture
def folder(checkpoint, tmp_path, monkeypatch):
    """A Llama that a test may change. Its prompts and packed weights are cached beside it."""
    for module in ("mtplx.model_handle", "mtplx.kernels.cpu.packing", "mtplx.models.converted"):
        monkeypatch.setattr(f"{module}.cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(packing, "MIN_CACHED_BYTES", 0)
    return shutil.copytree(checkpoint(), tmp_path / "model")


def started(folder, **options):
    model = load(folder, **options)
    model.cache_on_disk(10**9)
    return model


def unloaded_after_a_prompt(folder, **options):
    model = started(folder, **options)
    model.generate(PROMPT, **OPTIONS)
    model.unload()
    return model


def use_another_architecture(folder):
    tiny.write(folder, "qwen3_5", agreeable=True)


CHANGES = {
    "rope_theta": lambda folder: tiny.edit_config(folder, rope_theta=50.0),
    "rope_scaling": lambda f: tiny.edit_config(f, rope_scaling={"type": "linear", "factor": 4.0}),
    "weights": tiny.overwrite_weights,
    "architecture": use_another_architecture,
}


@pytest.mark.parametrize("restarts", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_changed_files_are_a_miss_and_give_their_own_text(folder, tmp_path, change, restarts):
    model = unloaded_after_a_prompt(folder, context_window=512)
    assert ask(model, PROMPT) == len(PROMPT) - 1
    model.unload()
    CHANGES[change](folder)
    model = started(folder) if restarts else model
    reply = model.generate(PROMPT, logprobs=1, **OPTIONS)
    copy = load(shutil.copytree(folder, tmp_path / "copy"))
    expected = copy.generate(PROMPT, logprobs=1, **OPTIONS)
    assert (reply.stats.cached_tokens, reply.logprobs) == (0, expected.logprobs)
    assert model.budget.footprint == copy.budget.footprint


@pytest.mark.parametrize("change", ["rope_theta", "weights"])
def test_a_changed_draft_model_is_a_miss(folder, checkpoint, change):
    tiny.edit_config(folder, num_hidden_layers=3)  # or it would count as the target's original
    weights = mx.load(str(folder / "model.safetensors"))
    mx.eval(weights)
    kept = {name: array for name, array in weights.items() if ".layers.3." not in name}
    tiny.save(folder, None, kept)
    model = unloaded_after_a_prompt(checkpoint(), head=folder)
    assert model.files.draft_model and ask(model, PROMPT)
    model.unload()
    CHANGES[change](folder)
    assert ask(model, PROMPT) == 0


def test_a_heads_changed_setting_is_a_miss(folder):
    model = unloaded_after_a_prompt(folder)
    contract = '{"mtp_contract": {"concat_order": "hidden_embedding"}}'
    (folder / "mtplx_runtime.json").write_text(contract)
    assert ask(model, PROMPT) == 0


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda f: tiny.save_tokenizer(f, tiny.AGENT_TEMPLATE), "another tokenizer"),
        (lambda f: tiny.edit_config(f, max_position_embeddings=64), "context window of 64"),
        (lambda f: tiny.edit_config(f, vocab_size=300), "another vocabulary size"),
        (lambda f: tiny.edit_config(f, model_type="gemma2"), "no head"),
        (lambda f: os.truncate(f / "model.safetensors", 5000), "is damaged"),
        (shutil.rmtree, "is not a model"),
    ],
)
def test_files_that_cannot_take_over_are_refused_until_the_old_ones_return(
    folder, checkpoint, change, cause
):
    model = unloaded_after_a_prompt(folder)
    change(folder)
    with pytest.raises(mtplx.ModelError, match=cause):
        model.generate(PROMPT, **OPTIONS)
    shutil.copytree(checkpoint(), folder, dirs_exist_ok=True)
    assert ask(model, PROMPT) == 0


def test_each_choice_of_kernels_and_bits_has_its_own_key():
    platform = metal_platform()
    keys = {prompt_cache_key("model", stock_platform(), None, "M4")}
    keys |= {prompt_cache_key("model", platform, bits, "M4") for bits in (None, 4, 8)}
    changes = {
        "disabled": ("norms",),
        "matmul_rows": (2, 3),
        "attention": ((1024, "grouped"),),
        "chunked_delta": True,
        "chunk_tokens": 512,
        "is_pinned": True,
    }
    assert changes.keys() == vars(Selection()).keys()
    for name, value in changes.items():
        platform.kernels.select(Selection(**{name: value}))
        keys.add(prompt_cache_key("model", platform, None, "M4"))
    assert len(keys) == 4 + len(changes)


@pytest.mark.parametrize("is_on_the_hub", [False, True])
def test_a_converted_head_is_not_used_once_its_original_changes(folder, monkeypatch, is_on_the_hub):
    tiny.write(folder, "glm4_moe")
    name = "me/original" if is_on_the_hub else str(folder)
    monkeypatch.setattr(hub, "cached_file", lambda name, file: folder / file)
    original = Checkpoint(folder, name)
    converted.convert(converted.family_for(original.config).find_head(original))
    assert converted.find(name)
    before = (folder / "model.safetensors").stat()
    tiny.write(folder, "glm4_moe", agreeable=True)
    os.utime(folder / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not converted.find(name)
