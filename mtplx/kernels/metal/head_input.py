"""The head's embedding, two norms and concatenation. Its reference is in ../registry.py."""

from typing import Any

import mlx.core as mx

from mtplx.kernels.metal.launch import GROUP_THREADS, launch


def kernel(
    tokens: mx.array, states: mx.array, embedding: Any, token_norm: Any, state_norm: Any
) -> list[mx.array]:
    rows, width = states.shape
    return launch(
        "head_input",
        {
            "tokens": tokens,
            "states": states,
            "codes": embedding.weight,
            "scales": embedding.scales,
            "biases": embedding.biases,
            "token_gain": token_norm.weight,
            "state_gain": state_norm.weight,
            "eps": mx.array([token_norm.eps]),
        },
        {"joined": ((rows, 2 * width), states.dtype)},
        {"T": states.dtype, "BITS": embedding.bits, "GROUP": embedding.group_size},
        grid=(GROUP_THREADS, 2, rows),
        group=(GROUP_THREADS, 1, 1),
    )
