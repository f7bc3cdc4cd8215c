"""Recomputation: copies the nodes of a subgraph onto other inputs."""

import onnx_ir as ir

from autoparallel.autodiff.builder import GraphBuilder
from autoparallel.formats.metadata import ROUNDING
from autoparallel.ir import Unknown
from autoparallel.ir.block import describe_node, get_subgraphs, new_graph
from autoparallel.ir.training_step import ANCHOR, get_anchor
from autoparallel.rules.traits import is_random


def replay(builder: GraphBuilder, body: ir.Graph, copies: dict[ir.Value, ir.Value]) -> list[ir.Node]:
    """Append a copy of the nodes of `body` and return the new nodes.

    `copies` must map the inputs of `body` to their replacements. The copies of its other values are added to it.
    """
    for value in body.initializers.values():
        assert value.const_value is not None
        copies[value] = builder.add_initializer(value.const_value, value.name or "constant").value
    return [_replay_node(builder, node, copies) for node in body]


def _replay_node(builder: GraphBuilder, node: ir.Node, copies: dict[ir.Value, ir.Value]) -> ir.Node:
    if is_random(builder.get_op(node)):
        raise Unknown(f"its body must be recomputed, but {describe_node(node)} would generate different random numbers")
    attributes = dict(node.attributes)
    for name, body in get_subgraphs(node).items():
        child = builder.create_child(new_graph(body.name or name))
        child.graph.inputs.extend(_copy_value(builder, value, copies) for value in body.inputs)
        replay(child, body, copies)
        child.graph.outputs.extend(copies[value] for value in body.outputs)
        attributes[name] = ir.AttrGraph(name, child.graph)
    operands = [value and copies.get(value, value) for value in node.inputs]
    results = [_copy_value(builder, value, copies) if value.name else ir.Value(name="") for value in node.outputs]
    copy = ir.Node(node.domain, node.op_type, operands, attributes.values(), outputs=results)
    builder.append(copy)
    copy.metadata_props[ANCHOR] = get_anchor(node)
    if rounding := node.metadata_props.get(ROUNDING):
        copy.metadata_props[ROUNDING] = rounding
    for original, result in zip(node.outputs, results):
        if not original.name:
            result.name = ""  # appending the node named this output, although it is omitted
    return copy


def _copy_value(builder: GraphBuilder, value: ir.Value, copies: dict[ir.Value, ir.Value]) -> ir.Value:
    name = builder.make_unique_name(f"{value.name}/again")
    copy = copies[value] = ir.Value(name=name, type=value.type, shape=value.shape)
    builder.infos[copy] = builder.infos[value]
    return copy
