"""What is on the disk, and whether it can be run."""

import json
import shutil

import pytest

from mtplx.machine import this_machine
from mtplx.models.files.installed import installed_models
from mtplx.models.files.packs import find_pack
from mtplx.models.locate import locate
from tests.support import tiny
from tests.support.hub import put_in_cache, put_in_folder


def folder_for(name):
    """Where `--model NAME` leads."""
    return locate(find_pack(name), this_machine()).checkpoint.folder


def with_config(files, **changes):
    return files | {"config.json": json.dumps(json.loads(files["config.json"]) | changes).encode()}


def without(files, *names):
    return {name: data for name, data in files.items() if name not in names}


def test_an_empty_machine_has_no_models(hub):
    assert installed_models() == []


def test_a_download_is_listed_with_its_size(hub, cli):
    cli("pull", "me/tiny")
    (model,) = installed_models()
    assert (model.name, model.source, model.is_runnable) == ("me/tiny", "Hub cache", True)
    assert model.size_bytes == sum(map(len, without(hub.files, "own.py").values()))
    assert model.folder.samefile(folder_for("me/tiny"))


@pytest.mark.parametrize(
    ("models", "settings", "pointer"),
    [
        (".lmstudio/models", None, None),
        (".cache/lm-studio/models", None, None),
        ("big disk", ".lmstudio", None),
        ("moved/models", None, "moved"),
        ("big disk", "moved", "moved"),
    ],
)
def test_lm_studios_models_run_by_their_listed_names(hub, tmp_path, models, settings, pointer):
    home = tmp_path / "home"
    folder = put_in_folder(home / models / "lab/small", hub.files)
    if settings:
        text = json.dumps({"downloadsFolder": str(home / models)})
        put_in_folder(home / settings, {"settings.json": text.encode("utf-8-sig")})
    if pointer:
        (home / ".lmstudio-home-pointer").write_text(f"{home / pointer}\r\n")
    (model,) = installed_models()
    assert (model.name, model.source, model.folder) == ("lab/small", "LM Studio", folder)
    assert model.is_runnable
    assert model.size_bytes == sum(map(len, hub.files.values()))
    assert folder_for(model.name) == folder
    assert hub.fetched == []


@pytest.mark.parametrize("name", ["My Models/small (4 bit)", "läb/a--b.v1"])
def test_a_name_that_the_hub_would_refuse_still_runs(hub, tmp_path, name):
    folder = put_in_folder(tmp_path / "home/.lmstudio/models" / name, hub.files)
    assert [model.name for model in installed_models() if model.is_runnable] == [name]
    assert folder_for(name) == folder


@pytest.mark.parametrize("settings", ["{", "[]", '{"downloadsFolder": 3}', "DEFAULT"])
def test_lm_studios_default_folder_is_listed_once_whatever_its_settings(hub, tmp_path, settings):
    home = tmp_path / "home/.lmstudio"
    put_in_folder(home / "models/lab/small", hub.files)
    put_in_folder(home / "models/lab/deleted", {})
    default = json.dumps({"downloadsFolder": str(home / "models")})
    (home / "settings.json").write_text(settings.replace("DEFAULT", default))
    assert [model.name for model in installed_models()] == ["lab/small"]


def test_unreadable_settings_get_one_warning(cli, hub, tmp_path):
    put_in_folder(tmp_path / "home/.lmstudio", {"settings.json": b'{"downloadsFolder": "a",}'})
    assert cli("models").stderr.count("settings.json is not valid JSON") == 1


def test_what_cannot_run_is_listed_with_the_reason(hub, tmp_path):
    files = hub.files
    shard = {"model-00001-of-00002.safetensors": files["model.safetensors"]}
    cases = [
        ("GGUF", {"small-Q4_K_M.GGUF": b"GGUF"}),
        (
            "not safetensors",
            without(files, "model.safetensors", "mtp.safetensors") | {"a.bin": b""},
        ),
        ("incomplete", {"config.json": files["config.json"]}),
        ("incomplete", without(files, "model.safetensors") | shard),
        ("incomplete", without(files, "tokenizer.json")),
        ("damaged", files | {"model.safetensors": b"half"}),
        ("damaged", files | {"config.json": b"{"}),
        ("a drafter, for --head", without(files, "model.safetensors")),
        ("a drafter, for --head", with_config(files, dflash_config={})),
        ("not a language model", with_config(files, architectures=["BertModel"])),
        ("not a language model", files | {"modules.json": b"[]"}),
        ("mlx-lm lacks novel", with_config(files, model_type="novel")),
        ("needs --trust-remote-code", with_config(files, model_file="own.py")),
    ]
    for index, (_, contents) in enumerate(cases):
        put_in_cache(tmp_path / "cache", f"hub/{index:02}", contents)
        put_in_folder(tmp_path / f"home/.lmstudio/models/studio/{index:02}", contents)
    found = installed_models()
    assert [model.problem for model in found] == [problem for problem, _ in cases] * 2
    assert not any(model.is_runnable for model in found)


def test_a_repository_that_the_hubs_client_skips_is_listed(hub, tmp_path):
    repository = put_in_cache(tmp_path / "cache", "me/broken", {"a": b"1", "b": b"22"})
    next(repository.glob("snapshots/*/a")).resolve().unlink()
    (tmp_path / "cache/datasets--me--words/snapshots").mkdir(parents=True)
    assert [(m.name, m.size_bytes, m.problem) for m in installed_models()] == [
        ("me/broken", 2, "incomplete")
    ]


def test_only_the_copy_that_its_name_leads_to_is_runnable(hub, tmp_path):
    put_in_cache(tmp_path / "cache", "me/tiny", hub.files)
    put_in_cache(tmp_path / "cache", "me/old", hub.files, branch="v1")
    shutil.copytree(hub.source, tmp_path / "home/.lmstudio/models/me/tiny")
    tiny.write(tmp_path / "home/.mtplx/models/me--pair", "gemma4")
    assert [(model.name, model.source, model.problem) for model in installed_models()] == [
        ("me/old", "Hub cache", "incomplete"),
        ("me/pair", "upstream MTPLX", None),
        ("me/tiny", "Hub cache", None),
        ("me/tiny", "LM Studio", "another copy is used"),
    ]
