"""Checks, in linear time, that llguidance can compile a JSON schema quickly and safely."""

from typing import Any

from mtplx.engine.grammar.graphs import longest_path
from mtplx.engine.grammar.limits import MAX_SCHEMA_DEPTH, MAX_SCHEMA_NESTING, check_limit
from mtplx.engine.grammar.schema_graph import SchemaGraph, walk


def check_nesting(value: Any) -> None:
    level, nesting = [value], 0
    while level := [each for each in level if isinstance(each, dict | list)]:
        nesting += 1
        check_limit(nesting, MAX_SCHEMA_NESTING, "levels of nesting")
        level = [
            inner for each in level for inner in (each.values() if isinstance(each, dict) else each)
        ]


def check_graph(graph: SchemaGraph) -> None:
    edges, depths = {}, {}
    for reference, definition in graph.definitions.items():
        inside = list(walk(definition))
        edges[reference] = {schema["$ref"] for schema, _ in inside if "$ref" in schema}
        depths[reference] = max((depth for _, depth in inside), default=1)
    check_limit(longest_path(edges, depths), MAX_SCHEMA_DEPTH, "levels, counted through $ref")
