"""How the process treats this machine's memory."""

import platform
import subprocess
import sys

import pytest

# Freeing the first block raises glibc's thresholds. The last one keeps the heap from shrinking.
PROGRAM = """
import sys
from mtplx.machine import return_freed_memory

def resident_megabytes():
    return int(open("/proc/self/statm").read().split()[1]) * 4096 // 2**20

def kept():
    b"x" * (16 * 2**20)
    before = resident_megabytes()
    blocks = [b"x" * (4 * 2**20) for _ in range(16)]
    del blocks[:-1]
    return resident_megabytes() - before, blocks

if sys.argv[1] == "on":
    return_freed_memory()
print(kept()[0])
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc needs it")
def test_large_freed_blocks_go_back_to_the_system():
    runs = [
        subprocess.Popen([sys.executable, "-c", PROGRAM, mode], stdout=subprocess.PIPE)
        for mode in ("on", "off")
    ]
    with_it, without = (int(run.communicate()[0]) for run in runs)
    assert with_it < 10 < without
