"""`start --at-login`, against stand-ins for launchctl and systemctl."""

import json
import os
import plistlib
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from mtplx.background import login, running_servers, service_managers
from mtplx.background.service_managers import Launchd, Systemd
from mtplx.background.spec import DRAIN_SECONDS
from tests.support.scripted import eventually

AWKWARD = '/a b/it\'s "$HOME" ${X} %h \\n ; é <&>\nExecStartPre=/bin/false'
# From launchd.plist(5), with the type that it gives each key. Deprecated keys are left out.
LAUNCHD_KEYS = {
    **dict.fromkeys(("Label", "Program", "WorkingDirectory", "ProcessType"), str),
    **dict.fromkeys(("StandardInPath", "StandardOutPath", "StandardErrorPath"), str),
    **dict.fromkeys(("Disabled", "RunAtLoad", "EnableGlobbing", "LowPriorityIO"), bool),
    **dict.fromkeys(("ExitTimeOut", "ThrottleInterval", "StartInterval", "Nice"), int),
    **dict.fromkeys(("EnvironmentVariables", "SoftResourceLimits", "KeepAlive"), dict),
    "ProgramArguments": list,
}


def test_the_launchd_file_has_only_documented_keys():
    manager = Launchd(8000)
    job = plistlib.loads(manager.definition(["/python", AWKWARD], {"A": AWKWARD}).encode())
    assert {key: type(value) for key, value in job.items()}.items() <= LAUNCHD_KEYS.items()
    assert manager.file == Path.home() / "Library/LaunchAgents" / f"{job['Label']}.plist"
    assert job["ProgramArguments"] == ["/python", AWKWARD]
    assert job["EnvironmentVariables"] == {"A": AWKWARD}
    assert job["RunAtLoad"] and job["KeepAlive"] == {"SuccessfulExit": False}
    assert job["ProcessType"] == "Interactive" and job["ExitTimeOut"] > DRAIN_SECONDS


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_reads_the_unit_as_it_was_meant(tmp_path):
    unit = tmp_path / "mtplx-8000.service"
    unit.write_text(Systemd(8000).definition([AWKWARD], {"A": AWKWARD}))

    def verify(level):
        command = ["systemd-analyze", "verify", "--user", "--man=no", unit]
        variables = {**os.environ, "SYSTEMD_LOG_LEVEL": level, "XDG_RUNTIME_DIR": str(tmp_path)}
        return subprocess.run(command, env=variables, capture_output=True, text=True, check=True)

    assert "mtplx" not in verify("info").stderr
    parsed = verify("debug").stdout
    assert f"Environment: A={AWKWARD}\n" in parsed and "-> ExecStartPre" not in parsed
    assert "TimeoutStopSec: 1min 15s" in parsed and "Restart: on-failure" in parsed


class Manager:
    """Answers for launchctl and systemctl, and runs a job in an environment of its own."""

    def __init__(self, kind):
        self.kind, self.job, self.refusal = kind, None, None

    def __call__(self, *command):
        verb = next(word for word in command[1:] if not word.startswith("-"))
        if self.refusal or (verb == "print" and not self.job):
            return subprocess.CompletedProcess(command, 1, self.refusal)
        if verb in ("bootout", "stop") and self.job:
            self.job.terminate()
            self.job.wait()
            self.job = None
        elif verb in ("bootstrap", "restart"):
            self.log_in()
        return subprocess.CompletedProcess(command, 0, "")

    def files(self):
        return [*Path.home().rglob("*.plist"), *Path.home().rglob("*.service")]

    def log_in(self):
        (file,) = self.files()
        if self.kind is Launchd:
            job = plistlib.loads(file.read_bytes())
            command, variables = job["ProgramArguments"], job["EnvironmentVariables"]
        else:
            unit = dict(line.partition("=")[::2] for line in file.read_text().splitlines())
            words = shlex.split(unit["ExecStart"].removeprefix(":"))
            command = [word.encode().decode("unicode_escape") for word in words]
            variables = dict([shlex.split(unit["Environment"])[0].split("=", 1)])
        self.job = subprocess.Popen(command, cwd="/", env={**variables, "MTPLX_MODEL": "other"})


@pytest.fixture(params=[Launchd, Systemd])
def manager(request, stand_in, monkeypatch):
    manager = Manager(request.param)
    monkeypatch.setattr(login, "service_manager", request.param)
    monkeypatch.setattr(service_managers, "_attempt", manager)
    return manager


def test_a_server_at_login(manager, cli, start, given_to_stand_in, port, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in {"HF_HOME": AWKWARD, "MTPLX_STATE": "state", "OTHER_TOKEN": "sk-b"}.items():
        monkeypatch.setenv(name, value)
    assert start("--at-login", "--port", port, "--api-key", "sk-a")["mode"] == "login"
    given = given_to_stand_in()
    assert Path(given["folder"]).samefile(tmp_path)
    assert (given["variables"]["HF_HOME"], given["variables"]["MTPLX_API_KEY"]) == (AWKWARD, "sk-a")
    assert not {"MTPLX_MODEL", "OTHER_TOKEN"} & given["variables"].keys()
    assert "sk-" not in manager.files()[0].read_text()
    assert (tmp_path / f"state/login/{port}.json").stat().st_mode & 0o777 == 0o600

    assert "still starts at login" in cli("stop").stdout
    assert (manager.job, running_servers()) == (None, [])

    manager.log_in()
    os.kill(eventually(running_servers)[0].pid, signal.SIGTERM)
    assert manager.job.wait() == 0  # so the manager would leave it stopped

    manager.log_in()
    os.kill(eventually(running_servers)[0].pid, signal.SIGKILL)
    assert manager.job.wait() == 1  # so the manager would start it again
    done = json.loads(cli("stop", "--disable", "--json").stdout)
    assert done == {"stopped": [], "disabled": [port]}
    assert (manager.job, manager.files(), login.login_ports()) == (None, [], [])


def test_a_failed_start_changes_nothing_at_login(manager, cli, start, given_to_stand_in, port):
    options = "--at-login", "--port", port, "--model"
    manager.refusal = "Failed to connect to bus"
    assert "to bus. Run this in your own login" in cli("start", *options, "a", code=1).stderr
    assert (manager.files(), login.login_ports()) == ([], [])

    manager.refusal = None
    start(*options, "good")
    cli("stop")
    assert "No such model" in cli("start", *options, "exit", code=1).stderr
    assert manager.job is None
    manager.log_in()
    eventually(running_servers)
    eventually(lambda: "--model=good" in given_to_stand_in()["arguments"])
