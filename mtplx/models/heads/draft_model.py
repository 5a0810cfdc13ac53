"""A whole small model in a head's place. It reads tokens, and no hidden states."""

from collections.abc import Sequence

import mlx.core as mx

from mtplx.kernels.interface import Span
from mtplx.models.heads.base import Head, HeadOutput, last_row_indexes
from mtplx.models.layers.model_cache import ModelCache
from mtplx.models.target import ForwardBatch, Target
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
    hidden_layers = None

    def __init__(self, model: Target, vocabulary_size: int) -> None:
        self._model, self._vocabulary_size = model, vocabulary_size

    def new_cache(self, target_cache: ModelCache) -> ModelCache:
        return self._model.new_cache()

    def fill(self, tokens: mx.array, states: mx.array, spans: Sequence[Span]) -> None:
        self._model.forward(ForwardBatch(tokens, spans))

    def step(self, tokens: mx.array, states: mx.array, spans: Sequence[Span]) -> HeadOutput:
        logits = self._model.forward(ForwardBatch(tokens, spans, last_row_indexes(spans))).logits
        assert logits is not None
        return HeadOutput(logits, mx.zeros((len(spans), 1)))

    def logits(self, features: mx.array) -> mx.array:
        # Models of one family may pad the same vocabulary to different sizes.
        return features[:, : self._vocabulary_size]
