"""Derives the evaluation program from a rank's training program: the forward pass and the loss, in inference mode."""

from collections.abc import Collection, Sequence

import numpy as np
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, helper, numpy_helper

from autoparallel.formats.communication import DOMAIN
from autoparallel.formats.training import LOSS, Phase
from autoparallel.onnx_graph import traversal

_FALSE = f"{DOMAIN}/evaluation/false"


def build_evaluation_program(main: ModelProto) -> ModelProto:
    """Return the part of `main` that computes `LOSS`. On a stage without the loss it only sends activations."""
    graph = main.graph
    outputs = [value for value in graph.output if value.name == LOSS]
    nodes = _select_nodes(graph.node, {value.name for value in outputs})
    consumed = {name for node in nodes for name in traversal.get_consumed_names(node)}
    produced = {name for node in nodes for name in node.output}
    forward = GraphProto(
        name=graph.name,
        node=nodes,
        input=[value for value in graph.input if value.name in consumed],
        output=outputs,
        initializer=[tensor for tensor in graph.initializer if tensor.name in consumed],
        value_info=[value for value in graph.value_info if value.name in produced],
    )
    _disable_training_mode(forward)
    return ModelProto(ir_version=main.ir_version, opset_import=main.opset_import, graph=forward)


def _select_nodes(nodes: Sequence[NodeProto], outputs: Collection[str]) -> list[NodeProto]:
    """Return the producers of `outputs`, and all communication of the forward pass, for which other ranks wait."""
    sections = [traversal.get_section(node) for node in nodes]
    forward_end = next((index for index, name in enumerate(sections) if name not in (None, Phase.FORWARD)), len(nodes))
    required, selected = set(outputs), []
    for index, node in reversed(list(enumerate(nodes))):
        if sections[index]:
            continue
        if index >= forward_end or not traversal.has_communication(node):
            if required.isdisjoint(node.output):
                continue
            if traversal.is_barrier(node) or (node.domain, node.op_type) == (DOMAIN, "AllReduce"):
                node = _select_operands(node, required)
        required.update(traversal.get_consumed_names(node))
        selected.append(node)
    return selected[::-1]


def _select_operands(node: NodeProto, required: Collection[str]) -> NodeProto:
    """Return a copy of a variadic node with only the `required` outputs. The loss may share a bucket with gradients."""
    pairs = [(operand, result) for operand, result in zip(node.input, node.output) if result in required]
    reduced = NodeProto()
    reduced.CopyFrom(node)
    reduced.input[:], reduced.output[:] = zip(*pairs)
    return reduced


def _disable_training_mode(graph: GraphProto) -> None:
    """Make Dropout the identity, and make BatchNormalization use its running statistics and leave them unchanged."""
    graph.initializer.append(numpy_helper.from_array(np.array(False), _FALSE))
    for block in list(traversal.walk_graphs(graph)):
        for node in block.node:
            if node.op_type == "Dropout" and not node.domain and len(node.input) == 3:
                node.input[2] = _FALSE
                del node.attribute[:]  # its seed
        use_running_statistics(block)


def use_running_statistics(block: GraphProto | FunctionProto, excluded: Collection[str] = ()) -> None:
    """Set training_mode=0 on each BatchNormalization of `block` whose first output is not in `excluded`."""
    for index, node in reversed(list(enumerate(block.node))):
        is_batch_norm = node.op_type == "BatchNormalization" and not node.domain
        if is_batch_norm and node.output[0] not in excluded and traversal.get_attributes(node).get("training_mode"):
            next(attribute for attribute in node.attribute if attribute.name == "training_mode").i = 0
            for statistic, updated in zip(node.input[3:], node.output[1:]):
                if updated:
                    block.node.insert(index + 1, helper.make_node("Identity", [statistic], [updated]))
            del node.output[1:]
