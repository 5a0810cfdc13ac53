"""Read text, JSON and TOML files with clear errors, and write files atomically."""

import codecs
import contextlib
import difflib
import fcntl
import json
import os
import re
import tempfile
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from mtplx.types import ConfigError

MAX_TEXT_BYTES = 16 * 2**20  # of a file that a person writes
MAX_JSON_BYTES = 256 * 2**20  # of a model's own files, whose indexes list every tensor


def encoding_of(start: bytes) -> str:
    """The encoding of a file: UTF-16 if it starts with that byte-order mark, otherwise UTF-8."""
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def read_stream(stream: IO[bytes], source: object, limit: int = MAX_TEXT_BYTES) -> str:
    """Read text, with CRLF and CR turned into LF. Error messages call the stream `source`."""
    data = stream.read(limit + 1)
    if len(data) > limit:
        raise ConfigError(f"{source} is over the limit of {limit >> 20} MiB.")
    try:
        text = data.decode(encoding_of(data)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{source}, line {line}, is not UTF-8. Save it as UTF-8.") from error
    if "\0" in text:  # UTF-16 without its mark would pass as UTF-8
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ConfigError(f"{source}, line {line}, holds a zero byte. Save it as UTF-8.")
    return text


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    try:
        with path.open("rb") as file:
            return read_stream(file, path, limit)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path, MAX_JSON_BYTES))
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise ConfigError(f"{path} must hold a JSON object.")
    return value


def place_of(key: str, path: Path) -> str:
    """Name a TOML file and the first line that sets `key`, for use in an error message."""
    spelt = "[-_]".join(map(re.escape, key.split("_")))
    text = read_text(path)
    found = re.search(rf"""(?im)^[ \t\[]*["']?{spelt}["']?[ \t]*[=\]]""", text)
    return f"{path}, line {1 + text.count(chr(10), 0, found.start())}" if found else str(path)


def read_toml(path: Path, newest_format: int) -> dict[str, Any]:
    """Read a config or pack file. Check and remove its `format`, and normalise top-level keys."""
    try:
        written = tomllib.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid TOML: {error}. Mend it or move it.") from error
    table = normalise_keys(written, path)
    version = table.pop("format", 1)
    if str(version) not in map(str, range(1, newest_format + 1)):
        raise ConfigError(
            f"{path} has format {version!r}; this mtplx reads up to {newest_format}. Upgrade it."
        )
    return table


def normalise_keys(table: dict[str, Any], source: object) -> dict[str, Any]:
    """Spell keys in lower case with underscores, so that `Top-K` becomes `top_k`."""
    normal: dict[str, Any] = {}
    for key, value in table.items():
        name = key.strip().lower().replace("-", "_")
        if name in normal:
            raise ConfigError(f"{source} sets {name} twice. Keep one.")
        normal[name] = value
    return normal


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence to append to a message about an unknown name, when a known one is close."""
    close = difflib.get_close_matches(word[:80].lower(), list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


@contextlib.contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Hold an exclusive lock for `path`. Without `wait`, raise BlockingIOError if it is taken."""
    with path.with_name(f".{path.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield


@contextlib.contextmanager
def replacing(path: Path, sync: bool = True) -> Iterator[Path]:
    """Yield a temporary path. The file written there replaces `path` when the block succeeds.

    With `sync` the data reaches the disk first, so that a power cut cannot leave half a file.
    """
    path = path.resolve()  # a symlinked file stays a symlink
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as scratch:
        temporary = Path(scratch, path.name)
        try:
            yield temporary
            if sync:
                with temporary.open("rb") as file:
                    os.fsync(file.fileno())
        except (OSError, RuntimeError) as error:  # MLX reports a failed write as the latter
            cause = getattr(error, "strerror", None) or error
            raise OSError(f"Cannot write {path}: {cause}. Is the disk full?") from error
        if path.exists():
            temporary.chmod(path.stat().st_mode)
        temporary.replace(path)


def write_atomically(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")
