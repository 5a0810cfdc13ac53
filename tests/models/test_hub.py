"""Downloads from a stand-in for the Hub on loopback."""

import json

import huggingface_hub
import pytest

import mtplx
from mtplx.machine import GIB, Machine
from mtplx.models.files.packs import find_pack
from mtplx.models.locate import locate
from tests.support.machines import mac


def test_pull_resumes_brings_the_head_and_then_works_offline(hub, cli, monkeypatch):
    hub.broken.append("mtp.safetensors")
    assert "me/tiny" in cli("pull", "me/tiny", code=1).stderr
    hub.broken.clear()
    pulled = cli("pull", "me/tiny", "--json")
    assert json.loads(pulled.stdout)["head"] == "draft-mtp"
    assert "Downloading me/tiny" in pulled.stderr
    assert sorted(hub.fetched) == sorted(hub.files.keys() - {"own.py"})
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert mtplx.load("me/tiny").files.head
    assert "HF_HUB_OFFLINE" in cli("pull", "me/other", code=1).stderr


def test_refusals_are_explained(hub, cli):
    assert "Accept its terms" in cli("pull", "me/gated", code=1).stderr
    assert "Check the spelling" in cli("run", "hi", "--model", "me/absent", code=1).stderr
    hub.shutdown()
    hub.server_close()
    assert "cannot be reached" in cli("pull", "me/tiny", code=1).stderr


def test_what_will_not_fit_is_not_downloaded(hub):
    with pytest.raises(mtplx.ModelError, match=r"needs at least 20\.3 GiB"):
        locate(find_pack("qwen-3.8b"), mac("Apple M4", 16))
    with pytest.raises(mtplx.ModelError, match="needs at least"):
        locate(find_pack("me/tiny"), Machine("small", GIB, GIB))
    assert hub.fetched == ["config.json"]


@pytest.mark.parametrize("place", [".lmstudio/models/me/tiny", ".mtplx/models/me--tiny"])
def test_other_programs_weights_are_used_where_they_lie(hub, tmp_path, place):
    folder = tmp_path / "home" / place
    folder.parent.mkdir(parents=True)
    hub.source.rename(folder)
    before = {path: path.stat().st_mtime_ns for path in folder.iterdir()}
    assert mtplx.load("me/tiny").files.checkpoint.folder == folder
    assert before == {path: path.stat().st_mtime_ns for path in folder.iterdir()}
    assert hub.fetched == []


def test_another_librarys_cache_works_offline(hub, monkeypatch):
    hub.files["results.json"] = b"{}"
    huggingface_hub.snapshot_download("me/tiny", ignore_patterns="results.json")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert mtplx.load("me/tiny").files.head
