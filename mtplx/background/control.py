"""Start a server in the background and wait until it is ready, or stop one."""

import contextlib
import logging
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from mtplx.background import login
from mtplx.background.listener import bind
from mtplx.background.logs import LogReader, entry_of
from mtplx.background.registry import RunningServer, check_port, running_servers
from mtplx.background.spec import (
    DRAIN_SECONDS,
    STOP_SECONDS,
    ServerSpec,
    supervisor_command,
    write_spec,
)
from mtplx.background.storage import private_folder
from mtplx.background.supervisor import BEGINNING, ENDING
from mtplx.files import locked
from mtplx.types import MtplxError, OptionError

log = logging.getLogger(__name__)

APPEAR_SECONDS = 120  # for a new server to write its record
LAST_LINE_SECONDS = 3  # for the supervisor to log how a server ended
NOTICE_SECONDS = 3  # after which a slow stop is explained
KILL_SECONDS = 60
POLL_SECONDS = 0.05

Report = Callable[[str], None]


def start_server(spec: ServerSpec, report: Report = log.info) -> RunningServer:
    """Start a server, and pass the lines of its log to `report` until it is ready.

    If it fails, or the wait is interrupted, nothing is left running.
    """
    spec = replace(spec, port=_free_port(spec))
    with _only_start_on(spec.port), contextlib.closing(LogReader(spec.port)) as reader:
        check_port(running_servers(include_starting=True), spec.port)
        report(f"Starting a server on port {spec.port}, and waiting for its model to load.")
        with login.installed(spec) if spec.at_login else _detached(spec):
            return _wait_until_ready(spec.port, reader, report)


def _free_port(spec: ServerSpec) -> int:
    check_port(running_servers(include_starting=True), spec.port)
    with bind(spec.host, spec.port) as listener:
        return int(listener.getsockname()[1])


@contextlib.contextmanager
def _only_start_on(port: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(locked(private_folder("starting") / str(port), wait=False))
        except BlockingIOError:
            raise OptionError(
                f"Port {port} is in use by a server that another command is starting. "
                "Wait for that, or change --port."
            ) from None
        yield


@contextlib.contextmanager
def _detached(spec: ServerSpec) -> Iterator[None]:
    """Run the supervisor in a session of its own, and end it if the block fails."""
    spec_file = private_folder("starting") / f"{spec.port}.json"
    write_spec(spec_file, spec)
    supervisor = subprocess.Popen(
        supervisor_command(spec_file),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        yield
    except BaseException:
        supervisor.terminate()
        supervisor.wait()
        raise
    finally:
        spec_file.unlink()


def _wait_until_ready(port: int, reader: LogReader, report: Report) -> RunningServer:
    """A server may take any time to download and load, as long as its process lives."""
    startup, deadline = _StartupLog(port, reader, report), time.monotonic() + APPEAR_SECONDS
    while True:
        server = _background_server_on(port)
        startup.read()
        if server and server.is_ready:
            return server
        if server:
            deadline = time.monotonic() + LAST_LINE_SECONDS
        elif time.monotonic() > deadline:
            raise startup.failure("The server's process ended")
        time.sleep(POLL_SECONDS)


def _background_server_on(port: int) -> RunningServer | None:
    for server in running_servers(include_starting=True):
        if server.port == port and server.mode != "foreground":
            return server
    return None


class _StartupLog:
    """Reports a starting server's log, and finds there why it failed."""

    def __init__(self, port: int, reader: LogReader, report: Report) -> None:
        self._port, self._reader, self._report = port, reader, report
        self._has_begun = False  # an earlier server's last line may come first
        self._cause = ""

    def read(self) -> None:
        for line in self._reader.new_lines():
            message = entry_of(line)["message"]
            if not self._has_begun:
                self._has_begun = message.startswith(BEGINNING)
            elif ending := ENDING.match(message):
                raise self.failure(ending[0])
            elif message.startswith("Error: "):
                self._cause = message.removeprefix("Error: ")
            else:
                self._report(message)

    def failure(self, ending: str) -> MtplxError:
        unexplained = f"{ending} before it was ready. See `mtplx logs --port {self._port}`."
        return MtplxError(self._cause or unexplained)


def stop_server(server: RunningServer, force: bool = False) -> None:
    """End a server once its replies have finished, or at once with `force`.

    For one that starts at login, call `login.stop_service` next.
    """
    _end(server, force)
    server.record.unlink(missing_ok=True)  # it holds the API key


def _end(server: RunningServer, force: bool) -> None:
    if not force:
        _send(server, signal.SIGTERM)
        _send(server, signal.SIGCONT)  # in case Ctrl-Z has suspended it
        if _has_ended_within(server, NOTICE_SECONDS):
            return
        log.info("Waiting up to %d seconds for its replies to finish.", DRAIN_SECONDS)
        if _has_ended_within(server, STOP_SECONDS - NOTICE_SECONDS):
            return
        log.warning("The server has not stopped in time, so it is killed.")
    _send(server, signal.SIGKILL)
    if not _has_ended_within(server, KILL_SECONDS):
        raise MtplxError(f"The server (pid {server.pid}) was killed, but has not ended yet.")


def _send(server: RunningServer, number: signal.Signals) -> None:
    if server.is_alive():
        with contextlib.suppress(ProcessLookupError):
            os.kill(server.pid, number)


def _has_ended_within(server: RunningServer, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while server.is_alive():
        if time.monotonic() > deadline:
            return False
        time.sleep(POLL_SECONDS)
    return True
