"""Reasoning and tool calls, split from the text however the stream was cut."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtplx.chat.conversation import Conversation, Tool, tool_call
from mtplx.chat.format import ChatFormat
from mtplx.chat.prompt import render
from mtplx.models.tokenizer import Tokenizer
from mtplx.stats import Piece
from tests.support import parsing, tiny
from tests.support.parsing import parser

PROPERTIES = {
    "path": {"type": "string"},
    "lines": {"type": "array"},
    "force": {"type": "boolean"},
    "n": {"type": "integer"},
}
SCHEMAS = {"edit": {"type": "object", "properties": PROPERTIES}}
ARGUMENTS = {"force": True, "lines": [1, {"k": "v,}"}], "n": 3, "path": ' 12 "é"\n\\ </p> '}
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
BARE = {
    key: value if isinstance(value, str) else json.dumps(value) for key, value in ARGUMENTS.items()
}
Q = '<|"|>'
CALLS = {
    "<function=": "<tool_call>\n<function=edit>\n" + "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in BARE.items()) + "</function>\n</tool_call>",
    "<arg_key>": "<tool_call>edit\n" + "".join(f"<arg_key>{k}</arg_key>\n<arg_value>{v}</arg_value>" for k, v in BARE.items()) + "</tool_call>",
    "<|tool_call>": f"<|tool_call>call:edit{{force:true,lines:[1,{{k:{Q}v,}}{Q}}}],n:3,path:{Q}{ARGUMENTS['path']}{Q}}}<tool_call|>",
    "<｜tool▁sep｜>": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>edit<｜tool▁sep｜>{JSON}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "<｜tool▁sep｜> R1": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>edit\n```json\n{JSON}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "｜DSML｜": '<｜DSML｜function_calls>\n<｜DSML｜invoke name="edit">\n' + "".join(f'<｜DSML｜parameter name="{k}" string="{str(k == "path").lower()}">{v}</｜DSML｜parameter>\n' for k, v in BARE.items()) + "</｜DSML｜invoke>\n</｜DSML｜function_calls>",
    "<tool_call>": f'<tool_call>\n{{"name": "edit", "arguments": {JSON}}}\n</tool_call>',
    "<tool_call> name last": f'<tool_call>{{"arguments": {JSON}, "name": "edit"}}</tool_call>',
}  # fmt: skip


def parse(template, pieces, schemas=SCHEMAS):
    return parsing.parse(template, pieces, schemas)


@pytest.mark.parametrize("template", CALLS)
def test_each_notation_cut_everywhere(template):
    text = f"\n\nI will <edit>.\n\n{CALLS[template]}\n{CALLS[template]}"
    whole = parse(template, [text])
    decoded = [(kind, json.loads(value) if kind == "arguments" else value) for kind, value in whole]
    assert decoded == [
        ("text", "\n\nI will <edit>."),
        *[("call", "edit"), ("arguments", ARGUMENTS)] * 2,
    ]
    assert parse(template, text) == whole
    for cut in range(len(text)):
        assert parse(template, [text[:cut], text[cut:]]) == whole


@pytest.mark.parametrize("template", [name for name in CALLS if "last" not in name])
def test_arguments_stream_and_a_cut_call_is_not_valid_json(template):
    text = CALLS[template][: CALLS[template].index("é") + 1]
    assert "é" in "".join(
        event.text for event in parser(template, SCHEMAS).feed(Piece(answer=text))
    )
    with pytest.raises(ValueError):
        json.loads(parse(template, [text])[-1][1])


def test_a_call_that_mlx_lms_deepseek_v32_template_writes_is_read_back(tmp_path):
    file = tiny.save_tokenizer(tmp_path) / "tokenizer_config.json"
    named = json.loads(file.read_text()) | {"chat_template_type": "deepseek_v32"}
    file.write_text(json.dumps(named))
    messages = [
        {"role": "user", "content": "Edit it."},
        {"role": "assistant", "content": "", "tool_calls": [tool_call("1", "edit", ARGUMENTS)]},
        {"role": "tool", "content": "done"},
    ]
    conversation = Conversation(messages=messages, tools=[Tool("edit", "Edits.", SCHEMAS["edit"])])
    tokenizer = Tokenizer.load(tmp_path, [])
    before, _, turn = render(conversation, ChatFormat.probe(tokenizer)).text.partition(
        "<｜Assistant｜>"
    )
    assert '"description": "Edits."' in before and "<result>done</result>" in turn
    events = dict(parse(turn, turn))
    assert (events["call"], json.loads(events["arguments"])) == ("edit", ARGUMENTS)


def test_values_that_are_not_of_their_type_stay_strings():
    call = "<tool_call><function=edit><parameter=n>many</parameter><parameter=force>True</parameter><parameter=other>1</parameter><parameter=lines>[NaN]</parameter></function>"
    assert json.loads(parse("<function=", [call])[1][1]) == {
        "n": "many",
        "force": True,
        "other": "1",
        "lines": "[NaN]",
    }


def test_what_is_not_a_call_is_text():
    for text in ("  a <tool_call> is a tag ", "<tool_call>{broken}</tool_call>", " <thin"):
        assert parse("<function=", text) == [("text", text)]
    assert parse("<function=", CALLS["<function="], schemas={}) == [("text", CALLS["<function="])]


FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<function=edit>", "</function>", "<parameter=n>", "<parameter=path>",
             "</parameter>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<|tool_call>call:edit{", Q, "<tool_call|>",
             '<｜DSML｜function_calls><｜DSML｜invoke name="edit">', '<｜DSML｜parameter name="n" string="false">', "</｜DSML｜parameter>", "</｜DSML｜invoke>",
             '{"name": "edit", "arguments":', "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "edit", *'\n {}[]"\\:,<1']  # fmt: skip


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(st.sampled_from(list(CALLS)), st.lists(st.sampled_from(FRAGMENTS), max_size=25))
def test_any_reply_streams_as_it_reads_whole(template, fragments):
    text = "".join(fragments)
    events = parse(template, [text])
    assert parse(template, text) == parse(template, fragments) == events
    assert all(
        before[0] == "call"
        for before, after in itertools.pairwise([("", ""), *events])
        if after[0] == "arguments"
    )


@pytest.mark.parametrize(
    "path", sorted(tiny.SHARED.glob("templates/*.jinja")), ids=lambda p: p.stem
)
def test_we_read_the_calls_that_real_templates_write(tmp_path, path):
    tokenizer = Tokenizer.load(tiny.save_tokenizer(tmp_path, path.read_text()), [])
    messages = [
        {"role": "developer", "content": "Be good."},
        {"role": "user", "content": "Edit it."},
        {
            "role": "assistant",
            "content": "",
            "reasoning_content": "Sure.",
            "tool_calls": [tool_call("1", "edit", JSON)],
        },
        {"role": "tool", "tool_call_id": "1", "content": "Done."},
        {"role": "system", "content": "A reminder."},
    ]
    text = render(
        Conversation(messages=messages, tools=[Tool("edit", "Edits a file.", SCHEMAS["edit"])]),
        ChatFormat.probe(tokenizer),
    ).text
    assert "Edits a file." in text
    events = dict(parse(text, [text[text.index("Edit it.") :]]))
    assert (events["call"], json.loads(events["arguments"])) == ("edit", ARGUMENTS)
