"""Evaluation and memory under the CPU kernels."""

import contextlib
import ctypes
import math
import os
from pathlib import Path
from types import ModuleType
from typing import Any

import mlx.core as mx

from mtplx.kernels.device import Device
from mtplx.types import OptionError

# Decoding is bound by memory bandwidth, which about this many cores exhaust.
DEFAULT_THREAD_LIMIT = 16


def thread_count() -> int:
    """MTPLX_THREADS, or the cores that this process may use within its cgroup's quota."""
    if chosen := os.environ.get("MTPLX_THREADS", "").strip():
        if not (chosen.isdecimal() and 1 <= int(chosen) <= 256):
            raise OptionError(f"MTPLX_THREADS must be from 1 to 256, not {chosen!r}.")
        return int(chosen)
    cores = min(len(os.sched_getaffinity(0)), DEFAULT_THREAD_LIMIT)
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # no cgroup, or a quota of "max"
        return cores


class CpuDevice(Device):
    def __init__(self, library: ModuleType) -> None:
        super().__init__(is_asynchronous=False)
        self._library = library
        library.use_threads(thread_count())

    def dispatch(self, arrays: list[mx.array]) -> None:
        """MLX's thread has no core to itself, so it would do the same work more slowly."""
        if not self._library.evaluate(arrays):
            super().dispatch(arrays)

    def wait(self, arrays: list[mx.array], brief: bool = False) -> None:
        """Evaluate on this thread if the graph allows it (see evaluate.h), or else on MLX's."""
        # Another thread would keep the GIL for longer than a draft takes, so it waits for the pass.
        evaluate = self._library.evaluate_holding_gil if brief else self._library.evaluate
        if not evaluate(arrays):
            super().wait(arrays)

    def read(self, array: mx.array) -> list[Any]:
        """Tokens and confidences are read without giving the GIL to another thread."""
        return self._library.read_vector(array) or super().read(array)

    def memory_in_use(self) -> int:
        """The whole process, since MLX does not know of our matrices."""
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    def release_memory(self) -> None:
        super().release_memory()
        with contextlib.suppress(AttributeError):  # only glibc has it, and only glibc needs it
            ctypes.CDLL(None).malloc_trim(0)
