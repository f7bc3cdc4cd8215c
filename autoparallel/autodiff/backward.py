"""The reverse traversal from the loss to the weights."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from autoparallel.autodiff.activity import find_active_values, propagate_activity
from autoparallel.autodiff.builder import GraphBuilder, SymbolicTensor
from autoparallel.autodiff.control_flow import differentiate_if, differentiate_loop
from autoparallel.autodiff.registry import GRADIENT_RULES, Decomposition, ForwardCall
from autoparallel.autodiff.tape import Tape
from autoparallel.errors import AutoParallelError
from autoparallel.ir import Unknown
from autoparallel.ir.block import describe_node, is_if, is_loop
from autoparallel.ir.op_schemas import find_unsupported_attribute
from autoparallel.ir.training_step import ANCHOR, get_anchor
from autoparallel.rules import get_spmd_rule


class NoGradientError(AutoParallelError):
    """Raised if an op has no gradient. `node` is the main-graph node at which backpropagation stopped."""

    def __init__(self, message: str, node: ir.Node | None = None) -> None:
        super().__init__(message)
        self.node = node


def differentiate(
    builder: GraphBuilder, seeds: Mapping[ir.Value, SymbolicTensor], sources: Sequence[ir.Value]
) -> dict[ir.Value, list[SymbolicTensor]]:
    """Append the backward pass to the graph of `builder`.

    Args:
        builder: The builder of the graph that holds the forward pass.
        seeds: The initial cotangent of each value from which backpropagation starts.
        sources: The values with respect to which gradients are computed.

    Returns:
        For each source, the terms whose sum is its gradient: one per consumer on which the loss depends.

    Raises:
        NoGradientError: If an op between a source and a seed cannot be differentiated.
    """
    for source in sources:
        if source.is_initializer():
            builder.hoist(source)  # a backward subgraph returns gradients only for the values that it captures
    nodes = list(builder.graph)
    tape = Tape(builder, find_active_values(nodes, sources, builder.infos))
    for value, cotangent in seeds.items():
        try:
            tape.add(value, cotangent)
        except Unknown as cause:
            producer = value.producer()
            label = describe_node(producer) if producer else "the loss"
            raise NoGradientError(f"{label} has no gradient: {cause}", producer) from None
    for node in reversed(nodes):
        try:
            _backpropagate(tape, [node])
        except NoGradientError as error:
            raise NoGradientError(str(error), node) from None
    return {source: tape.terms[source] for source in sources}


def _backpropagate(tape: Tape, nodes: Sequence[ir.Node]) -> None:
    for node in reversed(nodes):
        if not any(map(tape.terms.get, node.outputs)):
            continue
        try:
            with tape.builder.use_scope(f"{get_anchor(node)}/grad", {ANCHOR: get_anchor(node)}):
                if is_if(node):
                    differentiate_if(tape, node, _backpropagate)
                elif is_loop(node):
                    differentiate_loop(tape, node, _backpropagate)
                else:
                    _differentiate_op(tape, node)
        except Unknown as cause:
            raise NoGradientError(f"{describe_node(node)} has no gradient: {cause}") from None


def _differentiate_op(tape: Tape, node: ir.Node) -> None:
    rule = GRADIENT_RULES.get(node.domain, node.op_type)
    if rule is None:
        raise Unknown("no gradient is registered for its op type")
    call, cotangents = ForwardCall(node, tape.builder, tape.active), list(map(tape.get_cotangent, node.outputs))
    spmd_rule = get_spmd_rule(node.op_type, node.domain)
    if spmd_rule and (name := find_unsupported_attribute(call.op, spmd_rule.attributes)):
        raise Unknown(f"the attribute {name} is not supported")  # such as one from a newer opset
    if rule.decomposition:
        _differentiate_decomposition(tape, call, rule.decomposition, cotangents)
        return
    assert rule.gradient is not None
    if not rule.all_results and any(cotangents[1:]):
        raise Unknown("the loss depends on an output other than output 0")
    gradients = rule.gradient(call, *(cotangents if rule.all_results else cotangents[:1]))
    for index in filter(call.needs_gradient, range(len(node.inputs))):
        if index >= len(gradients) or (gradient := gradients[index]) is None:
            raise Unknown(f"input {index} is not differentiable")
        tape.add(node.inputs[index], gradient)


def _differentiate_decomposition(
    tape: Tape, call: ForwardCall, decompose: Decomposition, cotangents: Sequence[SymbolicTensor | None]
) -> None:
    last_node = next(reversed(tape.builder.graph), None)
    results = decompose(call)
    nodes = tape.builder.get_nodes_after(last_node)
    propagate_activity(nodes, tape.active, tape.builder.infos)
    for index, cotangent in enumerate(cotangents):
        if cotangent is None:
            continue
        if index >= len(results) or (result := results[index]) is None:
            raise Unknown(f"the loss depends on output {index}, which is not differentiable")
        tape.add(result.value, cotangent.reshape_as(result))
    _backpropagate(tape, nodes)
