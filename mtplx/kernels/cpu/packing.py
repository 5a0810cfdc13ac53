"""Lay a model's matrices out for the C++ kernels, and keep the result for the next start."""

import contextlib
import functools
import hashlib
import logging
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from types import ModuleType
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mtplx.kernels.cpu.modules import PackedMatrix
from mtplx.kernels.modules import replace_modules
from mtplx.kernels.stock import bits_for, group_size_for
from mtplx.paths import cache_folder

log = logging.getLogger(__name__)

MAX_BIAS = 255  # scales and biases are stored in half precision, times 256
MIN_CACHED_BYTES = 32 * 2**20  # less is packed in no time
CACHE_BYTES = 16 * 2**30  # for all models together; the least recently used go first
READERS, READ_BYTES = 4, 8 * 2**20


def _layout(path: str, leaf: Any, bits: int | None) -> tuple[int, int, int, int] | None:
    """Outputs, inputs, bits and group size, for a matrix that the kernels can take."""
    if type(leaf) in (nn.Linear, nn.Embedding) and bits and (size := group_size_for(leaf.weight)):
        # The output layer's errors reach the logits undiluted.
        scores = isinstance(leaf, nn.Embedding) or path.endswith("lm_head")
        outputs, inputs = leaf.weight.shape
        return outputs, inputs, 8 if scores else bits_for(path, bits), size
    if (
        type(leaf) in (nn.QuantizedLinear, nn.QuantizedEmbedding)
        and leaf.mode == "affine"
        and leaf.bits in (4, 8)
        and mx.abs(leaf.biases).max() <= MAX_BIAS
    ):
        outputs, groups = leaf.scales.shape
        return outputs, groups * leaf.group_size, leaf.bits, leaf.group_size
    return None


def pack_matrices(library: ModuleType, module: Any, bits: int | None, revision: str) -> None:
    leaves = dict(sorted(module.named_modules()))
    layouts = {path: found for path in leaves if (found := _layout(path, leaves[path], bits))}
    if not layouts:
        return
    matrices = {path: library.matrix(*layout) for path, layout in layouts.items()}
    arena = library.Arena(sum(matrix.bytes for matrix in matrices.values()))
    made_by = revision, layouts, library.__file__, version("mlx-lm")
    name = hashlib.sha256(repr(made_by).encode()).hexdigest()[:24]
    cached = revision and len(arena.view()) >= MIN_CACHED_BYTES
    ready = cached and _read(name, arena.view())
    if cached and not ready:  # a failed read may have left something there
        arena = library.Arena(len(arena.view()))
    packed = {}
    for path, matrix in matrices.items():
        leaf = leaves[path]
        matrix.place(arena)
        if not ready and "scales" in leaf:
            matrix.repack(leaf.weight, leaf.scales, leaf.biases)
        elif not ready:
            matrix.quantize(leaf.weight)
        embeds = isinstance(leaf, nn.Embedding | nn.QuantizedEmbedding)
        packed[id(leaf)] = PackedMatrix(matrix, leaf.get("bias"), embeds)
        leaf.clear()  # frees the original now, not when the whole model is done
        mx.clear_cache()
    replace_modules(module, lambda child: packed.get(id(child), child))
    if cached and not ready:
        try:
            _write(name, arena.view())
        except OSError as error:
            log.debug("The packed weights were not kept: %s", error)


def _sum(memory: memoryview) -> int:
    return int(np.frombuffer(memory, np.uint64).sum())


def _checksum(*sums: int) -> str:
    """Quick enough for every start, and enough to catch a damaged file."""
    return f"{sum(sums) % 2**64:016x}"


def _read(name: str, memory: memoryview) -> bool:
    def part(path: Path, start: int) -> int:
        with path.open("rb") as file:
            file.seek(start)
            file.readinto(own := memory[start : start + READ_BYTES])
        return _sum(own)

    with contextlib.suppress(OSError), ThreadPoolExecutor(READERS) as pool:
        for path in (cache_folder() / "weights").glob(f"{name}-*"):
            sums = pool.map(functools.partial(part, path), range(0, len(memory), READ_BYTES))
            if path.name == f"{name}-{_checksum(*sums)}":
                with contextlib.suppress(OSError):
                    path.touch()
                return True
            path.unlink()
    return False


def _write(name: str, memory: memoryview) -> None:
    folder = cache_folder() / "weights"
    folder.mkdir(parents=True, exist_ok=True)
    if len(memory) > min(CACHE_BYTES, shutil.disk_usage(folder).free // 4):
        return
    total = len(memory)
    for path in sorted(folder.iterdir(), key=lambda path: -path.stat().st_mtime):
        total += path.stat().st_size
        if total > CACHE_BYTES:
            path.unlink()
    handle, partial = tempfile.mkstemp(dir=folder)
    try:
        with open(handle, "wb") as file:
            file.write(memory)
        Path(partial).replace(folder / f"{name}-{_checksum(_sum(memory))}")
    finally:
        Path(partial).unlink(missing_ok=True)
