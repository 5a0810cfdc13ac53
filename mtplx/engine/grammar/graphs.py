"""The cycles among a grammar's rules, or among a schema's definitions."""

from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import TypeVar

Node = TypeVar("Node", bound=Hashable)


def components(edges: Mapping[Node, Collection[Node]]) -> Iterator[list[Node]]:
    """The strongly connected components, each after all that it leads to.

    This is Tarjan's algorithm, without recursion because a client chooses the depth.
    """
    lowest: dict[Node, int] = {}  # the lowest position in `pending` that a node reaches
    pending: list[Node] = []
    for start in edges:
        if start in lowest:
            continue
        path = [(start, 0, iter(edges[start]))]
        lowest[start] = 0
        pending.append(start)
        while path:
            node, position, successors = path[-1]
            successor = next((each for each in successors if each not in lowest), None)
            if successor is not None:
                lowest[successor] = len(pending)
                path.append((successor, len(pending), iter(edges[successor])))
                pending.append(successor)
                continue
            path.pop()
            lowest[node] = min([position, *(lowest[each] for each in edges[node])])
            if lowest[node] == position:
                component = pending[position:]
                del pending[position:]
                lowest.update(dict.fromkeys(component, len(edges)))
                yield component


def longest_path(edges: Mapping[Node, Collection[Node]], weights: Mapping[Node, int]) -> int:
    """An upper bound on the weight of any path that visits no node twice."""
    longest: dict[Node, int] = {}
    for component in components(edges):
        onward = (longest.get(target, 0) for node in component for target in edges[node])
        length = sum(weights[node] for node in component) + max(onward, default=0)
        longest.update(dict.fromkeys(component, length))
    return max(longest.values(), default=0)
