"""How the process treats this machine's memory."""

import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc needs it")

PROGRAM = """
from mtplx import machine

def resident_megabytes():
    return int(open("/proc/self/statm").read().split()[1]) * 4096 // 2**20

{setting}
b"x" * (16 * 2**20)  # freeing this raises glibc's thresholds, unless they have been set
before = resident_megabytes()
blocks = [b"x" * (4 * 2**20) for _ in range(16)]
del blocks[:{freed}]
print(resident_megabytes() - before)
"""


def megabytes_kept(setting, freed):
    program = PROGRAM.format(setting=setting, freed=freed)
    return int(subprocess.check_output([sys.executable, "-c", program]))


def test_a_server_gives_large_freed_blocks_back_to_the_system():
    # The last block keeps the heap from shrinking.
    assert megabytes_kept("machine.return_freed_memory()", 15) < 10 < megabytes_kept("", 15)


def test_training_keeps_large_freed_blocks_for_the_next_step():
    assert megabytes_kept("", 16) < 40 < megabytes_kept("machine.keep_freed_memory()", 16)
