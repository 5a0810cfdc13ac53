"""The store that the disk caches share, and the file formats of those caches."""

import os
import stat
import time
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from mtplx.cache_store import ABANDONED_SECONDS, CacheStore
from mtplx.engine.caching.disk import DiskStore
from mtplx.kernels.cpu import packing

FROZEN_PROMPTS = Path(__file__).parent / "frozen/cache/prefixes"


def put(store, name, size=10):
    store.make_room(size)
    with store.writing(name) as temporary:
        temporary.write_bytes(bytes(size))


def test_the_least_recently_used_file_is_evicted_first(tmp_path):
    store = CacheStore(tmp_path, capacity=30)
    for name in "abc":
        put(store, name)
    store.touch("a")
    put(store, "d")
    assert store.names("*") == ["a", "c", "d"]
    assert store.make_room(15) == 10
    assert store.names("*") == ["d"]
    assert store.fits(30) and not store.fits(31)


def test_a_store_without_a_capacity_evicts_nothing(tmp_path):
    store = CacheStore(tmp_path)
    put(store, "a")
    assert store.make_room(2**60) == 10
    assert store.names("*") == ["a"]


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    store = CacheStore(tmp_path)
    put(store, "a")
    with pytest.raises(KeyboardInterrupt), store.writing("a") as temporary:
        temporary.write_bytes(b"half")
        assert store.names("*") == ["a"]
        raise KeyboardInterrupt
    assert os.listdir(tmp_path) == ["a"]
    assert store.path("a").read_bytes() == bytes(10)


def test_abandoned_writes_are_deleted_but_locks_and_writes_in_progress_stay(tmp_path):
    store = CacheStore(tmp_path, capacity=10)
    (tmp_path / ".old-file").touch()
    (tmp_path / ".old-folder").mkdir()
    (tmp_path / ".old-folder/a").touch()
    with store.lock("a"):
        long_ago = time.time() - ABANDONED_SECONDS - 60
        for path in tmp_path.iterdir():
            os.utime(path, (long_ago, long_ago))
        with store.writing("a") as temporary:
            temporary.write_bytes(bytes(10))
            assert store.make_room(10) == 0
    assert sorted(os.listdir(tmp_path)) == [".a.lock", "a"]


def test_a_cached_prompt_is_private_and_has_the_released_name_and_bytes(tmp_path):
    (frozen,) = FROZEN_PROMPTS.iterdir()
    tmp_path.chmod(0o755)
    (tmp_path / frozen.name).write_bytes(frozen.read_bytes())
    store = DiskStore(tmp_path, "frozen", 2**20)
    notes = store.notes(".entries")["a.entries"]
    store.delete("a.entries")
    assert not store.has("a.entries")

    store.write("a.entries", notes, {"0.0": mx.array([1.5, 2.5])})
    store.close()
    (written,) = tmp_path.iterdir()
    assert (written.name, written.read_bytes()) == (frozen.name, frozen.read_bytes())
    assert store.used == written.stat().st_size
    assert stat.S_IMODE(written.stat().st_mode) == 0o600
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o700


@pytest.mark.parametrize("kept_bytes", [0, 16, 24, 32])
def test_packed_weights_are_read_only_if_they_are_complete(tmp_path, monkeypatch, kept_bytes):
    monkeypatch.setenv("MTPLX_CACHE", str(tmp_path))
    monkeypatch.setattr(packing, "READ_CHUNK_BYTES", 16)
    # The buffer holds the right bytes already, so the checksum cannot notice a short read.
    weights = bytearray(np.array([1, 2, 3, 4], np.uint64).tobytes())
    packing._write("key", memoryview(weights))
    file = tmp_path / "weights/key-000000000000000a"
    assert file.read_bytes() == weights
    os.truncate(file, kept_bytes)
    complete = kept_bytes == len(weights)
    assert packing._read("key", memoryview(weights)) == complete
    assert file.exists() == complete
