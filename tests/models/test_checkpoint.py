"""Checkpoints whose files are not what they should be."""

import json
import shutil
from dataclasses import replace

import mlx.core as mx
import pytest

import mtplx
from tests.support import tiny


def test_a_foreign_safetensors_file_is_named(tmp_path, checkpoint):
    folder = shutil.copytree(checkpoint(), tmp_path / "model")
    mx.save_safetensors(str(folder / "model.safetensors"), {"unet.conv.weight": mx.ones((2, 2))})
    with pytest.raises(mtplx.ModelError, match=r"does not match its config.*unet"):
        mtplx.load(folder)
    with pytest.raises(mtplx.ModelError, match="does not fit this model"):
        mtplx.load(checkpoint(), head=folder / "model.safetensors")


@pytest.mark.parametrize("file", ["../x.safetensors", "/x.safetensors"])
def test_an_index_cannot_lead_outside_its_folder(tmp_path, checkpoint, file):
    folder = shutil.copytree(checkpoint(), tmp_path / "model")
    (folder / "model.safetensors").rename(tmp_path / "x.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": file}}))
    with pytest.raises(mtplx.ModelError, match="outside"):
        mtplx.load(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rope_theta": "100000"}, 'rope_theta must be a number, not "100000"'),
        ({"rope_scaling": "linear"}, "rope_scaling must be an object"),
        ({"rope_scaling": {"type": "linear", "factor": "2"}}, "rope_scaling.factor must be a"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings must be true or false"),
        ({"hidden_size": 64.5}, "hidden_size must be a whole number"),
        ({"max_position_embeddings": "8k"}, "max_position_embeddings must be a number"),
        ({"eos_token_id": ["</s>"]}, "eos_token_id must be a whole number"),
        ({"text_config": [1]}, "text_config must be an object"),
        ({"quantization": 4}, "quantization must be an object"),
        ({"rope_theta": None}, "rope_theta should be a number"),
        ({"rms_norm_eps": None}, "rms_norm_eps. expected float"),
        ({"num_attention_heads": [2]}, "num_attention_heads. expected int"),
    ],
)
def test_a_config_value_of_the_wrong_type_is_named(tmp_path, checkpoint, change, message):
    folder = shutil.copytree(checkpoint(), tmp_path / "model")
    tiny.edit_config(folder, **change)
    with pytest.raises(mtplx.ModelError, match=message):
        mtplx.load(folder)


def test_a_quoted_value_is_refused_in_a_key_of_one_architecture(tmp_path, checkpoint):
    folder = shutil.copytree(checkpoint("glm4_moe"), tmp_path / "model")
    tiny.edit_config(folder, use_qk_norm="false")
    with pytest.raises(mtplx.ModelError, match="use_qk_norm must be true or false"):
        mtplx.load(folder)


def test_a_heads_identity_does_not_depend_on_the_order_of_its_metadata(llama):
    head = llama.files.head
    reordered = replace(head, declared=dict(reversed(head.declared.items())))
    assert reordered.identity == head.identity
    assert replace(head, declared={}).identity != head.identity
