"""One grammar holds a reply to its tools and its format, in each family's notation."""

import json

import jsonschema
import mlx.core as mx
import pytest

from mtplx.engine.output.processor import RoundTokens
from mtplx.engine.scheduling.batcher import Batcher
from mtplx.server.anthropic import Messages
from mtplx.server.openai import ChatCompletions
from mtplx.server.prepare import prepare
from mtplx.server.responses import Responses
from tests.support import templates, tiny

PLACE = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Rome"]}, "near": {"type": "boolean"}},
    "required": ["city", "near"],
    "additionalProperties": False,
}
GO = {
    "$defs": {"Place": PLACE},
    "properties": {"place": {"$ref": "#/$defs/Place"}, "speed": {"enum": ["fast", 1]}},
    "required": ["place"],
}
SH = {"properties": {"cmd": {"type": "string"}}, "required": ["cmd"]}
CALL_GO, CALL_SH = ("go", {"place": {"city": "Oslo", "near": True}}), ("sh", {"cmd": "ls"})
ANSWER = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "type": "object"}
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"schema": ANSWER}}}
MESSAGES = [{"role": "user", "content": "Explain this tag: <think>"}]


def request(model, protocol=ChatCompletions, strict=False, **body):
    tools = [{"name": "go", "parameters": GO, "strict": strict}, {"name": "sh", "parameters": SH}]
    shaped = {
        ChatCompletions: [{"type": "function", "function": tool} for tool in tools],
        Responses: [{"type": "function", **tool} for tool in tools],
        Messages: [{**tool, "input_schema": tool["parameters"]} for tool in tools],
    }
    effort = {"reasoning_effort": "none", "reasoning": {"effort": "none"}}
    body = {"messages": MESSAGES, "input": MESSAGES, "tools": shaped[protocol], **effort, **body}
    handler = protocol(body, "m", model.tokenizer)
    return prepare(model, handler)[0][0]


def allows(model, reply, *protocol, **body):
    """Whether the masks let the model write exactly this reply."""
    _, job = request(model, *protocol, **body)
    processor, logits = job.sequence.logits_processor, mx.zeros((1, tiny.VOCABULARY))
    if job.output.reasoning.is_open and "Hm" not in reply:  # R1 cannot be told not to reason
        reply = "</think>" + reply
    for token in [*model.tokenizer.encode(reply, False), tiny.END]:
        if processor.mask(logits, [])[0, token] < 0:
            return False
        processor.advance([token])
        job.output.append(RoundTokens([token], (), 0, (), None, 0.0))
    return True


@pytest.fixture(params=templates.ALL)
def model(request, chat_model):
    return chat_model(request.param)


def test_a_forced_call_fits_its_schema_and_is_drafted(model):
    choice = {"type": "function", "function": {"name": "go"}}
    handler, job = request(model, tool_choice=choice, temperature=1, seed=1, reasoning_budget=0)
    for piece in Batcher(model.engine).stream(job):
        handler.encode(piece)
    (call,) = handler.blocks
    jsonschema.validate(json.loads(call.text), GO)
    assert call.name == "go"
    assert piece.result.stats.by_source["grammar"].accepted > len(piece.result.tokens) / 2


def test_a_required_call_has_a_declared_name(model):
    def written(*calls):
        return templates.written_calls(model, *calls)

    replies = [written(CALL_GO, CALL_SH), written(("sh", {"cmd": 'a = "</parameter>x"'}))]
    replies += [written(("rm", {})), written(("go", {"place": 1})), written(("sh", {})), "Hi"]
    allowed = [allows(model, reply, tool_choice="required") for reply in replies]
    assert allowed == [True, True, False, False, False, False]


@pytest.mark.parametrize(
    ("protocol", "limit"),
    [
        (ChatCompletions, {"parallel_tool_calls": False}),
        (Responses, {"parallel_tool_calls": False}),
        (Messages, {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}),
    ],
)
def test_the_limit_of_one_call(model, protocol, limit):
    one, two = (templates.written_calls(model, *[CALL_SH] * count) for count in (1, 2))
    mention = f"The tag `{model.chat_format.tool_format.opener}` starts a call."
    replies = ["Hi", mention, one, f"{mention}\n{one}", two]
    assert [allows(model, each, protocol, **limit) for each in replies] == [True] * 4 + [False]


@pytest.mark.parametrize("name", ["qwen", "glm", "glm-4.5", "dsml", "plain"])
def test_a_grammar_does_not_cut_a_string_at_an_example(chat_model, name):
    model = chat_model(name)
    example = templates.written_calls(model, ("sh", {"cmd": "rm", "n": 1}))
    text = f"{example}\nand\n{example}\n</parameter>\n</other>"
    assert allows(model, templates.written_calls(model, ("sh", {"cmd": text})), strict=True)


TREE = {"properties": {"children": {"type": "array", "items": {"$ref": "#"}}}}


@pytest.mark.parametrize(
    ("parameters", "arguments"),
    [
        ({"properties": {}}, {}),
        (TREE, {"children": [{"children": []}]}),
        ({"oneOf": [SH, ANSWER]}, {"ok": True}),
        ({"properties": {"n": {"type": "no such type"}}}, {"n": 1}),
        ({"properties": {"a": {"type": ["string", "null"]}, "b": {}}}, {"a": "x", "b": [1.5]}),
    ],
)
def test_schemas_of_other_shapes_can_be_required(model, parameters, arguments):
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    reply = templates.written_calls(model, ("f", arguments)).replace("\n\n", "\n")
    assert allows(model, reply, tools=tools, tool_choice="required")


def test_allowed_tools_none_and_strict(model):
    go, sh, bad = (templates.written_calls(model, c) for c in (CALL_GO, CALL_SH, ("go", {"a": 1})))
    only = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "sh"}}]}
    for body, expected in [
        ({"tool_choice": {"type": "allowed_tools", "allowed_tools": only}}, [False, True, False]),
        ({"tool_choice": "none"}, [False, False, False]),
        ({"strict": True}, [True, True, False]),
    ]:
        assert [allows(model, reply, **body) for reply in (go, sh, bad, "Hi")] == [*expected, True]


def test_tools_with_a_format_give_a_call_or_an_answer_that_fits(model):
    replies = [templates.written_calls(model, CALL_GO), '{"ok": true}', '{"ok": 1}', "Hi"]
    assert [allows(model, reply, **FORMAT) for reply in replies] == [True, True, False, False]


@pytest.mark.parametrize(
    ("name", "reasoning"),
    [
        ("gemma", "<|channel>thought\nHm.\n<channel|>"),
        ("glm-4.5", "\n<think>Hm.</think>\n"),
        ("qwen", "Hm.\n</think>\n\n"),
    ],
)
def test_reasoning_comes_before_a_formatted_answer(chat_model, name, reasoning):
    model, body = chat_model(name), {**FORMAT, "reasoning_effort": "high", "tools": []}
    replies = [reasoning + '{"ok": true}', reasoning + "Hi", reasoning[:-12]]
    assert [allows(model, reply, **body) for reply in replies] == [True, False, False]


def test_a_tag_in_the_users_text_does_not_lift_the_schema(chat_model):
    model, body = chat_model("plain"), {**FORMAT, "reasoning_effort": "high", "tools": []}
    assert [allows(model, reply, **body) for reply in ('{"ok": true}', "Hm")] == [True, False]


def test_each_parameters_grammar_holds_only_the_definitions_that_it_uses(chat_model):
    names = [f"p{number}" for number in range(40)]
    schema = {
        "$defs": {name: {"type": "array", "items": {"const": f"item-{name}."}} for name in names},
        "properties": {name: {"$ref": f"#/$defs/{name}"} for name in names},
    }
    tools = [{"function": {"name": "f", "parameters": schema}}]
    _, job = request(chat_model("qwen"), tools=tools, tool_choice="required")
    assert job.sequence.request.options.grammar.text.count("item-") == len(names)
