"""Parsers for each model family's tool call notation. Each starts just after its opening marker."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from mtplx.replies import arguments
from mtplx.replies.arguments import quoted
from mtplx.replies.reader import Parsing, Reader

Schemas = Mapping[str, Any]  # each tool's parameters, by its name
DSML = "｜DSML｜"


class ToolCallFormat(NamedTuple):
    template_marker: str  # a string by which its chat templates are recognised
    opener: str
    parse: Callable[[Reader, Schemas], Parsing[None]]
    # To force a call, the prompt ends with the opener, `before_name`, the name and `after_name`.
    before_name: str
    after_name: str


def _property(schemas: Schemas, tool: str, key: str) -> Any:
    """The schema of one of a tool's parameters, if it has one."""
    properties = (schemas.get(tool) or {}).get("properties")
    return properties.get(key) if isinstance(properties, dict) else None


def _start_call(reader: Reader, name: str, end: str | None, written: str) -> bool:
    """Emit the start of a call to `name`, and return True.

    If the name is invalid or has no `end` marker, emit what was `written` as text instead.
    """
    if end and re.fullmatch(r"[^\s<>]+", name):
        reader.emit("call", name)
        return True
    reader.emit("text", written + (end or ""))
    return False


def _next_is(reader: Reader, wanted: str, *others: str) -> Parsing[bool]:
    """Skip to the first of these markers, and return whether it is `wanted`."""
    _, marker = yield from reader.read_until(wanted, *others)
    return marker == wanted


def _parameters(
    reader: Reader,
    marker: str | None,
    *,
    opener: str,
    closers: Sequence[str],
    read_key: Callable[[], Parsing[tuple[str, Any]]],
    value_ends: Sequence[str],
) -> Parsing[bool]:
    """Emit a call's parameters as JSON members. Returns False if the reply ended inside a value.

    Each parameter starts with `opener`, and one of `closers` ends the call. `marker` is the first
    of those, which the caller has read. `read_key` returns a parameter's name and schema.
    """
    separator = ""
    while marker == opener:
        key, schema = yield from read_key()
        reader.emit_arguments(f"{separator}{quoted(key)}: ")
        separator = ", "
        if not (yield from arguments.stream_value(reader, schema, *value_ends)):
            return False
        _, marker = yield from reader.read_until(opener, *closers)
    if marker:
        reader.emit_arguments("}")
    return True


def _qwen(reader: Reader, schemas: Schemas) -> Parsing[None]:
    lead = "<tool_call>" + (yield from reader.skip_space())
    if not (yield from reader.skip("<function=")):
        return (yield from _json_call(reader, schemas, lead))
    name, end = yield from reader.read_until(">")
    if not _start_call(reader, name.strip(), end, f"{lead}<function={name}"):
        return

    def read_key() -> Parsing[tuple[str, Any]]:
        key, _ = yield from reader.read_until(">")
        yield from reader.skip("\n")
        return key.strip(), _property(schemas, name.strip(), key.strip())

    opener, closers = "<parameter=", ("</function>", "</tool_call>")
    reader.emit_arguments("{")
    _, marker = yield from reader.read_until(opener, *closers)
    is_complete = yield from _parameters(
        reader,
        marker,
        opener=opener,
        closers=closers,
        read_key=read_key,
        value_ends=("\n</parameter>", "</parameter>"),
    )
    if is_complete:
        yield from reader.skip_space()
        yield from reader.skip("</tool_call>")


def _glm(reader: Reader, schemas: Schemas) -> Parsing[None]:
    name, marker = yield from reader.read_until("<arg_key>", "</tool_call>")
    if not _start_call(reader, name.strip(), marker, f"<tool_call>{name}"):
        return

    def read_key() -> Parsing[tuple[str, Any]]:
        key, _ = yield from reader.read_until("</arg_key>")
        yield from reader.read_until("<arg_value>")
        return key.strip(), _property(schemas, name.strip(), key.strip())

    reader.emit_arguments("{")
    yield from _parameters(
        reader,
        marker,
        opener="<arg_key>",
        closers=("</tool_call>",),
        read_key=read_key,
        value_ends=("</arg_value>",),
    )


def _gemma(reader: Reader, schemas: Schemas) -> Parsing[None]:
    head, end = yield from reader.read_until("{")
    if _start_call(reader, head.strip().removeprefix("call:"), end, f"<|tool_call>{head}"):
        reader.emit_arguments("{")
        yield from arguments.stream_gemma_members(reader, "}")
        yield from reader.read_until("<tool_call|>")
        yield from reader.skip("<|tool_response>")


def _deepseek(reader: Reader, schemas: Schemas) -> Parsing[None]:
    while (yield from _next_is(reader, "<｜tool▁call▁begin｜>", "<｜tool▁calls▁end｜>")):
        name, end = yield from reader.read_until("<｜tool▁sep｜>")
        if name == "function" and "function" not in schemas:  # R1: the name, then fenced JSON
            name, end = yield from reader.read_until("```json")
        if not _start_call(reader, name.strip(), end, name):
            return
        yield from arguments.stream_json_object(reader)


def _dsml(reader: Reader, schemas: Schemas) -> Parsing[None]:
    """DeepSeek-V3.2's notation, in which each parameter's tag says whether it is a string."""

    def read_key() -> Parsing[tuple[str, Any]]:
        key, _ = yield from reader.read_until('"')
        attributes, _ = yield from reader.read_until(">")
        return key, arguments.ANY_TYPE if "false" in attributes else None

    opener, closer = f'<{DSML}parameter name="', f"</{DSML}invoke>"
    while (yield from _next_is(reader, f'<{DSML}invoke name="', f"</{DSML}function_calls>")):
        name, end = yield from reader.read_until('">')
        if not _start_call(reader, name, end, name):
            return
        reader.emit_arguments("{")
        _, marker = yield from reader.read_until(opener, closer)
        is_complete = yield from _parameters(
            reader,
            marker,
            opener=opener,
            closers=(closer,),
            read_key=read_key,
            value_ends=(f"</{DSML}parameter>",),
        )
        if not is_complete:
            return


def _json_call(reader: Reader, schemas: Schemas, lead: str = "<tool_call>") -> Parsing[None]:
    """A JSON object with the keys `name` and `arguments`.

    `lead` is the text that was already read.
    """
    head, marker = yield from reader.read_until('"arguments"', "</tool_call>")
    named = re.fullmatch(r'\s*\{\s*"name"\s*:\s*"([^"\\\s]+)"\s*,\s*', head)
    if named and marker == '"arguments"':
        reader.emit("call", named[1])
        yield from reader.read_until(":")
        yield from arguments.stream_json_object(reader)
        yield from reader.read_until("</tool_call>")
        return
    if marker == '"arguments"':  # the name comes last, so nothing can be sent before the end
        rest, marker = yield from reader.read_until("</tool_call>")
        head += '"arguments"' + rest
    try:
        call = json.loads(head)
        name, given = str(call["name"]), json.dumps(dict(call.get("arguments") or {}))
    except (ValueError, TypeError, KeyError, RecursionError):
        return reader.emit("text", lead + head + (marker or ""))
    if _start_call(reader, name, marker or " ", lead + head):
        reader.emit_arguments(given)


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
    """The tool call notation that a chat template uses, if it has one that we know."""
    return next(
        (
            tool_format
            for tool_format in TOOL_CALL_FORMATS
            if tool_format.template_marker in template
        ),
        None,
    )
