"""Draft from part of the vocabulary: the common tokens, the special ones and the context's own."""

from dataclasses import dataclass, field
from typing import NamedTuple

import mlx.core as mx

from mtplx.kernels.interface import Projection, concatenate, to_list
from mtplx.models.loader import LoadedModel

# Adding a token to a part copies all of its rows again. So once a part has this many tokens, new
# ones start a second part.
MAX_RECENT_TOKENS = 64


class Part(NamedTuple):
    """Some tokens, and their rows of the output layer."""

    tokens: list[int]
    output: Projection


@dataclass
class ContextTokens:
    """The tokens that one sequence adds to the common ones."""

    num_read: int = 0  # of the sequence's tokens
    added: set[int] = field(default_factory=set)
    parts: list[Part] = field(default_factory=list)  # at most two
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
        self.common_logits = self._kernels.slice_lm_head(self._whole_output, self._ids)

    def logits(
        self, features: mx.array, common: mx.array, tokens: list[int], context: ContextTokens
    ) -> tuple[mx.array, mx.array]:
        """The logits, and the token of each column. `common` is from `common_logits`."""
        new = set(tokens[context.num_read :]) - self._common - context.added
        context.num_read = len(tokens)
        if new or (self._special and not context.added):
            self._add(context, (new | self._special) - context.added)
        parts = [common]
        for part in context.parts:
            parts.append(part.output(features))
        return concatenate(parts, axis=-1), self._ids if context.ids is None else context.ids

    def _add(self, context: ContextTokens, new: set[int]) -> None:
        context.added |= new
        tokens, parts = sorted(new), context.parts
        if parts and len(parts[-1].tokens) < MAX_RECENT_TOKENS:
            tokens = parts.pop().tokens + tokens
        elif len(parts) > 1:
            tokens, parts = sorted(context.added), []
        output = self._kernels.slice_lm_head(self._whole_output, mx.array(tokens))
        context.parts = [*parts, Part(tokens, output)]
        added = [token for part in context.parts for token in part.tokens]
        context.ids = mx.concatenate([self._ids, mx.array(added)])
