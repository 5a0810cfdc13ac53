"""Tool arguments, from each model's notation to JSON, sent on as they are written."""

import json
from typing import Any

from mtplx.replies.reader import Reader, Waiting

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
    """The JSON types that a property allows; none if it does not say."""
    if not isinstance(schema, dict):
        return set()
    stated = schema.get("type", [])
    types = {str(name) for name in (stated if isinstance(stated, list) else [stated])}
    for key in ("anyOf", "oneOf", "allOf"):
        for option in schema[key] if isinstance(schema.get(key), list) else ():
            types |= types_of(option)
    for value in schema["enum"] if isinstance(schema.get("enum"), list) else ():
        types |= {name for name, kind in _JSON_TYPES.items() if isinstance(value, kind)} or {
            "string"
        }
    return types | ({"object", "array"} if "$ref" in schema or "properties" in schema else set())


def typed(text: str, types: set[str]) -> str:
    """JSON for a bare value: of an allowed type if it reads as one, and otherwise a string."""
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


def string(reader: Reader, *ends: str) -> Waiting[bool]:
    """False if the reply ended inside it. It is then left open, so that no client acts on it."""
    reader.arguments('"')
    ended = yield from reader.stream(lambda text: reader.arguments(quoted(text)[1:-1]), *ends)
    reader.arguments('"' if ended else "")
    return bool(ended)


def bare_value(reader: Reader, schema: Any, *ends: str) -> Waiting[bool]:
    if (types := types_of(schema)) <= {"string"}:
        return (yield from string(reader, *ends))
    text, ended = yield from reader.until(*ends)
    reader.arguments(typed(text, types) if ended else "")
    return bool(ended)


def json_object(reader: Reader) -> Waiting[None]:
    """Pass on one object that is JSON already."""
    yield from reader.space()
    if not (yield from reader.take("{")):
        return reader.arguments("{}")
    reader.arguments("{")
    depth, in_string = 1, False
    while depth:
        markers = ("\\\\", '\\"', '"') if in_string else ('"', "{", "}")
        if (marker := (yield from reader.stream(reader.arguments, *markers))) is None:
            return
        reader.arguments(marker)
        in_string ^= marker == '"'
        depth += (marker == "{") - (marker == "}")


def gemma_members(reader: Reader, closer: str, depth: int = 0) -> Waiting[bool]:
    """The inside of an object or a list, whose keys are bare and whose strings have odd quotes."""
    separator = ""
    while depth < MAX_NESTING:
        yield from reader.space()
        if (yield from reader.take(closer)):
            reader.arguments(closer)
            return True
        if closer == "}":
            key, colon = yield from reader.until(":")
            if not colon:
                return False
            separator += quoted(key.replace(GEMMA_QUOTE, "").strip()) + ": "
        reader.arguments(separator)
        if not (yield from _gemma_value(reader, closer, depth)):
            return False
        yield from reader.space()
        yield from reader.take(",")
        separator = ", "
    return False


def _gemma_value(reader: Reader, closer: str, depth: int) -> Waiting[bool]:
    yield from reader.space()
    if (yield from reader.take(GEMMA_QUOTE)):
        return (yield from string(reader, GEMMA_QUOTE))
    for opener, inner_closer in ("{}", "[]"):
        if (yield from reader.take(opener)):
            reader.arguments(opener)
            return (yield from gemma_members(reader, inner_closer, depth + 1))
    text, end = yield from reader.until(",", closer)
    if end:
        reader.arguments(typed(text.strip(), set(_JSON_TYPES)))
        reader.buffer = end + reader.buffer
    return bool(end)
