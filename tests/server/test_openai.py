"""OpenAI's chat completions and completions, through the official SDK and by hand."""

import json

import pytest

from tests.support.requests import ARGUMENTS, CALL, HELLO, WEATHER, user
from tests.support.scripted import say

pytestmark = pytest.mark.xdist_group("server")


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
    ask = {
        "model": "m",
        "tools": tools,
        "messages": [user(say("<tool_call>\n<function=b>\n</function>\n</tool_call>"))],
    }
    forced = gpt.chat.completions.create(**ask, tool_choice=tools[1]).choices[0].message.tool_calls
    assert [(call.function.name, call.function.arguments) for call in forced] == [("b", "{}")]
    ask["messages"] = [user(say(CALL))]
    assert (
        gpt.chat.completions.create(**ask, tool_choice="none").choices[0].message.tool_calls is None
    )
