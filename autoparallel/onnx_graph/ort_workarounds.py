"""Rewrites subgraphs that are valid ONNX but that ONNX Runtime rejects or optimizes incorrectly."""

from onnx import GraphProto, helper

from autoparallel.formats.communication import DOMAIN
from autoparallel.onnx_graph.traversal import walk_graphs


def apply_subgraph_workarounds(graph: GraphProto) -> None:
    _insert_output_identities(graph)
    _copy_quantized_weights(graph)


def _insert_output_identities(graph: GraphProto) -> None:
    """Insert an Identity for each subgraph output that is captured or repeated, which ONNX Runtime rejects."""
    for index, block in enumerate(list(walk_graphs(graph))[1:]):
        unused = {name for node in block.node for name in node.output} | {value.name for value in block.input}
        for output_index, value in enumerate(block.output):
            if value.name in unused:
                unused.remove(value.name)
            else:
                source, value.name = value.name, f"{value.name}/{DOMAIN}/{index}.{output_index}"
                block.node.append(helper.make_node("Identity", [source], [value.name]))


def _copy_quantized_weights(graph: GraphProto) -> None:
    """Copy captured weights and scales of QDQ nodes into their subgraph, or else their fusion is skipped or fails."""
    outer_tensors = {tensor.name: tensor for tensor in graph.initializer}
    for index, block in enumerate(list(walk_graphs(graph))[1:]):
        consumers = [node for node in block.node if node.op_type in ("QuantizeLinear", "DequantizeLinear")]
        names = {name: f"{name}/{DOMAIN}/{index}" for node in consumers for name in node.input if name in outer_tensors}
        for name, local_name in names.items():
            block.initializer.append(outer_tensors[name])
            block.initializer[-1].name = local_name
        for node in consumers:
            node.input[:] = [names.get(name, name) for name in node.input]
