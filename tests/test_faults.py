"""Faults and limits, in real processes where the fault needs one."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import mtplx
from mtplx import files
from mtplx.engine.grammar import MAX_GRAMMAR_LENGTH, MAX_GRAMMAR_RULES, MAX_SCHEMA_LENGTH
from mtplx.kernels.cpu import build, packing
from mtplx.kernels.platform import select_platform
from mtplx.settings.config_file import read_config
from mtplx.settings.parsers import MAX_STOP_LENGTH, MAX_STOP_STRINGS
from tests.support import simulated_time
from tests.support.scripted import eventually

MTPLX = [sys.executable, "-m", "mtplx"]
linux = pytest.mark.skipif(sys.platform != "linux", reason="for the CPU kernels, or Linux's limits")


def capped(*arguments, limits=(), program=MTPLX, **how):
    """The command line, with 2 GiB of memory and 20 s of processor time."""

    def cap():
        for kind, most in [(resource.RLIMIT_DATA, 2**31), (resource.RLIMIT_CPU, 20), *limits]:
            resource.setrlimit(kind, (most, most))

    command = [*program, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=cap, **how)
    assert "Traceback" not in done.stderr and done.returncode in (0, 1), done.stderr
    return done


@linux
@pytest.mark.parametrize(
    "way", ["--grammar", "--json-schema", "--prompts", "config", "input", "model"]
)
def test_an_endless_file_is_refused_at_its_limit(way, config, tmp_path):
    arguments = {"config": ["run", "Hi"], "input": ["run"], "--prompts": ["tune", way, "/dev/zero"]}
    if way == "config":
        config.symlink_to("/dev/zero")
    (tmp_path / "config.json").symlink_to("/dev/zero")
    arguments["model"] = ["run", "Hi", "--model", tmp_path]
    with open("/dev/zero") as zeros:
        done = capped(*arguments.get(way, ["run", "Hi", way, "/dev/zero"]), stdin=zeros)
    assert f"over the limit of {256 if way == 'model' else 16} MiB" in done.stderr


@linux
def test_the_largest_inputs_stay_within_the_caps(checkpoint, tmp_path):
    model, grammar, log = ("--model", checkpoint()), tmp_path / "g.gbnf", tmp_path / "log"
    done = capped("run", *model, input="word " * (files.MAX_TEXT_BYTES // 5))
    assert "The prompt is too long" in done.stderr
    chain = "".join(f'r{n} ::= "b" r{n + 1}?\n' for n in range(MAX_GRAMMAR_RULES - 2))
    last = f'r{MAX_GRAMMAR_RULES - 2} ::= "c"\n#'
    grammar.write_text(f'root ::= "a"* r0\n{chain}{last}'.ljust(MAX_GRAMMAR_LENGTH, "."))
    stops = [f"--stop={'a' * (MAX_STOP_LENGTH - 1)}{n:x}" for n in range(MAX_STOP_STRINGS)]
    most = "--draft-max", 32, "--logprobs", 20, "--max-tokens", 40, "--logit-bias", "97=100"
    assert (
        capped("run", "Hi", *model, "--grammar", grammar, *stops, *most).stdout == "a" * 40 + "\n"
    )
    log.write_text("x" * 2**26 + "\n" + "eval time = 20.0 ms / 1 tokens\n" * 200_000)
    assert json.loads(capped("report", log, "--json").stdout)["rows"][0]["requests"] == 200_000


@pytest.mark.parametrize(
    "over",
    [
        {"stop": ["a"] * (MAX_STOP_STRINGS + 1)},
        {"stop": "a" * (MAX_STOP_LENGTH + 1)},
        {"logprobs": 21},
        {"depth": 9, "experimental": True},
        {"grammar": mtplx.Grammar("gbnf", "#" * (MAX_GRAMMAR_LENGTH + 1))},
        {"grammar": mtplx.Grammar("gbnf", 'a ::= "a"\n' * (MAX_GRAMMAR_RULES + 1))},
        {"json_schema": {"title": "a" * MAX_SCHEMA_LENGTH}},
    ],
    ids=lambda over: next(iter(over)),
)
def test_one_past_a_limit_is_refused(llama, over):
    with pytest.raises(mtplx.OptionError, match=r"\b(16|20|32|8|1000|131072|1048576)\b"):
        llama.generate("Hi", **over)


@linux
def test_a_full_disk_loses_nothing(checkpoint, config, tmp_path):
    """No file may grow past 256 bytes."""
    select_platform()
    config.write_text("seed = 1\n")
    full = {"limits": [(resource.RLIMIT_FSIZE, 256)]}
    tune = "tune", "--model", checkpoint(), "--budget", 1, "--depths", 1
    done = capped(*tune, program=simulated_time.MTPLX, **full)
    assert done.returncode == 1 and f"Cannot write {config}" in done.stderr
    assert "(optimal)" in done.stdout and config.read_text() == "seed = 1\n"
    done = capped("forge", "--model", checkpoint(), "--out", tmp_path, "--minutes", 0.1, **full)
    assert done.returncode == 1 and "Cannot write" in done.stderr
    assert not list(tmp_path.glob("unfinished/shard-*"))


@linux
def test_a_home_that_cannot_be_written(cli, checkpoint, tmp_path, monkeypatch, caplog):
    """Its place is taken by a file, since permissions do not stop root."""
    (tmp_path / "home").touch()
    monkeypatch.setenv("MTPLX_CACHE", str(tmp_path / "home/cache"))
    monkeypatch.setenv("MTPLX_CONFIG", str(tmp_path / "home/config.toml"))
    monkeypatch.setattr(packing, "MIN_CACHED_BYTES", 0)
    model = mtplx.load(checkpoint())
    model.cache_on_disk(2**20)
    assert model.generate("Hi", max_tokens=3).tokens and "cannot be cached on disk" in caplog.text
    assert "Set MTPLX_CONFIG" in cli("tune", "--model", checkpoint(), code=1).stderr
    with pytest.raises(build.BuildError, match="Set MTPLX_CACHE"):
        build.load()


@linux
def test_two_first_runs_at_once_compile_once(tmp_path, monkeypatch):
    library, built = select_platform().kernels.library, []
    monkeypatch.setenv("MTPLX_CACHE", str(tmp_path))
    monkeypatch.setattr(build.importlib.util, "module_from_spec", lambda spec: library)
    checks, is_sound = [], build._is_sound
    monkeypatch.setattr(build, "_is_sound", lambda path: checks.append(0) or is_sound(path))

    def compile_slowly(flags, to):
        eventually(lambda: len(checks) >= 3)  # the other has found nothing there either
        built.append(shutil.copy(library.__file__, to))

    monkeypatch.setattr(build, "_compile", compile_slowly)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda _: build.load(), range(2))) == [library] * 2
    assert len(built) == 1


@pytest.mark.parametrize(
    "stage",
    [
        "mtplx.models.files.hub.fetch",
        "mtplx.models.loader.load_target",
        "mtplx.engine.round.engine.verify",
        "mtplx.engine.sequence.Sequence.commit",
        "mtplx.files.os.fsync",
    ],
)
def test_ctrl_c_at_any_stage_ends_quietly(cli, config, checkpoint, monkeypatch, stage):
    config.write_text("seed = 1\n")
    monkeypatch.setattr(stage, lambda *arguments: signal.raise_signal(signal.SIGINT))
    simulated_time.SimulatedTime().install(monkeypatch)
    done = cli("tune", "--model", checkpoint(), "--budget", 20, "--depths", 1, code=1)
    assert done.stderr.endswith("Aborted!\n") and config.read_text() == "seed = 1\n"
    assert {path.name for path in config.parent.iterdir()} <= {config.name, ".config.toml.lock"}


def test_a_reply_that_the_locale_cannot_show_is_no_crash(checkpoint, tmp_path):
    (grammar := tmp_path / "g.gbnf").write_text('root ::= "a日"', encoding="utf-8")
    command = [*MTPLX, "run", "Hi", "--model", checkpoint(), "--grammar", grammar]
    env = os.environ | {"PYTHONIOENCODING": "latin-1"}
    assert subprocess.check_output(command, env=env) == b"a?\n"


def test_ctrl_c_in_a_reply_ends_the_process_cleanly(checkpoint):
    command = [*MTPLX, "run", "Hi", "--model", checkpoint(), "--ignore-eos", "--depth", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60)[1].strip() == b"Aborted!" and process.returncode == 1


@pytest.mark.parametrize("moment", ["fsync", "replace"])
def test_a_kill_while_the_config_is_written_leaves_the_old_one(config, moment):
    shutil.copy(Path(__file__).parent / "frozen/config.toml", config)
    before = read_config(config)
    script = (
        "import os, sys, pathlib, mtplx.settings.config_file as c; path = pathlib.Path(sys.argv[1]);"
        "os.__dict__.update(dict.fromkeys(sys.argv[2:], lambda *_: os.kill(os.getpid(), 9)));"
        "c.store_profile(path, c.read_config(path).profiles[0].model_copy(update={'depth': 7}))"
    )
    assert subprocess.run([sys.executable, "-c", script, config, moment]).returncode == -9
    assert read_config(config) == before
    subprocess.run([sys.executable, "-c", script, config], check=True)
    assert 7 in [profile.depth for profile in read_config(config).profiles]


def test_output_has_no_escapes_when_piped_and_no_colour_under_no_color(
    cli, checkpoint, monkeypatch
):
    tune = "tune", "--model", checkpoint(), "--budget", 1, "--depths", 1, "--no-save"
    assert "\x1b" not in cli(*tune).output + cli("models").output
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "\x1b[38" in cli(*tune).output or "\x1b[9" in cli(*tune).output
    monkeypatch.setenv("NO_COLOR", "1")
    shown = cli(*tune).output
    assert "\x1b[38" not in shown and "\x1b[9" not in shown
