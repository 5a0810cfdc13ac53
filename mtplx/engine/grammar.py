"""Grammars through llguidance: masks for the output, and the spans that they force."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from mtplx.models.tokenizer import Tokenizer
from mtplx.types import Grammar, OptionError

MAX_SCHEMA_LENGTH = 2**20
# llguidance's translation of GBNF takes time that grows with the square of each.
MAX_GRAMMAR_LENGTH, MAX_GRAMMAR_RULES = 2**17, 1000
# One layout for JSON: more of it is forced, and a model cannot loop on whitespace.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@functools.lru_cache(maxsize=8)
def translate(grammar: Grammar) -> str:
    """The grammar in llguidance's own form, or an error that says what is wrong with it."""
    from llguidance import LLMatcher, grammar_from

    longest = MAX_SCHEMA_LENGTH if grammar.kind == "json_schema" else MAX_GRAMMAR_LENGTH
    if len(grammar.text) > longest:
        raise OptionError(f"{grammar.origin} is over the limit of {longest} characters.")
    if grammar.kind == "gbnf" and grammar.text.count("::=") > MAX_GRAMMAR_RULES:
        raise OptionError(f"{grammar.origin} is over the limit of {MAX_GRAMMAR_RULES} rules.")
    try:
        if grammar.kind == "json_schema":
            if not isinstance(json.loads(grammar.text), dict):
                raise ValueError("a schema is a JSON object")
            translated = LLMatcher.grammar_from_json_schema(grammar.text, defaults=JSON_LAYOUT)
        else:
            translated = grammar_from(grammar.kind, grammar.text)
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{grammar.origin} is not valid: {error}") from error
    if fault := LLMatcher.validate_grammar(translated):
        raise OptionError(f"{grammar.origin} is not valid: {fault.strip()[:500]}")
    return translated


@functools.lru_cache(maxsize=2)
def _vocabulary(tokenizer: Tokenizer, size: int) -> Any:
    from llguidance.hf import from_tokenizer

    try:
        return from_tokenizer(
            tokenizer.wrapped._tokenizer, size, sorted(tokenizer.end_tokens) or None
        )
    except ValueError as error:
        raise OptionError(f"Grammars do not work with this model's tokenizer: {error}") from error


class Matcher:
    """Follows one reply through a grammar. Only `advance` leaves a trace."""

    def __init__(self, grammar: Grammar, tokenizer: Tokenizer, size: int) -> None:
        from llguidance import LLMatcher

        self._matcher = LLMatcher(_vocabulary(tokenizer, size), translate(grammar), log_level=0)
        self._origin, self._size, self._ends = grammar.origin, size, tokenizer.end_tokens
        self.consumed = 0
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise OptionError(f"{self._origin} failed: {self._matcher.get_error()[:500]}")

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
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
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
