"""Keep Ctrl-C out of work that must not be left half done."""

import contextlib
import signal
from collections.abc import Iterator


@contextlib.contextmanager
def interrupt_deferred() -> Iterator[None]:
    """Ctrl-C takes effect after the block. A second one does so at once."""
    interrupts: list[int] = []

    def defer(number: int, frame: object) -> None:
        interrupts.append(number)
        signal.signal(signal.SIGINT, previous)

    previous = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if interrupts:
        signal.raise_signal(signal.SIGINT)
