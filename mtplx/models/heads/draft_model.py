"""A whole small model in a head's place. It reads tokens and ignores the trunk's states."""

from collections.abc import Sequence

import mlx.core as mx

from mtplx.kernels.interface import Span
from mtplx.models.heads.mtp import Head, Step, last_rows
from mtplx.models.layers.caches import ModelCache
from mtplx.models.target import HiddenStates, Segment, Target
from mtplx.models.tokenizer import Tokenizer
from mtplx.types import SIMPLE, ModelError


def check_vocabulary(ours: Tokenizer, theirs: Tokenizer, name: str) -> None:
    mine, other = ours.wrapped.get_vocab(), theirs.wrapped.get_vocab()
    if mine != other:
        differing = sum(other.get(text) != token for text, token in mine.items())
        raise ModelError(
            f"{name} has another vocabulary ({len(other)} tokens against {len(mine)}, with "
            f"{differing} of ours missing or moved). Draft with a model of the same family."
        )


class DraftModel(Head):
    kind = SIMPLE
    first_token = 0

    def __init__(self, model: Target, vocabulary_size: int) -> None:
        self._model, self._vocabulary_size = model, vocabulary_size

    def new_cache(self, trunk: ModelCache) -> ModelCache:
        return self._model.new_cache()

    def read(self, features: HiddenStates) -> mx.array:
        return mx.zeros((len(features.hidden), 1))

    def fill(self, tokens: mx.array, states: mx.array, spans: Sequence[Span]) -> None:
        self._model.forward(tokens, [Segment(*span) for span in spans])

    def step(self, tokens: mx.array, states: mx.array, spans: Sequence[Span]) -> Step:
        hidden = self._model.forward(tokens, [Segment(*span) for span in spans]).hidden
        # Models of one family may pad the same vocabulary to different sizes.
        logits = self._model.logits(last_rows(hidden, spans))[:, : self._vocabulary_size]
        return Step(logits, mx.zeros((len(spans), 1)))
