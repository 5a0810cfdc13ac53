"""What all commands share: a quick start, and one clear message for a mistake."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


def test_help_waits_for_nothing_heavy():
    script = (
        "import sys, mtplx.cli; print({'mlx', 'numpy', 'pydantic', 'rich'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "x", "--model", "nothing"], "Unknown model 'nothing'"),
        (["run", "x", "--head", "./absent"], "does not exist"),
        (["run", "x", "--depth", 4], "--experimental"),
        (["run", "x", "--top-p", 2], "--top-p must be a number from 0 to 1"),
        (["run", "x" * 99, "--context-window", 50], "window of 50"),
        (["run", "x", "--grammar", "absent.gbnf"], "Cannot read absent.gbnf"),
        (["run", " "], "empty"),
        (["tune", "--depths", "1,5"], "cap of 3"),
        (["bench", "--harness", "depth-swep"], "Did you mean depth-sweep"),
        (["bench", "--plot", "a.bmp"], ".png"),
        (["serve", "--host", "0.0.0.0"], "--api-key"),
    ],
)
def test_mistakes_get_one_message(cli, checkpoint, monkeypatch, arguments, cause):
    monkeypatch.setenv("MTPLX_MODEL", str(checkpoint()))
    result = cli(*arguments, code=1)
    assert cause in result.stderr.splitlines()[-1]
    assert not result.stdout


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("tu", "plain,tune"),
        ("run --generation-mode m", "plain,mtp"),
        ("serve --model smollm2-3", "plain,smollm2-360m"),
        ("run --grammar x", "file,x"),
        ("forge --out x", "file,x"),
    ],
)
def test_shell_completion(typed, offered):
    words = {"COMP_WORDS": f"mtplx {typed}", "COMP_CWORD": str(len(typed.split()))}
    env = os.environ | words | {"_MTPLX_COMPLETE": "bash_complete"}
    program = Path(sys.executable).with_name("mtplx")
    assert subprocess.check_output([program], env=env, text=True).strip() == offered
