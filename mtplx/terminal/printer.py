"""Stream a reply to standard output, then its statistics to standard error."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import click

from mtplx.background.messages import ReplyRequest
from mtplx.stats import Piece, Result
from mtplx.terminal.source import ReplySource
from mtplx.terminal.text import can_draw, note, printable
from mtplx.types import MtplxError

Show = Callable[[Piece], None]


@dataclass(frozen=True, kw_only=True)
class Printer:
    plain: bool = False  # Markdown is not rendered; for a pipe it never is
    quiet: bool = False
    verbose: bool = False
    hides_text: bool = False

    def print_reply(
        self, source: ReplySource, request: ReplyRequest, received: list[Piece] | None = None
    ) -> Result:
        """Each piece is also added to `received`, which so holds a reply that was interrupted."""
        # The first piece is awaited inside the view, which shows a spinner meanwhile.
        with (
            contextlib.closing(source.stream(request)) as pieces,
            self._view(source, request) as show,
        ):
            for piece in pieces:
                if received is not None:
                    received.append(piece)
                show(piece)
        assert piece.result
        self._print_statistics(source, piece.result)
        return piece.result

    def _view(
        self, source: ReplySource, request: ReplyRequest
    ) -> contextlib.AbstractContextManager[Show]:
        if self.hides_text:
            return contextlib.nullcontext(lambda piece: None)
        sets_grammar = any(change.grammar or change.json_schema for change in request.changes)
        has_grammar = sets_grammar or source.info.options.grammar
        if self.plain or request.raw or has_grammar or not can_draw():
            return _plain_reply()
        from mtplx.terminal.live import live_reply

        return live_reply()

    def _print_statistics(self, source: ReplySource, result: Result) -> None:
        context_window = source.info.context_window
        is_watched = sys.stdout.isatty() and sys.stderr.isatty()
        if is_watched and not (self.quiet or self.verbose):
            note(short_statistics(result, context_window), dim=True)
            return
        if not self.quiet:
            click.echo(source.summary(), err=True)
        if is_watched and (cause := cut_off(result, context_window)):
            note(f"The reply was {cause}.", dim=True)


@contextlib.contextmanager
def _plain_reply() -> Iterator[Show]:
    """The text as the model wrote it. A terminal shows the reasoning block dimmed."""
    has_printed, dims = False, can_draw()

    def show(piece: Piece) -> None:
        nonlocal has_printed
        text, answer = printable(piece.text), printable(piece.answer)
        if dims and (reasoning := text.removesuffix(answer)):
            text = click.style(reasoning, dim=True) + answer
        click.echo(text, nl=bool(piece.result), color=True)
        has_printed = True

    try:
        yield show
    except MtplxError:
        if has_printed:
            click.echo()  # the error gets a line of its own
        raise
    except KeyboardInterrupt:
        if sys.stdout.isatty():
            click.echo()
        raise


def cut_off(result: Result, context_window: int) -> str | None:
    """Why the reply ended before the model had finished, if it did."""
    if result.finish_reason != "length":
        return None
    if result.stats.prompt_tokens + result.stats.generated_tokens >= context_window:
        return "cut off: the context is full"
    return "cut off at the token limit"


def short_statistics(result: Result, context_window: int) -> str:
    stats = result.stats
    parts = ["1 token" if stats.generated_tokens == 1 else f"{stats.generated_tokens:,} tokens"]
    if stats.decode_tokens:
        parts.append(f"{stats.decode_tok_s:.1f} tok/s")
    if stats.drafted:
        parts.append(f"{stats.tokens_per_forward:.2f} tokens/forward")
    if cause := cut_off(result, context_window):
        parts.append(cause)
    return " | ".join(parts)
