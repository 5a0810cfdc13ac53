"""Draw frames at the bottom of the terminal, without clearing it and without repeating a row."""

import contextlib
import os
import sys
import termios
from collections.abc import Iterator

from rich.console import Console

from mtplx.terminal.layout import Frame

ERASE_REST_OF_ROW, ERASE_BELOW = "\x1b[K", "\x1b[J"


class Screen:
    """The cursor cannot reach a row that has scrolled off the top. So only final rows may scroll
    off, and of more open rows than fit, the last are shown until they are final."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._open: list[str] = []  # the rows just above the cursor

    def draw(self, frame: Frame) -> None:
        """Overwrite the rows that differ, in one write, so that nothing flickers."""
        room = max(self._console.height - 1, 1)
        shown, self._open = self._open, frame.open[-room:]
        rows = frame.final + self._open
        same = 0
        while same < min(len(shown), len(rows)) and shown[same] == rows[same]:
            same += 1
        parts = [f"\r\x1b[{len(shown) - same}A"] if len(shown) > same else []
        parts += [f"{row}{ERASE_REST_OF_ROW}\n" for row in rows[same:]]
        if len(rows) < len(shown):
            parts.append(ERASE_BELOW)
        self._console.file.write("".join(parts))
        self._console.file.flush()


@contextlib.contextmanager
def drawing_mode() -> Iterator[None]:
    """Keep the cursor where `Screen` expects it.

    Keys that are typed ahead would move it, so they wait, unseen, for the next prompt. Ctrl-C
    would discard output that the terminal has not read yet, and the next frame would then go up
    too far and overwrite final rows. NOFLSH prevents that.
    """
    terminal = sys.stdout.fileno()
    if not _is_in_foreground(terminal):  # changing the mode would suspend this process
        yield
        return
    mode = termios.tcgetattr(terminal)
    input_flags, output_flags, control_flags, local_flags, *rest = mode
    local_flags = (local_flags & ~termios.ECHO) | termios.NOFLSH
    drawing = [input_flags, output_flags, control_flags, local_flags, *rest]
    try:
        termios.tcsetattr(terminal, termios.TCSANOW, drawing)
        yield
    except KeyboardInterrupt:
        # NOFLSH also kept the keys that were typed ahead, which Ctrl-C is expected to cancel.
        with contextlib.suppress(termios.error):
            termios.tcflush(terminal, termios.TCIFLUSH)
        raise
    finally:
        with contextlib.suppress(termios.error):  # the window may have been closed
            termios.tcsetattr(terminal, termios.TCSANOW, mode)


def _is_in_foreground(terminal: int) -> bool:
    try:
        return os.tcgetpgrp(terminal) == os.getpgrp()
    except OSError:  # it is not this process's own terminal
        return False
