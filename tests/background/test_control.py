"""`start`, `stop` and `ps`, with real processes."""

import json
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import click
import httpx
import pytest

from mtplx.background import control, running_servers, start_server
from mtplx.background.spec import SERVER_VARIABLE
from mtplx.commands.serve import serve
from mtplx.commands.start import spec_for
from mtplx.paths import state_folder
from mtplx.settings.schema import SETTINGS
from mtplx.types import OptionError
from tests.support.processes import cpu_environment
from tests.support.scripted import eventually

KEY = "sk-27182818"


def test_start_kill_start_and_stop(cli, start, checkpoint, port, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", cpu_environment()["PYTHONPATH"])
    monkeypatch.chdir(checkpoint().parent)
    options = "--port", port, "--model", f"./{checkpoint().name}", "--disk-cache", "off"
    first = start(*options, "--api-key", KEY)
    assert httpx.get(f"{first['url']}/stats", timeout=60).status_code == 401
    (listed,) = json.loads(cli("ps", "--json").stdout)["servers"]
    assert (listed["pid"], listed["mode"], listed["state"]) == (first["pid"], "background", "ready")
    assert [(each["name"], each["loaded"]) for each in listed["models"]] == [
        (str(checkpoint()), True)
    ]
    assert f"{checkpoint()}  yes" in cli("ps").stdout
    assert KEY not in subprocess.check_output(["ps", "-axww", "-o", "command"], text=True)
    with_key = [p for p in state_folder().rglob("*") if p.is_file() and KEY in p.read_text()]
    assert [path.stat().st_mode & 0o777 for path in with_key] == [0o600]
    refusal = cli("start", *options, code=1).stderr
    assert f"Port {port} is in use by another mtplx server (pid {first['pid']})" in refusal

    os.kill(first["pid"], signal.SIGKILL)
    eventually(lambda: "The server was ended by signal 9" in cli("logs").stdout)
    assert "No server is running" in cli("ps").stdout
    second = start(*options)
    assert httpx.get(f"{second['url']}/stats", timeout=60).status_code == 200

    assert cli("stop").stdout == f"Stopped the server on port {port}.\n"
    assert not list(state_folder().glob("servers/*.json"))
    eventually(lambda: "The server exited with status 0" in cli("logs", "-n", 1).stdout)
    assert cli("stop").stdout == "No server is running.\n"


def test_a_port_that_another_program_has(cli):
    with socket.create_server(("127.0.0.1", 0)) as other:
        message = cli("start", "--port", other.getsockname()[1], code=1).stderr
    assert "Address already in use. End the program that has it, or change --port." in message


def test_a_host_name_that_cannot_be_encoded(cli):
    assert "not a valid host name" in cli("start", "--host", "a..b", "--port", 0, code=1).stderr


def test_a_failed_start_gives_its_cause(cli, stand_in, port):
    assert cli("start", "--port", port, "--model", "exit", code=1).stderr.endswith(
        "\nError: No such model.\n"
    )
    message = cli("start", "--port", port, "--model", "crash", "--log-json", code=1).stderr
    assert "native \ufffd words" in message and "Error: The server was ended by signal 9" in message
    assert "ended by signal 9" in json.loads(cli("logs", "-n", 1).stdout)["message"]


def test_serve_gets_what_start_was_given(stand_in, start, given_to_stand_in, port):
    typed = [
        "--stop",
        "--a b=\n",
        "--stop",
        "",
        "--no-cache-prompt",
        "--no-auth",
        "--draft-max",
        "2",
    ]
    start("--port", port, "--host", "127.0.0.1", *typed)
    arguments = given_to_stand_in()["arguments"]
    expected = serve.make_context("serve", ["--port", str(port), "--host", "127.0.0.1", *typed])
    assert serve.make_context("serve", arguments).params == expected.params


def test_every_option_of_serve_is_passed_on():
    not_passed = ("host", "port", "api_key", "names")
    options = [each for each in serve.params if each.expose_value and each.name not in not_passed]
    typed = []
    for option in options:
        assert isinstance(option, click.Option)
        typed += [option.opts[0]] if option.is_flag else [option.opts[0], "1", option.opts[0], "2"]
    given = serve.make_context("serve", typed).params
    assert serve.make_context("serve", spec_for(given).arguments).params == given


def test_every_variable_of_a_setting_is_passed_on():
    variables = [setting.variable for setting in SETTINGS.values() if setting.variable]
    assert variables and all(map(SERVER_VARIABLE.fullmatch, variables))


def test_of_two_starts_at_once_one_is_refused(stand_in, port):
    spec = spec_for({"port": port})
    with ThreadPoolExecutor() as threads:
        starts = [threads.submit(start_server, spec) for _ in range(2)]
    (error,) = [each.exception() for each in starts if each.exception()]
    assert isinstance(error, OptionError) and "in use" in str(error)
    assert [server.port for server in running_servers()] == [port]


def test_an_interrupted_start_leaves_nothing_running(stand_in, cli, port):
    def interrupt(line):
        if line.startswith("Starting"):
            return
        assert json.loads(cli("ps", "--json").stdout)["servers"][0]["state"] == "starting"
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        start_server(replace(spec_for({"port": port}), arguments=["--model=hang"]), interrupt)
    assert running_servers(include_starting=True) == []


def test_several_servers(stand_in, cli, start, monkeypatch):
    monkeypatch.setattr(control, "NOTICE_SECONDS", 0.1)
    monkeypatch.setattr(control, "STOP_SECONDS", 0.2)
    obedient, stuck = start("--port", 0), start("--port", 0, "--model", "ignore-sigterm")
    for command in ("stop", "logs"):
        assert "Add --port" in cli(command, code=1).stderr
    assert "No server is running on port 1" in cli("stop", "--port", 1).stdout
    cli("stop", "--port", obedient["port"])
    assert [server.pid for server in running_servers()] == [stuck["pid"]]
    done = cli("stop", "--all", "--json")
    assert json.loads(done.stdout)["stopped"] == [stuck["port"]] and "killed" in done.stderr
    assert running_servers() == []
