"""The status routes, and errors in each protocol's shape."""

import json

import anthropic
import httpx
import openai
import pytest

from tests.support.requests import HELLO, user

pytestmark = pytest.mark.xdist_group("server")


def test_health_and_models(http, gpt, folder):
    health = httpx.get(f"{http.base_url}/health").json()
    assert (health["model"], health["generation_mode"], health["depth"]) == (str(folder), "auto", 3)
    assert [(m.id, m.context_length) for m in gpt.models.list()] == [(str(folder), 50_000)]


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
        ({**HELLO, "max_tokens": -2}, "max_tokens must be"),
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
