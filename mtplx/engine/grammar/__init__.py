"""Grammars through llguidance: masks for the output, and the spans that they force."""

from mtplx.engine.grammar.limits import MAX_GRAMMAR_LENGTH, MAX_GRAMMAR_RULES, MAX_SCHEMA_LENGTH
from mtplx.engine.grammar.matcher import Matcher
from mtplx.engine.grammar.translation import translate

__all__ = ["MAX_GRAMMAR_LENGTH", "MAX_GRAMMAR_RULES", "MAX_SCHEMA_LENGTH", "Matcher", "translate"]
