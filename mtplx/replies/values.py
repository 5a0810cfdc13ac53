"""Write a value as JSON, when the model wrote it without quotes and only the schema types it."""

import ast
import json
import warnings
from typing import Any

from mtplx.replies.cursor import Sink
from mtplx.replies.schema import JSON_TYPES

ANY_TYPE = {"boolean", "number", "array", "object", "null"}
UNSTATED_TYPES = {"string", "array", "object"}  # where a schema is silent, 1 may well be "1"
MAX_SCALAR_LENGTH = 64
MAX_PYTHON_LENGTH = 2**16
_NO_VALUE = object()


def quoted(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def _literal(text: str) -> Any:
    """The value of JSON text or, as models also write, of a Python literal."""
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        is_python = text.startswith(("[", "{")) or text in ("True", "False", "None")
        if not is_python or len(text) > MAX_PYTHON_LENGTH:
            return _NO_VALUE
    try:
        with warnings.catch_warnings(action="ignore"):  # of unknown escapes
            return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return _NO_VALUE


def to_json(text: str, types: set[str]) -> str:
    """The text as one of `types` if it parses as one, and as a string otherwise."""
    value = _literal(text.strip())
    if isinstance(value, float) and value.is_integer() and "number" not in types:
        value = int(value) if "string" not in types else value
    if not isinstance(value, str) and types & JSON_TYPES.get(type(value), set()):
        try:
            return quoted(value).encode().decode()
        except (ValueError, TypeError, RecursionError):  # an infinity, a lone surrogate or a set
            pass
    return quoted(text)


class ValueWriter:
    """Streams a value as a JSON string once it can be nothing else, and holds it until then.

    A string that is not finished stays unclosed, so that no client acts on a truncated call.
    """

    def __init__(self, sink: Sink, types: set[str]) -> None:
        self._sink, self._types = sink, types or UNSTATED_TYPES
        self._held: list[str] = []
        self._length = 0
        self._is_string = False
        if self._types == {"string"}:
            self._start_string()

    def _start_string(self) -> None:
        self._is_string = True
        self._sink(quoted("".join(self._held))[:-1])

    def write(self, text: str) -> None:
        if self._is_string:
            self._sink(quoted(text)[1:-1])
            return
        self._held.append(text)
        was_short, self._length = self._length <= MAX_SCALAR_LENGTH, self._length + len(text)
        if was_short and self._length > MAX_SCALAR_LENGTH and "string" in self._types:
            first = "".join(self._held)[:MAX_SCALAR_LENGTH].lstrip()[:1]
            if {"[": "array", "{": "object"}.get(first) not in self._types:
                self._start_string()

    def finish(self) -> None:
        self._sink('"' if self._is_string else to_json("".join(self._held), self._types))

    def abandon(self) -> None:
        """The reply ended inside the value. Send what there is of it."""
        if not self._is_string:
            self._start_string()
