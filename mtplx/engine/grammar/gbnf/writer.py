"""Writes a grammar's nodes as Lark, in which a name in capitals is a lexeme."""

import json

from mtplx.engine.grammar.gbnf.nodes import Node, reachable
from mtplx.engine.grammar.graphs import components


def write_lark(root: Node, parsed: set[Node]) -> str:
    """One definition for each distinct node, so that nothing is nested."""
    nodes = reachable(root)
    rules = [node for node in nodes if node.kind == "rule" and node in parsed]
    names = {rule: f"rule{index}" for index, rule in enumerate(rules)}
    # Every cycle passes through one of `rules`, so this order has children before their parents.
    order = components({node: [] if node in names else node.children for node in nodes})
    definitions: dict[tuple[str, str], str] = {}
    for (node,) in order:
        if node not in names:
            prefix = "part" if node in parsed else "TEXT"
            key = prefix, _expression(node, node in parsed, names)
            names[node] = definitions.setdefault(key, f"{prefix}{len(definitions)}")
    lines = [f"start: {names[root]}"]
    lines += [f"{names[rule]}: {names[rule.children[0]]}" for rule in rules]
    lines += [f"{name}: {expression}" for (_, expression), name in definitions.items()]
    return "\n".join(lines)


def _expression(node: Node, is_parsed: bool, names: dict[Node, str]) -> str:
    if node.kind == "tokens":
        return " | ".join(f"<[{first}-{last}]>" for first, last in node.ranges)
    if node.kind == "characters":
        ranges = "".join(rf"\x{{{first:x}}}-\x{{{last:x}}}" for first, last in node.ranges)
        return f"/[{ranges}]/"
    if node.kind == "sequence" and not is_parsed and all(map(_is_one_character, node.children)):
        return json.dumps("".join(chr(child.ranges[0][0]) for child in node.children))
    children = [names[child] for child in node.children]
    if node.kind == "repeat":
        return f"{children[0]}{{{node.least},{node.most or ''}}}"
    return (" | " if node.kind == "choice" else " ").join(children) or '""'


def _is_one_character(node: Node) -> bool:
    is_one_range = node.kind == "characters" and len(node.ranges) == 1
    return is_one_range and node.ranges[0][0] == node.ranges[0][1]
