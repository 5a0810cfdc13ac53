"""From a protocol's request to the engine's thread, and from pieces back to its frames."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple

from mtplx.engine.job import Job
from mtplx.engine.scheduling.scheduler import Scheduler, default_chunk_tokens
from mtplx.engine.scheduling.thread import EngineThread, IdleUnload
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
    job: Job
    parser: ReplyParser | None  # None for a raw prompt
    forced: str


class Service:
    def __init__(
        self, model: Model, parallel: int, queue_limit: int, idle_seconds: float | None = None
    ) -> None:
        self.model, self.tokenizer = model, model.tokenizer
        self.engine_thread = EngineThread(
            lambda: model.engine,
            Scheduler(default_chunk_tokens(model.platform.device), parallel, model.budget),
            queue_limit,
            IdleUnload(idle_seconds, model.unload) if idle_seconds else None,
        )
        self.metrics = Metrics(self.engine_thread)
        if model.load_config.communicator:
            model.load_config.communicator.on_failure.append(self.engine_thread.abandon)

    def encode(self, handler: ProtocolHandler) -> tuple[list[int], Rendered]:
        prompt, window = handler.prompt, self.model.context_window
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
        job = self.model.new_job(tokens, self.model.options_for(given))
        if not isinstance(chat := handler.prompt, Conversation):
            return Prepared(job, None, "")
        schemas = {tool.name: tool.parameters for tool in chat.tools if chat.may_call}
        return Prepared(job, ReplyParser(self.tokenizer, tokens, schemas), rendered.forced)


class Reply:
    """A job on the engine's thread, which a disconnect cancels whether or not it is being read."""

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
        self._job = prepared.job
        service.engine_thread.submit(self._job, self._deliver)
        self._watch = asyncio.ensure_future(disconnect())
        self._watch.add_done_callback(lambda _: self._leave())

    def _deliver(self, arrival: Piece | Exception) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._arrivals.put_nowait, arrival)

    def _leave(self) -> None:
        job, metrics = self._job, self._service.metrics
        job.is_cancelled = True
        self._arrivals.put_nowait(None)
        if result := job.output.result:
            metrics.add(result.stats)
            log.info("%s", self._service.model.summary(result, job.sequence.request.options))
        if job.error:
            metrics.requests[str(failure_of(job.error).status)] += 1
        else:
            metrics.requests["200" if result else "cancelled"] += 1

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
