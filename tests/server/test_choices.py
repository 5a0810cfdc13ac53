"""Several choices in one request: `n`, and a list of prompts."""

import json

import pytest

from mtplx.server.openai import ChatCompletions
from mtplx.server.openai.completions import MAX_CHOICES
from mtplx.server.prepare import prepare
from tests.support.models import batcher_for, load, load_stock, run_to_the_end
from tests.support.requests import ARGUMENTS, CALL, ENDLESS, HELLO, WEATHER, user
from tests.support.scripted import eventually, say

pytestmark = pytest.mark.xdist_group("server")

SAMPLED = {"model": "m", "max_tokens": 20, "temperature": 1.5, "extra_body": {"ignore_eos": True}}


def chat(gpt, stream, **request):
    if not stream:
        return gpt.chat.completions.create(**request)
    with gpt.chat.completions.stream(**request, stream_options={"include_usage": True}) as events:
        return events.until_done().current_completion_snapshot


def texts(reply):
    return [choice.message.content for choice in reply.choices]


@pytest.mark.parametrize("stream", [False, True])
def test_choices_differ_and_the_first_is_the_reply_without_n(gpt, http, server, stream):
    request = {**SAMPLED, "messages": [user("Hello")], "logprobs": True, "seed": 7}
    alone, before = chat(gpt, stream, **request), http.get("/stats").json()
    reply, after = chat(gpt, stream, **request, n=3), http.get("/stats").json()
    assert [choice.index for choice in reply.choices] == [0, 1, 2]
    assert (reply.choices[0], len(set(texts(reply)))) == (alone.choices[0], 3)
    assert {(len(c.logprobs.content), c.finish_reason) for c in reply.choices} == {(20, "length")}
    prompt_tokens = alone.usage.prompt_tokens
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (prompt_tokens, 60)
    assert after["requests"]["200"] - before["requests"]["200"] == 1
    for name, added in (("prompt_tokens", prompt_tokens), ("generated_tokens", 60)):
        assert after["total"][name] - before["total"][name] == added
    line = f"prompt_tokens={prompt_tokens} cached_tokens=0 generated_tokens=60 choices=3"
    eventually(lambda: any(line in each for each in server.log))
    assert texts(chat(gpt, stream, **request, n=2)) == texts(reply)[:2]
    assert not {*texts(chat(gpt, stream, **{**request, "seed": 8}, n=2))} & {*texts(reply)}


@pytest.mark.parametrize("stream", [False, True])
def test_each_choice_has_its_own_reasoning_and_calls(gpt, stream):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]
    reply = chat(gpt, stream, model="m", messages=[user(say(CALL))], tools=tools, n=2)
    for choice in reply.choices:
        (call,) = choice.message.tool_calls
        assert json.loads(call.function.arguments) == ARGUMENTS
        assert (choice.message.reasoning_content, choice.finish_reason) == (
            "Look it up.",
            "tool_calls",
        )
    assert len({choice.message.tool_calls[0].id for choice in reply.choices}) == 2


def test_each_prompt_of_a_list_gets_its_own_choice_and_finish_reason(http):
    prompts = [say("a long reply"), list(say("b").encode())]
    body = {"prompt": prompts, "max_tokens": 6}
    expected = [("a long", "length"), ("b", "stop")]
    reply = http.post("/v1/completions", json=body).json()
    assert [(each["text"], each["finish_reason"]) for each in reply["choices"]] == expected
    assert reply["usage"]["prompt_tokens"] == sum(map(len, prompts))
    *events, done, _ = http.post("/v1/completions", json={**body, "stream": True}).text.split(
        "\n\n"
    )
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    for index, (text, reason) in enumerate(expected):
        own = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == index]
        assert ("".join(each["text"] for each in own), own[-1]["finish_reason"]) == (text, reason)
    assert (done, chunks[-1]["timings"]["predicted_n"]) == ("data: [DONE]", 8)


def jobs_in_engine(http):
    stats = http.get("/stats").json()
    return stats["requests_running"] + stats["requests_waiting"]


def test_a_full_queue_refuses_every_choice_and_a_disconnect_cancels_every_one(http):
    with http.stream("POST", "/v1/chat/completions", json={**ENDLESS, "n": 2}):
        eventually(lambda: jobs_in_engine(http) == 2)
        assert http.post("/v1/chat/completions", json={**ENDLESS, "n": 2}).status_code == 429
        assert jobs_in_engine(http) == 2
    eventually(lambda: jobs_in_engine(http) == 0)


def test_a_choice_that_fails_ends_the_others(http):
    body = {"prompt": ["Hello", say("ab\0")], "ignore_eos": True, "speculative": {"mode": "ar"}}
    before = http.get("/stats").json()["total"]["generated_tokens"]
    assert http.post("/v1/completions", json=body).status_code == 500
    eventually(lambda: jobs_in_engine(http) == 0)
    assert http.get("/stats").json()["total"]["generated_tokens"] - before < 10_000


@pytest.mark.parametrize(
    ("request_fields", "message"),
    [
        ({"n": 0}, "n: Input should be greater"),
        ({"n": MAX_CHOICES + 1}, f"equal to {MAX_CHOICES}"),
        ({"prompt": ["a", "b"], "n": MAX_CHOICES}, f"limit of {MAX_CHOICES} choices"),
        ({"n": 4}, "--max-queue"),  # this server holds three at once, so a retry would not help
        ({"prompt": ["a", None]}, "prompt must be"),
        ({"prompt": ["a", ""]}, "The prompt is empty"),
        ({"prompt": []}, "The prompt is empty"),
    ],
)
def test_what_can_never_be_served_is_refused(http, request_fields, message):
    reply = http.post("/v1/completions", json={"prompt": "a", **request_fields})
    assert reply.status_code == 400
    assert message in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("family", "loader"), [("llama", load), ("qwen3_5", load), ("gemma4", load_stock)]
)
def test_the_prompt_is_prefilled_once(checkpoint, family, loader):
    model = loader(checkpoint(family))
    body = {**HELLO, "messages": [user("word " * 30)], "max_tokens": 4, "n": 3, "seed": 1}

    def run(**fields):
        handler = ChatCompletions({**body, "temperature": 1, **fields}, "m", model.tokenizer)
        jobs = [choice.job for choice in prepare(model, handler)[0]]
        run_to_the_end(batcher_for(model, jobs, chunk_tokens=64, engine=model.engine))
        results = [job.output.result for job in jobs]
        prefilled = [each.stats.prompt_tokens - each.stats.cached_tokens for each in results]
        return [each.tokens for each in results], prefilled

    (shared, prefilled), (apart, (length, *_)) = run(), run(cache_prompt=False)
    assert (shared, prefilled) == (apart, [length, 1, 1])
