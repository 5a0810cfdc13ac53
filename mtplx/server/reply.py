"""One request's reply: its job goes to the engine thread, and events come back."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable

from mtplx.engine.job import Job
from mtplx.log import STATISTICS
from mtplx.server.models import ServedModel
from mtplx.server.protocol import CANCELLED, Failure, ProtocolHandler
from mtplx.server.request_log import RequestRecord
from mtplx.server.service import Service, failure_of
from mtplx.stats import Piece, Stats

log = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 5.0
LOGGED_COUNTS = ("prompt_tokens", "cached_tokens", "generated_tokens")


class Reply:
    """Submits a job to the engine thread, and receives its output on the event loop.

    If the client disconnects, the job is cancelled, whether or not the reply is being read.
    """

    def __init__(
        self,
        service: Service,
        served: ServedModel,
        handler: ProtocolHandler,
        job: Job,
        record: RequestRecord,
        disconnect: Callable[[], Awaitable[None]],
    ) -> None:
        self._service, self._handler, self._job, self._record = service, handler, job, record
        self._updates: asyncio.Queue[Piece | Exception | None] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()
        self._is_closed = False
        self.failure: Failure | None = CANCELLED  # until the reply ends in another way
        self._served = served
        service.engine_thread.submit(served.runner, {job: self._deliver})
        self._disconnect_task = asyncio.ensure_future(disconnect())
        self._disconnect_task.add_done_callback(lambda _: self.close())

    def _deliver(self, update: Piece | Exception) -> None:
        """Called on the engine thread with each piece of output, or with an error."""
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._updates.put_nowait, update)

    def close(self) -> None:
        """Stop the job and record its outcome, when the reply ends or the client disconnects."""
        if self._is_closed:
            return
        self._is_closed = self._job.is_cancelled = True
        self._disconnect_task.cancel()
        self._updates.put_nowait(None)
        output, metrics, details = self._job.output, self._service.metrics, self._record.details
        stats = Stats() + output.stats  # a copy, since the engine may yet finish a round
        self._record.failure = self.failure
        details |= {name: getattr(stats, name) for name in LOGGED_COUNTS}
        metrics.count(self.failure)
        if stats.generated_tokens:
            metrics.add(stats)
        if result := output.result:
            details["finish_reason"] = result.finish_reason
            assert self._served.model
            summary = self._served.model.summary(result, self._job.sequence.request.options)
            log.info("%s", summary, extra={**STATISTICS, "fields": {"stats": stats.to_dict()}})

    async def sse_events(self) -> AsyncIterator[str]:
        """Yield the reply as server-sent events, with keep-alive events while there is no text."""
        with contextlib.closing(self):
            try:
                yield "".join(self._handler.opening())
                text, is_last = await self._next_events()
                while not is_last:
                    yield text
                    text, is_last = await self._next_events()
            except Exception as error:
                log.exception("A reply could not be written")
                text = self._fail(failure_of(error))
        yield text

    async def _next_events(self) -> tuple[str, bool]:
        """Wait for something to send. Returns it, and whether it ends the reply."""
        deadline = self._loop.time() + KEEP_ALIVE_SECONDS
        while True:
            try:
                async with asyncio.timeout_at(deadline):
                    update = await self._updates.get()
            except TimeoutError:
                return self._handler.keep_alive(), False
            if update is None or self._is_closed:
                return "", True
            if isinstance(update, Exception):
                return self._fail(failure_of(update)), True
            text = self._handler.encode(update)
            if update.result:
                text += "".join(self._handler.closing(update.result))
                self.failure = None
                return text, True
            if text:
                return text, False

    def _fail(self, failure: Failure) -> str:
        """The events that end the reply with `failure`."""
        self.failure = failure
        return "".join(self._handler.streamed_error(failure))
