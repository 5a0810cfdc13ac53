"""Requests to a running server.

They use `http.client`, which is quick to import and never sends the API key through a proxy.
"""

import contextlib
import json
from collections.abc import Iterator
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import Any
from urllib.parse import urlsplit

from mtplx.background.registry import RunningServer
from mtplx.types import MtplxError

NO_ANSWER = (OSError, HTTPException)  # what a request raises if the server is gone or stuck
STATUS_SECONDS = 5.0


class ServerError(MtplxError):
    """The server could not give a reply, through no fault of the request."""


class ServerGone(ServerError):
    """The server has stopped, or does not answer."""


@contextlib.contextmanager
def request(
    server: RunningServer, path: str, body: object = None, timeout: float = STATUS_SECONDS
) -> Iterator[HTTPResponse]:
    """GET `path`, or POST `body` to it as JSON. Leaving the block cancels the request."""
    headers = {"Content-Type": b"application/json", "x-api-key": (server.api_key or "").encode()}
    method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
    connection = HTTPConnection(urlsplit(server.url).netloc, timeout=timeout)
    with contextlib.closing(connection):
        connection.request(method, path, data, headers)
        with connection.getresponse() as response:
            yield response


def models_of(server: RunningServer) -> list[dict[str, Any]] | None:
    """The entries of its /v1/models, or None if it does not answer."""
    with contextlib.suppress(*NO_ANSWER), request(server, "/v1/models") as response:
        if response.status == 200:
            return list(json.load(response)["data"])
    return None
