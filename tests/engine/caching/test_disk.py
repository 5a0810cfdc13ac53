"""The prefix cache's disk tier."""

import stat

import pytest

from tests.support.conversations import OPTIONS, ask, words
from tests.support.models import restart_prefix_cache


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
