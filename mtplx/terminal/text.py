"""Text that is safe to write to a terminal, and notes beside it."""

import os
import re
import sys

import click

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def without_controls(text: str) -> str:
    """Replace control characters, so that a model or a file cannot control the terminal."""
    return _CONTROL.sub("\ufffd", text)


def printable(text: str) -> str:
    """`text` for standard output. A pipe or a file gets it unchanged."""
    return without_controls(text) if sys.stdout.isatty() else text


def can_draw() -> bool:
    """Whether standard output is a terminal that has styles and can move its cursor."""
    return sys.stdout.isatty() and os.environ.get("TERM", "").lower() not in ("dumb", "unknown")


def is_interactive() -> bool:
    """Whether a person types the input and reads the output."""
    return bool(sys.stdin and sys.stdin.isatty() and sys.stdout.isatty())


def note(text: str, dim: bool = False) -> None:
    """Write to standard error. The text may quote a file or a model."""
    text = without_controls(text)
    click.echo(click.style(text, dim=True) if dim and can_draw() else text, err=True)
