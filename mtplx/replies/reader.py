"""Read text as it streams, in straight-line code: a parser yields whenever it needs more."""

from collections.abc import Callable, Generator
from typing import NamedTuple, TypeVar

from mtplx.engine.output.text import partial_match

T = TypeVar("T")
Waiting = Generator[None, None, T]


class Event(NamedTuple):
    kind: str  # "reasoning", "text", "call" (with the tool's name) or "arguments" (JSON)
    text: str


class Reader:
    """What it returns never depends on where the text was cut."""

    def __init__(self) -> None:
        self.buffer, self.ended = "", False
        self.events: list[Event] = []
        self.held = ""  # white space that is sent only if more of its kind follows
        self.last_kind = ""

    def emit(self, kind: str, text: str) -> None:
        if text:
            self.events.append(Event(kind, self.held + text if kind != "call" else text))
            self.held, self.last_kind = "", kind

    def emit_trimmed(self, kind: str, text: str) -> None:
        solid = text.rstrip()
        self.emit(kind, solid)
        self.held += text[len(solid) :]

    def arguments(self, text: str) -> None:
        self.emit("arguments", text)

    def stream(self, sink: Callable[[str], object], *markers: str) -> Waiting[str | None]:
        """Pass text on up to the first marker, and return that; None if the reply ends first."""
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

    def until(self, *markers: str) -> Waiting[tuple[str, str | None]]:
        parts: list[str] = []
        marker = yield from self.stream(parts.append, *markers)
        return "".join(parts), marker

    def take(self, prefix: str) -> Waiting[bool]:
        """Skip `prefix` if it comes next."""
        while len(self.buffer) < len(prefix) and prefix.startswith(self.buffer) and not self.ended:
            yield
        taken = self.buffer.startswith(prefix)
        self.buffer = self.buffer.removeprefix(prefix)
        return taken

    def space(self) -> Waiting[str]:
        """Skip white space, and return it."""
        skipped = ""
        while True:
            rest = self.buffer.lstrip()
            skipped, self.buffer = skipped + self.buffer[: len(self.buffer) - len(rest)], rest
            if rest or self.ended:
                return skipped
            yield
