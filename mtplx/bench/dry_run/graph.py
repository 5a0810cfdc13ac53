"""Reads recorded graphs back from MLX, with each node under the call that first needs it.

MLX has two exports, and the counts need both. `export_function` gives shapes and arguments, but
refuses fused nodes and merges equal ones. `export_to_dot` gives any graph as it is, but only
the names of its nodes.
"""

import io
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from mtplx.bench.dry_run.recorder import Call
from mtplx.bench.dry_run.stand_ins import MARKERS
from mtplx.types import ModelError

_DOT_NODE = re.compile(r'\[label ="([^"]+)", shape=rectangle\]; \}\n((?:"\w+" -> \d+\n)*)')
_END_OF_CALL = "end_of_call"


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: mx.Dtype


class Node(NamedTuple):
    operation: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    arguments: list[Any]


class Graph(NamedTuple):
    nodes: list[list[Node]]  # for each call, in an order in which they can run
    results: list[list[str]]  # for each call, the names of its arrays
    weights: dict[str, int]  # the name of each weight, and its index in the list that was given


def _ends(calls: Sequence[Call], marker: mx.array) -> list[Any]:
    """A node for each call. Both exports list nodes depth first, so it follows the call's own."""
    return [mx.depends(marker, call.arrays) for call in calls]


def node_names(calls: Sequence[Call]) -> list[list[tuple[str, int]]]:
    """For each call, the operation of each of its nodes and how many inputs that has."""
    marker, dot = mx.array([0]), io.StringIO()
    mx.export_to_dot(dot, *_ends(calls, marker), **{_END_OF_CALL: marker})
    names: list[list[tuple[str, int]]] = [[]]
    for operation, edges in _DOT_NODE.findall(dot.getvalue()):
        if _END_OF_CALL in edges:
            names.append([])
        else:
            names[-1].append((operation, edges.count("\n")))
    return names[:-1]


def export_graph(calls: Sequence[Call], weights: Sequence[mx.array]) -> Graph:
    """The graph of calls that were recorded with `mx.compile` switched off."""
    known = [mx.array([0]), *MARKERS.values(), *weights]
    outputs = [*known, *_ends(calls, known[0])]
    records: list[dict[str, Any]] = []
    try:
        mx.export_function(records.append, lambda dummy: outputs, mx.array(0))
    except ValueError as error:
        raise ModelError(f"The dry run cannot count this model's graph: {error}") from error
    listed = next(record["outputs"] for record in records if record["type"] == "outputs")
    end_marker, *names = [name for name, _, _ in listed[: len(known)]]
    stand_ins = dict(zip(names, MARKERS, strict=False))
    graph = Graph([[]], [], {name: index for index, name in enumerate(names[len(MARKERS) :])})
    for record in records:
        if record["type"] != "primitive":
            continue
        operation = record["name"]
        inputs = [Tensor(*tensor) for tensor in record["inputs"]]
        if operation == "Depends" and inputs[0].name == end_marker:
            graph.results.append([tensor.name for tensor in inputs[1:]])
            graph.nodes.append([])
            continue
        if operation == "Depends" and len(inputs) > 1 and inputs[1].name in stand_ins:
            operation = stand_ins[inputs.pop(1).name]
            if operation == "Dequantize":
                del inputs[0]  # it only gave the result its shape
        results = [Tensor(*tensor) for tensor in record["outputs"]]
        graph.nodes[-1].append(Node(operation, inputs, results, record["arguments"]))
    graph.nodes.pop()
    return graph
