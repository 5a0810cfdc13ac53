"""What the terminal needs of a model, whether that is in this process or in a server."""

from collections.abc import Generator
from typing import Protocol

from mtplx.background.messages import Changes, ModelInfo, ReplyRequest
from mtplx.stats import Piece

Pieces = Generator[Piece, None, None]


class ReplySource(Protocol):
    name: str  # the model's
    info: ModelInfo  # with the command's own settings

    def check(self, changes: Changes) -> ModelInfo:
        """The model with these settings over the command's. It raises if it cannot use them."""

    def stream(self, request: ReplyRequest) -> Pieces:
        """The reply, a round at a time. Closing the stream stops the reply."""

    def summary(self) -> str:
        """The statistics line of the last reply that was streamed to its end."""
