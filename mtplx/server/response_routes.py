"""The routes that read and delete a stored response."""

from fastapi import FastAPI, Request, Response

from mtplx.server.endpoint import error_response, json_response
from mtplx.server.protocol import Failure
from mtplx.server.response_store import NotStored
from mtplx.server.responses import Responses


def add_response_routes(app: FastAPI) -> None:
    app.get("/v1/responses/{response_id}")(_get)
    app.delete("/v1/responses/{response_id}")(_delete)


def _not_found(request: Request, response_id: str, reason: NotStored) -> Response:
    message = f"Response with id {response_id[:100]!r} not found. {reason}"
    return error_response(request.scope, Responses, Failure(404, message))


async def _get(request: Request, response_id: str) -> Response:
    if request.query_params.get("stream") == "true":
        failure = Failure(400, "A stored response cannot be streamed again.", param="stream")
        return error_response(request.scope, Responses, failure)
    try:
        return Response(Responses.store.response(response_id), media_type="application/json")
    except NotStored as reason:
        return _not_found(request, response_id, reason)


async def _delete(request: Request, response_id: str) -> Response:
    try:
        Responses.store.delete(response_id)
    except NotStored as reason:
        return _not_found(request, response_id, reason)
    return json_response({"id": response_id, "object": "response", "deleted": True})
