"""OpenAI's Responses API, through the official SDK."""

import json

import pytest

from tests.support.requests import ARGUMENTS, CALL, WEATHER, user
from tests.support.scripted import say

pytestmark = pytest.mark.xdist_group("server")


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
