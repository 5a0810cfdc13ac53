"""Where `run` and `chat` get their replies: from a running server, or from a model loaded here."""

import contextlib
import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from mtplx import cluster
from mtplx.background import running_servers
from mtplx.background.client import ServerGone
from mtplx.background.messages import Changes, ModelInfo, ReplyRequest
from mtplx.commands.local_source import LocalSource
from mtplx.settings.schema import ModelSettings
from mtplx.settings.sources import from_flags
from mtplx.terminal.source import Pieces, ReplySource

if TYPE_CHECKING:
    from mtplx.background.remote import RemoteModel

log = logging.getLogger(__name__)


class ServerSource:
    """If the server goes away between replies, the model is loaded here."""

    def __init__(self, model: "RemoteModel", given: Mapping[str, Any]) -> None:
        self._source: ReplySource = model
        self._given, self.name, self.info = given, model.name, model.info
        log.info("Using the server at %s. --local loads a copy.", model.server.url)

    def check(self, changes: Changes) -> ModelInfo:
        try:
            return self._source.check(changes)
        except ServerGone as error:
            self._load_here(error)
            return self._source.check(changes)

    def stream(self, request: ReplyRequest) -> Pieces:
        pieces = self._source.stream(request)
        try:
            first = next(pieces)
        except ServerGone as error:
            self._load_here(error)
            pieces = self._source.stream(request)
            first = next(pieces)
        with contextlib.closing(pieces):
            yield first
            yield from pieces

    def summary(self) -> str:
        return self._source.summary()

    def _load_here(self, error: ServerGone) -> None:
        log.warning("%s The model is loaded here instead.", error)
        self._source = LocalSource(self._given)
        self.info = self._source.info


def open_source(given: Mapping[str, Any], local: bool, is_conversation: bool) -> ReplySource:
    """A single reply does not use the server's prefix cache unless --cache-prompt is given. Its
    statistics are then those of a new process."""
    model = None if local or cluster.join() else _served_model(given, is_conversation)
    source: ReplySource = ServerSource(model, given) if model else LocalSource(given)
    if source.info.advice:
        log.info("%s", source.info.advice)
    return source


def _served_model(given: Mapping[str, Any], is_conversation: bool) -> "RemoteModel | None":
    servers = []
    with contextlib.suppress(OSError):  # a state folder that cannot be used has no servers
        servers = running_servers()
    if not servers:
        return None
    from mtplx.background.remote import find_model

    return find_model(servers, from_flags(ModelSettings, given), is_conversation)
