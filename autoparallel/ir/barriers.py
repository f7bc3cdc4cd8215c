"""Removes barriers from a model that runs without the runtime's custom ops."""

import onnx_ir as ir

from autoparallel.formats.communication import BARRIER, DOMAIN


def remove_barriers(model: ir.Model) -> ir.Model:
    """Replace each barrier in place with Identity nodes, which keep the names of its outputs. Return `model`."""
    for node in list(model.graph.all_nodes()):
        if node.graph is not None and (node.domain, node.op_type) == (DOMAIN, BARRIER):
            copies = [ir.node("Identity", [value]) for value in node.inputs]
            results = [copy.outputs[0] for copy in copies]
            ir.convenience.replace_nodes_and_values(node.graph, node, [node], copies, node.outputs, results)
    return model
