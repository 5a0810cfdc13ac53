"""The rotating log of the background server on each port."""

import contextlib
import json
import os
from collections import deque
from pathlib import Path
from typing import Any, BinaryIO

from mtplx.background.storage import ports_in, private_folder, private_opener
from mtplx.files import locked

MAX_FILE_BYTES = 10 * 10**6
OLD_FILES = 2


def log_file(port: int) -> Path:
    return private_folder("logs") / f"{port}.log"


def ports_with_logs() -> list[int]:
    """The port whose log was written last comes first."""
    return ports_in("logs", ".log")


def entry_of(line: str) -> dict[str, Any]:
    """A line of the log as an object with a `message`. With --log-json, most lines are such."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(entry := json.loads(line), dict) and isinstance(entry.get("message"), str):
            return entry
    return {"message": line}


def _files(path: Path) -> list[Path]:
    """The current file and the older ones, newest first."""
    return [path, *(path.with_name(f"{path.name}.{age}") for age in range(1, OLD_FILES + 1))]


def append(port: int, data: bytes) -> None:
    """Add to the log. A supervisor that is ending and one that is starting may both call this."""
    path = log_file(port)
    with locked(path):
        if path.exists() and path.stat().st_size + len(data) > MAX_FILE_BYTES:
            files = _files(path)
            for age in reversed(range(OLD_FILES)):
                with contextlib.suppress(FileNotFoundError):
                    files[age].replace(files[age + 1])
        with open(path, "ab", opener=private_opener) as file:
            file.write(data)


class LogReader:
    """Reads the last lines of a log, and then those that are added, across rotations."""

    def __init__(self, port: int, last_lines: int | None = 0) -> None:
        """With None for `last_lines`, it starts at the oldest line that is kept."""
        self._path = log_file(port)
        self._earlier: deque[bytes] = deque(maxlen=last_lines)
        with locked(self._path):
            self._file = self._open()
            for old in reversed(_files(self._path)[1:]):
                if last_lines != 0 and old.exists():
                    self._earlier.extend(old.read_bytes().splitlines())
            self._earlier.extend(self._file.read().splitlines())

    def _open(self) -> BinaryIO:
        if not self._path.exists():
            self._path.touch(0o600)
        return self._path.open("rb")

    def new_lines(self) -> list[str]:
        with locked(self._path):
            data = self._file.read()
            if newer := self._newer_files():
                self._file.close()
                data += b"".join(path.read_bytes() for path in reversed(newer[1:]) if path.exists())
                self._file = self._open()
                data += self._file.read()
        lines = [*self._earlier, *data.splitlines()]
        self._earlier.clear()
        return [line.decode(errors="replace") for line in lines]

    def _newer_files(self) -> list[Path]:
        """The files that were begun after the open one, newest first."""
        status = os.fstat(self._file.fileno())
        files = _files(self._path)
        for age, path in enumerate(files):
            if path.exists() and os.path.samestat(path.stat(), status):
                return files[:age]
        return files

    def close(self) -> None:
        self._file.close()
