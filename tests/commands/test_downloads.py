"""The question before a large download that the user has not named."""

import json
import os

import click
import pytest

import mtplx
from mtplx import background
from mtplx.cli import main
from mtplx.commands import downloads
from mtplx.commands.output import size_text
from mtplx.models.files.packs import Pack, PackFile
from mtplx.types import ModelError
from tests.support import block_drafters
from tests.support.in_terminal import in_terminal

QUESTION = "Download 2.6 GB for large, the default model for this machine? [Y/n] "


def on_terminal(*arguments, **how):
    def run():
        try:
            main.main(list(map(str, arguments)), standalone_mode=False)
        except click.ClickException as error:
            error.show()

    return in_terminal(run, **how)


@pytest.fixture(autouse=True)
def _large_default(llama, hub, config, tmp_path, monkeypatch):
    """`llama` has found the compiled kernels before `hub` moves the home folder."""
    pack = Pack("large", PackFile(trunk="me/tiny", download_gb=2.6))
    for module in ("models.choice", "server.catalog"):
        monkeypatch.setattr(f"mtplx.{module}.default_pack", lambda machine: pack)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _no_real_server(monkeypatch):
    def refuse(spec):
        raise ModelError("A server would start.")

    monkeypatch.setattr(background, "start_server", refuse)
    monkeypatch.setattr("mtplx.commands.launch.shutil.which", lambda name: name)


@pytest.mark.parametrize(
    "command",
    [
        *("run Hello", "chat", "serve --port 0", "tune", "doctor", "bench", "forge --out pack"),
        *("pull", "start", "start --all-models", "launch codex"),
    ],
)
def test_a_no_downloads_nothing_and_says_how_to_choose(hub, command):
    shown = on_terminal(*command.split(), typed="n\n")
    assert shown.count(QUESTION) == 1 and "Choose another model with --model" in shown
    assert not hub.fetched and "would start" not in shown


@pytest.mark.parametrize(("typed", "questions"), [("\n", 1), ("YES\n", 1), ("what?\ny\n", 2)])
def test_a_yes_downloads_and_is_not_asked_for_again(hub, typed, questions):
    assert on_terminal("pull", typed=typed).count(QUESTION) == questions
    assert "model.safetensors" in hub.fetched
    assert "[Y/n]" not in on_terminal("pull")


def test_the_end_of_the_input_is_a_no(hub):
    assert "was not downloaded" in on_terminal("pull") and not hub.fetched


@pytest.mark.parametrize("command", ["start", "launch codex"])
def test_a_yes_starts_the_server(command):
    assert on_terminal(*command.split(), typed="y\n") == f"{QUESTION}Error: A server would start.\n"


def test_the_answer_is_not_taken_from_piped_text(hub, tmp_path):
    (tmp_path / "note.txt").write_text("y\n")
    with (tmp_path / "note.txt").open() as note:
        assert "was not downloaded" in on_terminal("pull", typed="n\n", stdin=note)
        assert note.read() == "y\n"


@pytest.mark.parametrize(
    "way", ["position", "variable", "small", "script", "null", "background job", "python"]
)
def test_nothing_is_asked(hub, cli, monkeypatch, way):
    if way == "variable":
        monkeypatch.setenv("MTPLX_MODEL", "me/tiny")
    elif way == "small":
        monkeypatch.setattr(downloads, "ASK_FROM_BYTES", 3 * 10**9)
    elif way == "background job":
        monkeypatch.setattr(os, "tcgetpgrp", lambda descriptor: os.getpgrp() + 1)
    with open(os.devnull) as null:
        run = {
            "position": lambda: on_terminal("pull", "me/tiny"),
            "script": lambda: cli("pull").output,
            "null": lambda: on_terminal("pull", stdin=null),
            "python": lambda: in_terminal(mtplx.load),
        }.get(way, lambda: on_terminal("pull"))
        assert "[Y/n]" not in run()
    assert "model.safetensors" in hub.fetched


def write_pack(folder, text):
    folder.mkdir()
    (folder / "pack.toml").write_text(text)
    return folder


@pytest.mark.parametrize("command", ["pull", "inspect", "start smollm2-135m"])
def test_a_packs_head_is_asked_for_with_the_size_of_its_shards(
    hub, checkpoint, tmp_path, monkeypatch, command
):
    monkeypatch.setattr(downloads, "ASK_FROM_BYTES", 1)
    places = {"mtp.fc.weight": "mtp.safetensors", "lm_head.weight": "model.safetensors"}
    hub.files["model.safetensors.index.json"] = json.dumps({"weight_map": places}).encode()
    target = checkpoint("qwen3_5")
    pack = write_pack(tmp_path / "pack", f'trunk = "{target}"\nhead = "me/tiny"')
    shown = on_terminal(*command.split(), pack, typed="n\n")
    assert f"Download {size_text(len(hub.files['mtp.safetensors']))} for me/tiny" in shown
    assert f"--model {target} runs without this head" in shown
    assert not any(name.endswith(".safetensors") for name in hub.fetched)


def test_a_drafter_is_asked_for_unless_it_is_named(hub, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(downloads, "ASK_FROM_BYTES", 1)
    folder = block_drafters.write(tmp_path / "weights", "dflash")
    hub.others["them/flash"] = {path.name: path.read_bytes() for path in folder.iterdir()}
    drafters = 'drafters.flash = { type = "draft-dflash", head = "them/flash" }'
    pack = write_pack(tmp_path / "pack", f'trunk = "{checkpoint()}"\n{drafters}')
    command = "start", pack, "--spec-type", "draft-dflash"
    shown = on_terminal(*command, typed="n\n")
    assert "for them/flash, the draft-dflash drafter?" in shown and "Leave out --spec-type" in shown
    assert "[Y/n]" not in on_terminal(*command, "--head", "flash")
    assert on_terminal("pull", pack, "--head", "flash").endswith(f"{checkpoint()}\n")
    assert "[Y/n]" not in on_terminal(*command), "it is here now"


def test_an_unreachable_head_is_explained_by_the_download(hub, checkpoint, tmp_path):
    hub.refusal = 429
    pack = write_pack(tmp_path / "pack", f'trunk = "{checkpoint()}"\nhead = "me/tiny"')
    assert "rate limit" in on_terminal("pull", pack)
