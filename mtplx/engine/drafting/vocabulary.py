"""Draft over part of the vocabulary: the common tokens, the special ones and the context's own."""

import mlx.core as mx

from mtplx.engine.sequence import Sequence
from mtplx.kernels.interface import Projection, to_list
from mtplx.models.loader import LoadedModel


class DraftVocabulary:
    """The context supplies names and other languages."""

    def __init__(self, model: LoadedModel, size: int) -> None:
        """The head's own list, or else `size` low ids: tokenizers put common text first."""
        assert model.head
        own = model.head.vocabulary
        self._ids = mx.arange(min(size, model.vocabulary_size)) if own is None else own
        self._model, self._listed = model, set(to_list(self._ids))
        added = model.tokenizer.wrapped.added_tokens_decoder
        self._special = {token for token in added if token < model.vocabulary_size} - self._listed
        self._common = model.backend.slice_lm_head(model.target.output, self._ids)

    def logits(self, sequence: Sequence, hidden: mx.array) -> tuple[mx.array, mx.array]:
        """Scores, and the token of each."""
        rare: Projection | None
        seen, known, rare, ids = sequence.drafting.get("rare", (0, set(), None, self._ids))
        fresh = set(sequence.tokens[seen:]) - self._listed - known
        if fresh or (self._special and not known):
            known = known | fresh | self._special
            own = mx.array(sorted(known))
            rare, ids = (
                self._model.backend.slice_lm_head(self._model.target.output, own),
                mx.concatenate([self._ids, own]),
            )
        sequence.drafting["rare"] = len(sequence.tokens), known, rare, ids
        common = self._common(hidden)
        return mx.concatenate([common, rare(hidden)], axis=-1) if rare else common, ids
