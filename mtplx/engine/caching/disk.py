"""Named sets of arrays in files that only their owner can read.

A file is a line of JSON, the arrays' bytes, and a CRC-32 of all that.
"""

import contextlib
import hashlib
import json
import logging
import os
import tempfile
import time
import zlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mtplx.kernels.interface import Arrays

log = logging.getLogger(__name__)

DISK_FORMAT = 2
MAX_HEADER_BYTES = 2**24
ABANDONED_SECONDS = 3600  # a partial file this old has no writer
_DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError)


class DiskStore:
    def __init__(self, folder: Path, maker: str, capacity: int) -> None:
        """`maker` says all that the arrays depend on. Every maker's files share the capacity."""
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)
        self._folder, self._capacity = folder, capacity
        self._maker = hashlib.sha256(f"{DISK_FORMAT} {maker}".encode()).hexdigest()[:16]
        self._writer = ThreadPoolExecutor(1, "disk")
        self._writing: dict[str, Future[None]] = {}
        self._warned = False
        self.used = 0
        self._make_room(0)

    def _path(self, name: str) -> Path:
        return self._folder / f"{self._maker}-{name}"

    def has(self, name: str) -> bool:
        self._writing = {n: write for n, write in self._writing.items() if not write.done()}
        return name in self._writing or self._path(name).exists()

    def wait(self, name: str) -> None:
        if write := self._writing.pop(name, None):
            write.result()

    def touch(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._path(name), ns=(time.time_ns(),) * 2)

    def delete(self, name: str) -> None:
        self.wait(name)
        with contextlib.suppress(OSError):
            self._path(name).unlink()

    def close(self) -> None:
        self._writer.shutdown()

    def write(self, name: str, notes: dict[str, Any], arrays: Arrays) -> None:
        """Returns at once. The writing thread sees only bytes, since one thread owns MLX."""
        raw = [mx.contiguous(array).flatten().view(mx.uint8) for array in arrays.values()]
        mx.eval(raw)
        layout = [[key, str(a.dtype).rpartition(".")[2], a.shape] for key, a in arrays.items()]
        header = {"maker": self._maker, "name": name, "notes": notes, "arrays": layout}
        parts = [json.dumps(header).encode() + b"\n", *(np.asarray(part).data for part in raw)]
        self._writing[name] = self._writer.submit(self._write, name, parts)

    def _write(self, name: str, parts: list[Any]) -> None:
        size, checksum = sum(map(len, parts)) + 4, 0
        if size > self._capacity:
            return
        try:
            self._make_room(size)
            with tempfile.NamedTemporaryFile(dir=self._folder, prefix=".") as file:  # mode 0600
                for part in parts:
                    checksum = zlib.crc32(part, checksum)
                    file.write(part)
                file.write(checksum.to_bytes(4))
                file.flush()
                with contextlib.suppress(FileExistsError):  # another server was first
                    os.link(file.name, self._path(name))
            self.used += size
        except OSError as error:
            if not self._warned:
                log.warning("A cached prompt could not be written to disk: %s", error)
            self._warned = True

    def _make_room(self, size: int) -> None:
        files = []
        for path in self._folder.iterdir():
            with contextlib.suppress(OSError):
                status = path.stat()
                if not path.name.startswith("."):
                    files.append((status.st_mtime_ns, status.st_size, path))
                elif time.time() - status.st_mtime > ABANDONED_SECONDS:
                    path.unlink()
        used = sum(length for _, length, _ in files)
        for _, length, path in sorted(files):
            if used + size <= self._capacity:
                break
            path.unlink(missing_ok=True)
            used -= length
        self.used = used

    @contextlib.contextmanager
    def _opened(self, name: str) -> Iterator[tuple[Any, bytes, Any]]:
        with self._path(name).open("rb") as file:
            line = file.readline(MAX_HEADER_BYTES)
            header = json.loads(line)
            if (header["maker"], header["name"]) != (self._maker, name):
                raise ValueError("it was made for something else")
            yield file, line, header

    def _drop(self, name: str, error: Exception) -> None:
        if not isinstance(error, FileNotFoundError):
            log.warning("Dropped a damaged or foreign entry of the disk cache (%s)", error)
        self.delete(name)

    def notes(self, suffix: str) -> dict[str, Any]:
        """What was noted with each of our files. It is unchecked until the file is read."""
        found = {}
        for path in self._folder.glob(f"{self._maker}-*{suffix}"):
            name = path.name.partition("-")[2]
            try:
                with self._opened(name) as (_, _, header):
                    found[name] = header["notes"]
            except _DAMAGE as error:
                self._drop(name, error)
        return found

    def read(self, name: str) -> Arrays | None:
        self.wait(name)
        try:
            with self._opened(name) as (file, line, header):
                body = np.fromfile(file, np.uint8)
            if zlib.crc32(body[:-4].data, zlib.crc32(line)).to_bytes(4) != body[-4:].tobytes():
                raise ValueError("its checksum is wrong")
        except _DAMAGE as error:
            self._drop(name, error)
            return None
        arrays, start = {}, 0
        for key, kind, shape in header["arrays"]:
            dtype = getattr(mx, kind)
            stop = start + int(np.prod(shape)) * dtype.size
            arrays[key], start = mx.array(body[start:stop]).view(dtype).reshape(shape), stop
        mx.eval(arrays)
        return arrays
