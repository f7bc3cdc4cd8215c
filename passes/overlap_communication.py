"""Starts collectives early and awaits them late, so that communication overlaps with computation."""

import onnx_ir as ir

import autoparallel as ap
from autoparallel.pass_api import BARRIER, DOMAIN

from .communication import is_ordered, match_collectives
from .editing import create_value_like, iterate_after, move_after, replace_uses, split_successors

COLLECTIVES = ("AllReduce", "AllGather", "ReduceScatter", "AllToAll")
HEAVY_OPS = ("MatMul", "Gemm", "Conv", "Einsum", "Attention", "LSTM", "GRU", "RNN")
"""Substrings of the op types that run long enough to hide a transfer."""


@ap.register_pass("overlap_communication")
class OverlapCommunication(ap.Pass):
    """Make each collective asynchronous if a heavy op can overlap it. The order of communication is unchanged."""

    def run(self, parts: ap.Parts) -> bool:
        changed = False
        for collective in match_collectives(parts):
            nodes = list(collective.values())
            if nodes[0].op_type not in COLLECTIVES or nodes[0].attributes.get_int("sync_op") == 0:
                continue
            if any(map(_can_overlap_heavy_work, nodes)):
                for node in nodes:
                    _make_async(node)
                changed = True
        return changed


def _can_overlap_heavy_work(collective: ir.Node) -> bool:
    independent, _ = split_successors(collective)
    return any(map(_is_heavy, (*_find_independent_predecessors(collective), *independent)))


def _is_heavy(node: ir.Node) -> bool:
    bodies = (attr.value for attr in node.attributes.values() if attr.type == ir.AttributeType.GRAPH)
    return any(name in node.op_type for name in HEAVY_OPS) or any(any(map(_is_heavy, body)) for body in bodies)


def _find_independent_predecessors(node: ir.Node) -> list[ir.Node]:
    """Return the nodes since the last communication node or barrier that the collective `node` does not depend on."""
    assert node.graph is not None
    block, dependencies = ap.Block(node.graph), set(node.inputs)
    independent: list[ir.Node] = []
    for predecessor in iterate_after(node, reversed(node.graph)):
        if is_ordered(predecessor):
            break
        if dependencies.isdisjoint(predecessor.outputs):
            independent.append(predecessor)
        else:
            dependencies.update(block.get_used_values(predecessor))
    return independent[::-1]


def _make_async(node: ir.Node) -> None:
    graph = node.graph
    assert graph is not None
    move_after(node, _find_independent_predecessors(node))
    independent, dependent = split_successors(node)
    node.attributes.add(ir.AttrInt64("sync_op", 0))
    # The barrier also takes the result of the last heavy op, which pins that op before the wait.
    results = (other.outputs[0] for other in reversed(independent) if _is_heavy(other))
    overlapped = [value for value in results if isinstance(value.type, ir.TensorType)][:1]
    outputs = list(map(create_value_like, node.outputs))
    outputs += [ir.Value(name=f"{value.name}/done", type=value.type, shape=value.shape) for value in overlapped]
    barrier = ir.Node(DOMAIN, BARRIER, [*node.outputs, *overlapped], outputs=outputs, name=f"{node.name}/wait")
    graph.insert_after(independent[-1] if independent else node, barrier)
    move_after(barrier, dependent)
    replace_uses(node.outputs, outputs[: len(node.outputs)], excluded_node=barrier)
    for value in node.outputs:
        value.name = f"{value.name}/started"
