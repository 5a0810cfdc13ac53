"""A real server process, through the official SDKs and by hand."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import openai
import pytest

from mtplx.paths import cache_folder
from tests.support import tiny
from tests.support.scripted import eventually, say, server_process

pytestmark = pytest.mark.xdist_group("server")

KEY = "s3cret"
WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
}
CALL = (
    "<think>\nLook it up.\n</think>\n\nOne moment.\n\n<tool_call>\n<function=weather>\n<parameter=city>\n"
    "Zürich\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"
)
ARGUMENTS = {"city": "Zürich", "days": 2}
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 30, "ignore_eos": True}
ENDLESS = {**HELLO, "max_tokens": None, "stream": True, "speculative": {"mode": "ar"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tiny.write(
        tmp_path_factory.mktemp("served"), "llama", agreeable=True, template=tiny.AGENT_TEMPLATE
    )
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "max_position_embeddings": 50_000}))
    return folder


@pytest.fixture(scope="module")
def server(folder):
    options = "--api-key", KEY, "--parallel", 2, "--max-queue", 1, "--disk-cache", "off"
    with server_process(
        "--model", folder, *options, "--allowed-origin", "http://app.example"
    ) as process:
        yield process


@pytest.fixture
def http(server):
    with httpx.Client(base_url=server.url, headers={"x-api-key": KEY}, timeout=60) as client:
        yield client


@pytest.fixture
def gpt(server):
    return openai.OpenAI(
        base_url=f"{server.url}/v1", api_key=KEY, max_retries=0, _strict_response_validation=True
    )


@pytest.fixture
def claude(server):
    return anthropic.Anthropic(
        base_url=server.url, api_key=KEY, max_retries=0, _strict_response_validation=True
    )


def user(content):
    return {"role": "user", "content": content}


def test_health_and_models(http, gpt, folder):
    health = httpx.get(f"{http.base_url}/health").json()
    assert (health["model"], health["generation_mode"], health["depth"]) == (str(folder), "auto", 3)
    assert [(m.id, m.context_length) for m in gpt.models.list()] == [(str(folder), 50_000)]


def test_requests_override_speculation_and_get_the_same_text(http):
    def ask(**speculative):
        return http.post(
            "/v1/chat/completions",
            json={**HELLO, "temperature": 0.7, "seed": 5, "speculative": speculative, "novel": 1},
        ).json()

    plain, deep = ask(mode="ar"), ask(depth=2)
    assert (
        plain["choices"]
        == deep["choices"]
        == ask(type="ngram")["choices"]
        == ask(n_max=8, p_min=0.2)["choices"]
    )
    assert (plain["timings"]["draft_n"], deep["timings"]["predicted_n"]) == (0, 30)
    assert 0 < deep["timings"]["draft_n_accepted"] < deep["timings"]["draft_n"]
    assert 'mtplx_accepted_tokens_total{source="draft-mtp"}' in http.get("/metrics").text


def test_completions(http):
    body = {"prompt": "Hello", "max_tokens": 25, "ignore_eos": True, "logprobs": 2}
    whole = http.post("/v1/completions", json=body).json()["choices"][0]
    lines = http.post("/v1/completions", json={**body, "stream": True}).text.split("\n\n")
    assert lines[-2:] == ["data: [DONE]", ""]
    chunks = [json.loads(line.removeprefix("data: ")) for line in lines[:-2]]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == whole["text"]
    assert (chunks[-1]["timings"]["predicted_n"], len(whole["logprobs"]["token_logprobs"])) == (
        25,
        25,
    )
    assert (
        http.post("/v1/completions", json={**body, "prompt": list(b"Hello")}).json()["choices"][0]
        == whole
    )


@pytest.mark.parametrize("stream", [False, True])
def test_openai_chat_round_trip(gpt, stream):
    def ask(messages):
        request = {
            "model": "any",
            "messages": messages,
            "tools": [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}],
        }
        if not stream:
            return gpt.chat.completions.create(**request)
        with gpt.chat.completions.stream(
            **request, stream_options={"include_usage": True}
        ) as events:
            return events.get_final_completion()

    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Help."}]},
        user(say(CALL)),
    ]
    first = ask(messages).choices[0]
    (call,) = first.message.tool_calls
    assert (first.finish_reason, first.message.content, first.message.reasoning_content) == (
        "tool_calls",
        "One moment.",
        "Look it up.",
    )
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", ARGUMENTS)
    second = ask(
        [
            *messages,
            first.message,
            {"role": "tool", "tool_call_id": call.id, "content": say("Sunny 🌞")},
        ]
    )
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == (
        "Sunny 🌞",
        "stop",
    )
    assert second.usage.completion_tokens == len("Sunny 🌞".encode()) + 1
    assert second.usage.prompt_tokens_details.cached_tokens > 300


@pytest.mark.parametrize("stream", [False, True])
def test_openai_responses_round_trip(gpt, stream):
    tools = [
        {"type": "function", "name": "weather", "parameters": WEATHER, "strict": False},
        {"type": "custom", "name": "patch"},
        {"type": "web_search"},
    ]

    def ask(items):
        if not stream:
            return gpt.responses.create(model="any", input=items, tools=tools, instructions="Help.")
        with gpt.responses.stream(
            model="any", input=items, tools=tools, instructions="Help."
        ) as events:
            deltas = "".join(
                event.delta for event in events if event.type == "response.output_text.delta"
            )
            assert deltas == events.get_final_response().output_text
            return events.get_final_response()

    patch = '<tool_call><function=patch><parameter=input>\n*** Begin\n+"a"\n</parameter></function></tool_call>'
    first = ask(say(CALL + patch))
    thought, _, call, custom = first.output
    assert (thought.summary[0].text, first.output_text, json.loads(call.arguments)) == (
        "Look it up.",
        "One moment.",
        ARGUMENTS,
    )
    assert (custom.type, custom.input) == ("custom_tool_call", '*** Begin\n+"a"')
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "ok"},
        {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": say("Sunny.")},
    ]
    second = ask([user("x"), *(item.model_dump() for item in first.output), *results])
    assert (second.output_text, second.status, second.usage.output_tokens) == (
        "Sunny.",
        "completed",
        7,
    )


@pytest.mark.parametrize("stream", [False, True])
def test_anthropic_round_trip(claude, stream):
    request = {
        "model": "any",
        "system": "Help.",
        "tools": [{"name": "weather", "input_schema": WEATHER}],
    }
    request["thinking"] = {"type": "enabled", "budget_tokens": 1024}

    def ask(messages, **more):
        if not stream:
            return claude.messages.create(**request, messages=messages, max_tokens=9999, **more)
        with claude.messages.stream(
            **request, messages=messages, max_tokens=10**7, **more
        ) as events:
            return events.get_final_message()

    first = ask([user(say(CALL))])
    thought, text, call = first.content
    assert (first.stop_reason, thought.thinking, text.text, call.input) == (
        "tool_use",
        "Look it up.",
        "One moment.",
        ARGUMENTS,
    )
    result = [
        {
            "type": "tool_result",
            "tool_use_id": call.id,
            "content": [{"type": "text", "text": say("Sunny. END more")}],
        }
    ]
    history = [user("x"), {"role": "assistant", "content": first.content}, user(result)]
    second = ask(history, stop_sequences=[" END"])
    assert (second.content[0].text, second.stop_reason, second.stop_sequence) == (
        "Sunny.",
        "stop_sequence",
        " END",
    )
    counted = claude.messages.count_tokens(**request, messages=history).input_tokens
    assert counted == second.usage.input_tokens + second.usage.cache_read_input_tokens


def test_response_format_logprobs_and_a_forced_tool(gpt):
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    shaped = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    choice = gpt.chat.completions.create(
        model="m", messages=[user("x")], response_format=shaped, logprobs=True, top_logprobs=2
    ).choices[0]
    assert json.loads(choice.message.content).keys() == {"ok"}
    assert [entry.token for entry in choice.logprobs.content[:2]] == ["{", '"']
    tools = [{"type": "function", "function": {"name": name}} for name in ("a", "b")]
    ask = {"model": "m", "tools": tools, "messages": [user(say("</function></tool_call>"))]}
    forced = gpt.chat.completions.create(**ask, tool_choice=tools[1]).choices[0].message.tool_calls
    assert [(call.function.name, call.function.arguments) for call in forced] == [("b", "{}")]
    ask["messages"] = [user(say(CALL))]
    assert (
        gpt.chat.completions.create(**ask, tool_choice="none").choices[0].message.tool_calls is None
    )


def test_a_long_prompt_gets_the_error_that_makes_each_client_compact(gpt, claude):
    long = [user("x" * 10**6)]
    with pytest.raises(openai.BadRequestError, match="maximum context length is 50000") as caught:
        gpt.chat.completions.create(model="m", messages=long, stream=True)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(
        anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 49999 maximum"
    ):
        claude.messages.create(model="m", messages=long, max_tokens=5)
    failed = list(
        gpt.with_options(_extra_kwargs={"_strict_response_validation": False}).responses.create(
            model="m", input=long, stream=True
        )
    )[-1]
    assert (failed.type, failed.response.error.code) == (
        "response.failed",
        "context_length_exceeded",
    )


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("{", "not valid JSON"),
        ("[]", "JSON object"),
        ('{"a":' * 70 + "1" + "}" * 70, "nests deeper"),
        ("[" * 10**5, "nests deeper"),
        ({}, "messages: Field required"),
        ({"messages": [{"role": "ghost", "content": "x"}]}, "messages.0.role"),
        ({"messages": [user("\ud800")]}, "Unicode"),
        ({**HELLO, "temperature": -1}, "temperature must be"),
        ({**HELLO, "max_tokens": 0}, "max_tokens must be"),
        ({**HELLO, "speculative": {"depth": 5}}, "cap of 3"),
        ({**HELLO, "speculative": {"p_min": 7}}, "speculative.p_min must be"),
        ({**HELLO, "speculative": {"dept": 1}}, "Did you mean depth"),
        ({**HELLO, "grammar": __file__, "stream": True}, "grammar is not valid"),
    ],
    ids=range(13),
)
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
def test_bad_requests_are_told_why_in_their_protocols_shape(http, path, body, cause):
    response = http.post(path, content=body if isinstance(body, str) else json.dumps(body))
    assert (response.status_code, response.json()["error"]["type"]) == (
        400,
        "invalid_request_error",
    )
    assert cause in response.json()["error"]["message"]
    assert ("type" in response.json()) == (path == "/v1/messages")


def test_a_huge_body_is_refused_before_it_is_sent(server):
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as connection:
        connection.sendall(
            f"POST /v1/messages HTTP/1.1\r\nHost: localhost\r\nx-api-key: {KEY}\r\nContent-Length: 99999999\r\n\r\n".encode()
        )
        assert b" 413 " in connection.recv(4096)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 401),
        ({"Authorization": "Bearer wrong"}, 401),
        ({"Authorization": f"bearer {KEY}"}, 200),
        ({"x-api-key": KEY, "Host": "host.docker.internal:8000"}, 200),
        ({"x-api-key": KEY, "Host": "rebound.example"}, 403),
        ({"x-api-key": KEY, "Origin": "http://other.example"}, 403),
        ({"x-api-key": KEY, "Origin": "null"}, 403),
        ({"x-api-key": KEY, "Origin": "http://app.example"}, 200),
    ],
)
def test_guards(server, headers, status):
    response = httpx.get(f"{server.url}/v1/models", headers=headers)
    assert response.status_code == status
    assert ("access-control-allow-origin" in response.headers) == (
        headers.get("Origin") == "http://app.example"
    )


def test_a_full_queue_says_429_and_disconnects_free_it(http):
    def stats():
        return http.get("/stats").json()

    streams = [
        http.send(http.build_request("POST", "/v1/chat/completions", json=ENDLESS), stream=True)
        for _ in range(3)
    ]
    eventually(lambda: (stats()["requests_running"], stats()["requests_waiting"]) == (2, 1))
    refused = http.post("/v1/chat/completions", json=HELLO)
    assert (
        refused.status_code,
        refused.headers["Retry-After"],
        http.get("/health").status_code,
    ) == (429, "2", 200)
    before = stats()["total"]["generated_tokens"]
    for stream in streams:
        stream.close()
    with pytest.raises(httpx.ReadTimeout):
        http.post("/v1/chat/completions", json={**ENDLESS, "stream": False}, timeout=0.3)
    eventually(lambda: stats()["requests_running"] + stats()["requests_waiting"] == 0)
    assert stats()["total"]["generated_tokens"] == before, "none of them ran to its end"


def test_one_failing_request_harms_no_other(http, server):
    long = {**HELLO, "max_tokens": 1500, "seed": 1, "temperature": 0.5}
    alone = http.post("/v1/chat/completions", json=long).json()["choices"]
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(http.post, "/v1/chat/completions", json=long)
        eventually(lambda: other.done() or http.get("/stats").json()["requests_running"])
        failed = http.post("/v1/messages", json={"messages": [user(say("private\0"))]})
    assert (failed.status_code, failed.json()["error"]["type"]) == (500, "api_error")
    assert other.result().json()["choices"] == alone
    log = "".join(server.log)
    assert "speculation: " in log
    assert not any(secret in log for secret in ("Hello", "private", KEY))


def test_sigterm_drains_and_a_restart_or_a_rest_costs_no_prefill(folder, tmp_path):
    (tmp_path / "kernels").symlink_to(cache_folder() / "kernels")
    options, env = ["--model", folder, "--depth", 2], {**os.environ, "MTPLX_CACHE": str(tmp_path)}
    body = {**HELLO, "messages": [user("word " * 100)], "max_tokens": 1000}
    with server_process(*options, env=env) as process:
        assert httpx.get(f"{process.url}/health").json()["depth"] == 2
        with httpx.stream(
            "POST", f"{process.url}/v1/chat/completions", json={**body, "stream": True}, timeout=60
        ) as stream:
            process.send_signal(signal.SIGTERM)
            chunks = [
                json.loads(line[6:]) for line in stream.iter_lines() if line.startswith("data: {")
            ]
        assert (chunks[-1]["timings"]["predicted_n"], process.wait(60)) == (1000, 0)
    text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
    with server_process(*options, "--idle-timeout", 0.2, env=env) as process:
        for _ in range(2):
            reply = httpx.post(f"{process.url}/v1/chat/completions", json=body, timeout=60).json()
            assert (reply["timings"]["prompt_n"], reply["choices"][0]["message"]["content"]) == (
                1,
                text,
            )
            eventually(lambda: not httpx.get(f"{process.url}/stats").json()["model_loaded"])
