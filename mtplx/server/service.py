"""From a protocol's request to the scheduler, and from pieces back to its frames."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple

from mtplx.engine.scheduling.scheduler import IdleUnload, Job, Scheduler
from mtplx.engine.sequence import Sequence
from mtplx.model import Model
from mtplx.replies import ReplyParser
from mtplx.replies.reader import Event
from mtplx.server.conversation import Conversation, Rendered, render
from mtplx.server.guards import Refusal
from mtplx.server.metrics import Metrics
from mtplx.server.protocol import SPECULATIVE_KEYS, Failure, ProtocolHandler
from mtplx.settings.sources import from_request
from mtplx.stats import Piece
from mtplx.types import BusyError, ClusterError, ContextError, MtplxError

log = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 5.0
_WIRE_NAMES = {setting: f"speculative.{key}" for key, setting in SPECULATIVE_KEYS.items()}


def _wire_name(setting: str) -> str:
    return _WIRE_NAMES.get(setting, setting)


def failure_of(error: Exception) -> Failure:
    if isinstance(error, Refusal):
        return error.failure
    if isinstance(error, ContextError):
        return Failure(400, str(error), (error.tokens, error.window))
    if isinstance(error, ClusterError):
        return Failure(503, str(error))
    if isinstance(error, MtplxError):
        return Failure(429 if isinstance(error, BusyError) else 400, str(error))
    return Failure(500, f"The server failed ({type(error).__name__}). Its log has the details.")


class Prepared(NamedTuple):
    sequence: Sequence
    parser: ReplyParser | None  # None for a raw prompt
    forced: str


class Service:
    def __init__(
        self, model: Model, parallel: int, queue_limit: int, idle_seconds: float | None = None
    ) -> None:
        self.model, self.tokenizer = model, model.loaded.tokenizer
        rest = IdleUnload(idle_seconds, model.unload, model.reload) if idle_seconds else None
        self.scheduler = Scheduler(model.engine, model.budget, parallel, queue_limit, rest)
        self.metrics = Metrics(self.scheduler)
        if model.load_config.communicator:
            model.load_config.communicator.on_failure.append(self.scheduler.abandon)

    def encode(self, handler: ProtocolHandler) -> tuple[list[int], Rendered]:
        prompt, window = handler.prompt, self.model.engine.context_window
        if isinstance(prompt, Conversation):
            rendered = render(prompt, self.tokenizer)
            return self.tokenizer.encode(rendered.text, False, window), rendered
        tokens = self.tokenizer.encode(prompt, True, window) if isinstance(prompt, str) else prompt
        return tokens, Rendered("", "", None)

    def count(self, handler: ProtocolHandler) -> int:
        """A prompt that is many times too long gets an estimate."""
        try:
            return len(self.encode(handler)[0])
        except ContextError as error:
            return error.tokens

    def prepare(self, handler: ProtocolHandler) -> Prepared:
        """Everything that can refuse a request. It runs off the event loop."""
        given = from_request(handler.overrides, _wire_name)
        tokens, rendered = self.encode(handler)
        handler.prompt_tokens = len(tokens)
        if rendered.forced:
            forced = {"grammar": None, "json_schema": rendered.grammar}
            given = from_request(handler.overrides | forced, _wire_name)
        sequence = self.model.engine.start(tokens, self.model.options_for(given))
        if not isinstance(chat := handler.prompt, Conversation):
            return Prepared(sequence, None, "")
        schemas = {tool.name: tool.parameters for tool in chat.tools if chat.may_call}
        return Prepared(sequence, ReplyParser(self.tokenizer, tokens, schemas), rendered.forced)


class Reply:
    """A job in the scheduler, which a disconnect cancels whether or not it is being read."""

    def __init__(
        self,
        service: Service,
        handler: ProtocolHandler,
        prepared: Prepared,
        disconnect: Callable[[], Awaitable[None]],
    ) -> None:
        self._service, self._handler, self._prepared = service, handler, prepared
        self._arrivals: asyncio.Queue[Piece | Exception | None] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()
        self.failure: Failure | None = None
        self._job = Job(prepared.sequence, self._deliver)
        service.scheduler.submit(self._job)
        self._watch = asyncio.ensure_future(disconnect())
        self._watch.add_done_callback(lambda _: self._leave())

    def _deliver(self, arrival: Piece | Exception) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._arrivals.put_nowait, arrival)

    def _leave(self) -> None:
        self._job.cancelled = True
        self._arrivals.put_nowait(None)
        sequence, metrics = self._job.sequence, self._service.metrics
        if sequence.result:
            metrics.add(sequence.stats)
            log.info("%s", self._service.model.summary(sequence.result, sequence.options))
        status = failure_of(sequence.error).status if sequence.error else 200
        metrics.requests[str(status) if sequence.ended else "cancelled"] += 1

    async def frames(self) -> AsyncIterator[str]:
        handler, (_, parser, unparsed) = self._handler, self._prepared
        try:
            yield "".join(handler.opening())
            deadline = self._loop.time() + KEEP_ALIVE_SECONDS
            while True:
                try:
                    async with asyncio.timeout_at(deadline):
                        arrival = await self._arrivals.get()
                except TimeoutError:
                    arrival, text = Piece(), handler.keep_alive()
                else:
                    if not isinstance(arrival, Piece):
                        self.failure = (
                            failure_of(arrival) if arrival else Failure(499, "Cancelled.")
                        )
                        yield "".join(handler.streamed_error(self.failure))
                        return
                    fresh, unparsed = unparsed + arrival.text, ""
                    events = (
                        parser.feed(fresh, bool(arrival.result))
                        if parser
                        else [Event("text", fresh)]
                    )
                    text = "".join(handler.relay([e for e in events if e.text], arrival))
                if arrival.result:
                    yield text + "".join(handler.closing(arrival.result))
                    return
                if text:
                    yield text
                    deadline = self._loop.time() + KEEP_ALIVE_SECONDS
        finally:
            self._watch.cancel()
