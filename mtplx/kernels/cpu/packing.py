"""Pack a model's weights into the layout of the C++ kernels, and cache the result on disk.

A cached file holds the bytes of all the packed matrices, and is named `<key>-<checksum>`.
"""

import functools
import logging
import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from types import ModuleType
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from mtplx.cache_store import CacheStore, cache_key
from mtplx.kernels.cpu.experts import PackedExperts
from mtplx.kernels.cpu.modules import PackedMatrix
from mtplx.kernels.modules import replace_modules
from mtplx.kernels.quantization import SENSITIVE_BITS, Quantization, group_size_for
from mtplx.paths import cache_folder

log = logging.getLogger(__name__)

MAX_BIAS = 255  # scales and biases are stored in half precision, times 256
# The cache's key covers the C++ sources only. Raise this when this file packs in another way.
CACHE_FORMAT = 1
MIN_CACHED_BYTES = 32 * 2**20  # smaller models are quick enough to pack at every start
CACHE_BYTES = 16 * 2**30  # for all models together; the least recently used go first
READ_THREADS = 4
READ_CHUNK_BYTES = 8 * 2**20


def _layout(
    library: ModuleType, path: str, leaf: Any, quantization: Quantization | None
) -> tuple[int, int, int, int] | None:
    """Outputs, inputs, bits and group size, for a matrix that the kernels can take."""
    if quantization and path in quantization.floats:
        return None
    # Each expert must start at a panel of its own.
    if type(leaf) in (SwitchLinear, QuantizedSwitchLinear) and leaf.output_dims % library.panel:
        return None
    is_float = type(leaf) in (nn.Linear, nn.Embedding, SwitchLinear)
    if is_float and quantization and (size := group_size_for(leaf.weight)):
        # The output layer keeps 8 bits, since its rounding errors go straight into the logits.
        is_output_layer = isinstance(leaf, nn.Embedding) or quantization.is_output_layer(path)
        *outputs, inputs = leaf.weight.shape
        bits = SENSITIVE_BITS if is_output_layer else quantization.bits_for(path)
        return math.prod(outputs), inputs, bits, size
    if (
        type(leaf) in (nn.QuantizedLinear, nn.QuantizedEmbedding, QuantizedSwitchLinear)
        and leaf.mode == "affine"
        and leaf.bits in (4, 8)
        and mx.abs(leaf.biases).max() <= MAX_BIAS
    ):
        *outputs, groups = leaf.scales.shape
        return math.prod(outputs), groups * leaf.group_size, leaf.bits, leaf.group_size
    return None


def _fill(matrix: Any, leaf: Any) -> None:
    """Experts have an axis of their own, which is joined with that of their outputs."""
    if "scales" in leaf:
        matrix.repack(*(leaf[name].flatten(0, -2) for name in ("weight", "scales", "biases")))
    else:
        matrix.quantize(leaf.weight.flatten(0, -2))


def _stand_in(library: ModuleType, matrix: Any, leaf: Any) -> nn.Module:
    if isinstance(leaf, SwitchLinear | QuantizedSwitchLinear):
        return PackedExperts(library, matrix, leaf.num_experts, leaf.get("bias"))
    is_embedding = isinstance(leaf, nn.Embedding | nn.QuantizedEmbedding)
    return PackedMatrix(matrix, leaf.get("bias"), is_embedding)


def pack_matrices(
    library: ModuleType, module: Any, quantization: Quantization | None, revision: str
) -> None:
    """Replace each linear, embedding and expert layer that the kernels support with a packed one.

    Float weights are left alone if `quantization` is None. `revision` identifies the weights
    in the disk cache; if it is empty, the cache is not used.
    """
    leaves = dict(sorted(module.named_modules()))
    layouts = {
        path: found
        for path in leaves
        if (found := _layout(library, path, leaves[path], quantization))
    }
    if not layouts:
        return
    matrices = {path: library.matrix(*layout) for path, layout in layouts.items()}
    arena = library.Arena(sum(matrix.bytes for matrix in matrices.values()))
    made_from = CACHE_FORMAT, revision, layouts, library.__file__, version("mlx-lm")
    key = cache_key(repr(made_from), length=24)
    use_cache = bool(revision) and len(arena.view()) >= MIN_CACHED_BYTES
    cache_hit = use_cache and _read(key, arena.view())
    if use_cache and not cache_hit:  # a failed read may have left bytes in the arena
        arena = library.Arena(len(arena.view()))
    packed = {}
    for path, matrix in matrices.items():
        leaf = leaves[path]
        matrix.place(arena)
        if not cache_hit:
            _fill(matrix, leaf)
        packed[id(leaf)] = _stand_in(library, matrix, leaf)
        leaf.clear()  # frees the original now, not when the whole model is done
        mx.clear_cache()
    replace_modules(module, lambda child: packed.get(id(child), child))
    if use_cache and not cache_hit:
        try:
            _write(key, arena.view())
        except OSError as error:
            log.debug("The packed weights were not cached: %s", error)


def _store() -> CacheStore:
    return CacheStore(cache_folder() / "weights", CACHE_BYTES, private=True, sync=False)


def _word_sum(memory: memoryview) -> int:
    """The sum of the 64-bit words: a checksum that is quick enough for every start."""
    return int(np.frombuffer(memory, np.uint64).sum())


def _file_name(key: str, word_sum: int) -> str:
    return f"{key}-{word_sum % 2**64:016x}"


def _read_chunk(path: Path, memory: memoryview, start: int) -> int:
    """Read one chunk of the file into the same place in `memory`, and return its word sum."""
    chunk = memory[start : start + READ_CHUNK_BYTES]
    with path.open("rb") as file:
        file.seek(start)
        if file.readinto(chunk) != len(chunk):
            raise EOFError(f"{path} is truncated")
    return _word_sum(chunk)


def _read(key: str, memory: memoryview) -> bool:
    """Fill `memory` from the cache, and return whether that worked. Damaged files are deleted."""
    store = _store()
    starts = range(0, len(memory), READ_CHUNK_BYTES)
    try:
        for name in store.names(f"{key}-*"):
            read_chunk = functools.partial(_read_chunk, store.path(name), memory)
            try:
                with ThreadPoolExecutor(READ_THREADS) as pool:
                    undamaged = name == _file_name(key, sum(pool.map(read_chunk, starts)))
            except EOFError:
                undamaged = False
            if undamaged:
                store.touch(name)
                return True
            store.delete(name)
    except OSError as error:
        log.debug("The cached packed weights could not be read: %s", error)
    return False


def _write(key: str, memory: memoryview) -> None:
    """Cache `memory`, unless it exceeds the capacity or a quarter of the free disk space."""
    store = _store()
    store.create_folder()
    if not store.fits(len(memory)) or len(memory) > shutil.disk_usage(store.folder).free // 4:
        return
    store.make_room(len(memory))
    with store.writing(_file_name(key, _word_sum(memory))) as temporary:
        temporary.write_bytes(memory)
