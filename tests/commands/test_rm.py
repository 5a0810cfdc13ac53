"""`mtplx rm`."""

import json

import pytest

from mtplx.commands import rm
from mtplx.models.files import packs
from mtplx.models.files.installed import installed_models
from tests.support.hub import put_in_cache, put_in_folder

PACKS = {
    "big": 'trunk = "me/big"\ntrunk_float16 = "me/big-16"\nhead = "lab/head"\naliases = ["large"]\n'
    '[drafters]\ndflash = { type = "draft-dflash", head = "lab/blocks" }',
    "twin": 'trunk = "me/big"',
    "small": 'trunk = "me/small"\nhead = "lab/head"',
}


@pytest.fixture
def download(hub, tmp_path, monkeypatch):
    """Puts repositories of 1,000 bytes in the cache, all with one commit hash as forks have."""
    for name, text in PACKS.items():
        put_in_folder(tmp_path / "packs" / name, {"pack.toml": text.encode()})
    monkeypatch.setattr(packs, "PACKS", tmp_path / "packs")
    files = {"model.safetensors": bytes(1000)}
    return lambda *names: [put_in_cache(tmp_path / "cache", name, files) for name in names]


def on_disk():
    return [model.name for model in installed_models()]


def test_it_asks_first(cli, download, monkeypatch):
    download("me/big")
    assert "Add --yes" in cli("rm", "me/big", input="y\n", code=1).stderr
    monkeypatch.setattr(rm, "_can_ask", lambda: True)
    for answer in ("n\n", "\n", ""):
        assert "free 1.0 kB?" in cli("rm", "me/big", input=answer, code=1).stderr
    assert on_disk() == ["me/big"]
    assert "Freed 1.0 kB" in cli("rm", "me/big", input="y\n").stdout
    assert on_disk() == []


def test_a_hub_id_deletes_all_of_that_repository_alone(cli, download, tmp_path):
    *_, repository = download("lab/head", "me/fork", "other/fork", "me/big")
    put_in_cache(tmp_path / "cache", "me/big", {"old": bytes(20)}, "b" * 40, "v1")
    (repository / "blobs/c.incomplete").write_bytes(bytes(3))
    result = cli("rm", "ME/Big", "--yes", "--json")
    assert json.loads(result.stdout) == {"deleted": ["me/big"], "freed_bytes": 1023}
    assert "The pack twin uses me/big" in result.stderr
    assert not repository.exists()
    assert on_disk() == ["lab/head", "me/fork", "other/fork"]


def test_a_pack_takes_its_builds_and_drafters_but_not_a_head_in_use(cli, download):
    download("me/big", "me/big-16", "me/small", "lab/head", "lab/blocks")
    result = cli("rm", "Large", "--yes")
    assert "lab/head is kept, since small needs it too" in result.stderr
    assert "The pack twin uses me/big" in result.stderr
    assert "Freed 3.0 kB" in result.stdout
    assert on_disk() == ["lab/head", "me/small"]
    cli("rm", "small", "--yes")
    assert on_disk() == []


def test_a_whole_model_that_also_gives_a_head_is_kept(cli, download, hub, tmp_path):
    download("me/small")
    put_in_cache(tmp_path / "cache", "lab/head", hub.files)
    assert "also a whole model" in cli("rm", "small", "--yes").stderr
    assert on_disk() == ["lab/head"]


def test_a_broken_download_can_be_deleted(cli, download):
    (repository,) = download("me/big")
    next((repository / "blobs").iterdir()).rename(repository / "blobs/a.incomplete")
    assert "Freed 1.0 kB" in cli("rm", "big", "--yes").stdout
    assert not repository.exists()


def test_nothing_outside_the_hubs_cache_is_deleted(cli, download, hub, tmp_path):
    (repository,) = download("me/big")
    download("lab/head")
    studio = tmp_path / "home/.lmstudio/models/me"
    folders = [put_in_folder(studio / name, hub.files) for name in ("big", "small")]
    for name, cause in [
        (folders[0], "is a folder"),
        (repository, "is a folder"),
        ("me/small", "belongs to LM Studio"),
        ("small", "belongs to LM Studio"),
        ("me/bigg", "Did you mean me/big"),
        ("me/*", "not in the Hub's cache"),
        ("", "not in the Hub's cache"),
    ]:
        assert cause in cli("rm", name, "--yes", code=1).stderr
    assert "belongs to LM Studio" in cli("rm", "me/big", "--yes").stderr
    assert on_disk() == ["lab/head", "me/big", "me/small"]
    assert all(len(list(folder.iterdir())) == len(hub.files) for folder in folders)
