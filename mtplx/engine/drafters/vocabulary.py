"""Draft over part of the vocabulary: the low ids, the special tokens and the context's own."""

import mlx.core as mx

from mtplx.engine.sequence import Sequence
from mtplx.kernels.interface import Projection
from mtplx.models.loader import Loaded


class Trimmed:
    """Tokenizers number their commonest tokens first. The context supplies other languages."""

    def __init__(self, model: Loaded, size: int) -> None:
        self._model, self._size = model, min(size, model.vocabulary_size)
        added = model.tokenizer.wrapped.added_tokens_decoder
        self._special = {token for token in added if self._size <= token < model.vocabulary_size}
        self._ids = mx.arange(self._size)
        self._common = model.backend.narrow(model.target.output, self._ids)

    def logits(self, sequence: Sequence, hidden: mx.array) -> tuple[mx.array, mx.array]:
        """Scores, and the token of each."""
        rare: Projection | None
        seen, known, rare, ids = sequence.drafting.get("rare", (0, set(), None, self._ids))
        fresh = {token for token in sequence.tokens[seen:] if token >= self._size} - known
        if fresh or (self._special and not known):
            known = known | fresh | self._special
            own = mx.array(sorted(known))
            rare, ids = (
                self._model.backend.narrow(self._model.target.output, own),
                mx.concatenate([self._ids, own]),
            )
        sequence.drafting["rare"] = len(sequence.tokens), known, rare, ids
        common = self._common(hidden)
        return mx.concatenate([common, rare(hidden)], axis=-1) if rare else common, ids
