"""What a tool's JSON schema says of a value, with its references and unions resolved."""

import functools
from typing import Any

MAX_BRANCHES = 256  # schemas that are visited for one value
JSON_TYPES: dict[type, set[str]] = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    str: {"string"},
    type(None): {"null"},
}


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _target(reference: str, root: Any) -> Any:
    for step in reference.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        root = root.get(key) if isinstance(root, dict) else None
    return root


class Schema:
    """The schemas that may apply to one value. `root` is the document that holds them."""

    def __init__(self, root: Any, alternatives: list[Any] | None = None) -> None:
        self.root = root
        self._alternatives = [root] if alternatives is None else alternatives

    @functools.cached_property
    def branches(self) -> list[dict[str, Any]]:
        """Each alternative, and all that it refers to or is made of."""
        found: dict[int, dict[str, Any]] = {}
        pending = self._alternatives[::-1]
        while pending and len(found) < MAX_BRANCHES:
            schema = pending.pop()
            if not isinstance(schema, dict) or id(schema) in found:
                continue
            found[id(schema)] = schema
            for key in ("anyOf", "oneOf", "allOf"):
                pending += _items(schema.get(key))[:MAX_BRANCHES][::-1]
            if isinstance(schema.get("$ref"), str):
                pending.append(_target(schema["$ref"], self.root))
        return list(found.values())

    @functools.cached_property
    def types(self) -> set[str]:
        """The JSON types that are allowed. The set is empty if the schema does not say."""
        types: set[str] = set()
        for branch in self.branches:
            stated = branch.get("type", [])
            types |= {str(name).lower() for name in _items(stated) or [stated] if name}
            for value in [branch["const"]] if "const" in branch else _items(branch.get("enum")):
                types |= JSON_TYPES.get(type(value), set())
            if "properties" in branch:
                types.add("object")
            if "items" in branch:
                types.add("array")
        if types and any(branch.get("nullable") is True for branch in self.branches):
            types.add("null")
        return types

    @functools.cached_property
    def properties(self) -> dict[str, "Schema"]:
        declared: dict[str, list[Any]] = {}
        for branch in self.branches:
            if isinstance(branch.get("properties"), dict):
                for key, schema in branch["properties"].items():
                    declared.setdefault(key, []).append(schema)
        return {key: Schema(self.root, schemas) for key, schemas in declared.items()}

    @functools.cached_property
    def other_properties(self) -> "Schema":
        return Schema(self.root, [branch.get("additionalProperties") for branch in self.branches])

    @functools.cached_property
    def item(self) -> "Schema":
        return Schema(self.root, [branch.get("items") for branch in self.branches])

    def property(self, key: str) -> "Schema":
        return self.properties.get(key) or self.other_properties
