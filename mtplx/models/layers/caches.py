"""Attention caches on stock MLX operations, and the set of caches that one sequence holds."""

from collections import defaultdict
from collections.abc import Sequence

import mlx.core as mx
from mlx_lm.models.base import create_causal_mask, quantized_scaled_dot_product_attention

from mtplx.kernels.interface import (
    AppendOnlyCache,
    Arrays,
    Cache,
    Footprint,
    Run,
    Snapshot,
    copy_of,
)
from mtplx.types import MAX_DRAFTS

GROWTH = 256  # positions
# MLX's fused attention for few rows takes this many, and this many queries for each key head.
# Past either it may store every score, so a verify pass is attended in parts that fit.
FUSED_ROWS, FUSED_QUERIES, FUSED_HEAD_DIM = 8, 32, 256


class ModelCache:
    """Every layer's cache for one sequence."""

    resumable = True  # whether snapshots can be taken

    def __init__(self, layers: Sequence[Cache]) -> None:
        self.layers = layers

    def begin(self) -> None:
        for layer in self.layers:
            layer.begin()

    def commit(self, kept: int) -> None:
        for layer in self.layers:
            layer.commit(kept)

    def arrays(self) -> list[mx.array]:
        return [array for layer in self.layers for array in layer.arrays()]

    def footprint(self) -> Footprint:
        return Footprint(*map(sum, zip(*(layer.footprint() for layer in self.layers), strict=True)))

    def snapshot(self, start: int) -> Snapshot:
        whole = Snapshot({}, {})
        for index, layer in enumerate(self.layers):
            for merged, own in zip(whole, layer.snapshot(start), strict=True):
                merged |= {f"{index}.{name}": array for name, array in own.items()}
        return whole

    def restore(self, runs: Sequence[Run], state: Arrays) -> None:
        states, entries = _by_layer(state), [_by_layer(run.entries) for run in runs]
        for index, layer in enumerate(self.layers):
            own = [
                run._replace(entries=each[index]) for run, each in zip(runs, entries, strict=True)
            ]
            layer.restore(own, states[index])


def _by_layer(arrays: Arrays) -> dict[int, Arrays]:
    layers: dict[int, Arrays] = defaultdict(dict)
    for name, array in arrays.items():
        index, _, inner = name.partition(".")
        layers[int(index)][inner] = array
    return layers


class KeyValueCache(AppendOnlyCache):
    """Keys and values in order of position, perhaps quantized, perhaps for a sliding window.

    A window is not kept as a ring, where a rejected draft would overwrite an entry that is needed
    again. Old entries are dropped when the buffer next grows.
    """

    def __init__(self, *, window: int | None = None, bits: int | None = None) -> None:
        super().__init__()
        self.window, self.bits = window, bits
        self._first = 0  # the position at the start of the buffers
        self._buffers: list[mx.array] = []  # keys' parts then values', each [1, heads, room, *]

    def append(self, keys: mx.array, *others: mx.array) -> None:
        """Add entries of shape [1, heads, rows, head_dim]; as a rule, keys and values."""
        parts = [keys, *others]
        if self.bits:
            size = _group_size(keys)
            parts = [part for x in parts for part in mx.quantize(x, size, self.bits)]
        rows = keys.shape[2]
        if not self._buffers or self.offset + rows - self._first > self._buffers[0].shape[2]:
            self._grow(parts, rows + GROWTH)
        start = self.offset - self._first
        for buffer, part in zip(self._buffers, parts, strict=True):
            buffer[:, :, start : start + rows] = part
        self.offset += rows

    def _grow(self, parts: list[mx.array], room: int) -> None:
        settled = self.offset if self._mark is None else self._mark
        first = max(self._first, settled - self.window) if self.window else 0
        held = self._since(first) or [part[:, :, :0] for part in parts]
        self._buffers = [mx.concatenate([x, _room(x, room)], axis=2) for x in held]
        self._first = first

    def _since(self, position: int, end: int | None = None) -> list[mx.array]:
        end = self.offset if end is None else end
        return [x[:, :, position - self._first : end - self._first] for x in self._buffers]

    def entries(self) -> list[mx.array]:
        return self._since(self._first)

    def attend(
        self, queries: mx.array, scale: float, further: int = 0, causal: bool = True
    ) -> mx.array:
        """Attention for queries [1, heads, rows, head_dim] at the newest positions.

        A single query may look one entry `further` back than the window.
        """
        _, heads, rows, head_dim = queries.shape
        step = min(FUSED_ROWS, max(1, FUSED_QUERIES // (heads // self._buffers[0].shape[1])))
        if self.bits or not causal or rows > MAX_DRAFTS + 1 or head_dim > FUSED_HEAD_DIM:
            step = rows
        mixed = []
        for start in range(0, rows, step):
            part = queries if step >= rows else queries[:, :, start : start + step]
            end = self.offset - rows + start + part.shape[2]
            mixed.append(self._attend(part, end, scale, further, causal))
        return mx.concatenate(mixed, axis=2)

    def _attend(
        self, queries: mx.array, end: int, scale: float, further: int, causal: bool
    ) -> mx.array:
        rows = queries.shape[2]
        first = max(0, end - rows + 1 - self.window - further) if self.window else 0
        mask: str | mx.array | None = "causal" if causal and rows > 1 else None
        if self.window and mask and end - first > self.window:
            mask = create_causal_mask(rows, end - first - rows, self.window)
        parts = self._since(first, end)
        if self.bits:
            mixed: mx.array = quantized_scaled_dot_product_attention(
                queries, parts[:3], parts[3:], scale, mask, _group_size(queries), self.bits
            )
            return mixed
        return mx.fast.scaled_dot_product_attention(queries, *parts, scale=scale, mask=mask)

    def arrays(self) -> list[mx.array]:
        return self._buffers

    def footprint(self) -> Footprint:
        row = sum(buffer.nbytes // buffer.shape[2] for buffer in self._buffers)
        return Footprint(fixed=row * (self.window + GROWTH)) if self.window else Footprint(row)

    def snapshot(self, start: int) -> Snapshot:
        first = max(0, self.offset - self.window) if self.window else start
        held = {str(index): copy_of(part) for index, part in enumerate(self._since(first))}
        return Snapshot({}, held) if self.window else Snapshot(held, {})

    def restore(self, runs: Sequence[Run], state: Arrays) -> None:
        self.offset = runs[-1].stop
        self._buffers = [copy_of(part) for part in state.values()] or [
            mx.concatenate(
                [run.entries[name][:, :, : run.stop - run.start] for run in runs]
                + [_room(part, GROWTH)],
                axis=2,
            )
            for name, part in runs[-1].entries.items()
        ]
        self._first = self.offset - self._buffers[0].shape[2] if state else 0


def _room(like: mx.array, positions: int) -> mx.array:
    return mx.zeros((*like.shape[:2], positions, like.shape[3]), like.dtype)


def _group_size(heads: mx.array) -> int:
    return 64 if heads.shape[-1] % 64 == 0 else 32
