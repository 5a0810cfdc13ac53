"""How each family writes a tool call. Each parser starts just after its opening marker."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from mtplx.replies import arguments
from mtplx.replies.arguments import quoted
from mtplx.replies.reader import Reader, Waiting

Schemas = Mapping[str, Any]  # each tool's parameters, by its name
DSML = "｜DSML｜"


class ToolCallFormat(NamedTuple):
    sign: str  # what its chat templates contain
    opener: str
    parse: Callable[[Reader, Schemas], Waiting[None]]
    before_name: str  # what follows the opener, and then the name, when a call is forced
    after_name: str


def _property(schemas: Schemas, tool: str, key: str) -> Any:
    properties = (schemas.get(tool) or {}).get("properties")
    return properties.get(key) if isinstance(properties, dict) else None


def _is_call(reader: Reader, name: str, end: str | None, written: str) -> bool:
    """Announce a call, or give back as text what turned out not to be one."""
    sound = bool(end and re.fullmatch(r"[^\s<>]+", name))
    reader.emit(*(("call", name) if sound else ("text", written + (end or ""))))
    return sound


def _qwen(reader: Reader, schemas: Schemas) -> Waiting[None]:
    lead = "<tool_call>" + (yield from reader.space())
    if not (yield from reader.take("<function=")):
        return (yield from _json_call(reader, schemas, lead))
    name, end = yield from reader.until(">")
    if not _is_call(reader, name.strip(), end, f"{lead}<function={name}"):
        return
    reader.arguments("{")
    separator = ""
    while (
        marker := (yield from reader.until("<parameter=", "</function>", "</tool_call>"))[1]
    ) == "<parameter=":
        key, _ = yield from reader.until(">")
        reader.arguments(f"{separator}{quoted(key.strip())}: ")
        separator = ", "
        yield from reader.take("\n")
        schema = _property(schemas, name.strip(), key.strip())
        if not (yield from arguments.bare_value(reader, schema, "\n</parameter>", "</parameter>")):
            return
    reader.arguments("}" if marker else "")
    yield from reader.space()
    yield from reader.take("</tool_call>")


def _glm(reader: Reader, schemas: Schemas) -> Waiting[None]:
    name, marker = yield from reader.until("<arg_key>", "</tool_call>")
    if not _is_call(reader, name.strip(), marker, f"<tool_call>{name}"):
        return
    reader.arguments("{")
    separator = ""
    while marker == "<arg_key>":
        key, _ = yield from reader.until("</arg_key>")
        yield from reader.until("<arg_value>")
        reader.arguments(f"{separator}{quoted(key.strip())}: ")
        separator = ", "
        schema = _property(schemas, name.strip(), key.strip())
        if not (yield from arguments.bare_value(reader, schema, "</arg_value>")):
            return
        _, marker = yield from reader.until("<arg_key>", "</tool_call>")
    reader.arguments("}" if marker else "")


def _gemma(reader: Reader, schemas: Schemas) -> Waiting[None]:
    head, end = yield from reader.until("{")
    if _is_call(reader, head.strip().removeprefix("call:"), end, f"<|tool_call>{head}"):
        reader.arguments("{")
        yield from arguments.gemma_members(reader, "}")
        yield from reader.until("<tool_call|>")
        yield from reader.take("<|tool_response>")


def _deepseek(reader: Reader, schemas: Schemas) -> Waiting[None]:
    while (yield from reader.until("<｜tool▁call▁begin｜>", "<｜tool▁calls▁end｜>"))[
        1
    ] == "<｜tool▁call▁begin｜>":
        name, end = yield from reader.until("<｜tool▁sep｜>")
        if name == "function" and "function" not in schemas:  # R1: the name, then fenced JSON
            name, end = yield from reader.until("```json")
        if not _is_call(reader, name.strip(), end, name):
            return
        yield from arguments.json_object(reader)


def _dsml(reader: Reader, schemas: Schemas) -> Waiting[None]:
    """DeepSeek-V3.2's, in which each value says whether it is a string."""
    invoke, parameter, closer = (
        f"{DSML}{word}" for word in ("invoke", "parameter", "function_calls")
    )
    while (yield from reader.until(f'<{invoke} name="', f"</{closer}>"))[1] == f'<{invoke} name="':
        name, end = yield from reader.until('">')
        if not _is_call(reader, name, end, name):
            return
        reader.arguments("{")
        separator, ending = "", f"</{invoke}>"
        while (marker := (yield from reader.until(f'<{parameter} name="', ending))[1]) != ending:
            key, _ = yield from reader.until('"')
            kind, _ = yield from reader.until(">")
            reader.arguments(f"{separator}{quoted(key)}: " if marker else "")
            separator, schema = ", ", arguments.ANY_TYPE if "false" in kind else None
            if not (
                marker and (yield from arguments.bare_value(reader, schema, f"</{parameter}>"))
            ):
                return
        reader.arguments("}")


def _json_call(reader: Reader, schemas: Schemas, lead: str = "<tool_call>") -> Waiting[None]:
    head, marker = yield from reader.until('"arguments"', "</tool_call>")
    named = re.fullmatch(r'\s*\{\s*"name"\s*:\s*"([^"\\\s]+)"\s*,\s*', head)
    if named and marker == '"arguments"':
        reader.emit("call", named[1])
        yield from reader.until(":")
        yield from arguments.json_object(reader)
        yield from reader.until("</tool_call>")
        return
    if marker == '"arguments"':  # the name comes last, so nothing can be sent before the end
        rest, marker = yield from reader.until("</tool_call>")
        head += '"arguments"' + rest
    try:
        call = json.loads(head)
        name, given = str(call["name"]), json.dumps(dict(call.get("arguments") or {}))
    except (ValueError, TypeError, KeyError, RecursionError):
        return reader.emit("text", lead + head + (marker or ""))
    if _is_call(reader, name, marker or " ", lead + head):
        reader.arguments(given)


JSON_CALLS = ToolCallFormat(
    "<tool_call>", "<tool_call>", _json_call, '\n{"name": "', '", "arguments":'
)
TOOL_CALL_FORMATS = (
    ToolCallFormat("<function=", "<tool_call>", _qwen, "\n<function=", ">\n"),
    ToolCallFormat("<arg_key>", "<tool_call>", _glm, "", ""),
    ToolCallFormat("<|tool_call>", "<|tool_call>", _gemma, "call:", "{"),
    ToolCallFormat(
        "<｜tool▁sep｜>",
        "<｜tool▁calls▁begin｜>",
        _deepseek,
        "<｜tool▁call▁begin｜>",
        "<｜tool▁sep｜>",
    ),
    ToolCallFormat(DSML, f"<{DSML}function_calls>", _dsml, f'\n<{DSML}invoke name="', '">\n'),
    JSON_CALLS,
)


def tool_format_of(template: str) -> ToolCallFormat | None:
    return next(
        (tool_format for tool_format in TOOL_CALL_FORMATS if tool_format.sign in template), None
    )
