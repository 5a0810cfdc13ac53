"""Convert tool call arguments from each model's notation to JSON, as they stream."""

import json
from typing import Any

from mtplx.replies.reader import Parsing, Reader

GEMMA_QUOTE = '<|"|>'
MAX_NESTING = 64
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_JSON_TYPES = {
    "boolean": bool, "integer": int, "number": int | float, "array": list, "object": dict,
    "null": type(None),
}  # fmt: skip
ANY_TYPE = {"type": list(_JSON_TYPES)}


def quoted(text: Any) -> str:
    return json.dumps(text, ensure_ascii=False, allow_nan=False)


def types_of(schema: Any) -> set[str]:
    """The JSON types that a property's schema allows.

    The set is empty if the schema does not say.
    """
    if not isinstance(schema, dict):
        return set()
    stated = schema.get("type", [])
    types = {str(name) for name in (stated if isinstance(stated, list) else [stated])}
    for key in ("anyOf", "oneOf", "allOf"):
        for option in schema[key] if isinstance(schema.get(key), list) else ():
            types |= types_of(option)
    for value in schema["enum"] if isinstance(schema.get("enum"), list) else ():
        matching = {name for name, kind in _JSON_TYPES.items() if isinstance(value, kind)}
        types |= matching or {"string"}
    if "$ref" in schema or "properties" in schema:
        types |= {"object", "array"}
    return types


def to_json(text: str, types: set[str]) -> str:
    """Convert an unquoted value to JSON.

    It becomes one of `types` if it parses as one, and a string otherwise.
    """
    try:
        value = json.loads(_PYTHON_WORDS.get(text.strip(), text))
        allowed = [
            name for name in types & _JSON_TYPES.keys() if isinstance(value, _JSON_TYPES[name])
        ]
        if allowed and (not isinstance(value, bool) or "boolean" in allowed):
            quoted(value).encode()  # refuses infinities and lone surrogates
            return quoted(value)
    except (ValueError, RecursionError):
        pass
    return quoted(text)


def _stream_string(reader: Reader, *ends: str) -> Parsing[bool]:
    """Emit the text up to one of `ends` as a JSON string.

    Returns False if the reply ended first. The string is then left unclosed, so that no client acts
    on a truncated call.
    """
    reader.emit_arguments('"')
    ended = yield from reader.stream_until(
        lambda text: reader.emit_arguments(quoted(text)[1:-1]), *ends
    )
    reader.emit_arguments('"' if ended else "")
    return bool(ended)


def stream_value(reader: Reader, schema: Any, *ends: str) -> Parsing[bool]:
    """Emit the unquoted value before one of `ends`, typed by `schema`.

    Returns False if the reply ended first.
    """
    if (types := types_of(schema)) <= {"string"}:
        return (yield from _stream_string(reader, *ends))
    text, ended = yield from reader.read_until(*ends)
    reader.emit_arguments(to_json(text, types) if ended else "")
    return bool(ended)


def stream_json_object(reader: Reader) -> Parsing[None]:
    """Emit one object that is already written as JSON."""
    yield from reader.skip_space()
    if not (yield from reader.skip("{")):
        return reader.emit_arguments("{}")
    reader.emit_arguments("{")
    depth, in_string = 1, False
    while depth:
        markers = ("\\\\", '\\"', '"') if in_string else ('"', "{", "}")
        if (marker := (yield from reader.stream_until(reader.emit_arguments, *markers))) is None:
            return
        reader.emit_arguments(marker)
        if marker == '"':
            in_string = not in_string
        elif marker == "{":
            depth += 1
        elif marker == "}":
            depth -= 1


def stream_gemma_members(reader: Reader, closer: str, depth: int = 0) -> Parsing[bool]:
    """Emit the members of an object or a list in Gemma's notation, up to `closer`.

    Keys are unquoted, and strings are enclosed in GEMMA_QUOTE. Returns False if the reply ended
    first or nests too deeply.
    """
    separator = ""
    while depth < MAX_NESTING:
        yield from reader.skip_space()
        if (yield from reader.skip(closer)):
            reader.emit_arguments(closer)
            return True
        if closer == "}":
            key, colon = yield from reader.read_until(":")
            if not colon:
                return False
            separator += quoted(key.replace(GEMMA_QUOTE, "").strip()) + ": "
        reader.emit_arguments(separator)
        if not (yield from _gemma_value(reader, closer, depth)):
            return False
        yield from reader.skip_space()
        yield from reader.skip(",")
        separator = ", "
    return False


def _gemma_value(reader: Reader, closer: str, depth: int) -> Parsing[bool]:
    yield from reader.skip_space()
    if (yield from reader.skip(GEMMA_QUOTE)):
        return (yield from _stream_string(reader, GEMMA_QUOTE))
    for opener, inner_closer in ("{}", "[]"):
        if (yield from reader.skip(opener)):
            reader.emit_arguments(opener)
            return (yield from stream_gemma_members(reader, inner_closer, depth + 1))
    text, end = yield from reader.read_until(",", closer)
    if end:
        reader.emit_arguments(to_json(text.strip(), set(_JSON_TYPES)))
        reader.buffer = end + reader.buffer
    return bool(end)
