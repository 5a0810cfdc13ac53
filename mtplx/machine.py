"""This computer's chip and memory, and whether MLX can run on it."""

import contextlib
import ctypes
import os
import platform
from dataclasses import dataclass, replace
from pathlib import Path

from mtplx.types import MtplxError

GIB = 2**30
MIN_MACOS = 14  # the pinned MLX has no wheels for older versions; the Makefile checks this too
SHARED_MACHINE = 0.75  # of memory; Metal's working set already leaves the system its share
WORKING_MEMORY = GIB  # the least that a short conversation needs besides the weights
PROCESS_BYTES = 100 * 10**6  # the least that Python takes. Only on a CPU does the budget cover it
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # options of glibc's `mallopt`


@dataclass(frozen=True)
class Machine:
    chip: str
    memory: int  # bytes
    usable_memory: int  # what a model may take: Metal's working set, or a container's limit
    metal: bool = False
    rank: int = 0
    ranks: int = 1  # processes that share the model
    chosen_budget: int | None = None  # --memory-budget, in bytes

    def with_budget(self, gigabytes: float | None) -> "Machine":
        return replace(self, chosen_budget=int(gigabytes * 1e9) if gigabytes else None)

    @property
    def memory_budget(self) -> int:
        """The most that weights and all caches may take together."""
        return self.chosen_budget or int(self.usable_memory * (1 if self.metal else SHARED_MACHINE))

    @property
    def max_weight_bytes(self) -> int:
        """A model with larger weights is refused."""
        within_budget = self.memory_budget - (0 if self.metal else PROCESS_BYTES)
        return min(self.usable_memory - WORKING_MEMORY, within_budget)

    @property
    def is_m1_or_m2(self) -> bool:
        return self.chip.split()[:2] in (["Apple", "M1"], ["Apple", "M2"])

    @property
    def prefers_float16(self) -> bool:
        """M1 and M2 GPUs emulate bfloat16."""
        return self.is_m1_or_m2

    def __str__(self) -> str:
        return f"{self.chip}, {round(self.memory / GIB)} GB"


def check_platform() -> None:
    """Refuse a Mac that MLX cannot run on. Call it before importing MLX, whose error is obscure."""
    if platform.system() != "Darwin":
        return
    if platform.machine() != "arm64":
        raise MtplxError(
            "This Python runs as Intel (x86_64) code, and MLX needs a native arm64 Python on Apple "
            "silicon. On an M1 or later, install one (`brew install python@3.12`, in a terminal "
            "that does not use Rosetta) and install mtplx with it. Intel Macs are not supported."
        )
    macos = platform.mac_ver()[0]  # empty if Python cannot tell
    if macos and int(macos.split(".")[0]) < MIN_MACOS:
        raise MtplxError(
            f"mtplx needs macOS {MIN_MACOS} or newer, as MLX does. "
            f"This is macOS {macos}: update it."
        )


def this_machine() -> Machine:
    check_platform()
    import mlx.core as mx

    if mx.metal.is_available():
        info = mx.device_info(mx.gpu)
        usable = int(info["max_recommended_working_set_size"])
        return Machine(str(info["device_name"]), int(info["memory_size"]), usable, metal=True)
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    chip, usable = platform.machine(), memory
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        chip = next(line for line in lines if line.startswith("model name")).partition(": ")[2]
    with contextlib.suppress(OSError, ValueError):  # no cgroup, or a limit of "max"
        usable = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return Machine(chip, memory, usable)


def return_freed_memory() -> None:
    """Left alone, glibc raises these thresholds as large blocks are freed. Each thread that has
    read a large request then keeps that memory, outside the budget."""
    _set_malloc_thresholds(mmap=2**20, trim=4 * 2**20)


def keep_freed_memory() -> None:
    """Each training step frees and allocates the same large arrays. If glibc gives them back to
    the system, page faults take about a sixth of the step."""
    _set_malloc_thresholds(mmap=32 * 2**20, trim=GIB)  # glibc allows no higher `mmap`


def _set_malloc_thresholds(mmap: int, trim: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, mmap)
        mallopt(M_TRIM_THRESHOLD, trim)
