"""GBNF, llama.cpp's notation for grammars, translated into Lark with the same language."""

from mtplx.engine.grammar.gbnf.lexemes import divide
from mtplx.engine.grammar.gbnf.nodes import reachable
from mtplx.engine.grammar.gbnf.parser import parse
from mtplx.engine.grammar.gbnf.rewriting import simplified
from mtplx.engine.grammar.gbnf.tokens import resolve_tokens
from mtplx.engine.grammar.gbnf.writer import write_lark
from mtplx.engine.grammar.limits import MAX_GRAMMAR_LENGTH, check_limit
from mtplx.models.tokenizer import Tokenizer


def to_lark(text: str, tokenizer: Tokenizer | None = None) -> str:
    """Token references need `tokenizer`. Without it, their Lark is only good for validation."""
    check_limit(len(text), MAX_GRAMMAR_LENGTH, "characters")
    root = simplified(parse(text))
    resolve_tokens([node for node in reachable(root) if node.kind == "tokens"], tokenizer)
    return write_lark(*divide(root))
