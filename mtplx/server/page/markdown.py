"""Turn a model's Markdown into HTML that is safe to put in the page."""

import html
from collections.abc import Sequence
from typing import Any

import nh3
import pygments
from markdown_it import MarkdownIt
from markdown_it.token import Token
from pygments.formatters.html import HtmlFormatter
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name

from mtplx.markdown_rules import newline_with_indent

LINK_SCHEMES = {"http", "https", "mailto"}
TAGS = {
    *("p", "br", "hr", "h1", "h2", "h3", "h4", "h5", "h6", "blockquote", "ul", "ol", "li"),
    *("em", "strong", "s", "a", "code", "pre", "span", "table", "thead", "tbody", "tr", "th", "td"),
}
ATTRIBUTES = {
    "*": {"data-line"},
    "a": {"href"},
    "ol": {"start"},
    "pre": {"data-language"},
    "span": {"class"},  # only Pygments writes spans
    "th": {"data-align"},
    "td": {"data-align"},
}
# A lexer's regular expressions hold the GIL, and some take quadratic time. So only common
# languages are highlighted, in blocks of ordinary size.
LANGUAGES = {
    *("bash", "sh", "shell", "zsh", "console", "c", "cpp", "c++", "csharp", "css", "diff"),
    *("dockerfile", "go", "html", "ini", "java", "javascript", "js", "jsx", "json", "kotlin"),
    *("lua", "makefile", "php", "python", "py", "python3", "r", "ruby", "rust", "sql", "swift"),
    *("toml", "typescript", "ts", "tsx", "xml", "yaml"),
}
MAX_HIGHLIGHTED_LENGTH, MAX_HIGHLIGHTED_LINE = 12_000, 300
MAX_NESTING = 24  # each level of a list counts twice

_FORMATTER = HtmlFormatter(nowrap=True, classprefix="code-")


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        """A link of any other kind stays text, and so does a relative one."""
        scheme, colon, _ = url.lower().partition(":")
        return bool(colon) and scheme in LINK_SCHEMES


def _lexer(info: str) -> Lexer | None:
    """The lexer that a code fence names in its first word."""
    language = info.strip().lower().partition(" ")[0]
    return get_lexer_by_name(language, stripnl=False) if language in LANGUAGES else None


def _is_quick_to_highlight(code: str) -> bool:
    longest_line = max(map(len, code.split("\n")))
    return len(code) <= MAX_HIGHLIGHTED_LENGTH and longest_line <= MAX_HIGHLIGHTED_LINE


def _code_block(renderer: Any, tokens: Sequence[Token], index: int, *_: Any) -> str:
    token = tokens[index]
    lexer = _lexer(token.info)
    if lexer and _is_quick_to_highlight(token.content):
        code = pygments.highlight(token.content, lexer, _FORMATTER)
    else:
        code = html.escape(token.content)
    token.attrSet("data-language", lexer.name if lexer else "Code")
    code = code.removesuffix("\n")
    return f"<pre{renderer.renderAttrs(token)}><code>{code}</code></pre>"


def _annotate(token: Token) -> None:
    """Give a block the line on which its text starts, from which the page finds the draft tokens
    in it. A cell's alignment cannot stay a style, which the page's policy forbids."""
    if token.map and token.type != "inline":
        start = token.map[0]
        token.attrSet("data-line", start + 1 if token.type == "fence" else start)
    if style := token.attrs.pop("style", None):
        token.attrSet("data-align", str(style).removeprefix("text-align:"))


# An image becomes a link. References are off because each use repeats an address of any length.
_PARSER = _Parser("js-default", {"html": False, "maxNesting": MAX_NESTING})
_PARSER.disable(["image", "reference"])
_PARSER.inline.ruler.at("newline", newline_with_indent)
_PARSER.add_render_rule("softbreak", lambda *_: "<br>")
_PARSER.add_render_rule("hardbreak", lambda *_: "<br>")
_PARSER.add_render_rule("fence", _code_block)
_PARSER.add_render_rule("code_block", _code_block)
_CLEANER = nh3.Cleaner(
    tags=TAGS,
    attributes=ATTRIBUTES,
    url_schemes=LINK_SCHEMES,
    set_tag_attribute_values={"a": {"target": "_blank"}},
)


def render(text: str) -> str:
    """HTML in `text` stays text. The sanitiser is a second guard, behind the parser."""
    tokens = _PARSER.parse(text)
    if any(token.level >= MAX_NESTING - 1 for token in tokens):  # the parser drops what is deeper
        tokens = [Token("code_block", "code", 0, content=text, map=[0, 0])]
    for token in tokens:
        _annotate(token)
    return _CLEANER.clean(_PARSER.renderer.render(tokens, _PARSER.options, {}))
