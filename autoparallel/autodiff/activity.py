"""Activity analysis: finds the values that depend on the trained weights. Only active values get a cotangent."""

from collections.abc import Iterable, Mapping

import onnx_ir as ir

from autoparallel.autodiff.registry import has_zero_gradient
from autoparallel.ir import Block, TensorInfo
from autoparallel.ir.block import get_subgraphs, is_if, is_loop
from autoparallel.ir.control_flow import LoopSignature
from autoparallel.rules.traits import QuantizationRole, get_traits

type _Infos = Mapping[ir.Value, TensorInfo]


def find_active_values(nodes: Iterable[ir.Node], sources: Iterable[ir.Value], infos: _Infos) -> set[ir.Value]:
    """Return `sources` and all values of `nodes` that depend differentiably on them."""
    active = set(sources)
    propagate_activity(nodes, active, infos)
    return active


def propagate_activity(nodes: Iterable[ir.Node], active: set[ir.Value], infos: _Infos) -> None:
    """Add to `active` the outputs of `nodes`, and the values in their subgraphs, that depend on an active value."""
    for node in nodes:
        if is_if(node):
            for body in get_subgraphs(node).values():
                propagate_activity(body, active, infos)
                active.update(outer for outer, inner in zip(node.outputs, body.outputs) if inner in active)
        elif is_loop(node):
            _propagate_through_loop(node, active, infos)
        elif not has_zero_gradient(node) and (operands := active.intersection(get_consumed_values(node))):
            active.update(_get_active_outputs(node, operands, infos))


def get_consumed_values(node: ir.Node) -> list[ir.Value]:
    """Return the inputs of `node`, including the outer values that its subgraphs capture."""
    assert node.graph is not None
    return Block(node.graph).get_used_values(node)


def _propagate_through_loop(node: ir.Node, active: set[ir.Value], infos: _Infos) -> None:
    body, (carries, scanned, stacked) = get_subgraphs(node)["body"], LoopSignature.from_node(node)
    indices = [carry.input_index for carry in carries] + [scan.input_index for scan in scanned]
    active.update(body.inputs[index] for index in indices if node.inputs[index] in active)
    while True:
        propagate_activity(body, active, infos)
        fed_back = {body.inputs[index] for index, body_index, _ in carries if body.outputs[body_index] in active}
        if fed_back <= active:
            break
        active.update(fed_back)
    active.update(node.outputs[carry.output_index] for carry in carries if body.inputs[carry.input_index] in active)
    active.update(node.outputs[index] for body_index, index, _ in stacked if body.outputs[body_index] in active)


def _get_active_outputs(node: ir.Node, operands: set[ir.Value], infos: _Infos) -> list[ir.Value]:
    """Return the outputs of `node` that depend differentiably on the active `operands`.

    Integer outputs have a zero gradient, except for quantized activations, which use the straight-through estimator.
    """
    results, traits = [value for value in node.outputs if value.name], get_traits(node)
    if traits.quantization_role is QuantizationRole.DYNAMIC_QUANTIZE:
        return results[:1]  # the scale is treated as a constant
    if traits.quantization_role is not None or traits.has_quantized_input:
        return results
    active_types = {infos[value].dtype for value in operands}

    def is_differentiable(info: TensorInfo) -> bool:
        return info.dtype is None or info.dtype.is_floating_point() or info.dtype in active_types

    return [value for value in results if is_differentiable(infos[value])]
