"""The answer to apps that look for Ollama by fetching `/` on its port."""

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

OLLAMA_PORT = 11434
GREETING = "Ollama is running"  # many apps compare the whole body with this


class OllamaProbeMiddleware:
    """A browser still gets the chat page, and so does every client on another port."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = PlainTextResponse(GREETING) if _is_probe(scope) else self._app
        await app(scope, receive, send)


def _is_probe(scope: Scope) -> bool:
    if scope["type"] != "http" or scope["path"] != "/" or scope["method"] not in ("GET", "HEAD"):
        return False
    headers = Headers(scope=scope)
    is_on_ollamas_port = headers.get("host", "").endswith(f":{OLLAMA_PORT}")
    return is_on_ollamas_port and "text/html" not in headers.get("accept", "")
