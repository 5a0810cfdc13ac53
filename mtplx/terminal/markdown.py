"""Markdown as lines for a terminal. rich does the layout; this keeps it from hiding any text."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich import markdown as rich_markdown
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.segment import Segment, Segments
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from mtplx.markdown_rules import newline_with_indent
from mtplx.terminal.text import without_controls

CODE_THEME = "ansi_dark"  # the terminal's own colours, with no background
LEXER_CONTEXT_LINES = 30
MAX_NESTING = 12  # deeper lists and quotes leave no room for text, and are shown as written

# rich would drop HTML, such as the <T> of Vec<T>, and link definitions and images' addresses.
_PARSER = MarkdownIt("commonmark", {"html": False})
_PARSER.enable(["strikethrough", "table"]).disable(["reference", "image"])
_PARSER.inline.ruler.at("newline", newline_with_indent)
_BLOCK_PARSER = MarkdownIt("commonmark", {"html": False})
_BLOCK_PARSER.enable("table").disable(["reference", "inline"])


def block_tokens(source: str) -> list[Token]:
    """The structure of `source`. It is quicker than a full parse, since it skips inline styles."""
    return _BLOCK_PARSER.parse(source)


def fence_line(info: str = "") -> Text:
    return Text(f"```{info.strip()}", style="dim")


def code_lines(fence: Token, first: int = 0) -> list[Text]:
    """A code block's highlighted lines from `first` on, with no margin, so that they can be copied.

    The opening fence comes before line 0. The closing one is left out.
    """
    lines = fence.content.expandtabs(4).removesuffix("\n").split("\n") if fence.content else []
    start = _where_to_start_lexing(lines, first)
    language = fence.info.strip().partition(" ")[0] or "text"
    text = Syntax("", language, theme=CODE_THEME).highlight("\n".join(lines[start:]) + "\n")
    text.no_wrap = False
    highlighted = list(text.split("\n", allow_blank=True))[first - start : len(lines) - start]
    return highlighted if first else [fence_line(fence.info), *highlighted]


def _where_to_start_lexing(lines: list[str], first: int) -> int:
    """A line some way back that is unlikely to be inside a string or a comment: it is not indented,
    and follows a blank one. Lexing a long block from its top in each frame would be slow."""
    for index in range(first - LEXER_CONTEXT_LINES, 0, -1):
        if lines[index][:1].strip() and not lines[index - 1]:
            return index
    return 0


class _CodeBlock(rich_markdown.MarkdownElement):
    def __init__(self, token: Token) -> None:
        self._token = token

    @classmethod
    def create(cls, markdown: rich_markdown.Markdown, token: Token) -> "_CodeBlock":
        return cls(token)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield from code_lines(self._token)
        yield fence_line()


class _Heading(rich_markdown.Heading):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield self.text  # not centred, or it would move with each word


class _ListItem(rich_markdown.ListItem):
    """Numbers stay as they were written. rich would show nothing of the answer "42."."""

    marker = "•"

    @classmethod
    def create(cls, markdown: rich_markdown.Markdown, token: Token) -> "_ListItem":
        item = cls()
        if token.info:
            item.marker = token.info + token.markup
        return item

    def render_bullet(self, console: Console, options: ConsoleOptions) -> RenderResult:
        indent = len(self.marker) + 1
        narrower = options.update(width=max(options.max_width - indent, 1))
        first, *others = console.render_lines(self.elements, narrower, pad=False) or [[]]
        yield Segments([Segment(f"{self.marker} "), *first, Segment.line()])
        for row in others:
            yield Segments([Segment(" " * indent), *row, Segment.line()])

    def render_number(
        self, console: Console, options: ConsoleOptions, number: int, last_number: int
    ) -> RenderResult:
        return self.render_bullet(console, options)


class _Table(rich_markdown.TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            assert isinstance(table, Table)
            for column in table.columns:
                column.overflow = "fold"  # rich would cut a long word short
            yield table


class _Markdown(rich_markdown.Markdown):
    elements: ClassVar = rich_markdown.Markdown.elements | {
        "fence": _CodeBlock,
        "code_block": _CodeBlock,
        "heading_open": _Heading,
        "list_item_open": _ListItem,
        "table_open": _Table,
    }

    def __init__(self, tokens: list[Token]) -> None:
        super().__init__("", hyperlinks=False)  # a link's address is shown, and not hidden
        self.parsed = tokens


def _keep_as_written(inline: Sequence[Token]) -> None:
    """Keep line breaks, as a poem needs, and the asterisks inside a word, as 2*3*4 does."""
    opened: list[bool] = []  # for each open emphasis, whether it is shown as asterisks
    last_character = ""
    for token in inline:
        is_literal = False
        if token.type == "softbreak":
            token.type = "hardbreak"
        elif token.type in ("em_open", "strong_open"):
            is_literal = last_character.isascii() and last_character.isalnum()
            opened.append(is_literal)
        elif token.type in ("em_close", "strong_close"):
            is_literal = opened.pop()
        if is_literal:
            token.type, token.tag, token.nesting, token.content = "text", "", 0, token.markup
        last_character = token.content[-1:] if token.type == "text" else ""


def markdown(source: str) -> RenderableType:
    tokens = _PARSER.parse(source)
    if any(token.level > MAX_NESTING for token in tokens):
        return Text(source)
    for token in tokens:
        _keep_as_written(token.children or [])
    return _Markdown(tokens)


def lines_of(console: Console, renderables: Iterable[RenderableType]) -> list[str]:
    """Each row of the screen as a string, with the escape sequences of its styles.

    The last column stays empty, since terminals differ in when a full row wraps.
    """
    options = console.options.update(width=max(console.width - 1, 1))
    rows = (row for each in renderables for row in console.render_lines(each, options, pad=False))
    return [_styled(console, row) for row in rows]


def _styled(console: Console, row: list[Segment]) -> str:
    while row and not row[-1].text.strip(" "):
        row.pop()
    if row:
        row[-1] = Segment(row[-1].text.rstrip(" "), row[-1].style)
    # The parser decodes some text, such as %1B in a link, so control characters can appear anew.
    safe = [Segment(without_controls(segment.text), segment.style) for segment in row]
    with console.capture() as captured:
        console.print(Segments(safe), end="", crop=False)
    return captured.get()
