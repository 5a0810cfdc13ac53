"""One log line for each request, however it ends."""

import asyncio
import json
import logging
import time
from collections import Counter
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mtplx.log import timestamp
from mtplx.server.guards import PAGE_FILES
from mtplx.server.protocol import CANCELLED, Failure, Json

log = logging.getLogger(__name__)

POLLED_PATHS = (
    "/health",
    "/metrics",
    "/stats",
    "/v1/models",
    "/api/tags",
    "/api/ps",
    "/api/version",
)
POLL_LOG_SECONDS = 600
# The fields that hold a client's text, and how many characters of each are kept.
MAX_LENGTHS = {"method": 20, "route": 100, "requested_model": 100, "error": 500}


@dataclass
class RequestRecord:
    """What the routes learn about a request, for its line."""

    status: int | None = None  # as it was sent, which is 200 for a stream that fails later
    failure: Failure | None = None
    details: Json = field(default_factory=dict)

    @property
    def outcome(self) -> str:
        status = self.failure.status if self.failure else self.status
        if status in (None, CANCELLED.status):
            return "cancelled"
        if status >= 500:
            return "failed"
        return "refused" if status >= 400 else "completed"


def record_of(scope: Scope) -> RequestRecord:
    record: RequestRecord = scope["mtplx.record"]
    return record


def _polled_path(method: str, path: str) -> str | None:
    """What a frequent request is counted under. The page's files all count as one path."""
    if method == "GET" and path.startswith(PAGE_FILES):
        return PAGE_FILES
    is_polled = path in POLLED_PATHS if method == "GET" else (method, path) == ("POST", "/markdown")
    return path if is_polled else None


class RequestLogMiddleware:
    def __init__(self, app: ASGIApp, model_name: str, api_key: str | None) -> None:
        self._app, self._model_name, self._api_key = app, model_name, api_key
        # For each polled path and status: when it was last logged, and the requests since then.
        self._logged_at: dict[tuple[str, int | None], float] = {}
        self._unlogged: Counter[tuple[str, int | None]] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        record = scope["mtplx.record"] = RequestRecord()
        started = time.monotonic()

        async def send_and_note(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        except asyncio.CancelledError:  # the server is shutting down
            record.failure = CANCELLED
            raise
        except Exception as error:  # uvicorn logs the traceback
            record.failure, record.status = Failure(500, type(error).__name__), record.status or 500
            raise
        finally:
            if self._is_due(scope, record):
                self._write(scope, record, time.monotonic() - started)

    def _is_due(self, scope: Scope, record: RequestRecord) -> bool:
        """Polling would drown the log, so one line stands for many such requests."""
        path = _polled_path(scope["method"], scope["path"])
        if path is None:
            return True
        key, now = (path, record.status), time.monotonic()
        if key in self._logged_at and now - self._logged_at[key] < POLL_LOG_SECONDS:
            self._unlogged[key] += 1
            return False
        self._logged_at[key] = now
        if unlogged := self._unlogged.pop(key, 0):
            record.details["unlogged"] = unlogged
        return True

    def _write(self, scope: Scope, record: RequestRecord, seconds: float) -> None:
        fields = {
            "method": scope["method"],
            "route": scope["path"],  # without the query, where some clients put a key
            "model": self._model_name,
            "status": record.status or CANCELLED.status,
            "outcome": record.outcome,
            "seconds": round(seconds, 3),
            **record.details,
        }
        if record.failure and record.outcome != "cancelled":
            fields["error"] = record.failure.message
        for name in fields.keys() & MAX_LENGTHS.keys():
            fields[name] = self._shortened(fields[name], MAX_LENGTHS[name])
        pairs = (f"{name}={_shown(value)}" for name, value in fields.items())
        log.info("%s %s", timestamp(time.time()), " ".join(pairs), extra={"fields": fields})

    def _shortened(self, text: str, length: int) -> str:
        if self._api_key:
            text = text.replace(self._api_key, "[API key]")
        return text if len(text) <= length else text[:length] + "..."


def _shown(value: object) -> str:
    """A value as logfmt writes it: in quotes, unless it is one plain word."""
    text = str(value)
    is_plain = text and text.isprintable() and not set(text) & set(' "=\\')
    return text if is_plain else json.dumps(text, ensure_ascii=False)
