"""A cheap output layer for drafts: a 2-bit copy picks candidates, and the true layer scores them.

The output layer is most of the bytes that a draft step reads. A token that the copy overlooks can
cost a rejected draft, but never changes the text, since the target model verifies with the whole
layer. benchmarks/draft_output.py measures that cost.
"""

import functools
import math
from typing import Any

import mlx.core as mx
import mlx.nn as nn

BITS = 2
GROUP_SIZES = (128, 64, 32)  # the first that divides the width is used
SHORTLIST_SIZE = 2048  # the most that Metal sorts in one launch, which the sampler needs
STATISTICS_ROWS = 2048  # sampled to estimate each column's mean and standard deviation
CHUNK_WEIGHTS = 2**21  # dequantized at a time while the copy is made

MIN_WIDTH = 1024  # rounding errors average out less well over a narrower row
MIN_SAVED_BYTES = 32 * 2**20  # a smaller saving would not pay for the added launches
MAX_SHARE_READ = 0.6  # of the output layer's bytes, since the copy also takes memory

_LAYER_TYPES = (nn.Linear, nn.Embedding, nn.QuantizedLinear, nn.QuantizedEmbedding)


class Shortlist(nn.Module):
    """Scores the likely tokens of an output layer exactly, and leaves out the others.

    Token ids are dealt into `size` buckets by their remainder, and the token that the copy scores
    highest in each bucket is a candidate. That takes one argmax, where a top-k would sort the
    whole vocabulary on Metal. The parameters are the copy alone, and are left unevaluated.
    """

    def __init__(self, output: Any, size: int = SHORTLIST_SIZE) -> None:
        super().__init__()
        self.vocabulary_size, width = _shape(output)
        if not (group_size := _group_size(width)):
            raise ValueError(f"A shortlist needs a width that is a multiple of 32, not {width}.")
        self.group_size, self.size = group_size, min(size, self.vocabulary_size)
        # A function, so that the output layer does not become a child of this module.
        self._exact_logits = functools.partial(_exact_logits, output)
        # From a list, since a lazy `mx.arange` would be launched again in every compiled call.
        self._buckets = mx.array(list(range(self.size)), mx.uint32)

        # Subtracting the mean row shifts all scores alike. Dividing each column by its standard
        # deviation, which `__call__` undoes, keeps a few large columns from being clipped.
        stride = max(1, self.vocabulary_size // STATISTICS_ROWS)
        sample = _rows(output, mx.arange(0, self.vocabulary_size, stride))
        dtype, sample = sample.dtype, sample.astype(mx.float32)
        mean_row, deviations = sample.mean(axis=0), sample.std(axis=0)
        smallest = deviations.mean() / 4 + 1e-6  # a column may be constant in the sample
        self.column_scales = mx.maximum(deviations, smallest).astype(dtype)

        padded_size = math.ceil(self.vocabulary_size / self.size) * self.size
        token_ids = self._token_ids(mx.arange(padded_size))
        if "bias" in output:
            self.bias = output.bias[token_ids]

        chunks: list[list[mx.array]] = []
        chunk_rows = max(1, CHUNK_WEIGHTS // width)
        for start in range(0, padded_size, chunk_rows):
            ids = token_ids[start : start + chunk_rows]
            if chunks:
                # MLX evaluates breadth first, and would otherwise dequantize many chunks at once.
                ids = mx.depends(ids, chunks[-1])
            rows = (_rows(output, ids).astype(mx.float32) - mean_row) / self.column_scales
            parts = _quantize(rows, group_size, dtype)
            # Evaluating one part evaluates all three, so that none keeps the chunk's rows alive.
            chunks.append(mx.depends(parts, parts))
        self.weight, self.scales, self.biases = (
            mx.concatenate(list(parts)) for parts in zip(*chunks, strict=True)
        )

    @staticmethod
    def saves_bytes(output: Any) -> bool:
        """Whether this layer is large, wide and precise enough for a shortlist to be worthwhile."""
        if not isinstance(output, _LAYER_TYPES):
            return False
        vocabulary_size, width = _shape(output)
        group_size = _group_size(width)
        if not group_size or width < MIN_WIDTH:
            return False
        whole = sum(array.nbytes for array in output.parameters().values())
        float_size = _rows(output, mx.array([0])).itemsize
        copied_row = width * BITS // 8 + 2 * float_size * width // group_size
        read = vocabulary_size * copied_row + SHORTLIST_SIZE * whole // vocabulary_size
        return bool(read <= MAX_SHARE_READ * whole and whole - read >= MIN_SAVED_BYTES)

    def __call__(self, hidden: mx.array) -> tuple[mx.array, mx.array]:
        """From a hidden state [1, width], exact logits [1, size] and their distinct ids [size]."""
        scaled = (hidden * self.column_scales).astype(self.scales.dtype)
        scores = mx.quantized_matmul(
            scaled, self.weight, self.scales, self.biases, group_size=self.group_size, bits=BITS
        )
        if "bias" in self:
            scores = scores + self.bias
        best = scores.reshape(-1, self.size).argmax(axis=0)  # a column for each bucket
        ids = self._token_ids(best * self.size + self._buckets)
        return self._exact_logits(hidden, ids), ids.astype(mx.int32)

    def _token_ids(self, rows: mx.array) -> mx.array:
        """The tokens that rows of the copy stand for. The rows that pad the copy to a multiple of
        `size` each repeat the first token of their bucket."""
        if self.vocabulary_size % self.size == 0:
            return rows
        return mx.where(rows < self.vocabulary_size, rows, rows % self.size)


def _shape(output: Any) -> tuple[int, int]:
    """The vocabulary size and the width."""
    if "scales" in output:
        return output.scales.shape[0], output.scales.shape[1] * output.group_size
    return output.weight.shape[0], output.weight.shape[1]


def _group_size(width: int) -> int | None:
    return next((size for size in GROUP_SIZES if width % size == 0), None)


def _quantized_parts(output: Any) -> list[mx.array]:
    return [output[name] for name in ("weight", "scales", "biases") if output.get(name) is not None]


def _layout(output: Any) -> dict[str, Any]:
    return {"group_size": output.group_size, "bits": output.bits, "mode": output.mode}


def _rows(output: Any, ids: mx.array) -> mx.array:
    """Those tokens' rows of the output layer, as floats."""
    if "scales" in output:
        return mx.dequantize(*(part[ids] for part in _quantized_parts(output)), **_layout(output))
    rows: mx.array = output.weight[ids]
    return rows


def _exact_logits(output: Any, hidden: mx.array, ids: mx.array) -> mx.array:
    if "scales" in output:
        # With each row as a matrix of its own, one launch reads the chosen rows where they lie.
        matrices = [part[:, None] for part in _quantized_parts(output)]
        first = mx.array(0, mx.uint32)  # the default index of `hidden` would take a launch
        logits = mx.gather_qmm(
            hidden, *matrices, lhs_indices=first, rhs_indices=ids, **_layout(output)
        ).reshape(1, -1)
    else:
        logits = hidden @ output.weight[ids].T
    return logits + output.bias[ids] if "bias" in output else logits


def _quantize(rows: mx.array, group_size: int, dtype: mx.Dtype) -> list[mx.array]:
    """Weight, scales and biases in MLX's 2-bit affine format.

    The four levels are -1.5, -0.5, 0.5 and 1.5 times a group's root mean square, which gives the
    least squared error on normally distributed weights. `mx.quantize` spreads them between the
    group's extremes, far from where most weights lie.
    """
    groups = rows.reshape(len(rows), -1, group_size)
    steps = mx.sqrt(groups.square().mean(axis=-1) + 1e-12)
    levels = mx.clip(groups / steps[..., None] + 2, 0, 3).astype(mx.uint32)
    shifts = mx.arange(0, 32, BITS, dtype=mx.uint32)
    weight = (levels.reshape(len(rows), -1, len(shifts)) << shifts).sum(axis=-1)
    return [weight, steps.astype(dtype), (-1.5 * steps).astype(dtype)]
