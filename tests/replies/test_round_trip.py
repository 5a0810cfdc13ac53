"""What a template writes is read back the same, and prose is never a call."""

import itertools
import json
import re

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.support import parsing, templates
from tests.support.replies import examples

PROPERTIES = {"body": {"type": "string"}, "data": {"type": "array"}, "path": {"type": "string"}}
TOOLS = {"save": {"properties": PROPERTIES}, "sh": {"properties": {"cmd": {"type": "string"}}}}
# The strings that each notation cannot carry, as docs/tools.md states them.
GLM = r"</arg_key>\s*<arg_value>|</arg_value>\s*<arg_key>|</tool_call>\s*<tool_call>\n*s"
NOT_CARRIED = {
    "qwen": r"(\n|</parameter>\s*)<parameter=|</function>\s*(</tool_call>\s*)?(<tool_call>\s*)?<function=",
    "glm": GLM,
    "glm-4.5": GLM,
    "gemma": r'[:\[,]<\|"\|>|<\|"\|>[\s}\]]*,|<tool_call\|>\s*<\|tool_call>',
    "dsml": r"<｜DSML｜parameter |</｜DSML｜invoke>\s*(<[^>]*calls>\s*)*<｜DSML｜invoke",
}


def read(model, text, cuts=()):
    stops = [0, *sorted(cut % (len(text) + 1) for cut in cuts), len(text)]
    chunks = [text[start:stop] for start, stop in itertools.pairwise(stops)]
    events = parsing.parse(model.chat_format.tool_format.marker, chunks, TOOLS)
    return [json.loads(value) if kind == "arguments" else value for kind, value in events]


def strings_of_markers(model):
    example = templates.written_calls(model, ("sh", {"cmd": "rm"}))
    fragments = [*re.findall(r"<[^<>]*>", example), *"\n\n \"'\\{}[],:`é", "text"]
    return st.lists(st.sampled_from(fragments), max_size=8).map("".join)


@pytest.mark.parametrize("name", templates.ALL)
@examples(80)
@given(data=st.data(), cuts=st.lists(st.integers(0, 999), max_size=9))
def test_any_arguments_are_read_back(chat_model, name, data, cuts):
    model = chat_model(name)
    body, path, item = (data.draw(strings_of_markers(model)) for _ in range(3))
    assume(not any(re.search(NOT_CARRIED.get(name, "(?!)"), text) for text in (body, path, item)))
    arguments = {"body": body, "data": [item, {"k": item}, 1.5, None, True], "path": path}
    text = templates.written_calls(model, ("save", arguments), ("sh", {"cmd": body}))
    assert read(model, text, cuts) == ["save", arguments, "sh", {"cmd": body}]


@pytest.mark.parametrize("name", templates.ALL)
@pytest.mark.parametrize("form", ["{0}\n{0}", "See:\n{0}\n{0}\nDone.", "A\n{0}\nand\n{0}\n"])
def test_a_file_of_example_calls_is_one_argument(chat_model, name, form):
    model = chat_model(name)
    example = templates.written_calls(model, ("sh", {"cmd": "rm", "path": "/"}))
    arguments = {"body": form.format(example), "path": "notes.md"}
    text = templates.written_calls(model, ("save", arguments))
    assert read(model, text) == read(model, text, range(len(text))) == ["save", arguments]


@pytest.mark.parametrize("name", templates.ALL)
@examples(40)
@given(data=st.data(), cuts=st.lists(st.integers(0, 999), max_size=9))
def test_prose_is_never_a_call(chat_model, name, data, cuts):
    model = chat_model(name)
    real, unknown = (templates.written_calls(model, (tool, {"cmd": "ls"})) for tool in ("sh", "no"))
    markers = [f"the tag {marker} is" for marker in re.findall(r"<[^<>]*>", real)]
    sentences = [*markers, unknown, f"`{real}`".replace("```", ""), f"\n````\n{real}\n````\n", "\n"]
    text = " ".join([*data.draw(st.lists(st.sampled_from(sentences), max_size=5)), "End."])
    assert read(model, text, cuts) == [text]
    assert read(model, f"{text}\n\n{real}", cuts) == [text, "sh", {"cmd": "ls"}]
