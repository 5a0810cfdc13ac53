"""The input of the streaming parsers.

Each parser is a generator that yields whenever it needs more text, so it reads like ordinary
sequential code. No result depends on how the text was split into chunks.
"""

import io
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, TypeVar

import regex

T = TypeVar("T")
Parsing = Generator[None, None, T]  # yields when it needs more text, and returns a T
Sink = Callable[[str], object]
Pattern = Any  # the regex library's, which can tell when a match needs more text
Match = Any

WINDOW = 512  # the most characters that one pattern may span
LOOKBEHIND = 2
MAX_REWINDS = 16  # from the end of a reply; the limit keeps parsing linear
_NOT_SPACE = regex.compile(r"\S")


class Event(NamedTuple):
    kind: str  # "reasoning", "text", "call" (with the tool's name) or "arguments" (JSON)
    text: str


def patterns(*sources: str) -> tuple[Pattern, ...]:
    return tuple(map(regex.compile, sources))


class Cursor:
    """A position in a text that is still growing."""

    def __init__(self) -> None:
        self._text = io.StringIO(newline="")
        self.position = self.length = self.num_rewinds = 0
        self.has_ended = False
        self.was_cut = False  # by a token limit or a stop string, and not by the model

    def append(self, text: str) -> None:
        self._text.seek(self.length)
        self.length += self._text.write(text)

    def slice(self, start: int, stop: int) -> str:
        self._text.seek(start)
        return self._text.read(stop - start)

    def seek(self, wanted: Pattern, sink: Sink | None = None) -> Parsing[str]:
        """Move to the next character that is `wanted` and return it, or "" at the end.

        The text on the way goes to `sink`.
        """
        while True:
            window = self.slice(self.position, self.position + WINDOW)
            found = wanted.search(window)
            passed = window[: found.start()] if found else window
            self.position += len(passed)
            if sink and passed:
                sink(passed)
            if found:
                return str(found[0])
            if not window:
                if self.has_ended:
                    return ""
                yield

    def skip_space(self) -> Parsing[str]:
        """Move to the next other character and return it, or "" at the end."""
        return (yield from self.seek(_NOT_SPACE))

    def peek(self, *candidates: Pattern) -> Parsing[Match | None]:
        """The first of the patterns that matches here."""
        start = max(0, self.position - LOOKBEHIND)
        for pattern in candidates:
            while True:
                window = self.slice(start, self.position + WINDOW)
                may_grow = not self.has_ended and self.length < self.position + WINDOW
                found = pattern.match(window, self.position - start, partial=may_grow)
                if found and may_grow and found.end() == len(window):
                    yield
                elif found:
                    return found
                else:
                    break
        return None

    def accept(self, *candidates: Pattern) -> Parsing[Match | None]:
        """Like `peek`, but moves past the match."""
        if found := (yield from self.peek(*candidates)):
            self.position += len(found[0])
        return found
