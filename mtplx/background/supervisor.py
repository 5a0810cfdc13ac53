"""The small process that runs a background server and keeps its log.

The server's output is a pipe to this process, so the log also gets what native code prints, and a
last line that says how the server ended.
"""

import contextlib
import io
import logging
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable

from mtplx.background import logs
from mtplx.background.spec import PYTHON_MODULE, ServerSpec, server_variables
from mtplx.log import MODE_VARIABLE, JsonFormatter, TextFormatter, timestamp

MAX_LINE_LENGTH = 2**16  # characters; a longer line is split
BEGINNING = "Starting the server at"
ENDING = re.compile(
    r"The server (exited with status \d+|was ended by signal .*\)|could not be run)"
)
OUTPUT_VARIABLES = {
    "PYTHONUNBUFFERED": "1",
    "PYTHONIOENCODING": "utf-8",
    "PYTHONFAULTHANDLER": "1",  # a crash in native code prints each thread's stack
    "TQDM_POSITION": "-1",  # the Hub's client then draws progress bars without a terminal
}


def supervise(spec: ServerSpec) -> int:
    """Run the server to its end. Returns 1 if it failed, so that a service manager restarts it."""
    for name in server_variables(os.environ):  # a service manager has variables of its own
        del os.environ[name]
    os.environ.update(spec.variables)
    _note(spec, f"{BEGINNING} {timestamp(time.time())}.")
    early_signals: list[int] = []  # ending now would leave the new server behind
    _on_stop_signal(lambda number, _: early_signals.append(number))
    try:
        server = _spawn(spec)
    except OSError as error:
        _note(spec, f"Error: {error.filename}: {error.strerror}. Run `mtplx start` again.")
        _note(spec, "The server could not be run.")
        return 1
    _on_stop_signal(lambda *_: server.terminate())
    if early_signals:
        server.terminate()
    _copy_output(server, spec)
    status = server.wait()
    how = f"exited with status {status}"
    if status < 0:
        how = f"was ended by signal {-status} ({signal.strsignal(-status)})"
    _note(spec, f"The server {how} at {timestamp(time.time())}.")
    return 0 if status in (0, -signal.SIGTERM) else 1


def _on_stop_signal(handler: Callable[[int, object], None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


def _copy_output(server: subprocess.Popen[bytes], spec: ServerSpec) -> None:
    assert server.stdout
    output = io.TextIOWrapper(server.stdout, "utf-8", "replace")
    while line := output.readline(MAX_LINE_LENGTH):
        if line.strip():
            _write(spec, line.rstrip("\n"))


def _spawn(spec: ServerSpec) -> subprocess.Popen[bytes]:
    command = [*PYTHON_MODULE, "mtplx", "serve", f"--host={spec.host}", f"--port={spec.port}"]
    mode = "login" if spec.at_login else "background"
    return subprocess.Popen(
        [*command, *spec.arguments],
        cwd=spec.folder,
        env={**os.environ, **OUTPUT_VARIABLES, MODE_VARIABLE: mode},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )


def _note(spec: ServerSpec, message: str) -> None:
    """Add a line of the supervisor's own, in the format of the server's."""
    formatter = JsonFormatter() if spec.log_json else TextFormatter()
    _write(spec, formatter.format(logging.makeLogRecord({"msg": message, "levelname": "INFO"})))


def _write(spec: ServerSpec, line: str) -> None:
    with contextlib.suppress(OSError):  # on a full disk, the pipe must still be emptied
        logs.append(spec.port, f"{line}\n".encode())
