"""The `mtplx chat` command."""

import contextlib
import sys
from typing import Any

import click

from mtplx.commands import shared
from mtplx.commands.replies import local_flag, open_source, print_reply
from mtplx.stats import Result
from mtplx.types import ContextError, Message


def _as_message(reply: Result) -> Message:
    content = reply.answer.lstrip() if reply.reasoning else reply.answer
    return {"role": "assistant", "content": content, "reasoning_content": reply.reasoning.strip()}


@shared.command(*shared.MODEL_SETTINGS)
@click.option("--system", metavar="TEXT", help="A system prompt.")
@local_flag
@shared.on_rank_zero
def chat(system: str | None, local: bool, **given: Any) -> None:
    """Talk in the terminal. /clear starts again, Ctrl-C stops a reply, /exit or Ctrl-D leaves."""
    from mtplx.background.client import ServerError

    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (line editing for input)
    source = open_source(given, local, is_conversation=True)
    initial_history: list[Message] = [{"role": "system", "content": system}] if system else []
    history = initial_history
    click.echo(f"{source.name}. /clear starts again; /exit leaves.", err=True)
    while True:
        try:
            line = input("> " if interactive else "").strip()
        except EOFError:
            return
        if line in ("/exit", "/quit"):
            return
        if line == "/clear":
            history = initial_history
        elif line:
            messages = [*history, {"role": "user", "content": line}]
            try:
                history = [*messages, _as_message(print_reply(source, messages))]
            except KeyboardInterrupt:
                click.echo("\nStopped. That turn is forgotten.", err=True)
            except ContextError as error:
                click.echo(f"{error} /clear starts again.", err=True)
            except ServerError as error:
                click.echo(f"{error} That turn is forgotten.", err=True)
