"""Where `run` and `chat` get their replies: from a running server, or from a model loaded here."""

import contextlib
from collections.abc import Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import click

from mtplx import cluster
from mtplx.commands import shared
from mtplx.commands.output import printable
from mtplx.stats import Piece, Result
from mtplx.types import Message, MtplxError

if TYPE_CHECKING:
    from mtplx.background.remote import RemoteModel

Prompt = str | Sequence[Message]
Pieces = Generator[Piece, None, None]

local_flag = click.option(
    "--local", is_flag=True, help="Load the model here, even if a running server has it."
)


class ReplySource(Protocol):
    name: str  # the model's

    def stream(self, prompt: Prompt, raw: bool = False) -> Pieces:
        """The reply, a round at a time. Closing the stream stops the reply."""

    def summary(self) -> str:
        """The statistics line of the last reply that was streamed to its end."""


class LocalSource:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self._model, self._summary = shared.load(given), ""
        self.name = self._model.name

    def stream(self, prompt: Prompt, raw: bool = False) -> Pieces:
        for piece in self._model.stream(prompt, raw=raw):
            if piece.result:
                self._summary = self._model.summary(piece.result, self._model.options())
            yield piece

    def summary(self) -> str:
        return self._summary


class ServerSource:
    """If the server goes away between replies, the model is loaded here."""

    def __init__(self, model: "RemoteModel", given: Mapping[str, Any]) -> None:
        self._source: ReplySource = model
        self._given, self.name = given, model.name
        click.echo(f"Using the server at {model.server.url}. --local loads a copy.", err=True)
        if model.advice:
            click.echo(model.advice, err=True)

    def stream(self, prompt: Prompt, raw: bool = False) -> Pieces:
        from mtplx.background.client import ServerGone

        pieces = self._source.stream(prompt, raw)
        try:
            first = next(pieces)
        except ServerGone as error:
            click.echo(f"{error} The model is loaded here instead.", err=True)
            self._source = LocalSource(self._given)
            pieces = self._source.stream(prompt, raw)
            first = next(pieces)
        with contextlib.closing(pieces):
            yield first
            yield from pieces

    def summary(self) -> str:
        return self._source.summary()


def open_source(given: Mapping[str, Any], local: bool, is_conversation: bool) -> ReplySource:
    """A single reply does not use the server's prefix cache unless --cache-prompt is given. Its
    statistics are then those of a new process."""
    from mtplx.background import running_servers

    servers = []
    if not (local or cluster.join()):
        with contextlib.suppress(OSError):  # a state folder that cannot be used has no servers
            servers = running_servers()
    if servers:
        from mtplx.background.remote import find_model
        from mtplx.settings.schema import ModelSettings
        from mtplx.settings.sources import from_flags

        if model := find_model(servers, from_flags(ModelSettings, given), is_conversation):
            return ServerSource(model, given)
    return LocalSource(given)


def print_reply(
    source: ReplySource, prompt: Prompt, raw: bool = False, show: bool = True
) -> Result:
    """Stream a reply to standard output, then its statistics to standard error."""
    has_printed = False
    try:
        with contextlib.closing(source.stream(prompt, raw)) as pieces:
            for piece in pieces:
                if show:
                    click.echo(printable(piece.text), nl=bool(piece.result), color=True)
                    has_printed = True
    except MtplxError:
        if has_printed:
            click.echo()  # the error gets a line of its own
        raise
    assert piece.result
    click.echo(source.summary(), err=True)
    return piece.result
