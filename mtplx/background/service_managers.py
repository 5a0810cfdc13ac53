"""launchd and systemd, which start a server at login and again after it fails."""

import os
import plistlib
import re
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path

from mtplx.background.spec import STOP_SECONDS
from mtplx.types import MtplxError

RESTART_SECONDS = 10


class ServiceManager(ABC):
    """The service of one port."""

    file: Path  # where its definition goes

    @abstractmethod
    def definition(self, command: Sequence[str], variables: Mapping[str, str]) -> str:
        """The text of `file`."""

    @abstractmethod
    def enable_and_start(self) -> None: ...

    @abstractmethod
    def stop(self) -> None:
        """Stop it until the next login, and cancel any restart."""

    @abstractmethod
    def remove(self) -> None:
        """Delete the definition of a stopped service."""


class Launchd(ServiceManager):
    def __init__(self, port: int) -> None:
        self._label = f"local.mtplx.server-{port}"
        self._domain = f"gui/{os.getuid()}"
        self._target = f"{self._domain}/{self._label}"
        self.file = Path.home() / "Library/LaunchAgents" / f"{self._label}.plist"

    def definition(self, command: Sequence[str], variables: Mapping[str, str]) -> str:
        job = {
            "Label": self._label,
            "ProgramArguments": list(command),
            "EnvironmentVariables": dict(variables),
            "RunAtLoad": True,
            "KeepAlive": {"SuccessfulExit": False},
            "ThrottleInterval": RESTART_SECONDS,
            "ProcessType": "Interactive",  # by default, launchd throttles a job's CPU and I/O
            "ExitTimeOut": STOP_SECONDS,
        }
        try:
            return plistlib.dumps(job).decode()
        except ValueError as error:
            raise MtplxError(f"launchd cannot take one of these paths: {job}: {error}") from error

    def enable_and_start(self) -> None:
        self.stop()  # a job that is still loaded cannot be loaded again
        _run("launchctl", "enable", self._target)
        _run("launchctl", "bootstrap", self._domain, str(self.file))

    def stop(self) -> None:
        if not self._is_loaded():
            return
        # This may return, even with an error, while the job is still ending.
        answer = _attempt("launchctl", "bootout", self._target)
        deadline = time.monotonic() + STOP_SECONDS
        while self._is_loaded():
            if time.monotonic() > deadline:
                raise MtplxError(f"launchd has not unloaded {self._label}. {answer.stdout}".strip())
            time.sleep(0.1)

    def remove(self) -> None:
        self.file.unlink(missing_ok=True)

    def _is_loaded(self) -> bool:
        return _attempt("launchctl", "print", self._target).returncode == 0


class Systemd(ServiceManager):
    def __init__(self, port: int) -> None:
        self._port, self._unit = port, f"mtplx-{port}.service"
        config = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config").expanduser()
        self.file = config.absolute() / "systemd/user" / self._unit

    def definition(self, command: Sequence[str], variables: Mapping[str, str]) -> str:
        # systemd refuses a program whose path has a quote, but not such an argument. The colon
        # keeps it from expanding variables.
        words = ["/bin/sh", "-c", 'exec "$@"', "mtplx", *command]
        lines = [
            "[Unit]",
            f"Description=mtplx server on port {self._port}",
            "",
            "[Service]",
            f"ExecStart=:{words[0]} {' '.join(map(_quoted, words[1:]))}",
            *(f"Environment={_quoted(f'{name}={value}')}" for name, value in variables.items()),
            "Restart=on-failure",
            f"RestartSec={RESTART_SECONDS}",
            "KillMode=mixed",  # SIGTERM goes to the supervisor only, which passes it on
            f"TimeoutStopSec={STOP_SECONDS}",
            "",
            "[Install]",
            "WantedBy=default.target",
        ]
        return "\n".join(lines) + "\n"

    def enable_and_start(self) -> None:
        _run("systemctl", "--user", "daemon-reload")
        # By path, because the manager may have another XDG_CONFIG_HOME than this shell.
        _run("systemctl", "--user", "enable", str(self.file))
        _run("systemctl", "--user", "restart", self._unit)

    def stop(self) -> None:
        _run("systemctl", "--user", "stop", self._unit)

    def remove(self) -> None:
        _attempt("systemctl", "--user", "disable", self._unit)
        self.file.unlink(missing_ok=True)
        _attempt("systemctl", "--user", "daemon-reload")


def service_manager(port: int) -> ServiceManager:
    return Launchd(port) if sys.platform == "darwin" else Systemd(port)


def _quoted(text: str) -> str:
    """One word of a unit file, which systemd reads back as exactly `text`."""
    special = rb'[^ -~]|["\\]'
    escaped = re.sub(special, lambda found: b"\\x%02x" % found[0][0], os.fsencode(text))
    return '"' + escaped.decode().replace("%", "%%") + '"'


def _attempt(*command: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
    except FileNotFoundError:
        return subprocess.CompletedProcess(command, 127, f"{command[0]} is not installed")


def _run(*command: str) -> None:
    if (answer := _attempt(*command)).returncode:
        raise MtplxError(f"`{' '.join(command)}` failed: {answer.stdout.strip().rstrip('.')}.")
