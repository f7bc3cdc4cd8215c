"""Checks and normalizes the scopes of initializers in a model that has bodies."""

import onnx_ir as ir

from autoparallel.errors import InputError
from autoparallel.ir.block import Block, describe_node, get_subgraphs, is_control_flow
from autoparallel.ir.initializers import are_tensors_equal
from autoparallel.ir.op import MAX_TRACKED_ELEMENTS


def check_shadowed_values(main: Block) -> None:
    """Raise InputError if an initializer of one body shadows a different outer value that a sibling body captures.

    ONNX Runtime passes the values that one body captures to all bodies of the node, overriding their initializers.
    """
    for block in main.walk():
        for node in (node for node in block if len(get_subgraphs(node)) > 1):
            bodies = block.get_bodies(node).values()
            captured = {value.name: value.const_value for body in bodies for value in body.captures}
            for body in bodies:
                for name, value in body.graph.initializers.items():
                    inner, outer = value.const_value, captured.get(name)
                    if name in captured and not (inner and outer and are_tensors_equal(inner, outer)):
                        raise InputError(
                            f"{body.path}: its initializer '{name}' has the name of an outer value that "
                            f"{describe_node(node)} also reads, so its results are not defined.\nRename one of them."
                        )


def hoist_opaque_weights(main: Block) -> None:
    """Move the weights in the bodies of ops such as BeamSearch to the main graph.

    The planner does not analyze those bodies, but it does count the weights that they capture.
    """
    graphs = (block.graph for block in filter(_is_in_opaque_body, main.walk()))
    weights = [(graph, value) for graph in graphs for value in filter(_is_weight, graph.initializers.values())]
    for graph, value in weights:
        del graph.initializers[value.name or ""]
    used_names = {value.name for block in main.walk() for value in block.defined_values} if weights else set()
    for _, value in weights:
        while value.name in used_names:
            value.name = f"{value.name}'"
        used_names.add(value.name)
        main.graph.initializers.add(value)


def _is_in_opaque_body(block: Block) -> bool:
    return any(scope.owner and not is_control_flow(scope.owner) for scope in block.scope_chain)


def _is_weight(value: ir.Value) -> bool:
    return value.const_value is not None and value.const_value.size > MAX_TRACKED_ELEMENTS
