"""One request's reply: its jobs go to the engine thread, and events come back."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable

from mtplx.log import STATISTICS
from mtplx.server.models import ServedModel
from mtplx.server.prepare import Choice
from mtplx.server.protocol import CANCELLED, Failure
from mtplx.server.request_log import RequestRecord
from mtplx.server.service import Service, failure_of
from mtplx.stats import Piece, request_stats

log = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 5.0
LOGGED_COUNTS = ("prompt_tokens", "cached_tokens", "generated_tokens")


class Reply:
    """Submits each choice's job to the engine thread, and receives the output on the event loop.

    If one fails or the client disconnects, all are cancelled, whether or not the reply is read.
    """

    def __init__(
        self,
        service: Service,
        served: ServedModel,
        choices: list[list[Choice]],
        record: RequestRecord,
        disconnect: Callable[[], Awaitable[None]],
    ) -> None:
        """`choices` has a list for each of the request's prompts."""
        self._service, self._served, self._record = service, served, record
        self._by_prompt, self._choices = choices, [each for group in choices for each in group]
        self._unfinished = list(self._choices)
        self._updates: asyncio.Queue[tuple[Choice, Piece | Exception] | None] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()
        self._is_closed = False
        self.failure: Failure | None = CANCELLED  # until the reply ends in another way
        service.engine_thread.submit(
            served.runner,
            {choice.job: functools.partial(self._deliver, choice) for choice in self._choices},
        )
        self._disconnect_task = asyncio.ensure_future(disconnect())
        self._disconnect_task.add_done_callback(lambda _: self.close())

    def _deliver(self, choice: Choice, update: Piece | Exception) -> None:
        """Called on the engine thread with each piece of output, or with an error."""
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._updates.put_nowait, (choice, update))

    def close(self) -> None:
        """Stop the jobs and record the outcome, when the reply ends or the client disconnects."""
        if self._is_closed:
            return
        self._is_closed = True
        for choice in self._choices:
            choice.job.is_cancelled = True
        self._disconnect_task.cancel()
        self._updates.put_nowait(None)
        self._count_request()
        self._log_results()

    def _count_request(self) -> None:
        metrics, details = self._service.metrics, self._record.details
        # This is a copy, since the engine may yet finish a round.
        stats = request_stats([[job.output.stats for _, job in group] for group in self._by_prompt])
        self._record.failure = self.failure
        details |= {name: getattr(stats, name) for name in LOGGED_COUNTS}
        if len(self._choices) > 1:
            details["choices"] = len(self._choices)
        metrics.count(self.failure)
        if stats.generated_tokens:
            metrics.add(stats)

    def _log_results(self) -> None:
        """Each choice that has finished gets a statistics line."""
        reasons = set()
        for _, job in self._choices:
            if result := job.output.result:
                reasons.add(result.finish_reason)
                assert self._served.model
                summary = self._served.model.summary(result, job.sequence.request.options)
                fields = {"stats": result.stats.to_dict()}
                log.info("%s", summary, extra={**STATISTICS, "fields": fields})
        if reasons:
            self._record.details["finish_reason"] = ",".join(sorted(reasons))

    async def sse_events(self) -> AsyncIterator[str]:
        """Yield the reply as server-sent events, with keep-alive events while there is no text."""
        with contextlib.closing(self):
            try:
                yield "".join(event for handler, _ in self._choices for event in handler.opening())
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
                    received = await self._updates.get()
            except TimeoutError:
                return self._unfinished[0].handler.keep_alive(), False
            if received is None or self._is_closed:
                return "", True
            choice, update = received
            if isinstance(update, Exception):
                return self._fail(failure_of(update)), True
            text = choice.handler.encode(update)
            if update.result:
                text += "".join(choice.handler.closing(update.result))
                self._unfinished.remove(choice)
            if not self._unfinished:
                self.failure = None
                return text, True
            if text:
                return text, False

    def _fail(self, failure: Failure) -> str:
        """The events that end the reply with `failure`."""
        self.failure = failure
        return "".join(self._choices[0].handler.streamed_error(failure))
