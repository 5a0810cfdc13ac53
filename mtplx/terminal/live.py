"""A reply on a terminal: its reasoning dimmed, and its answer as Markdown while it streams."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console

from mtplx.stats import Piece
from mtplx.terminal.interrupts import interrupt_deferred
from mtplx.terminal.layout import Frame, Layout, MarkdownLayout, ReasoningLayout
from mtplx.terminal.screen import Screen, drawing_mode
from mtplx.terminal.text import without_controls

# A model in this process waits while a frame is drawn, so drawing gets a small share of the time.
PAUSE_PER_DRAWING_TIME = 30
MIN_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 0.04, 0.5
REASONING_HEADING = "Thinking…\n"


class LiveReply:
    def __init__(self, console: Console) -> None:
        self._console, self._screen = console, Screen(console)
        self._layout: Layout | None = None
        self._spinner = console.status("", spinner_style="dim", refresh_per_second=8)
        self._next_frame = 0.0

    def start(self) -> None:
        self._spinner.start()

    def add(self, piece: Piece) -> None:
        with interrupt_deferred():  # half a frame would lose rows
            self._extend(ReasoningLayout, piece.reasoning, REASONING_HEADING)
            self._extend(MarkdownLayout, piece.answer)
            if self._layout and (started := time.monotonic()) >= self._next_frame:
                self._screen.draw(self._layout.frame(has_ended=False))
                ended = time.monotonic()
                pause = (ended - started) * PAUSE_PER_DRAWING_TIME
                self._next_frame = ended + min(max(pause, MIN_PAUSE_SECONDS), MAX_PAUSE_SECONDS)

    def end(self) -> None:
        with interrupt_deferred():
            self._end_part()

    def _extend(
        self, kind: type[ReasoningLayout | MarkdownLayout], text: str, heading: str = ""
    ) -> None:
        """A part begins with its first visible text, so an empty reasoning block is not shown."""
        text = without_controls(text.replace("\r", ""))
        if isinstance(self._layout, kind):
            self._layout.add(text)
        elif text.strip():
            self._end_part()
            if self._layout:
                self._screen.draw(Frame([""], []))
            self._layout, self._next_frame = kind(self._console), 0.0
            self._layout.add(heading + text.lstrip("\n"))

    def _end_part(self) -> None:
        self._spinner.stop()
        if self._layout:
            self._screen.draw(self._layout.frame(has_ended=True))


@contextlib.contextmanager
def live_reply() -> Iterator[Callable[[Piece], None]]:
    """Yield a function that shows a piece. A spinner turns until there is text to show."""
    reply = LiveReply(Console(markup=False, emoji=False, highlight=False))
    with drawing_mode():
        try:
            reply.start()
            yield reply.add
        finally:
            reply.end()
