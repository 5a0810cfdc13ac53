"""The batch and the KV cache with which a head runs over whole examples at once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mtplx.kernels.copies import MAX_MATCH_LENGTH, WINDOW
from mtplx.training.examples import Example
from mtplx.training.operations import TrainingOps


class HeadInputs(NamedTuple):
    """Parts of several examples, concatenated.

    Each row is a token and the target model's hidden states at the position before it.
    """

    embedded: mx.array  # [rows, width]
    hidden: mx.array  # [rows, width]
    aux_states: list[mx.array]  # each [rows, width]
    counts: list[int]  # the rows of each example


class Batch(NamedTuple):
    prompts: HeadInputs  # these only supply keys and values
    answers: HeadInputs
    target_states: mx.array  # the target model's next hidden state at each row of the answers


def make_batch(examples: list[Example], embed: Callable[[mx.array], mx.array]) -> Batch:
    def rows(parts: list[slice]) -> HeadInputs:
        pairs = list(zip(examples, parts, strict=True))
        tokens = np.concatenate([e.tokens[1:][part] for e, part in pairs])
        hidden, *aux_states = (
            mx.array(np.concatenate([e.states[part, i] for e, part in pairs])).astype(mx.float32)
            for i in range(examples[0].states.shape[1])
        )
        embedded = embed(mx.array(tokens)).astype(mx.float32)
        return HeadInputs(embedded, hidden, aux_states, [part.stop - part.start for part in parts])

    target_states = np.concatenate([e.states[e.prompt_length :, 0] for e in examples])
    return Batch(
        rows([slice(0, e.prompt_length - 1) for e in examples]),
        rows([slice(e.prompt_length - 1, len(e.states) - 1) for e in examples]),
        mx.array(target_states).astype(mx.float32),
    )


def with_dropout(batch: Batch, rate: float, seed: int) -> Batch:
    """Dropout on the answers' input states. It does not rescale, since the head normalises them."""
    random, rows = np.random.default_rng(seed), batch.answers
    hidden, *aux_states = (
        states * (mx.array(random.random(states.shape, np.float32)) >= rate)
        for states in (rows.hidden, *rows.aux_states)
    )
    return batch._replace(answers=rows._replace(hidden=hidden, aux_states=aux_states))


def copy_levels(example: Example, ids: Any) -> Any:
    """The copy level (kernels/copies.py) of each of the sorted `ids` at each row of the answer."""
    tokens = example.known_tokens
    known = np.arange(len(example.history) + example.prompt_length, len(tokens) - 1)
    columns, padded = np.searchsorted(ids, tokens), np.append(tokens, [-1] * MAX_MATCH_LENGTH)
    levels = np.zeros((len(known), len(ids)), np.uint8)
    behind = known[:, None] - np.arange(len(tokens))
    row, at = np.nonzero((behind >= 0) & (behind < WINDOW))
    for matched in range(MAX_MATCH_LENGTH + 1):
        levels[row, columns[at]] = 1 + matched
        same = padded[at - 1 - matched] == padded[known[row] - matched]
        row, at = row[same], at[same]
    return levels


class UnrolledCache:
    """A KV cache for training.

    It takes the prompt, and then the whole answer once for each draft step.
    """

    def __init__(self, ops: TrainingOps) -> None:
        self._ops, self.offset = ops, 0
        self._keys: list[mx.array] = []
        self._values: list[mx.array] = []

    def append(self, keys: mx.array, values: mx.array) -> None:
        self._keys.append(keys.squeeze(0))
        self._values.append(values.squeeze(0))
        self.offset = self._keys[0].shape[1]

    def attend(
        self, queries: mx.array, scale: float, causal: bool = True, kernels: object = None
    ) -> mx.array:
        """The serving `kernels` have no gradients, so they are not used."""
        shape = (*queries.shape[:3], self._values[0].shape[-1])
        if len(self._keys) == 1:
            return mx.zeros(shape)  # nothing reads a prompt's output
        keys, values = (mx.concatenate(parts, axis=1) for parts in (self._keys, self._values))
        rows, matmul = queries.shape[2], self._ops.matmul
        grouped = (queries * scale).reshape(len(keys), -1, queries.shape[3])
        scores = matmul(grouped, keys, (False, True))
        masked = scores.reshape(-1, rows, keys.shape[1]) + self._mask(rows)
        weights = self._ops.softmax(masked.reshape(scores.shape))
        return matmul(weights, values).reshape(shape)

    def _mask(self, rows: int) -> mx.array:
        """The attention mask for the current draft step.

        A row sees the entries made from the target model's states up to where its draft began, and
        then one entry from each later step of that draft.
        """
        row, chained = np.arange(rows)[:, None], len(self._keys) - 2
        seen = [np.arange(self.offset + rows) <= np.maximum(self.offset + row - chained, 0)]
        seen += [row - back == row.T for back in reversed(range(chained))]
        return mx.array(np.where(np.concatenate(seen, axis=1), np.float32(0), np.float32(-1e30)))
