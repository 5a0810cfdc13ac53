"""The prefix cache's disk tier: named sets of arrays, in files that only their owner can read.

A file is a line of JSON, the arrays' bytes, and a CRC-32 of both. The JSON's keys are `maker`
(the namespace's hash), `name`, `notes` (the caller's metadata) and `arrays` (types and shapes).
"""

import contextlib
import json
import logging
import time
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
RETRY_SECONDS = 60  # how long writing pauses after a write has failed
# Listing the folder takes time for each file in it. So room is made for this share of the capacity
# at once, and the folder is listed again when that has been written.
ROOM_AHEAD = 1 / 32
# What reading a damaged file can raise.
_DAMAGE = (ValueError, KeyError, TypeError, AttributeError, RecursionError)

_failed_folders: set[Path] = set()  # each gets one warning, however often the model is loaded


class DiskStore:
    """Writes entries on a background thread, and checks each one when it is read.

    A folder that fails raises nothing. It gives one warning, and its entries count as missing.
    """

    def __init__(self, folder: Path, maker: str, capacity: int) -> None:
        """`maker` describes everything that the arrays depend on, such as the model's weights.

        A store sees only the entries of its own maker, but all makers share the `capacity` bytes.
        """
        self._store = CacheStore(folder, capacity, private=True, sync=False)
        self._namespace = cache_key(f"{DISK_FORMAT} {maker}")
        self._writer = ThreadPoolExecutor(1, "disk")
        self._pending_writes: dict[str, Future[None]] = {}
        self._unusable: set[str] = set()  # entries that failed, and whose files may still be there
        self._paused_until = 0.0  # nothing is written before this time
        self._room_ahead = int(capacity * ROOM_AHEAD)
        self._room = 0  # the bytes that may be written before the folder is listed again
        self.used = 0  # in bytes
        try:
            self.used = self._store.make_room(0)
        except OSError as error:
            self._warn(error)

    def _warn(self, cause: object) -> None:
        folder = self._store.folder
        if folder not in _failed_folders:
            _failed_folders.add(folder)
            log.warning(
                "Prompts cannot be cached on disk in %s (%s). They are still cached in memory.",
                folder,
                cause,
            )

    def _file_name(self, name: str) -> str:
        return f"{self._namespace}-{name}"

    def _path(self, name: str) -> Path:
        return self._store.path(self._file_name(name))

    def has(self, name: str) -> bool:
        """Whether the entry is on disk or is being written."""
        self._pending_writes = {
            pending: write for pending, write in self._pending_writes.items() if not write.done()
        }
        if name in self._pending_writes:
            return True
        try:
            return name not in self._unusable and self._path(name).exists()
        except OSError as error:
            self._warn(error)
            return False

    def wait(self, name: str) -> None:
        """Wait for the entry's write to finish, if one is pending."""
        if write := self._pending_writes.pop(name, None):
            write.result()

    def touch(self, name: str) -> None:
        """Record that the entry was used, so that it is evicted last."""
        self._store.touch(self._file_name(name))

    def delete(self, name: str) -> None:
        self.wait(name)
        freed = self._store.delete(self._file_name(name))
        self.used = max(0, self.used - freed)

    def discard(self, name: str, reason: object) -> None:
        """Delete an entry whose contents are wrong, and never offer it again."""
        log.warning("Dropped a damaged or foreign entry of the disk cache (%s)", reason)
        self._unusable.add(name)
        self.delete(name)

    def close(self) -> None:
        """Finish the pending writes, and stop the background thread."""
        self._writer.shutdown()
        self._paused_until = float("inf")

    def write(self, name: str, notes: dict[str, Any], arrays: Arrays) -> None:
        """Start to write an entry in the background. `notes` is any JSON metadata."""
        if time.monotonic() < self._paused_until:
            return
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
            if name not in self._unusable and self._path(name).exists():
                return  # another server wrote it first
            self._make_room(size)
            with self._store.writing(self._file_name(name)) as path, path.open("wb") as file:
                checksum = 0
                for part in parts:
                    checksum = zlib.crc32(part, checksum)
                    file.write(part)
                file.write(checksum.to_bytes(CHECKSUM_BYTES))
        except OSError as error:
            self._paused_until = time.monotonic() + RETRY_SECONDS
            self._warn(error)
        else:
            self.used += size
            self._unusable.discard(name)

    def _make_room(self, size: int) -> None:
        if not self._store.folder.exists():
            self._warn("the folder has gone")
            self._room = 0
        if size > self._room:
            self.used = self._store.make_room(size + self._room_ahead)
            self._room = size + self._room_ahead
        self._room -= size

    @contextlib.contextmanager
    def _open(self, name: str) -> Iterator[tuple[BinaryIO, bytes, dict[str, Any]]]:
        """Yield the file at the start of its arrays, its header line, and the parsed header."""
        with self._path(name).open("rb") as file:
            line = file.readline(MAX_HEADER_BYTES)
            header = json.loads(line)
            if (header["maker"], header["name"]) != (self._namespace, name):
                raise ValueError("it was made for something else")
            yield file, line, header

    @contextlib.contextmanager
    def _skipping_unreadable(self, name: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            pass  # it was evicted
        except OSError as error:
            self._unusable.add(name)
            self._warn(error)
        except _DAMAGE as error:
            self.discard(name, error)

    def notes(self, suffix: str) -> dict[str, Any]:
        """The metadata of each entry whose name ends in `suffix`. Checksums are not checked."""
        try:
            file_names = self._store.names(self._file_name(f"*{suffix}"))
        except OSError as error:
            self._warn(error)
            return {}
        found = {}
        for file_name in file_names:
            name = file_name.removeprefix(f"{self._namespace}-")
            with self._skipping_unreadable(name), self._open(name) as (_, _, header):
                found[name] = header["notes"]
        return found

    def read(self, name: str) -> Arrays | None:
        """The entry's arrays, or None if it is missing or damaged. A damaged entry is deleted."""
        self.wait(name)
        with self._skipping_unreadable(name), self._open(name) as (file, line, header):
            contents = np.fromfile(file, np.uint8)
            body, stored_checksum = contents[:-CHECKSUM_BYTES], contents[-CHECKSUM_BYTES:]
            checksum = zlib.crc32(body.data, zlib.crc32(line))
            if checksum.to_bytes(CHECKSUM_BYTES) != stored_checksum.tobytes():
                raise ValueError("its checksum is wrong")
            return _unpack(body, header["arrays"])
        return None


def _unpack(body: Any, layout: list[Any]) -> Arrays:
    arrays, start = {}, 0
    for key, dtype_name, shape in layout:
        dtype = getattr(mx, dtype_name)
        stop = start + int(np.prod(shape)) * dtype.size
        arrays[key] = mx.array(body[start:stop]).view(dtype).reshape(shape)
        start = stop
    mx.eval(arrays)
    return arrays
