"""The prefix cache's disk tier: named sets of arrays, in files that only their owner can read.

A file is a line of JSON, the arrays' bytes, and a CRC-32 of both. The JSON's keys are `maker`
(the namespace's hash), `name`, `notes` (the caller's metadata) and `arrays` (types and shapes).
"""

import contextlib
import json
import logging
import zlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import mlx.core as mx
import numpy as np

from mtplx.cache_store import CacheStore, cache_key
from mtplx.kernels.interface import Arrays

log = logging.getLogger(__name__)

DISK_FORMAT = 2
MAX_HEADER_BYTES = 2**24
CHECKSUM_BYTES = 4
# What reading a damaged file can raise.
_READ_ERRORS = (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError)


class DiskStore:
    """Writes entries on a background thread, and checks each one when it is read."""

    def __init__(self, folder: Path, maker: str, capacity: int) -> None:
        """`maker` describes everything that the arrays depend on, such as the model's weights.

        A store sees only the entries of its own maker, but all makers share the `capacity` bytes.
        """
        self._store = CacheStore(folder, capacity, private=True, sync=False)
        self._namespace = cache_key(f"{DISK_FORMAT} {maker}")
        self._writer = ThreadPoolExecutor(1, "disk")
        self._pending_writes: dict[str, Future[None]] = {}
        self._warned = False
        self.used = self._store.make_room(0)  # in bytes

    def _file_name(self, name: str) -> str:
        return f"{self._namespace}-{name}"

    def _path(self, name: str) -> Path:
        return self._store.path(self._file_name(name))

    def has(self, name: str) -> bool:
        """Whether the entry is on disk or is being written."""
        self._pending_writes = {
            pending: write for pending, write in self._pending_writes.items() if not write.done()
        }
        return name in self._pending_writes or self._path(name).exists()

    def wait(self, name: str) -> None:
        """Wait for the entry's write to finish, if one is pending."""
        if write := self._pending_writes.pop(name, None):
            write.result()

    def touch(self, name: str) -> None:
        """Record that the entry was used, so that it is evicted last."""
        self._store.touch(self._file_name(name))

    def delete(self, name: str) -> None:
        self.wait(name)
        self._store.delete(self._file_name(name))

    def close(self) -> None:
        """Finish the pending writes, and stop the background thread."""
        self._writer.shutdown()

    def write(self, name: str, notes: dict[str, Any], arrays: Arrays) -> None:
        """Start to write an entry in the background. `notes` is any JSON metadata."""
        # The background thread gets only bytes, since MLX is used from one thread.
        raw = [mx.contiguous(array).flatten().view(mx.uint8) for array in arrays.values()]
        mx.eval(raw)
        layout = [
            [key, str(array.dtype).removeprefix("mlx.core."), array.shape]
            for key, array in arrays.items()
        ]
        header = {"maker": self._namespace, "name": name, "notes": notes, "arrays": layout}
        parts = [json.dumps(header).encode() + b"\n", *(np.asarray(part).data for part in raw)]
        self._pending_writes[name] = self._writer.submit(self._write_file, name, parts)

    def _write_file(self, name: str, parts: list[Any]) -> None:
        size = sum(map(len, parts)) + CHECKSUM_BYTES
        if not self._store.fits(size):
            return
        try:
            if self._path(name).exists():  # another server wrote it first
                return
            self.used = self._store.make_room(size)
            with self._store.writing(self._file_name(name)) as path, path.open("wb") as file:
                checksum = 0
                for part in parts:
                    checksum = zlib.crc32(part, checksum)
                    file.write(part)
                file.write(checksum.to_bytes(CHECKSUM_BYTES))
            self.used += size
        except OSError as error:
            if not self._warned:
                log.warning("A cached prompt could not be written to disk: %s", error)
            self._warned = True

    @contextlib.contextmanager
    def _open(self, name: str) -> Iterator[tuple[BinaryIO, bytes, dict[str, Any]]]:
        """Yield the file at the start of its arrays, its header line, and the parsed header."""
        with self._path(name).open("rb") as file:
            line = file.readline(MAX_HEADER_BYTES)
            header = json.loads(line)
            if (header["maker"], header["name"]) != (self._namespace, name):
                raise ValueError("it was made for something else")
            yield file, line, header

    def _delete_unreadable(self, name: str, error: Exception) -> None:
        if not isinstance(error, FileNotFoundError):
            log.warning("Dropped a damaged or foreign entry of the disk cache (%s)", error)
        self.delete(name)

    def notes(self, suffix: str) -> dict[str, Any]:
        """The metadata of each entry whose name ends in `suffix`. Checksums are not checked."""
        found = {}
        for file_name in self._store.names(self._file_name(f"*{suffix}")):
            name = file_name.removeprefix(f"{self._namespace}-")
            try:
                with self._open(name) as (_, _, header):
                    found[name] = header["notes"]
            except _READ_ERRORS as error:
                self._delete_unreadable(name, error)
        return found

    def read(self, name: str) -> Arrays | None:
        """The entry's arrays, or None if it is missing or damaged. A damaged entry is deleted."""
        self.wait(name)
        try:
            with self._open(name) as (file, line, header):
                contents = np.fromfile(file, np.uint8)
            body, stored_checksum = contents[:-CHECKSUM_BYTES], contents[-CHECKSUM_BYTES:]
            checksum = zlib.crc32(body.data, zlib.crc32(line))
            if checksum.to_bytes(CHECKSUM_BYTES) != stored_checksum.tobytes():
                raise ValueError("its checksum is wrong")
        except _READ_ERRORS as error:
            self._delete_unreadable(name, error)
            return None
        arrays, start = {}, 0
        for key, dtype_name, shape in header["arrays"]:
            dtype = getattr(mx, dtype_name)
            stop = start + int(np.prod(shape)) * dtype.size
            arrays[key] = mx.array(body[start:stop]).view(dtype).reshape(shape)
            start = stop
        mx.eval(arrays)
        return arrays
