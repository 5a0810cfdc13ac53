"""The input of the streaming parsers.

Each parser is a generator that yields whenever it needs more text, so it reads like ordinary
sequential code.
"""

from collections.abc import Callable, Generator
from typing import NamedTuple, TypeVar

from mtplx.engine.output.text import partial_match

T = TypeVar("T")
Parsing = Generator[None, None, T]  # yields when it needs more text, and returns a T


class Event(NamedTuple):
    kind: str  # "reasoning", "text", "call" (with the tool's name) or "arguments" (JSON)
    text: str


class Reader:
    """A buffer of reply text, and the events parsed from it.

    No result depends on how the text was split into chunks.
    """

    def __init__(self) -> None:
        self.buffer, self.ended = "", False
        self.events: list[Event] = []
        self.pending_space = ""  # trailing white space, sent only if more text follows
        self.last_kind = ""

    def emit(self, kind: str, text: str) -> None:
        if text:
            self.events.append(Event(kind, self.pending_space + text if kind != "call" else text))
            self.pending_space, self.last_kind = "", kind

    def emit_trimmed(self, kind: str, text: str) -> None:
        """Emit `text`, but hold back its trailing white space."""
        trimmed = text.rstrip()
        self.emit(kind, trimmed)
        self.pending_space += text[len(trimmed) :]

    def emit_arguments(self, text: str) -> None:
        self.emit("arguments", text)

    def stream_until(self, sink: Callable[[str], object], *markers: str) -> Parsing[str | None]:
        """Pass text to `sink` up to the first of `markers`, and consume and return that marker.

        Returns None if the reply ends first.
        """
        while True:
            text = self.buffer
            found = [(text.find(m), -len(m), m) for m in markers if m in text]
            safe = len(text) - (0 if self.ended else partial_match(text, markers))
            if found and min(found)[0] < safe:
                start, _, marker = min(found)
                self.buffer = text[start + len(marker) :]
                sink(text[:start])
                return marker
            self.buffer = text[safe:]
            sink(text[:safe])
            if self.ended:
                return None
            yield

    def read_until(self, *markers: str) -> Parsing[tuple[str, str | None]]:
        """Like `stream_until`, but returns the text before the marker as well as the marker."""
        parts: list[str] = []
        marker = yield from self.stream_until(parts.append, *markers)
        return "".join(parts), marker

    def skip(self, prefix: str) -> Parsing[bool]:
        """Consume `prefix` if it comes next, and return whether it did."""
        while len(self.buffer) < len(prefix) and prefix.startswith(self.buffer) and not self.ended:
            yield
        taken = self.buffer.startswith(prefix)
        self.buffer = self.buffer.removeprefix(prefix)
        return taken

    def skip_space(self) -> Parsing[str]:
        """Skip white space, and return it."""
        skipped = ""
        while True:
            rest = self.buffer.lstrip()
            skipped, self.buffer = skipped + self.buffer[: len(self.buffer) - len(rest)], rest
            if rest or self.ended:
                return skipped
            yield
