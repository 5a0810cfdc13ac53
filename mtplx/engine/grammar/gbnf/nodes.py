"""A GBNF grammar as a graph of nodes. A reference to a rule is the rule's own node."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from mtplx.engine.grammar.graphs import components

Ranges = tuple[tuple[int, int], ...]  # sorted, and both ends are included
Kind = Literal["characters", "tokens", "sequence", "choice", "repeat", "rule"]


@dataclass(eq=False, repr=False, slots=True)
class Node:
    kind: Kind
    children: list["Node"] = field(default_factory=list)
    name: str = ""  # of a rule, or of a token that is written as <name>
    ranges: Ranges = ()  # of code points, or of token ids
    negated: bool = False  # whether it matches the tokens that it does not name
    least: int = 0  # repetitions
    most: int | None = None


def sequence(items: list[Node]) -> Node:
    return items[0] if len(items) == 1 else Node("sequence", items)


def choice(options: list[Node]) -> Node:
    return options[0] if len(options) == 1 else Node("choice", options)


def without(ranges: Ranges, removed: Iterable[tuple[int, int]]) -> Ranges:
    """What is left of `ranges` after `removed`, which may be in any order and may overlap."""
    removed = sorted((first, last) for first, last in removed if first <= last)
    kept = []
    for start, end in ranges:
        for first, last in removed:
            if start < first <= end:
                kept.append((start, first - 1))
            if first <= end:
                start = max(start, last + 1)
        if start <= end:
            kept.append((start, end))
    return tuple(kept)


def reachable(*roots: Node) -> list[Node]:
    nodes, seen = list(roots), set(roots)
    for node in nodes:
        for child in node.children:
            if child not in seen:
                seen.add(child)
                nodes.append(child)
    return nodes


def parents_of(nodes: list[Node]) -> dict[Node, list[Node]]:
    parents = defaultdict(list)
    for node in nodes:
        for child in node.children:
            parents[child].append(node)
    return parents


def rules_in_cycles(edges: dict[Node, list[Node]]) -> list[Node]:
    cycles = (each for each in components(edges) if len(each) > 1 or each[0] in edges[each[0]])
    return [node for cycle in cycles for node in cycle if node.kind == "rule"]


def shortest_lengths(nodes: list[Node]) -> dict[Node, int]:
    """The length of each node's shortest match. A node that matches nothing is absent.

    This is Dijkstra's algorithm as Knuth extended it to grammars.
    """
    parents, order = parents_of(nodes), itertools.count()
    unknown = {node: len(node.children) for node in nodes}
    queue = []
    for node in nodes:
        if node.kind == "tokens" or node.ranges:
            queue.append((1, next(order), node))
        elif _needs_no_child(node):
            queue.append((0, next(order), node))
    heapq.heapify(queue)
    lengths: dict[Node, int] = {}
    while queue:
        length, _, node = heapq.heappop(queue)
        if node in lengths:
            continue
        lengths[node] = length
        for parent in parents[node]:
            unknown[parent] -= 1
            if parent.kind != "sequence":
                times = parent.least if parent.kind == "repeat" else 1
                heapq.heappush(queue, (length * times, next(order), parent))
            elif unknown[parent] == 0:
                total = sum(lengths[child] for child in parent.children)
                heapq.heappush(queue, (total, next(order), parent))
    return lengths


def _needs_no_child(node: Node) -> bool:
    if node.kind == "repeat":
        return node.least == 0
    return node.kind == "sequence" and not node.children


def leading_children(node: Node, lengths: dict[Node, int]) -> list[Node]:
    """The children that can match the first character of `node`."""
    if node.kind == "sequence":
        for index, child in enumerate(node.children):
            if lengths.get(child) != 0:
                return node.children[: index + 1]
    return node.children
