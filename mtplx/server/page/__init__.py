"""The chat page: its files, and the route that renders its Markdown."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fastapi import FastAPI, HTTPException, Request, Response

from mtplx.server.endpoint import error_response, json_response
from mtplx.server.guards import PAGE_FILES, RequestRejected, read_body
from mtplx.server.openai import Completions

STATIC = Path(__file__).with_name("static")
MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",  # so that an upgrade never mixes old and new modules
}
MAX_MARKDOWN_BYTES = 64 * 2**10


def _render(data: bytes) -> str:
    from mtplx.server.page.markdown import render  # a server without visitors never needs it

    return render(data.decode(errors="replace"))


def add_page_routes(app: FastAPI) -> None:
    files = {
        path.name: path.read_bytes() for path in STATIC.iterdir() if path.suffix in MEDIA_TYPES
    }
    # Rendering competes with the engine for the GIL, so requests take turns on one thread.
    renderer = ThreadPoolExecutor(1, "markdown")

    @app.api_route(PAGE_FILES + "{name}", methods=["GET", "HEAD"])
    async def get_file(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        return Response(files[name], headers=HEADERS, media_type=MEDIA_TYPES[Path(name).suffix])

    @app.api_route("/", methods=["GET", "HEAD"])
    async def get_page() -> Response:
        return await get_file("index.html")

    @app.post("/markdown")
    async def post_markdown(request: Request) -> Response:
        try:
            data = await read_body(request, MAX_MARKDOWN_BYTES)
        except RequestRejected as error:
            return error_response(request.scope, Completions, error.failure)
        html = await asyncio.get_running_loop().run_in_executor(renderer, _render, data)
        return json_response({"html": html})
