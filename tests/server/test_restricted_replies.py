"""Each protocol's own spelling of a restriction reaches the reply's grammar."""

import json
import logging
import pathlib

import jsonschema
import pydantic
import pytest
from fastapi.testclient import TestClient

from mtplx.server.app import create_app
from mtplx.server.guards import Access
from mtplx.server.service import Service


class Lamp(pydantic.BaseModel):
    is_on: bool


class Room(pydantic.BaseModel):
    lamp: Lamp


class Unenforceable(pydantic.BaseModel):
    tags: set[bool]
    path: pathlib.Path
    id: pydantic.UUID4
    data: bytes


SCHEMA = Room.model_json_schema()
TOOLS = [{"name": name, "parameters": SCHEMA} for name in ("a", "b")]
B = {"type": "function", "name": "b"}
CHAT_B = {"type": "function", "function": {"name": "b"}}
FORMAT = {"type": "json_schema", "schema": Lamp.model_json_schema()}
CHAT = {
    "tools": [{"type": "function", "function": tool} for tool in TOOLS],
    "response_format": FORMAT,
}
RESPONSES = {"tools": [{"type": "function", **tool} for tool in TOOLS], "text": {"format": FORMAT}}
MESSAGES = {"tools": [{**tool, "input_schema": SCHEMA} for tool in TOOLS], "output_format": FORMAT}
CHOICES = [
    ("chat/completions", CHAT, CHAT_B),
    ("chat/completions", CHAT, {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CHAT_B]}}),
    ("responses", RESPONSES, B),
    ("responses", RESPONSES, {"type": "allowed_tools", "mode": "required", "tools": [B]}),
    ("messages", MESSAGES, {"type": "tool", "name": "b"}),
]  # fmt: skip
USER = [{"role": "user", "content": "Go."}]
SHARED = {"messages": USER, "input": USER, "reasoning_budget": 0, "parallel_tool_calls": False}


@pytest.fixture(scope="module")
def http(chat_model):
    service = Service(chat_model("qwen"), 2, 2)
    with TestClient(create_app(service, Access()), "http://localhost") as client:
        yield client
    service.engine_thread.stop()


def whole_call(path, reply):
    if path == "messages":
        (call,) = reply["content"]
        return call["name"], call["input"]
    if path == "responses":
        (call,) = reply["output"]
    else:
        (call,) = (entry["function"] for entry in reply["choices"][0]["message"]["tool_calls"])
    return call["name"], json.loads(call["arguments"])


def streamed_arguments(stream):
    parts = []
    for line in stream.splitlines():
        event = json.loads(line[6:]) if line.startswith("data: {") else {}
        if event.get("type") == "response.function_call_arguments.delta":
            parts.append(event["delta"])
        elif event.get("type") == "content_block_delta":
            parts.append(event["delta"]["partial_json"])
        for choice in event.get("choices", []):
            parts += [
                call["function"]["arguments"] for call in choice["delta"].get("tool_calls", [])
            ]
    return json.loads("".join(parts))


@pytest.mark.parametrize(("path", "body", "choice"), CHOICES)
def test_the_chosen_tool_is_called_with_arguments_that_fit(http, path, body, choice):
    body = {**SHARED, **body, "tool_choice": choice, "temperature": 0, "n_predict": 300}
    name, arguments = whole_call(path, http.post(f"/v1/{path}", json=body).json())
    assert name == "b"
    jsonschema.validate(arguments, SCHEMA)
    assert (
        streamed_arguments(http.post(f"/v1/{path}", json={**body, "stream": True}).text)
        == arguments
    )


@pytest.mark.parametrize("path", ["chat/completions", "responses", "messages"])
def test_what_is_not_enforced_is_logged_and_not_refused(http, caplog, path):
    caplog.set_level(logging.INFO, "mtplx")
    wanted = {"type": "json_schema", "schema": Unenforceable.model_json_schema()}
    formats = {"response_format": wanted, "text": {"format": wanted}, "output_format": wanted}
    body = {**SHARED, **formats, "thinking": {"type": "adaptive"}, "n_predict": 5}
    assert http.post(f"/v1/{path}", json=body).status_code == 200
    assert "not enforced: format, uniqueItems" in caplog.text


@pytest.mark.parametrize("path", ["chat/completions", "responses"])
def test_a_format_of_plain_text_leaves_the_json_schema_field_in_force(http, path):
    plain = {"type": "text"}
    body = {**SHARED, "response_format": plain, "text": {"format": plain}, "n_predict": 40}
    reply = http.post(f"/v1/{path}", json={**body, "json_schema": {"const": "lamp"}}).json()
    if path == "responses":
        text = reply["output"][-1]["content"][0]["text"]
    else:
        text = reply["choices"][0]["message"]["content"]
    assert json.loads(text) == "lamp"
