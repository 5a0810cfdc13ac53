"""Lay out text that is still growing, as rows that are final and rows that may yet change.

Final rows are handed over once, so the work for each frame does not grow with the reply.
"""

from itertools import pairwise
from typing import NamedTuple, Protocol

from markdown_it.token import Token
from rich.console import Console
from rich.text import Text

from mtplx.terminal import markdown
from mtplx.terminal.markdown import lines_of

MAX_MARKER_LENGTH = 12  # of what begins a block, such as "123456789. "
_LISTS = ("bullet_list_open", "ordered_list_open")


class Frame(NamedTuple):
    final: list[str]  # the rows that have become final since the last frame
    open: list[str]  # the rows after them


class Layout(Protocol):
    def add(self, text: str) -> None: ...

    def frame(self, has_ended: bool) -> Frame: ...


class ReasoningLayout:
    """Dimmed text, as it was written. A line is final once more text follows it."""

    def __init__(self, console: Console) -> None:
        self._console, self._pending = console, ""

    def add(self, text: str) -> None:
        self._pending += text

    def frame(self, has_ended: bool) -> Frame:
        *finished, last = self._pending.rstrip().split("\n")
        if has_ended:
            return Frame(self._rows([*finished, last]), [])
        self._pending = self._pending.split("\n", len(finished))[-1]
        return Frame(self._rows(finished), self._rows([last]))

    def _rows(self, lines: list[str]) -> list[str]:
        return lines_of(self._console, (Text(line, style="dim") for line in lines))


class _Block(NamedTuple):
    """A paragraph, heading, table, quote, code block or list item that is inside no other."""

    token: Token
    first_line: int
    source: str
    joins_previous: bool  # no blank row comes before it, as in a tight list


def _blocks(source: str) -> list[_Block]:
    lines, starts = source.split("\n"), []
    for token in markdown.block_tokens(source):
        is_outermost = token.level == 0 and token.type not in _LISTS
        if token.map and (is_outermost or (token.type, token.level) == ("list_item_open", 1)):
            starts.append((token, token.map[0]))
    blocks: list[_Block] = []
    bounds = pairwise([*(line for _, line in starts), len(lines)])
    for (token, _), (first, end) in zip(starts, bounds, strict=True):
        joins = token.type == "list_item_open" and first > 0 and bool(lines[first - 1].strip())
        blocks.append(_Block(token, first, "\n".join(lines[first:end]), joins))
    return blocks


class MarkdownLayout:
    """A block is final once the next has begun. In a code block, each finished line is final."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._pending = ""  # from the start of the first block that is not final
        self._needs_gap = False  # whether a blank row is due before that block
        self._final_code_lines = 0  # of that block

    def add(self, text: str) -> None:
        self._pending += text

    def frame(self, has_ended: bool) -> Frame:
        if has_ended:
            return Frame(self._rows(_blocks(self._pending)), [])
        final = self._take_blocks() + self._take_code_lines()
        return Frame(final, self._rows(_blocks(self._pending)))

    def _whole_lines(self) -> str:
        return self._pending[: self._pending.rfind("\n") + 1]

    def _take_blocks(self) -> list[str]:
        # The start of a line can mislead: "2" begins a paragraph, but "2. " goes on with a list.
        last_line = self._pending.rpartition("\n")[2].strip()
        is_decided = len(last_line) > MAX_MARKER_LENGTH and not last_line.startswith("```")
        blocks = _blocks(self._pending if is_decided else self._whole_lines())
        if len(blocks) < 2:
            return []
        *finished, last = blocks
        rows = self._rows(finished)
        self._pending = self._pending.split("\n", last.first_line)[-1]
        self._needs_gap, self._final_code_lines = not last.joins_previous, 0
        return rows

    def _take_code_lines(self) -> list[str]:
        blocks = _blocks(self._whole_lines())
        if not blocks or blocks[0].token.type != "fence":
            return []
        fence = blocks[0].token
        num_lines = fence.content.count("\n")
        if num_lines == self._final_code_lines:
            return []
        gap = [""] if self._needs_gap else []
        rows = lines_of(self._console, markdown.code_lines(fence, self._final_code_lines))
        self._needs_gap, self._final_code_lines = False, num_lines
        return gap + rows

    def _rows(self, blocks: list[_Block]) -> list[str]:
        """What is not yet final of these blocks, which begin with the first pending one."""
        rows: list[str] = []
        for index, block in enumerate(blocks):
            needs_gap = not block.joins_previous if index else self._needs_gap
            if needs_gap:
                rows.append("")
            if block.token.type == "fence":
                code = markdown.code_lines(block.token, 0 if index else self._final_code_lines)
                rows += lines_of(self._console, [*code, markdown.fence_line()])
            else:
                rendered = _trimmed(lines_of(self._console, [markdown.markdown(block.source)]))
                rows += rendered or lines_of(self._console, [Text(block.source.strip())])
        return rows


def _trimmed(rows: list[str]) -> list[str]:
    """Without the blank rows that rich puts around some blocks."""
    text = "\n".join(rows).strip("\n")
    return text.split("\n") if text else []
