"""What is enforced of a JSON schema, and what is left out."""

import json
from pathlib import Path

import pydantic
import pytest

from mtplx.engine.grammar.json_schema import enforceable
from mtplx.types import OptionError


def schema_of(annotation):
    return pydantic.TypeAdapter(annotation).json_schema()


class Tree(pydantic.BaseModel):
    branches: list["Tree"]


CLOSED = {"type": "object", "additionalProperties": False}
LOOP = {"properties": {"a": {"type": "object", "$ref": "#"}}, "type": "object"}


@pytest.mark.parametrize(
    ("schema", "names", "fits", "misfits"),
    [
        (schema_of(set[int]), "uniqueItems", [1, 2], ["a"]),
        (schema_of(Path), "format", "/a", 1),
        (schema_of(pydantic.UUID4), "format", "a", 1),
        (schema_of(bytes), "format", "a", 1),
        ({"type": "object", "propertyNames": {"maxLength": 1}}, "propertyNames", {"a": 1}, 1),
        ({"type": "string", "pattern": "^(?!a)", "maxLength": 2}, "pattern", "b", "bbb"),
        ({"type": "string", "pattern": r"^(a)\1$"}, "pattern", "aa", 1),
        ({"type": "string", "pattern": r"\bx\b"}, "pattern", "x", 1),
        ({"type": "integer", "not": {"const": 1}, "if": {}, "then": {}}, "if, not, then", 2, "a"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf", 1.5, "a"),
        ({"type": "number", "multipleOf": 1e-30}, "multipleOf", 5, "a"),
        (
            {**CLOSED, "patternProperties": {"^a": {}, "b$": {}}},
            "additionalProperties, patternProperties", {"ab": 1}, 1,
        ),
        ({**CLOSED, "properties": {"a": {}, "b": {}}, "minProperties": 2}, "minProperties",
         {"a": 1, "b": 1}, {"c": 1}),
        (LOOP, "type", {"a": {"a": {}}}, {"a": 1}),
        ({"type": "null", "x-guidance": {"whitespace_pattern": "x"}}, "x-guidance", None, 1),
        (schema_of(Tree), "", {"branches": [{"branches": []}]}, {"branches": [1]}),
        ({"oneOf": [{"type": "null"}, {"type": "string", "format": "date"}]}, "", None, "a"),
        ({**CLOSED, "properties": {"not": {"const": {"if": 1}}}}, "", {"not": {"if": 1}}, {"a": 1}),
        ({"$ref": "#/x/a~1b%20c", "x": {"a/b c": {"type": "null"}}}, "", None, 1),
        ({"$ref": "#a", "$defs": {"b": {"$anchor": "a", "type": "null"}}}, "", None, 1),
        ({"$id": "https://a.test/b", "$ref": "c", "$defs": {"d": {"$id": "c", "type": "null"}}},
         "", None, 1),
    ],
)  # fmt: skip
def test_what_cannot_be_enforced_is_named_and_the_rest_holds(
    matcher, accepts, caplog, schema, names, fits, misfits
):
    before = json.dumps(schema)
    embedded = matcher(f"start: %json {json.dumps(enforceable(schema, 'It'))}", "lark")
    assert caplog.messages == ([f"It: not enforced: {names}"] if names else [])
    assert accepts(embedded, json.dumps(fits))
    assert not accepts(embedded, json.dumps(misfits))
    assert json.dumps(schema) == before


@pytest.mark.parametrize(
    "schema",
    [
        [],
        {"type": "text"},
        {"type": "string", "pattern": "("},
        {"type": "string", "minLength": 3, "maxLength": 2},
        {"type": "string", "pattern": "^a$", "minLength": 2},
        {"type": "integer", "minimum": 3, "maximum": 2},
        {"type": "integer", "minimum": "3"},
        {"enum": []},
        {"properties": 3},
        {"$ref": "#/$defs/missing"},
        {"$ref": "other.json"},
        {"$ref": 3},
    ],
    ids=json.dumps,
)
def test_an_invalid_or_unsatisfiable_schema_is_refused(schema):
    with pytest.raises(OptionError, match=r"^It is not valid"):
        enforceable(schema, "It")
