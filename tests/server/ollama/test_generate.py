"""/api/generate, through Ollama's own Python client."""

import ollama
import pytest

from mtplx.chat.infill import Infill
from mtplx.chat.prompt import render
from mtplx.models.tokenizer import Tokenizer
from mtplx.server.ollama.chat import Chat
from mtplx.server.ollama.generate import Generate
from mtplx.types import ContextError
from tests.support import templates
from tests.support.requests import user
from tests.support.scripted import say

pytestmark = pytest.mark.xdist_group("server")

THOUGHT = "<think>\nHmm.\n</think>\n\nYes."


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer.load(folder, None)


def turn(role, text):
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


@pytest.mark.parametrize("context", [None, [65, 66]])
def test_a_stream_has_thinking_and_a_response(client, context):
    chunks = list(client.generate("m", say(THOUGHT), think=True, context=context, stream=True))
    assert "".join(chunk.thinking or "" for chunk in chunks) == "Hmm."
    assert "".join(chunk.response for chunk in chunks) == "Yes."
    assert [chunk for chunk in chunks if chunk.context] == chunks[-1:]


@pytest.mark.parametrize(("system", "added"), [("Be brief.", ""), ("Shout.", "Shout.\n\n")])
def test_a_context_continues_the_conversation(client, tokenizer, system, added):
    first = client.generate("m", say("One."), system="Be brief.")
    second = client.generate("m", say("Two."), system=system, context=first.context)
    assert (first.response, second.response) == ("One.", "Two.")
    assert tokenizer.decode(second.context) == (
        turn("system", "Be brief.")
        + turn("user", say("One."))
        + turn("assistant", "One.")
        + turn("user", added + say("Two."))
        + "<|im_start|>assistant\nTwo."
    )


@pytest.mark.parametrize("template", templates.ALL)
def test_a_context_gets_the_turn_that_a_chat_would(chat_model, template):
    model = chat_model(template)
    messages = [user("One?"), {"role": "assistant", "content": "Earlier."}, user("Two?")]
    chat = Chat({"messages": messages, "think": False}, "m", model.tokenizer)
    expected = render(chat.prompt, model.chat_format).text
    context = model.tokenizer.encode("".join(expected.partition("Earlier.")[:2]), False)
    body = {"prompt": "Two?", "context": context, "think": False}
    handler = Generate(body, "m", model.tokenizer)
    handler.add_context(model)
    assert model.tokenizer.decode(handler.prompt) == expected


def test_a_huge_prompt_after_a_context_is_not_tokenized_whole(llama):
    handler = Generate({"prompt": "word " * 10**6, "context": [65]}, "m", llama.tokenizer)
    with pytest.raises(ContextError):
        handler.add_context(llama)


@pytest.mark.parametrize("arguments", [{"raw": True}, {"template": "{{ .Prompt }}"}])
def test_a_raw_prompt_has_no_template_and_its_reply_is_not_parsed(client, arguments):
    prompt = say(THOUGHT + " And more.")
    reply = client.generate("m", prompt, options={"stop": [" And"]}, **arguments)
    assert (reply.response, reply.done_reason, reply.context) == (THOUGHT, "stop", None)
    assert reply.prompt_eval_count == len(prompt)


@pytest.mark.parametrize("prefix", ["def f(", ""])
def test_a_suffix_asks_for_the_middle(tokenizer, prefix):
    handler = Generate({"prompt": prefix, "suffix": "):"}, "m", tokenizer)
    assert handler.prompt == Infill(prefix, "):")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"suffix": "):"}, "fill-in-the-middle"),
        ({"prompt": "", "suffix": "):"}, "fill-in-the-middle"),
        ({"template": "[INST] {{ .Prompt }}"}, "Go template"),
        ({"raw": True, "system": "Be brief."}, "raw prompt"),
        ({"template": "{{.Prompt}}", "context": [1]}, "raw prompt"),
        ({"context": [-1]}, "context.0"),
        ({"context": [10**6], "system": "Be brief."}, "Token ids run from"),
    ],
)
def test_mistakes(client, arguments, words):
    with pytest.raises(ollama.ResponseError, match=words) as raised:
        client.generate("m", **{"prompt": "Hi", "options": {"num_predict": 1}, **arguments})
    assert raised.value.status_code == 400
