"""The shape and the initial weights of a new head."""

import time
from collections.abc import Iterator

import mlx.core as mx
import numpy as np

from mtplx.models.families.llama import head_block
from mtplx.models.heads.mtp_module import HeadModule
from mtplx.models.heads.mtp_recipe import qwen_layer, share_rope
from mtplx.training.examples import StoredExample
from mtplx.training.head import TrainableHead
from mtplx.training.teacher import Teacher
from mtplx.training.unroll import Batch, make_batch

AUX_LAYER_FRACTIONS = (0.5, 0.75)  # of the target model's layers
MLP_RATIO = 1.6  # the head's MLP width over the target model's hidden size
INITIAL_COPY_BONUSES = (0.0, 0.2, 1.5, 2.4, 3.0, 3.4, 3.8, 4.5)
RIDGE = 0.5  # times the number of inputs
CHUNK_TOKENS = 4096


def aux_layers(layers: int) -> tuple[int, ...]:
    """The target model's layers whose outputs the head reads as auxiliary hidden states."""
    return tuple(sorted({max(0, round(layers * fraction) - 1) for fraction in AUX_LAYER_FRACTIONS}))


def empty_head(model: Teacher, kv_heads: int, mlp_width: int) -> TrainableHead:
    """A head with random weights, whose attention heads are grouped as the target model's are."""
    args = model.target.args
    heads = kv_heads * (args.num_attention_heads // args.num_key_value_heads)
    block = head_block(args, mlp_width, heads, kv_heads)
    share_rope(block, model.target)
    num_aux = len(aux_layers(len(model.target.layers)))
    module = HeadModule(block, args.hidden_size, args.rms_norm_eps, num_aux)
    module.copy_bonuses = mx.array(INITIAL_COPY_BONUSES)
    model.operations.adapt(module)
    return TrainableHead(module, qwen_layer(block, None), model.operations)


def new_head(model: Teacher, examples: list[StoredExample]) -> TrainableHead:
    """A head with half the target model's attention heads and a narrow MLP.

    A smaller head trains on more tokens in the same time.
    """
    args = model.target.args
    mx.random.seed(0)
    kv_heads = max(1, args.num_key_value_heads // 2)
    trainable = empty_head(model, kv_heads, 64 * round(MLP_RATIO * args.hidden_size / 64))
    head, block = trainable.module, trainable.module.layers[0]
    for linear in (block.self_attn.o_proj, block.mlp.down_proj):
        linear.weight = mx.zeros_like(linear.weight)
    batch = next(_batches(model, examples))
    rows = batch.answers
    inputs = [rows.embedded, rows.hidden, *rows.aux_states]
    for norm, x in zip(head.input_norms, inputs, strict=True):
        norm.weight = mx.rsqrt(norm(x).square().mean(0) + 1e-3)  # every input at the same scale
        norm.freeze()
    head.norm.weight = mx.sqrt(batch.target_states.square().mean(0) + 1e-6)
    mx.eval(head.parameters())
    return trainable


def fit_input_matrices(
    head: HeadModule, model: Teacher, examples: list[StoredExample], seconds: float
) -> None:
    """Fit the head's input matrices to predict the next hidden state, by ridge regression.

    It uses as many examples as it can read in `seconds`.
    """
    ops, deadline = model.operations, time.monotonic() + seconds
    gram, moments = mx.array(0.0), mx.array(0.0)
    for batch in _batches(model, examples):
        rows = batch.answers
        aux_states = [
            norm(state) for norm, state in zip(head.tap_norms, rows.aux_states, strict=True)
        ]
        x = mx.concatenate([head.halves(rows.embedded, rows.hidden), *aux_states], axis=-1)
        gram += ops.matmul(x, x, (True, False))
        moments += ops.matmul(x, batch.target_states / head.norm.weight, (True, False))
        mx.eval(gram, moments)
        if time.monotonic() > deadline:
            break
    system = np.array(gram)
    system[np.diag_indices_from(system)] += RIDGE * len(system)
    solved = np.linalg.solve(system, np.array(moments)).T
    parts = np.split(solved, [head.fc.weight.shape[1]], axis=1)
    head.fc.weight, head.tap_fc.weight = (mx.array(np.ascontiguousarray(p)) for p in parts)


def _batches(model: Teacher, examples: list[StoredExample]) -> Iterator[Batch]:
    count = max(1, CHUNK_TOKENS // max(len(e.tokens) for e in examples))
    for start in range(0, len(examples), count):
        yield make_batch([e.read() for e in examples[start : start + count]], model.target.embed)
