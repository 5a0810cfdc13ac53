"""Downloads from a stand-in for the Hub on loopback."""

import json
import signal
import subprocess
import sys

import huggingface_hub
import pytest

import mtplx
from mtplx.machine import GIB, Machine
from mtplx.models.files.hub import _delete_partial_files
from mtplx.models.files.packs import find_pack
from mtplx.models.locate import locate
from tests.support.machines import mac
from tests.support.processes import cpu_environment
from tests.support.scripted import eventually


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
    with pytest.raises(mtplx.ModelError, match=r"needs at least 19\.3 GiB"):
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


@pytest.mark.parametrize("status", [429, 503, 402])
def test_another_librarys_cache_works_while_the_hub_refuses(hub, checkpoint, caplog, status):
    hub.files["results.json"] = b"{}"
    huggingface_hub.snapshot_download("me/tiny", ignore_patterns="results.json")
    hub.refusal = status
    machine = Machine("large", 64 * GIB, 64 * GIB)
    assert locate(find_pack("me/tiny"), machine).head
    assert locate(find_pack(str(checkpoint("qwen3_5"))), machine, head="me/tiny").head
    assert f"HTTP {status}" in caplog.text


@pytest.mark.parametrize(
    ("status", "cause"),
    [(402, "Payment Required"), (429, "rate limit"), (451, "Legal"), (503, "Wait a little")],
)
def test_a_status_is_explained_by_its_own_cause(hub, cli, status, cause):
    hub.refusal = status
    message = cli("pull", "me/tiny", code=1).stderr
    assert cause in message and "Some reason" in message and "Check the name" not in message


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_pull_keeps_whole_files_and_leaves_no_partial_one(hub, cli, tmp_path, stop):
    def partial_files():
        return list((tmp_path / "cache").rglob("*.incomplete"))

    def has_all_but_the_shard():
        finished = {path.name for path in (tmp_path / "cache").glob("*/snapshots/*/*")}
        return hub.stalled in hub.fetched and finished == hub.files.keys() - {hub.stalled, "own.py"}

    hub.stalled = "model.safetensors"
    constants = huggingface_hub.constants
    variables = cpu_environment(HF_ENDPOINT=constants.ENDPOINT, HF_HUB_CACHE=constants.HF_HUB_CACHE)
    pull = subprocess.Popen([sys.executable, "-m", "mtplx", "pull", "me/tiny"], env=variables)
    try:
        eventually(has_all_but_the_shard)
        _delete_partial_files("me/tiny")
        assert partial_files(), "a download in progress is left alone"
        pull.send_signal(stop)
        assert pull.wait(30) == -stop
    finally:
        pull.kill()
    assert bool(partial_files()) == (stop == signal.SIGKILL)
    hub.stalled, hub.fetched = None, []
    cli("pull", "me/tiny")
    assert (hub.fetched, partial_files()) == (["model.safetensors"], [])
