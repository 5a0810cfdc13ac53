"""What must be known about a Lark grammar before llguidance compiles it."""

import json
import re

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


def safe_to_rewind(lark: str) -> str:
    """Turn off forcing if a token is named by id: llguidance cannot roll back an ordinary one."""
    references = (match["reference"] or "" for match in _LEXEME.finditer(lark))
    if any(reference.startswith("<[") for reference in references):
        return lark + '\n%llguidance {"no_forcing": true}'
    return lark
