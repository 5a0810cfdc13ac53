"""Turns each kind of grammar into llguidance's own form."""

import functools
import json

from mtplx.engine.grammar import json_schema
from mtplx.engine.grammar.limits import (
    MAX_GRAMMAR_LENGTH,
    MAX_GRAMMAR_RULES,
    MAX_SCHEMA_LENGTH,
    GrammarError,
    check_limit,
)
from mtplx.engine.grammar.native import MAX_MESSAGE_LENGTH, validate
from mtplx.types import Grammar, OptionError


@functools.lru_cache(maxsize=8)
def translate(grammar: Grammar) -> str:
    """The grammar in llguidance's own form, or an error that says what is wrong with it."""
    try:
        if grammar.kind == "json_schema":
            return _translate_schema(grammar)
        return _translate_rules(grammar)
    except GrammarError as error:
        raise OptionError(f"{grammar.origin} {error}") from error


def _translate_schema(grammar: Grammar) -> str:
    check_limit(len(grammar.text), MAX_SCHEMA_LENGTH, "characters")
    try:
        schema = json.loads(grammar.text)
    except (ValueError, RecursionError) as error:
        raise GrammarError(f"is not valid: {error}") from error
    return json_schema.as_grammar(json_schema.enforceable(schema, grammar.origin))


def _translate_rules(grammar: Grammar) -> str:
    from llguidance import grammar_from

    # A Lark grammar may hold JSON schemas, such as those of a request's tools.
    longest = MAX_GRAMMAR_LENGTH if grammar.kind == "gbnf" else MAX_SCHEMA_LENGTH
    check_limit(len(grammar.text), longest, "characters")
    if grammar.kind == "gbnf":
        check_limit(grammar.text.count("::="), MAX_GRAMMAR_RULES, "rules")
    try:
        translated = grammar_from(grammar.kind, grammar.text)
    except (ValueError, RecursionError) as error:
        raise GrammarError(f"is not valid: {error}") from error
    if fault := validate(translated).error:
        raise GrammarError(f"is not valid: {fault[:MAX_MESSAGE_LENGTH]}")
    return translated
