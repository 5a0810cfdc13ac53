"""Tokens and confidences in one launch: a verify pass's samples, and the head's output."""

from collections.abc import Sequence

import mlx.core as mx

from mtplx.kernels import sampling
from mtplx.kernels.metal.launch import GROUP_THREADS, launch


def reference(
    logits: mx.array, params: Sequence[sampling.SamplingParams], ids: mx.array | None
) -> list[mx.array]:
    return list(sampling.sample(logits, params, ids))


def kernel(
    logits: mx.array, params: Sequence[sampling.SamplingParams], ids: mx.array | None
) -> list[mx.array]:
    rows, size = logits.shape
    whole = [[d.top_k if d.top_k < size else 0, d.key & 0xFFFFFFFF, d.key >> 32] for d in params]
    return launch(
        "sample",
        {
            "logits": logits,
            "ids": mx.array([0]) if ids is None else ids,
            "shares": mx.array([[d.temperature, d.top_p, d.min_p] for d in params], mx.float32),
            "whole": mx.array(whole, mx.uint32),
        },
        {"tokens": ((rows,), mx.int32), "confidence": ((rows,), mx.float32)},
        {"T": logits.dtype, "MAPPED": ids is not None},
        grid=(GROUP_THREADS, rows, 1),
        group=(GROUP_THREADS, 1, 1),
    )
