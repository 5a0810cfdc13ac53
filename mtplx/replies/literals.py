"""Arguments that are written as one literal: JSON, Gemma's notation, or Python's as drift."""

import json
from collections.abc import Callable

import regex

from mtplx.replies.cursor import Cursor, Parsing, Sink, patterns
from mtplx.replies.schema import Schema
from mtplx.replies.strings import Delimiters, StringReader, Surroundings
from mtplx.replies.values import ANY_TYPE, ValueWriter, quoted

MAX_NESTING = 64
GEMMA_QUOTE = '<|"|>'
_Q = regex.escape(GEMMA_QUOTE)
_BARE_KEY = r"""[^\s:=,{}\[\]()<"'][^:=,{}\[\]()<\n]*"""
_KEYS = patterns(
    r"""(?P<json>"(?:[^"\\\n]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*")\s*[:=]""",
    r"'(?P<key>[^'\n]*)'\s*[:=]",
    rf"{_Q}(?P<key>[^<\n]*){_Q}\s*[:=]",
    rf"(?P<key>{_BARE_KEY})[:=]",
)
_GEMMA_STRING, _QUOTE_OR_ESCAPE, _END_OF_BARE, _AFTER_STRING = patterns(
    _Q, r"""["'\\]""", r"[,}\])<]", r"""["']\s*[,}\])]"""
)
_ESCAPES = patterns(
    r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}",
    r"\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}",
    r"""\\["'\\/bfnrt]""",
)
_NEXT_MEMBER = rf"(?:(?P<key>{_BARE_KEY})[:=])"
_NEXT_ITEM = rf"(?:{_Q}|[{{\[]|(?:-?\d[\d.eE+-]*|true|false|null|None)\s*[,\]])"


def _gemma_delimiters(following: str, closer: str) -> Delimiters:
    closed = rf"{_Q}\s*,?\s*{closer}[\s}}\])]*"
    return Delimiters(
        first_character=regex.compile("<"),
        before_parameter=patterns(
            rf"{_Q}\s*,\s*{following}", rf"{closed},\s*(?:{_BARE_KEY}[:=]|{_NEXT_ITEM})"
        ),
        before_end=patterns(rf"{closed}<tool_call\|>"),
        drift_before_parameter=(),
        drift=patterns(rf"{_Q}\s*[,}}\])]"),
        opener=regex.compile(rf"(?<=[:\[,]){_Q}"),
        closer=_GEMMA_STRING,
    )


_IN_OBJECT = _gemma_delimiters(_NEXT_MEMBER, r"[})]")
_IN_LIST = _gemma_delimiters(_NEXT_ITEM, r"\]")


def read_key(cursor: Cursor) -> Parsing[str | None]:
    if not (found := (yield from cursor.accept(*_KEYS))):
        return None
    if written := found.groupdict().get("json"):
        return str(json.loads(written, strict=False)).encode(errors="replace").decode()
    return str(found["key"].strip())


class LiteralReader:
    """Each method sends JSON to the sink, and returns False if the literal is broken or cut."""

    def __init__(
        self, cursor: Cursor, sink: Sink, is_followed_by_prose: Callable[[], Parsing[bool]]
    ) -> None:
        self._cursor, self._sink, self._is_followed_by_prose = cursor, sink, is_followed_by_prose

    def container(self, schema: Schema, depth: int = 0) -> Parsing[bool]:
        """An object, a list, or keyword arguments in parentheses."""
        cursor = self._cursor
        closer = {"{": "}", "[": "]", "(": ")"}.get((yield from cursor.skip_space()))
        if not closer or depth >= MAX_NESTING:
            return False
        cursor.position += 1
        self._sink("[" if closer == "]" else "{")
        separator = ""
        while (following := (yield from cursor.skip_space())) != closer:
            if following == ",":
                cursor.position += 1
                continue
            member, delimiters = schema.item, _IN_LIST
            if closer != "]":
                if (key := (yield from read_key(cursor))) is None:
                    return False
                member, delimiters = schema.property(key), _IN_OBJECT
                separator += quoted(key) + ": "
            self._sink(separator)
            if not (yield from self.value(member, depth, delimiters)):
                return False
            separator = ", "
        cursor.position += 1
        self._sink("]" if closer == "]" else "}")
        return True

    def value(
        self, schema: Schema, depth: int = 0, delimiters: Delimiters = _IN_OBJECT
    ) -> Parsing[bool]:
        cursor = self._cursor
        first = yield from cursor.skip_space()
        if first in ("{", "["):
            return (yield from self.container(schema, depth + 1))
        # A string stays one, unless the schema has no use for a string.
        types = schema.types if schema.types and "string" not in schema.types else {"string"}
        if first in ('"', "'"):
            writer = ValueWriter(self._sink, types)
            is_whole = yield from self._escaped_string(first, writer.write)
        elif (yield from cursor.accept(_GEMMA_STRING)):
            writer = ValueWriter(self._sink, types)
            call = Surroundings(set(), set(), self._is_followed_by_prose)
            is_whole = yield from StringReader(cursor, delimiters, call, writer.write).read()
            yield from cursor.accept(_GEMMA_STRING)
        else:
            start = cursor.position
            following = yield from cursor.seek(_END_OF_BARE)
            text = cursor.slice(start, cursor.position).strip()
            is_whole = bool(following and text)
            writer = ValueWriter(self._sink, (schema.types or ANY_TYPE) | {"null"})
            writer.write(text)
        if is_whole:
            writer.finish()
        else:
            writer.abandon()
        return bool(is_whole)

    def _escaped_string(self, quote: str, sink: Sink) -> Parsing[bool]:
        cursor = self._cursor
        cursor.position += 1
        while character := (yield from cursor.seek(_QUOTE_OR_ESCAPE, sink)):
            if escape := (yield from cursor.accept(*_ESCAPES)):
                sink("'" if escape[0] == "\\'" else json.loads(f'"{escape[0]}"'))
                continue
            is_end = character == quote and (yield from cursor.peek(_AFTER_STRING))
            cursor.position += 1
            if is_end:
                return True
            sink(character)
        return False
