"""Edits the forward pass in place."""

from collections.abc import Callable

import onnx_ir as ir

from autoparallel.autodiff import GraphBuilder, SymbolicTensor

type Rewrite = Callable[[SymbolicTensor], SymbolicTensor]
"""Builds the replacement of a value with that value's builder. It must append at least one node."""


def replace_result(builder: GraphBuilder, old: ir.Value, rewrite: Rewrite) -> ir.Value:
    """Return the replacement of the node result `old`, which takes over its name and its consumers."""
    producer, uses = old.producer(), list(old.uses())
    assert producer is not None and producer.graph is not None
    graph = producer.graph
    new, nodes = _build_nodes(builder.create_child(graph), old, rewrite)
    graph.insert_after(producer, nodes)
    for consumer, index in uses:
        consumer.replace_input_with(index, new)
    graph.outputs[:] = [new if output is old else output for output in graph.outputs]
    old.name, new.name = new.name, old.name
    return new


def replace_operand(builder: GraphBuilder, node: ir.Node, index: int, rewrite: Rewrite) -> None:
    """Replace the operand `index` of `node`. Its other consumers are unchanged."""
    old = node.inputs[index]
    assert old is not None and node.graph is not None
    new, nodes = _build_nodes(builder.create_child(node.graph), old, rewrite)
    node.graph.insert_before(node, nodes)
    node.replace_input_with(index, new)


def _build_nodes(builder: GraphBuilder, old: ir.Value, rewrite: Rewrite) -> tuple[ir.Value, list[ir.Node]]:
    """Return the replacement of `old` and its nodes, which are not yet in a graph."""
    last = builder.graph[-1]
    new = rewrite(builder.wrap_value(old)).value
    builder.graph.remove(nodes := builder.get_nodes_after(last))
    return new, nodes
