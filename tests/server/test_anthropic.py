"""Anthropic's Messages API, through the official SDK."""

import pytest

from tests.support.requests import ARGUMENTS, CALL, WEATHER, user
from tests.support.scripted import say

pytestmark = pytest.mark.xdist_group("server")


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
