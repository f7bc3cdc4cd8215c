"""Limits on the size of a model. They are checked before functions are inlined, in time linear in the file's size."""

from collections.abc import Iterable, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

import onnx

from autoparallel.errors import InputError
from autoparallel.onnx_graph.traversal import get_subgraphs, walk_nodes

MAX_NODES = 1_000_000
"""The limit on nodes in all blocks, counting each function call and the nodes that it expands to."""
MAX_RANK_NODES = 10_000_000
"""The limit on nodes in the programs of all ranks, which are in memory at the same time."""
MAX_NESTING = 12
"""The limit on the nesting depth of bodies."""

type _FunctionKey = tuple[str, str, str]


class _GraphSize(NamedTuple):
    node_count: int = 0
    depth: int = 0


def check_limits(model: onnx.ModelProto) -> None:
    """Raise InputError if `model` exceeds MAX_NODES or MAX_NESTING, or has a recursive function."""
    bodies = {(function.domain, function.name, function.overload): function for function in model.functions}
    calls = {key: bodies.keys() & set(map(_get_callee, walk_nodes(body))) for key, body in bodies.items()}
    functions: dict[_FunctionKey, _GraphSize] = {}
    try:
        for key in TopologicalSorter(calls).static_order():
            functions[key] = _measure_graph(bodies[key].node, functions, 0)
    except CycleError as error:
        raise InputError(f"the model's function '{error.args[1][0][1]}' calls itself") from None
    _measure_graph(model.graph.node, functions, 0)


def _get_callee(node: onnx.NodeProto) -> _FunctionKey:
    return node.domain, node.op_type, node.overload


def _measure_graph(
    nodes: Iterable[onnx.NodeProto], functions: Mapping[_FunctionKey, _GraphSize], level: int
) -> _GraphSize:
    """Return the expanded node count and the maximum nesting depth of `nodes`, which are at the depth `level`."""
    count, depth = 0, level
    for node in nodes:
        count += 1
        if functions and (callee := functions.get(_get_callee(node))):
            count, depth = count + callee.node_count, max(depth, level + callee.depth)
        for body in get_subgraphs(node) if depth <= MAX_NESTING else ():
            inner = _measure_graph(body.node, functions, level + 1)
            count, depth = count + inner.node_count, max(depth, inner.depth)
        if depth > MAX_NESTING:
            raise InputError(f"the model's control flow is nested more than {MAX_NESTING} deep, which is the limit")
        if count > MAX_NODES:
            expanded = " once its functions are expanded" * bool(functions)
            raise InputError(f"the model has more than {MAX_NODES:,} nodes{expanded}, which is the limit")
    return _GraphSize(count, depth)
