"""Draft from part of the vocabulary: the common tokens, the special ones and the context's own."""

from dataclasses import dataclass, field

import mlx.core as mx

from mtplx.kernels.interface import Projection, to_list
from mtplx.models.loader import LoadedModel


@dataclass
class ContextTokens:
    """The tokens that one sequence adds to the common ones, with their rows of the output layer."""

    num_read: int = 0  # of the sequence's tokens
    added: set[int] = field(default_factory=set)
    output: Projection | None = None
    ids: mx.array | None = None  # the common tokens, then the added ones


class DraftVocabulary:
    """The context supplies names and other languages."""

    def __init__(self, model: LoadedModel, size: int) -> None:
        """The common tokens are the head's own list, or else the first `size` ids, since tokenizers
        put common text first."""
        assert model.head
        listed = model.head.vocabulary
        self._ids = mx.arange(min(size, model.vocabulary_size)) if listed is None else listed
        self._common = set(to_list(self._ids))
        special = model.tokenizer.added_tokens
        self._special = {token for token in special if token < model.vocabulary_size} - self._common
        self._kernels, self._whole_output = model.platform.kernels, model.head.output
        self._output = self._kernels.slice_lm_head(self._whole_output, self._ids)

    def logits(
        self, features: mx.array, tokens: list[int], context: ContextTokens
    ) -> tuple[mx.array, mx.array]:
        """The logits, and the token of each column."""
        new = set(tokens[context.num_read :]) - self._common - context.added
        context.num_read = len(tokens)
        if new or (self._special and not context.added):
            context.added |= new | self._special
            ids = mx.array(sorted(context.added))
            context.output = self._kernels.slice_lm_head(self._whole_output, ids)
            context.ids = mx.concatenate([self._ids, ids])
        common = self._output(features)
        if context.output is None or context.ids is None:
            return common, self._ids
        return mx.concatenate([common, context.output(features)], axis=-1), context.ids
