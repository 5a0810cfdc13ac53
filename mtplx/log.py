"""The log on standard error. A server's log can be JSON, and clients' text in it stays text."""

import contextlib
import io
import json
import logging
import os
import re
import sys
import threading
import time
from datetime import datetime
from typing import Any, TextIO

import click

MAX_LINE_LENGTH = 2000  # characters
MAX_TRACEBACK_LINES = 200
PROGRESS_SECONDS = 5  # between two lines about one progress bar
CURSOR_UP = "\x1b[A"  # how a progress bar moves to its row
MODE_VARIABLE = "MTPLX_SERVER_MODE"  # set for a background server, whose log goes to a file
# Pass this as `extra` with the statistics line, which is written exactly as it is.
STATISTICS = {"is_statistics": True}
# `mtplx report` takes a line for statistics only if it has one of these.
STATISTICS_WORDS = re.compile(
    r"tokens/forward|(?:MTP|draft) +acceptance|\| +first +token|(?<!prompt )eval +time *=",
    re.IGNORECASE,
)
_START_OF_STATISTICS = re.compile(f"(?={STATISTICS_WORDS.pattern}).", re.IGNORECASE)


def inert(text: str) -> str:
    """`text` as one short line that neither a terminal nor `mtplx report` acts on."""
    start = text[: MAX_LINE_LENGTH + 1]
    line = "".join(each if each.isprintable() else repr(each)[1:-1] for each in start)
    line = _START_OF_STATISTICS.sub(lambda found: f"\\x{ord(found[0]):02x}", line)
    line = line.replace('"message"', "'message'")  # or `report` would decode JSON in the line
    return line if len(line) <= MAX_LINE_LENGTH else line[:MAX_LINE_LENGTH] + "..."


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="milliseconds")


class TextFormatter(logging.Formatter):
    """One line for a record. The lines of a traceback follow it, indented."""

    def format(self, record: logging.LogRecord) -> str:
        return "\n    ".join([self.message_of(record), *self.traceback_of(record)])

    def message_of(self, record: logging.LogRecord) -> str:
        message = record.getMessage().strip()
        return message if getattr(record, "is_statistics", False) else inert(message)

    def traceback_of(self, record: logging.LogRecord) -> list[str]:
        if not record.exc_info:
            return []
        lines, half = self.formatException(record.exc_info).split("\n"), MAX_TRACEBACK_LINES // 2
        if len(lines) > MAX_TRACEBACK_LINES:
            lines[half:-half] = ["..."]
        return list(map(inert, lines))


class JsonFormatter(TextFormatter):
    """One JSON object for a record, with any `fields` that it was given as `extra`."""

    def format(self, record: logging.LogRecord) -> str:
        entry: dict[str, Any] = {
            "time": timestamp(record.created),
            "level": record.levelname.lower(),
            "message": self.message_of(record),
        }
        for name, value in getattr(record, "fields", {}).items():
            entry[name] = inert(value) if isinstance(value, str) else value
        if lines := self.traceback_of(record):
            entry["traceback"] = "\n".join(lines)
        return json.dumps(entry, ensure_ascii=False)


class StandardError(logging.Handler):
    def __init__(self, stream: TextIO | None = None) -> None:
        """Without `stream`, it writes to whatever standard error is at the time."""
        super().__init__()
        self._stream = stream

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # a full disk must not fail the request that logs
            click.echo(self.format(record), self._stream, err=True)


class _OncePerRequest(logging.Filter):
    """One request can cause the same warning thousands of times, such as one for each image."""

    LOGGERS = ("mtplx.chat.", "mtplx.replies.", "mtplx.engine.grammar.")

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[str] = set()  # since the last request's line

    def filter(self, record: logging.LogRecord) -> bool:
        if record.name == "mtplx.server.request_log":
            self._seen.clear()
        elif record.name.startswith(self.LOGGERS):
            if (message := record.getMessage()) in self._seen:
                return False
            self._seen.add(message)
        return True


class _LinesToLog(io.TextIOBase):
    """Stands in for standard error, so that what libraries and Python print there is logged too."""

    def __init__(self) -> None:
        self._thread = threading.local()
        self._bars: dict[str, float] = {}  # when each was first drawn or last logged, by its label

    def write(self, text: str) -> int:
        if text.startswith("\r"):
            self._log_progress(text.strip())
            return len(text)
        pending = getattr(self._thread, "rest", "") + text.replace(CURSOR_UP, "")
        *lines, self._thread.rest = pending.split("\n")
        for line in filter(str.strip, lines):
            logging.getLogger(__name__).warning("%s", line)
        return len(text)

    def _log_progress(self, bar: str) -> None:
        """A progress bar is redrawn many times a second, and never ends its line."""
        label, now = bar.partition(":")[0], time.monotonic()
        if bar and now - self._bars.setdefault(label, now) >= PROGRESS_SECONDS:
            self._bars[label] = now
            logging.getLogger(__name__).info("%s", bar)


def log_for_command() -> None:
    logger = logging.getLogger("mtplx")
    logger.handlers = [StandardError()]
    logger.setLevel(logging.INFO)


def log_for_server(as_json: bool) -> None:
    """Give the log the server's format, for the rest of the process."""
    takes_stderr = as_json or MODE_VARIABLE in os.environ
    handler = StandardError(sys.stderr if takes_stderr else None)
    handler.setFormatter(JsonFormatter() if as_json else TextFormatter())
    handler.addFilter(_OncePerRequest())
    for name in ("mtplx", "uvicorn", "asyncio"):
        logging.getLogger(name).handlers = [handler]
    if takes_stderr and isinstance(sys.stderr, io.TextIOWrapper):
        sys.stderr.reconfigure(encoding="utf-8")
        sys.stderr = _LinesToLog()
