"""What every disk cache needs: keys, atomic writes, and eviction of the least recently used files.

Each cache chooses its own file names and contents. Names that start with a dot are reserved for
lock files and unfinished writes.
"""

import contextlib
import hashlib
import os
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mtplx.files import locked, replacing

ABANDONED_SECONDS = 3600  # an unfinished write this old was left by a process that died


def cache_key(description: str, length: int = 16) -> str:
    """Hash a description of everything that a cached file depends on, for use in its name."""
    return hashlib.sha256(description.encode()).hexdigest()[:length]


def folder_size(folder: Path) -> int:
    """The bytes in a folder's files, at any depth. A link to a file counts as that file."""
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):  # a broken link, or a file that has just gone
                size += Path(parent, name).stat().st_size
    return size


def delete_path(path: Path) -> None:
    """Delete a file or a folder, if it is still there. A link is deleted and not followed."""
    with contextlib.suppress(FileNotFoundError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


@dataclass(frozen=True)
class CacheStore:
    """A folder of cached files, which several processes may use at once."""

    folder: Path
    capacity: int | None = None  # in bytes; with None, nothing is ever evicted
    private: bool = False  # whether only the owner may read the files
    sync: bool = True  # whether a write waits for the disk; a file with a checksum need not

    def path(self, name: str) -> Path:
        return self.folder / name

    def names(self, pattern: str) -> list[str]:
        """The names of the finished files that match a glob pattern."""
        found = (path.name for path in self.folder.glob(pattern))
        return sorted(name for name in found if not name.startswith("."))

    def create_folder(self) -> None:
        self.folder.mkdir(mode=0o700 if self.private else 0o777, parents=True, exist_ok=True)
        if self.private:
            self.folder.chmod(0o700)  # it may have existed already

    @contextlib.contextmanager
    def lock(self, name: str) -> Iterator[None]:
        """Wait until no other process holds the lock on this name, and hold it."""
        self.create_folder()
        with locked(self.path(name)):
            yield

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yield a temporary path. The file written there gets its name when the block succeeds."""
        self.create_folder()
        with replacing(self.path(name), self.sync) as temporary:
            yield temporary
            if self.private:
                temporary.chmod(0o600)
        self.touch(name)

    def touch(self, name: str) -> None:
        """Record that a file was used, so that it is evicted last."""
        now = time.time_ns()  # finer than the file system's own clock
        with contextlib.suppress(OSError):  # a read-only cache is still useful
            os.utime(self.path(name), ns=(now, now))

    def delete(self, name: str) -> int:
        """Delete a file if that is possible. Returns the number of bytes that were freed."""
        try:
            size = self.path(name).stat().st_size
            self.path(name).unlink()
        except OSError:
            return 0
        return size

    def fits(self, size: int) -> bool:
        """Whether a file of `size` bytes would fit if every other file were evicted."""
        return self.capacity is None or size <= self.capacity

    def make_room(self, size: int) -> int:
        """Evict the least recently used files until `size` more bytes fit.

        Also deletes abandoned writes. Returns the number of bytes that remain in use.
        """
        self.create_folder()
        self._delete_abandoned_writes()
        files = []
        for name in self.names("*"):
            with contextlib.suppress(FileNotFoundError):  # another process evicted it
                status = self.path(name).stat()
                files.append((status.st_mtime_ns, status.st_size, name))
        used = sum(file_size for _, file_size, _ in files)
        for _, file_size, name in sorted(files):
            if self.fits(used + size):
                break
            self.path(name).unlink(missing_ok=True)
            used -= file_size
        return used

    def _delete_abandoned_writes(self) -> None:
        for path in self.folder.glob(".*"):
            if path.suffix == ".lock":  # a process may hold it, however old it is
                continue
            with contextlib.suppress(OSError):
                if time.time() - path.stat().st_mtime > ABANDONED_SECONDS:
                    delete_path(path)
