"""Standard input that is piped or redirected to `mtplx run` beside a prompt.

A script may leave standard input open and never write to it, and nothing tells that apart from a
slow producer. So the wait for the first byte has a limit. Once text has begun, all of it is read.
"""

import fcntl
import io
import logging
import os
import select
import stat
import sys
import time

from mtplx.files import MAX_TEXT_BYTES, read_stream
from mtplx.types import ConfigError

log = logging.getLogger(__name__)

NAME = "Standard input"
WAIT_SECONDS = 5.0  # for the first byte; loading the model counts towards it
NOTICE_SECONDS = 1.0  # a longer wait is announced
CHUNK_BYTES = 2**16


def read_all() -> str:
    """Standard input to its end, however long that takes."""
    return read_stream(sys.stdin.buffer, NAME) if sys.stdin else ""


def join(piped: str, prompt: str, raw: bool) -> str:
    """The piped text, then the prompt. Nothing is put between the parts of a raw prompt."""
    if raw:
        return piped + prompt
    if not piped.strip():
        return prompt
    # The first line keeps its indentation, which may be part of code or a table.
    parts = piped.lstrip("\n").rstrip(), prompt
    return "\n\n".join(part for part in parts if part.strip())


class PipedInput:
    """Standard input, where the user has said neither --stdin nor --no-stdin."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._descriptor = _descriptor()

    def is_silent(self) -> bool:
        """Whether it is a pipe that is open, and on which nothing has come yet."""
        return self._is_pipe() and not self._wait(0)

    def read(self) -> str:
        try:
            text = self._read_pipe() if self._is_pipe() else self._read_file()
        except ConfigError as error:
            raise ConfigError(f"{error} --no-stdin leaves it unread.") from error
        if text.strip():
            lines = len(text.rstrip("\n").split("\n"))
            amount = "1 line" if lines == 1 else f"{lines:,} lines"
            log.info("Added %s of standard input to the prompt. --no-stdin leaves it out.", amount)
        return text

    def has_text(self) -> bool:
        """Whether a pipe has anything to read now. That byte is used up."""
        if self._descriptor is None or not self._is_pipe():
            return False
        return self._wait(0) and bool(os.read(self._descriptor, 1))

    def _is_pipe(self) -> bool:
        if self._descriptor is None:
            return False
        mode = os.fstat(self._descriptor).st_mode
        return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)

    def _wait(self, seconds: float | None) -> bool:
        """Whether text, or the end of the input, comes within this time."""
        return bool(select.select([sys.stdin], [], [], seconds)[0])

    def _read_file(self) -> str:
        if self._descriptor is None:
            return read_all()
        status = os.fstat(self._descriptor)
        if not stat.S_ISREG(status.st_mode):  # a terminal, or a device such as /dev/null
            return ""
        if fcntl.fcntl(self._descriptor, fcntl.F_GETFL) & os.O_WRONLY:
            return ""
        position = os.lseek(self._descriptor, 0, os.SEEK_CUR)
        if position == 0:
            return read_all()
        if position < status.st_size:  # as in `while read line; do ...; done < file`
            log.info(
                "Standard input is a file that is partly read, so it is left. --stdin adds it."
            )
        return ""

    def _read_pipe(self) -> str:
        assert self._descriptor is not None
        if not self._wait_for_first_byte():
            log.warning(
                "Nothing came on standard input in %g s, so the prompt goes without it. "
                "--stdin waits as long as it takes, and --no-stdin does not wait.",
                WAIT_SECONDS,
            )
            return ""
        data, has_announced = io.BytesIO(), False
        while data.tell() <= MAX_TEXT_BYTES:
            if not self._wait(None if has_announced else NOTICE_SECONDS):
                log.info("Waiting for the end of standard input. --no-stdin leaves it out.")
                has_announced = True
            elif not data.write(os.read(self._descriptor, CHUNK_BYTES)):
                break
        # A producer may have failed. Programs often close a pipe unused, so logs do not say it.
        if not data.tell() and sys.stderr.isatty():
            log.info("Standard input is empty, so the prompt goes alone.")
        data.seek(0)
        return read_stream(data, NAME)

    def _wait_for_first_byte(self) -> bool:
        if self._wait(self._left_of(NOTICE_SECONDS)):
            return True
        if self._left_of(WAIT_SECONDS):
            log.info("Waiting up to %g s for standard input.", WAIT_SECONDS)
        return self._wait(self._left_of(WAIT_SECONDS))

    def _left_of(self, seconds: float) -> float:
        return max(0.0, self._started + seconds - time.monotonic())


def _descriptor() -> int | None:
    """None if standard input is closed, or is a stream in memory."""
    try:
        return sys.stdin.fileno() if sys.stdin else None
    except io.UnsupportedOperation:
        return None
