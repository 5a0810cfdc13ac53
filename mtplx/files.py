"""Read files as people save them, and write ours so that a crash leaves the old or the new."""

import codecs
import contextlib
import difflib
import json
import os
import tempfile
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from mtplx.types import ConfigError


def decode(data: bytes, source: object) -> str:
    """UTF-8, or UTF-16 with its byte-order mark; any line ends become newlines."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{source} is not UTF-8 (line {line}). Save it as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    try:
        return decode(path.read_bytes(), path)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise ConfigError(f"{path} must hold a JSON object.")
    return value


def read_toml(path: Path, newest_format: int) -> dict[str, Any]:
    """A file of ours, less its `format` key, with its top-level keys in one spelling."""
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
    """`Top-K` means `top_k`."""
    normal: dict[str, Any] = {}
    for key, value in table.items():
        name = key.strip().lower().replace("-", "_")
        if name in normal:
            raise ConfigError(f"{source} sets {name} twice. Keep one.")
        normal[name] = value
    return normal


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence to append to a message about an unknown name, when a known one is close."""
    close = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` once it is whole."""
    path = path.resolve()  # a symlinked file stays a symlink
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as scratch:
        fresh = Path(scratch, path.name)
        try:
            yield fresh
        except RuntimeError as error:  # how MLX reports a failed write
            raise OSError(f"Cannot write {path}: {error} Is the disk full?") from error
        with fresh.open("rb") as file:
            os.fsync(file.fileno())
        if path.exists():
            fresh.chmod(path.stat().st_mode)
        fresh.replace(path)


def write_atomically(path: Path, text: str) -> None:
    with replacing(path) as fresh:
        fresh.write_text(text, encoding="utf-8")
