"""Checkpoints whose files are not what they should be."""

import json
import shutil

import mlx.core as mx
import pytest

import mtplx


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
