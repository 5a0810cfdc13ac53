"""Read one message on a terminal that cannot move its cursor. The terminal does the editing."""

import select
import sys

PASTE_SECONDS = 0.02  # lines that follow each other as quickly as this were pasted


def read_message() -> str:
    """Raises EOFError for Ctrl-D, and KeyboardInterrupt for Ctrl-C."""
    lines = [input("> ")]
    while True:
        if select.select([sys.stdin], [], [], PASTE_SECONDS)[0]:
            lines.append(input())
        elif lines[-1].endswith("\\"):
            lines[-1] = lines[-1].removesuffix("\\")
            lines.append(input("  "))
        else:
            return "\n".join(lines)
