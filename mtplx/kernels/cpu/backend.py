"""Replace a loaded model's matrices, and whole layers where it can, with the C++ kernels."""

import contextlib
import ctypes
import math
import os
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map_with_path

from mtplx.kernels.cpu.modules import FusedLayer, FusedNorm, PackedMatrix
from mtplx.kernels.interface import Layer, Projection
from mtplx.kernels.sampling import Draw
from mtplx.kernels.stock import StockBackend, bits_for, group_size_for
from mtplx.types import OptionError

# Decoding is bound by memory bandwidth, which about this many cores exhaust.
DEFAULT_THREAD_LIMIT = 16
# Scales and biases are stored in half precision, times 256.
LARGEST_BIAS = 255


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


class CpuBackend(StockBackend):
    exact = True

    def __init__(self, library: ModuleType) -> None:
        super().__init__()
        self.library = library
        self.name = f"cpu-{library.instruction_set}"
        self.description = f"{self.name}, {thread_count()} threads"
        library.use_threads(thread_count())

    def prepare(self, module: Any, bits: int | None) -> None:
        module.set_dtype(mx.float32)
        leaves = tree_map_with_path(
            lambda path, leaf: self._pack(leaf, bits and bits_for(path, bits)),
            module.leaf_modules(),
            is_leaf=nn.Module.is_module,
        )
        module.update_modules(leaves)
        super().prepare(module, bits)

    def _pack(self, leaf: Any, bits: int | None) -> Any:
        if type(leaf) is nn.RMSNorm and leaf.weight.size % 8 == 0:
            return FusedNorm(self.library, leaf)
        if type(leaf) in (nn.Linear, nn.Embedding) and bits and (size := group_size_for(leaf)):
            matrix = self.library.quantize(leaf.weight, bits, size)
        elif (
            type(leaf) in (nn.QuantizedLinear, nn.QuantizedEmbedding)
            and leaf.mode == "affine"
            and leaf.bits in (4, 8)
            and mx.abs(leaf.biases).max() <= LARGEST_BIAS
        ):
            parts = leaf.weight, leaf.scales, leaf.biases
            matrix = self.library.repack(*parts, leaf.bits, leaf.group_size)
        else:
            return leaf
        embeds = isinstance(leaf, nn.Embedding | nn.QuantizedEmbedding)
        packed = PackedMatrix(matrix, leaf.get("bias"), embeds)
        leaf.clear()  # frees the original now, not when the whole model is done
        mx.clear_cache()
        return packed

    def memory_in_use(self) -> int:
        """The whole process, since MLX does not know of our matrices."""
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    def release_memory(self) -> None:
        super().release_memory()
        with contextlib.suppress(AttributeError):  # only glibc has it, and only glibc needs it
            ctypes.CDLL(None).malloc_trim(0)

    def fuse(self, block: Any) -> Layer | None:
        return FusedLayer(self.library, block) if FusedLayer.covers(block) else None

    def narrow(self, output: Any, ids: mx.array) -> Projection:
        if not isinstance(output, PackedMatrix):
            return super().narrow(output, ids)
        projection: Projection = output.matrix.gather(ids.tolist()).multiply
        return projection

    def sample(
        self, logits: mx.array, draws: Sequence[Draw], ids: mx.array | None = None
    ) -> tuple[mx.array, mx.array]:
        tokens, confidence = self.library.sample(logits, draws, ids)
        return tokens, confidence

    def distribution(self, logits: mx.array, draws: Sequence[Draw]) -> mx.array:
        probabilities: mx.array = self.library.distribution(logits, draws)
        return probabilities
