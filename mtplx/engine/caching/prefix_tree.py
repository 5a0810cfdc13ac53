"""Which stretches of which prompts are cached. It holds tokens and names, and no arrays."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np


@dataclass(eq=False)
class Node:
    """Entries for the positions from `start` to `stop`, which may branch off inside its parent.

    `tokens` runs one past `stop`, because a head's entry depends on the token after it.
    """

    parent: "Node | None"
    start: int
    tokens: Any
    name: str = ""
    children: list["Node"] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.parent:
            identity = f"{self.parent.name} {self.start}".encode() + self.tokens.tobytes()
            self.name = hashlib.sha256(identity).hexdigest()[:32]

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens) - 1

    def path(self) -> list["Node"]:
        """From the root's child down to here."""
        nodes, node = [], self
        while node.parent:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]

    def subtree(self) -> list["Node"]:
        nodes = [self]
        for node in nodes:
            nodes.extend(node.children)
        return nodes


class Match(NamedTuple):
    node: Node
    length: int  # the positions before this one are right for the prompt

    @property
    def whole(self) -> bool:
        return self.length == self.node.stop


def new_root(name: str) -> Node:
    return Node(None, 0, np.zeros(1, np.int32), name)


def matches(root: Node, tokens: Any) -> Iterator[Match]:
    """Every node that shares something with `tokens`, parents first."""
    found = [Match(root, 0)]
    for parent, length in found:
        yield Match(parent, length)
        for node in parent.children:
            if node.start <= length and node.tokens[0] == tokens[node.start]:
                ours = tokens[node.start : node.stop + 1]
                differing = np.flatnonzero(ours != node.tokens[: len(ours)])
                same = int(differing[0]) if len(differing) else len(ours)
                found.append(Match(node, node.start + same - 1))


def cheapest_to_drop(stops: list[int]) -> int:
    """The index of the inner position whose loss leaves the smallest gap for its age. Dropping by
    this rule keeps the first, and spaces the rest more widely the further back they lie."""
    return min(
        range(1, len(stops) - 1),
        key=lambda i: (stops[i + 1] - stops[i - 1]) / (stops[-1] - stops[i] + 1),
    )
