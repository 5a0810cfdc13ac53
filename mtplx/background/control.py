"""Start a server in the background and wait until it is ready, or stop one."""

import contextlib
import json
import logging
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from mtplx.background.listener import bind
from mtplx.background.logs import LogReader
from mtplx.background.registry import RunningServer, check_port, running_servers
from mtplx.background.spec import ServerSpec, supervisor_command, write_spec
from mtplx.background.storage import private_folder
from mtplx.background.supervisor import BEGINNING, ENDING
from mtplx.files import locked
from mtplx.types import MtplxError, OptionError

log = logging.getLogger(__name__)

DRAIN_SECONDS = 60  # how long a stopping server lets its replies go on
STOP_SECONDS = DRAIN_SECONDS + 15  # after which it is killed
FIRST_LINE_SECONDS = 60  # for the supervisor to begin its log
POLL_SECONDS = 0.05

Report = Callable[[str], None]


def start_server(spec: ServerSpec, report: Report = log.info) -> RunningServer:
    """Start a server, and pass the lines of its log to `report` until it is ready.

    If it fails, or the wait is interrupted, nothing is left running.
    """
    spec = replace(spec, port=_free_port(spec))
    with _only_start_on(spec.port), contextlib.closing(LogReader(spec.port)) as reader:
        check_port(running_servers(include_starting=True), spec.port)
        with _detached(spec):
            return _wait_until_ready(spec, reader, report)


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


def _wait_until_ready(spec: ServerSpec, reader: LogReader, report: Report) -> RunningServer:
    deadline, has_begun, cause = time.monotonic() + FIRST_LINE_SECONDS, False, None
    while has_begun or time.monotonic() < deadline:
        ready = [server for server in running_servers() if server.port == spec.port]
        for message in map(_message_of, reader.new_lines()):
            if not has_begun:  # an earlier server's last line may come first
                has_begun = message.startswith(BEGINNING)
            elif ending := ENDING.match(message):
                raise MtplxError(
                    cause or f"{ending[0]} while starting. See `mtplx logs --port {spec.port}`."
                )
            elif message.startswith("Error: "):
                cause = message.removeprefix("Error: ")
            else:
                report(message)
        if ready:
            return ready[0]
        time.sleep(POLL_SECONDS)
    raise MtplxError(f"The server's process did not begin within {FIRST_LINE_SECONDS} seconds.")


def _message_of(line: str) -> str:
    """The text of a line of the log, which with --log-json is an object."""
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return str(json.loads(line)["message"])
    return line


def stop_server(server: RunningServer, force: bool = False) -> None:
    """End a server once its replies have finished, or at once with `force`."""
    if not force:
        _send(server, signal.SIGTERM)
        if _has_ended_within(server, STOP_SECONDS):
            return
        log.warning("The server has not stopped after %d seconds, so it is killed.", STOP_SECONDS)
    _send(server, signal.SIGKILL)
    if not _has_ended_within(server, STOP_SECONDS):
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
