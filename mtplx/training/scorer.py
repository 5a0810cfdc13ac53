"""Turn a head's features into the logits that the served head would draft from."""

from typing import Any

import mlx.core as mx
import numpy as np

from mtplx.kernels.copies import LEVELS
from mtplx.kernels.interface import to_numpy
from mtplx.models.decoder import apply_output_layer
from mtplx.training.examples import Example
from mtplx.training.teacher import Teacher
from mtplx.training.unroll import copy_levels

CHUNK_LOGITS = 2**20  # scored at once


class Scorer:
    """The logits of one example's rows, over the tokens that the served head could draft."""

    def __init__(
        self, model: Teacher, example: Example, listed: Any, copy_bonuses: mx.array | None
    ) -> None:
        self._model, self._output, self._bonuses = model, None, None
        if listed is None:
            self.ids = np.arange(model.target.args.vocab_size)
            return
        self.ids = np.union1d(listed, example.known_tokens)
        self._output = model.operations.output_rows(model.target.output, mx.array(self.ids))
        self.levels = copy_levels(example, self.ids)
        self._is_unlisted = ~np.isin(self.ids, listed)
        self._bonuses = np.zeros(LEVELS) if copy_bonuses is None else to_numpy(copy_bonuses)

    def chunks(self, num_rows: int) -> list[slice]:
        """Each starts at an even row."""
        count = 2 * max(1, CHUNK_LOGITS // len(self.ids) // 2)
        return [slice(start, start + count) for start in range(0, num_rows, count)]

    def plain(self, states: mx.array) -> Any:
        target = self._model.target
        if self._output is None:
            logits = apply_output_layer(target.output, states.astype(target.dtype))
            return to_numpy(logits.astype(mx.float32))
        return to_numpy(self._model.operations.matmul(states, self._output, (False, True)))

    def of_head(self, features: mx.array, rows: slice) -> Any:
        logits = self.plain(features[rows])
        if self._bonuses is not None:
            logits += self._bonuses[self.levels[rows]]
            logits[(self.levels[rows] == 0) & self._is_unlisted] = -np.inf
        return logits
