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
from mlx_lm.models.qwen3_next import Qwen3NextMLP, Qwen3NextRMSNormGated

from mtplx.kernels.cpu.modules import FusedLayer, FusedStack, PackedMatrix
from mtplx.kernels.cpu.packing import pack_matrices
from mtplx.kernels.cpu.training import CpuTraining
from mtplx.kernels.interface import Layer, Projection, Stack, copy_of
from mtplx.kernels.modules import Replaced, replace_modules
from mtplx.kernels.recurrence import DeltaInputs, RecurrentState
from mtplx.kernels.sampling import SamplingParams
from mtplx.kernels.stock import StockBackend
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


class CpuBackend(StockBackend):
    exact = True

    def __init__(self, library: ModuleType) -> None:
        super().__init__()
        self.library = library
        self.name = f"cpu-{library.instruction_set}"
        self.description = f"{self.name}, {thread_count()} threads"
        library.use_threads(thread_count())

    def prepare(self, module: Any, bits: int | None, revision: str = "") -> None:
        module.set_dtype(mx.float32)
        pack_matrices(self.library, module, bits, revision)
        replace_modules(module, self._faster)
        super().prepare(module, bits)

    def _faster(self, stock: Any) -> Any:
        """Stock norms and activations are many small operations each."""
        norm, swiglu = self.library.norm, self.library.swiglu
        if type(stock) is nn.RMSNorm and stock.weight.size % 8 == 0:
            return Replaced(stock, lambda m, x: norm(x, m.weight, m.eps), eps=stock.eps)
        if type(stock) is Qwen3NextRMSNormGated and stock.weight.size % 8 == 0:
            return Replaced(
                stock, lambda m, x, gate: swiglu(gate, norm(x, m.weight, m.eps)), eps=stock.eps
            )
        if type(stock) is Qwen3NextMLP:
            return Replaced(stock, lambda m, x: m.down_proj(swiglu(m.gate_proj(x), m.up_proj(x))))
        return stock

    def replays(self, net: Any, rows: int) -> bool:
        return True

    def replay(
        self,
        net: Any,
        memory: RecurrentState,
        old: DeltaInputs,
        kept: int,
        fresh: DeltaInputs,
        settle: bool,
    ) -> tuple[mx.array, RecurrentState]:
        if kept:
            _, memory = self._advance(net, memory, old.first(kept))
        out, after = self._advance(net, memory, fresh)
        return out, after if settle else memory

    def _advance(
        self, net: Any, memory: RecurrentState, rows: DeltaInputs
    ) -> tuple[mx.array, RecurrentState]:
        history, taps = mx.concatenate([memory.tail, rows.mixed]), net.conv1d.weight.squeeze(-1).T
        out, state = self.library.delta(
            history, taps, rows.a, rows.b, net.A_log, net.dt_bias, memory.state, net.num_k_heads
        )
        return out, RecurrentState(copy_of(history[len(rows.mixed) :]), state)

    def evaluate(self, arrays: list[mx.array], brief: bool = False) -> None:
        # Another thread would keep the GIL for longer than a draft takes, so it waits for the pass.
        here = self.library.evaluate_holding_gil if brief else self.library.evaluate
        if not here(arrays):
            super().evaluate(arrays)

    def memory_in_use(self) -> int:
        """The whole process, since MLX does not know of our matrices."""
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    def release_memory(self) -> None:
        super().release_memory()
        with contextlib.suppress(AttributeError):  # only glibc has it, and only glibc needs it
            ctypes.CDLL(None).malloc_trim(0)

    def fuse(self, block: Any) -> Layer | None:
        return FusedLayer(self.library, block) if FusedLayer.covers(block) else None

    def fuse_stack(self, layers: Sequence[Layer]) -> Stack | None:
        fused = [layer for layer in layers if isinstance(layer, FusedLayer)]
        return FusedStack(self.library, fused) if len(fused) == len(layers) else None

    def slice_lm_head(self, output: Any, ids: mx.array) -> Projection:
        if not isinstance(output, PackedMatrix):
            return super().slice_lm_head(output, ids)
        projection: Projection = output.matrix.gather(ids.tolist()).multiply
        return projection

    def output_rows(self, output: Any, ids: mx.array) -> mx.array:
        if not isinstance(output, PackedMatrix):
            return super().output_rows(output, ids)
        rows: mx.array = output.matrix.lookup(ids)
        return rows

    def training(self) -> CpuTraining:
        return CpuTraining(self.library)

    def favour_copies(
        self, logits: mx.array, ids: mx.array, context: mx.array, bonuses: mx.array, vocabulary: int
    ) -> mx.array:
        favoured: mx.array = self.library.favour_copies(logits, ids, context, bonuses, vocabulary)
        return favoured

    def sample(
        self, logits: mx.array, params: Sequence[SamplingParams], ids: mx.array | None = None
    ) -> tuple[mx.array, mx.array]:
        tokens, confidence = self.library.sample(logits, params, ids)
        return tokens, confidence

    def distribution(self, logits: mx.array, params: Sequence[SamplingParams]) -> mx.array:
        probabilities: mx.array = self.library.distribution(logits, params)
        return probabilities
