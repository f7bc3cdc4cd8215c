"""Selects the linear layers that get a LoRA adapter."""

import re
from collections.abc import Sequence

import onnx_ir as ir

from autoparallel.compiler.training_step.adapters import LinearLayer, find_linear_layers
from autoparallel.compiler.training_step.selection import match_patterns
from autoparallel.errors import InputError
from autoparallel.ir import Program
from autoparallel.ir.block import get_subgraphs, is_if
from autoparallel.rules.traits import Primitive, get_traits

_MODULE_PATHS = "pkg.torch.onnx.name_scopes"  # the node metadata in which torch.onnx lists the enclosing modules


def select_layers(program: Program, trainable: Sequence[str], freeze: Sequence[str]) -> list[LinearLayer]:
    """Return the layers that match a glob in `trainable` and none in `freeze`.

    If `trainable` is empty, select every layer except the output projection, unless that is the only layer.
    """
    layers = list(find_linear_layers(program))
    if trainable:
        selected = _match_layers(trainable, layers, "--trainable")
    else:
        selected = set(layers) - _find_output_projections(program, layers) or set(layers)
    selected -= _match_layers(freeze, layers, "--freeze")
    if not selected:
        raise InputError("--lora found no matrix product with a weight to attach an adapter to")
    return [layer for layer in layers if layer in selected]


def _match_layers(patterns: Sequence[str], layers: Sequence[LinearLayer], flag: str) -> set[LinearLayer]:
    names = {layer: _get_names(layer) for layer in layers}
    matches = match_patterns(patterns, set().union(*names.values()), flag, "weight or node of a matrix product")
    return {layer for layer in layers if names[layer] & matches}


def _get_names(layer: LinearLayer) -> set[str]:
    """Return the names of the layer's weight, of its node, and of the PyTorch modules around it."""
    module_paths = re.findall(r"'([^']*)'", layer.product.metadata_props.get(_MODULE_PATHS, ""))
    return {name for name in (layer.weight.name, layer.product.name, *module_paths) if name}


def _find_output_projections(program: Program, layers: Sequence[LinearLayer]) -> set[LinearLayer]:
    """Return the last layers whose results become the output without being combined with another activation."""
    main, by_result = program.main_block, {layer.result: layer for layer in layers}
    from_inputs, from_layers = _find_dependents(program, set(main.inputs)), _find_dependents(program, set(by_result))
    projections, pending = set(), list(main.outputs)
    while pending:
        value = pending.pop()
        if value in by_result:
            projections.add(by_result[value])
        elif (node := value.producer()) is None:
            continue
        elif is_if(node):
            pending += [body.outputs[node.outputs.index(value)] for body in get_subgraphs(node).values()]
        else:
            operands = set(main.get_used_values(node))
            is_residual = get_traits(node).primitive is Primitive.ADD and len(operands & from_inputs) > 1
            if len(activations := operands & from_layers) == 1 and not is_residual:
                pending += activations
    return projections


def _find_dependents(program: Program, sources: set[ir.Value]) -> set[ir.Value]:
    """Return `sources` and all values that are computed from their elements."""
    dependents = set(sources)

    def visit_graph(graph: ir.Graph) -> None:
        for node in graph:
            for body in get_subgraphs(node).values():
                visit_graph(body)
            results = [value for body in get_subgraphs(node).values() for value in body.outputs]
            if node.op_type not in ("Shape", "Size") and not dependents.isdisjoint([*node.inputs, *results]):
                dependents.update(node.outputs)

    visit_graph(program.model.graph)
    return dependents
