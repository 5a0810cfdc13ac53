"""The prefix cache's disk tier."""

import errno
import os
import shutil
import stat
from pathlib import Path

import pytest

from mtplx.engine.caching import disk
from tests.support.conversations import OPTIONS, ask, words
from tests.support.models import load, load_stock, restart_prefix_cache


@pytest.mark.parametrize("damage", ["flip", "truncate", "header", "swap", "foreign"])
def test_a_damaged_or_foreign_entry_is_never_used(llama, tmp_path, damage):
    folder = tmp_path / "prefixes"
    restart_prefix_cache(llama, folder)
    for seed in (0, 1):
        ask(llama, [seed, *words(seed, 60).encode()])
    restart_prefix_cache(llama)
    one, two = folder.iterdir()
    assert {stat.S_IMODE(path.stat().st_mode) for path in (one, two)} == {0o600}
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    contents = {path: path.read_bytes() for path in (one, two)}
    for path, data in contents.items():
        flipped = data[:-999] + bytes([data[-999] ^ 1]) + data[-998:]
        other = contents[two if path == one else one]
        path.write_bytes(
            {
                "flip": flipped,
                "truncate": data[:-50],
                "header": b"\xff" + data,
                "swap": other,
                "foreign": data,
            }[damage]
        )
    restart_prefix_cache(llama, folder, maker="others" if damage == "foreign" else "us")
    assert ask(llama, [0, *words(0, 60).encode()]) == 0
    assert ask(llama, [0, *words(0, 60).encode()]) > 290


def test_both_tiers_keep_to_their_sizes_and_to_the_latest(llama, tmp_path):
    prompts = [[seed, *words(seed, 60).encode()] for seed in range(6)]
    prefixes = restart_prefix_cache(llama)
    llama.generate(prompts[0], **OPTIONS)
    entry = prefixes.used  # in bytes, which depend on the platform's cache layout
    in_memory, on_disk = int(2.5 * entry), int(3.5 * entry)
    prefixes = restart_prefix_cache(llama, tmp_path, capacity=on_disk)
    prefixes.shrink(in_memory)
    for prompt in prompts:
        llama.generate(prompt, **OPTIONS)
        assert 0 < prefixes.used <= in_memory
    restart_prefix_cache(llama, tmp_path, capacity=on_disk)
    assert 3 * entry < sum(path.stat().st_size for path in tmp_path.iterdir()) <= on_disk
    assert (ask(llama, prompts[5]) > 290, ask(llama, prompts[0])) == (True, 0)


@pytest.mark.parametrize(
    "other", [{"kv_bits": 8}, {"dtype": "bfloat16"}, {"family": "glm4_moe_lite"}]
)
def test_an_entry_whose_shapes_do_not_fit_is_a_miss(checkpoint, tmp_path, caplog, other):
    prompt, files = list(words(0, 60).encode()), {"family": "llama", "dtype": "float32"} | other
    writer = load_stock(checkpoint(files["family"], files["dtype"]), kv_bits=other.get("kv_bits"))
    restart_prefix_cache(writer, tmp_path)
    writer.generate(prompt, **OPTIONS)
    restart_prefix_cache(writer)
    reader = load_stock(checkpoint())
    for expected in (0, len(prompt) - 1):
        restart_prefix_cache(reader, tmp_path)
        assert ask(reader, prompt) == expected
    assert caplog.text.count("shapes do not fit") == 1


def break_folder(folder, fault, monkeypatch):
    """Permissions do not stop root, so some of these faults are raised in the system's place."""

    def fail_inside(owner, name, code):
        original = getattr(owner, name)

        def failing(path, *arguments, **named):
            if str(path).startswith(f"{folder}/"):
                raise OSError(code, os.strerror(code))
            return original(path, *arguments, **named)

        monkeypatch.setattr(owner, name, failing)

    if fault == "unreadable":
        for name in ("stat", "open", "unlink"):
            fail_inside(Path, name, errno.EACCES)
    elif fault == "full":
        fail_inside(os, "mkdir", errno.ENOSPC)
    else:
        shutil.rmtree(folder)
    if fault == "a file":
        folder.touch()
    elif fault == "a loop":
        folder.symlink_to(folder)


@pytest.mark.parametrize("fault", ["unreadable", "full", "gone", "a file", "a loop"])
def test_a_failing_folder_gives_one_warning_and_memory_goes_on(
    checkpoint, tmp_path, monkeypatch, caplog, fault
):
    model, prompts = load(checkpoint("qwen3_5")), [[n, *words(n, 55).encode()] for n in range(2)]
    monkeypatch.setattr("mtplx.model_handle.cache_folder", lambda: tmp_path)
    monkeypatch.setattr(disk, "RETRY_SECONDS", 0)
    model.cache_on_disk(10**9)
    model.generate(prompts[0], **OPTIONS)
    model.unload()
    assert model.engine.prefix_cache.disk.used
    break_folder(tmp_path / "prefixes", fault, monkeypatch)
    for prompt in prompts:
        expected = model.generate(prompt, **OPTIONS).tokens
        again = model.generate(prompt, **OPTIONS)
        assert (again.tokens, again.stats.cached_tokens) == (expected, len(prompt) - 1)
    model.unload()
    assert model.generate(prompts[1], **OPTIONS).tokens == expected
    model.unload()
    (warning,) = [record.message for record in caplog.records if record.levelname != "INFO"]
    assert "cannot be cached on disk" in warning


def test_a_damaged_state_that_cannot_be_deleted_is_a_miss(checkpoint, tmp_path, monkeypatch):
    model, prompt = load(checkpoint("qwen3_5")), list(words(0, 60).encode())
    restart_prefix_cache(model, tmp_path)
    model.generate(prompt, **OPTIONS)
    restart_prefix_cache(model, tmp_path)
    for path in tmp_path.glob("*.state"):
        path.write_bytes(b"damaged")
    monkeypatch.setattr(disk.CacheStore, "delete", lambda store, name: 0)
    assert ask(model, prompt) == 0
