"""Follows a reply through a grammar, token by token."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mtplx.engine.grammar.lark import names_tokens
from mtplx.engine.grammar.native import MAX_MESSAGE_LENGTH, on_large_stack, parser_limits
from mtplx.engine.grammar.translation import translate
from mtplx.engine.grammar.vocabulary import vocabulary
from mtplx.models.tokenizer import Tokenizer
from mtplx.types import Grammar, OptionError


class Matcher:
    """Follows one reply through a grammar. Only `advance` leaves a trace."""

    def __init__(self, grammar: Grammar, tokenizer: Tokenizer, size: int) -> None:
        from llguidance import LLMatcher

        translated = translate(grammar)
        has_references = names_tokens(translated)
        if has_references:
            translated = translate(grammar, tokenizer)
        tokens = vocabulary(tokenizer, size, added_tokens_are_text=not has_references)
        self._matcher = on_large_stack(
            lambda: LLMatcher(tokens, translated, log_level=0, limits=parser_limits())
        )
        self._origin, self._size, self._ends = grammar.origin, size, tokenizer.end_tokens
        self.consumed = 0
        self._check(self._matcher)

    def _check(self, matcher: Any) -> None:
        if matcher.is_error():
            raise OptionError(f"{self._origin} failed: {matcher.get_error()[:MAX_MESSAGE_LENGTH]}")

    def advance(self, token: int) -> bool:
        """Take a token if the grammar allows it."""
        taken = token not in self._ends and self._matcher.try_consume_tokens([token]) == 1
        self.consumed += taken
        return taken

    def rewind(self, consumed: int) -> None:
        if consumed < self.consumed:
            self._matcher.rollback(self.consumed - consumed)
        self.consumed = consumed

    def allowed(self) -> Any:
        """A boolean for each token of the vocabulary."""
        # llguidance caches its last mask and keeps it through a rollback, after which it can be
        # returned for other text. A mask that is made on a copy is never cached in the original.
        matcher = self._matcher.deep_copy()
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        self._check(matcher)
        return np.unpackbits(bits, count=self._size, bitorder="little").view(bool)

    def forced(self) -> list[int]:
        return [] if self._matcher.is_stopped() else self._matcher.compute_ff_tokens()

    def constrain_draft(self, guesses: Sequence[int], most: int) -> tuple[list[int], int]:
        """Guesses up to the first that the grammar forbids, then what it forces; and how many
        of these were guesses."""
        start, kept = self.consumed, 0
        while kept < len(guesses):
            forced = self.forced()
            if forced[:1] not in ([], [guesses[kept]]) or not self.advance(guesses[kept]):
                break
            kept += 1
        tokens = [*guesses[:kept], *self.forced()[: max(0, most - kept)]]
        self.rewind(start)
        return tokens, kept
