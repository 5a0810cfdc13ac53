"""Attention caches on stock MLX operations, and the set of caches that one sequence holds."""

from collections.abc import Sequence

import mlx.core as mx
from mlx_lm.models.base import create_causal_mask, quantized_scaled_dot_product_attention

from mtplx.kernels.interface import AppendOnlyCache, Cache

GROWTH = 256  # positions


class ModelCache:
    """Every layer's cache for one sequence."""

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

    def append(self, keys: mx.array, values: mx.array) -> None:
        """Add entries of shape [1, heads, rows, head_dim]."""
        parts = [keys, values]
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
        self._buffers = [
            mx.concatenate([x, mx.zeros((*x.shape[:2], room, x.shape[3]), x.dtype)], axis=2)
            for x in held
        ]
        self._first = first

    def _since(self, position: int) -> list[mx.array]:
        return [x[:, :, position - self._first : self.offset - self._first] for x in self._buffers]

    def attend(
        self, queries: mx.array, scale: float, further: int = 0, causal: bool = True
    ) -> mx.array:
        """Attention for queries [1, heads, rows, head_dim] at the newest positions.

        A single query may look one entry `further` back than the window.
        """
        rows = queries.shape[2]
        first = max(0, self.offset - rows + 1 - self.window - further) if self.window else 0
        mask: str | mx.array | None = "causal" if causal and rows > 1 else None
        if self.window and mask and self.offset - first > self.window:
            mask = create_causal_mask(rows, self.offset - first - rows, self.window)
        parts = self._since(first)
        if self.bits:
            mixed: mx.array = quantized_scaled_dot_product_attention(
                queries, parts[:3], parts[3:], scale, mask, _group_size(queries), self.bits
            )
            return mixed
        return mx.fast.scaled_dot_product_attention(queries, *parts, scale=scale, mask=mask)

    def arrays(self) -> list[mx.array]:
        return self._buffers


def _group_size(heads: mx.array) -> int:
    return 64 if heads.shape[-1] % 64 == 0 else 32
