"""What must be known about a Lark grammar before llguidance compiles it."""

import json
import re

MAX_FORCED_LITERAL = 4096  # characters, with quotes and escapes
NO_FORCING = '%llguidance {"no_forcing": true}'

# A string, a comment or a regex, which are skipped; or a reference such as <think> or <[12]>.
_LEXEME = re.compile(
    r'"(?:[^"\\]|\\.)*+"?|(?:#|//).*|/(?:[^/\\]|\\.)*+/?|(?P<reference><[^<>\s]++>)'
)


def names_tokens(translated: str) -> bool:
    """Whether a grammar in llguidance's form refers to a token by its name or id."""
    sources = [translated]
    if translated.lstrip().startswith("{"):  # a list of grammars
        sources = [each.get("lark_grammar") or "" for each in json.loads(translated)["grammars"]]
    return any(match["reference"] for source in sources for match in _LEXEME.finditer(source))


def needs_forcing_off(source: str) -> bool:
    """Whether llguidance must not work out the text that a Lark grammar or a JSON schema forces.

    It cannot roll back an ordinary token that was forced by id. And it goes through all the rest
    of a literal after every rollback, while it holds the GIL.
    """
    lexemes = (match[0] for match in _LEXEME.finditer(source))
    return any(each.startswith("<[") or _is_long_literal(each) for each in lexemes)


def _is_long_literal(lexeme: str) -> bool:
    return lexeme.startswith('"') and len(lexeme) > MAX_FORCED_LITERAL
