"""Facts about this computer."""

import contextlib
import os
import platform
from dataclasses import dataclass
from pathlib import Path

GIB = 2**30


@dataclass(frozen=True)
class Machine:
    chip: str
    memory: int  # bytes
    usable_memory: int  # what a model may take: Metal's working set, or a container's limit
    metal: bool = False
    rank: int = 0
    ranks: int = 1  # processes that share the model

    @property
    def prefers_float16(self) -> bool:
        """M1 and M2 GPUs emulate bfloat16."""
        return self.chip.split()[:2] in (["Apple", "M1"], ["Apple", "M2"])

    def __str__(self) -> str:
        return f"{self.chip}, {round(self.memory / GIB)} GB"


def this_machine() -> Machine:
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
