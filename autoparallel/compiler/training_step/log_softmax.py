"""Computes logarithms of probabilities from their logits.

Exporters decompose `logsigmoid` and `log_softmax`, and ONNX Runtime's Sigmoid is exactly 0 or 1 from about 18 on. The
logarithm is then infinite where PyTorch's is finite.
"""

import math
from collections.abc import Collection, Iterator

import numpy as np
import onnx_ir as ir

from autoparallel.autodiff import GraphBuilder, SymbolicTensor
from autoparallel.autodiff.registry import get_cotangent_dtype
from autoparallel.compiler.training_step.forward_editor import replace_result
from autoparallel.ir import Program, TensorInfo
from autoparallel.ir.block import get_subgraphs, is_if
from autoparallel.rules.traits import get_traits

_MASS_TOLERANCE = 2e-2  # of weights such as 0.33
_MAX_EPSILON = 1e-4
_STABLE_OPS = {0: ("Sigmoid", "Softmax", "Exp"), -1: ("Sigmoid",), 1: ("Exp",)}  # by `sign`; see _has_stable_log
_AVERAGES = ("Mean", "ReduceMean")
_ARITHMETIC = ("Add", "Sum", "Sub", "Neg", "Mul", "Clip", "Min", "Max", "Where", "ReduceSum", *_AVERAGES)


def convert_probabilities_to_logits(program: Program, trained: Collection[ir.Value]) -> None:
    """If the program's output holds probabilities, replace it by their logarithm, so that softmax is applied once."""
    builder = _create_builder(program, trained)

    def convert_output(value: ir.Value) -> None:
        node = value.producer()
        if node and is_if(node) and not value.uses():
            for body in get_subgraphs(node).values():
                convert_output(body.outputs[node.outputs.index(value)])
        elif _is_probability(builder, value):
            replace_result(builder, value, _write_finite_log)

    convert_output(program.main_block.outputs[0])
    program.main_block.remove_dead_nodes(())
    program.invalidate_facts()


def stabilize_logarithms(program: Program, trained: Collection[ir.Value]) -> None:
    """Rewrite each Log of a Sigmoid, of 1 - Sigmoid, of a Softmax or of 1 + Exp into a form that stays finite."""
    if not (logarithms := [node for node in program.model.graph.all_nodes() if node.op_type == "Log"]):
        return
    builder = _create_builder(program, trained)
    for node in logarithms:
        if _has_stable_log(builder, operand := _get_operands(node)[0]):
            replace_result(builder, node.outputs[0], lambda result: _write_log(_get_source(result)))
            continue
        for sigmoid in list(_find_sigmoids(operand, set())):  # as in Log(Sigmoid + epsilon)
            replace_result(builder, sigmoid, lambda old: _write_log(old).op("Exp"))
    program.main_block.remove_dead_nodes(())
    program.invalidate_facts()


def _create_builder(program: Program, trained: Collection[ir.Value]) -> GraphBuilder:
    """Return a builder without the values of the `trained` weights, so that none is mistaken for the constant 1."""
    builder = GraphBuilder(program)
    for weight in trained:
        builder.infos[weight] = TensorInfo(builder.infos[weight].dtype, builder.infos[weight].shape)
    return builder


def _get_operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def _get_source(tensor: SymbolicTensor) -> SymbolicTensor:
    """Return the first operand of the node that computes `tensor`."""
    node = tensor.value.producer()
    assert node is not None
    return tensor.builder.wrap_value(_get_operands(node)[0])


def _get_op_type(value: ir.Value) -> str | None:
    node = value.producer()
    return node.op_type if node and not node.domain else None


def _get_moved_operands(value: ir.Value) -> list[ir.Value]:
    """Return the floats whose elements `value` holds, as after Identity, Cast, Reshape or Concat."""
    if (node := value.producer()) is None or len(node.outputs) > 1 or node.op_type == "Pad":
        return []
    if node.op_type == "Cast" and not ir.DataType(node.attributes.get_int("to", 0)).is_floating_point():
        return []
    moved = get_traits(node).moved_operands
    return [operand for index, operand in enumerate(node.inputs) if operand and index in moved]


def _is_probability(builder: GraphBuilder, value: ir.Value) -> bool:
    return math.isclose(_compute_probability_mass(builder, value), 1, rel_tol=_MASS_TOLERANCE)


def _compute_probability_mass(builder: GraphBuilder, value: ir.Value) -> float:
    """Return the sum over the classes if `value` is a weighted sum of probabilities, and else NaN."""
    if (node := value.producer()) is None:
        return math.nan
    operands = _get_operands(node)
    match _get_op_type(value):
        case "Softmax":
            return 1
        case "Exp" if _get_op_type(operands[0]) == "LogSoftmax":
            return 1
        case "Div" if _is_sum_of(operands[1], operands[0]) and _get_op_type(operands[0]) == "Exp":
            return 1
        case "Clip" | "ReduceMean" | "Dropout":
            return _compute_probability_mass(builder, operands[0])
        case "Mean" | "Sum" | "Add" as op_type:
            total = 0.0
            for operand in operands:
                is_epsilon = 0 <= _get_scalar(builder, operand) < _MAX_EPSILON
                if math.isnan(total := total + (0 if is_epsilon else _compute_probability_mass(builder, operand))):
                    break
            return total / len(operands) if op_type == "Mean" else total
        case "Div" if (divisor := _get_scalar(builder, operands[1])) > 0:
            return _compute_probability_mass(builder, operands[0]) / divisor
        case "Mul":
            for scalar, operand in (operands, operands[::-1]):
                if (factor := _get_scalar(builder, scalar)) > 0:
                    return factor * _compute_probability_mass(builder, operand)
    moved = _get_moved_operands(value)
    if len(moved) == 1:
        return _compute_probability_mass(builder, moved[0])
    return 1 if moved and all(_is_probability(builder, operand) for operand in moved) else math.nan


def _is_sum_of(total: ir.Value, terms: ir.Value) -> bool:
    node = total.producer()
    return node is not None and node.op_type == "ReduceSum" and node.inputs[0] is terms


def _find_sigmoids(value: ir.Value, visited: set[ir.Value]) -> Iterator[ir.Value]:
    """Yield the results of Sigmoid from which `value` follows by plain arithmetic."""
    if value in visited or (node := value.producer()) is None:
        return
    visited.add(value)
    if _get_op_type(value) == "Sigmoid":
        yield value
    for operand in _get_operands(node) if _get_op_type(value) in _ARITHMETIC else _get_moved_operands(value):
        yield from _find_sigmoids(operand, visited)


def _match_one_plus(builder: GraphBuilder, value: ir.Value) -> tuple[int, ir.Value] | None:
    """If `value` is `1 + sign * operand`, return the sign and the operand."""
    if (node := value.producer()) is None or _get_op_type(value) not in ("Add", "Sub"):
        return None
    first, second = _get_operands(node)
    for one, operand in [(first, second), (second, first)] if node.op_type == "Add" else [(first, second)]:
        if _get_scalar(builder, one) == 1 and builder.infos[operand].shape == builder.infos[value].shape:
            sign = 1 if node.op_type == "Add" else -1
            if (negation := operand.producer()) and negation.op_type == "Neg":
                return -sign, _get_operands(negation)[0]
            return sign, operand
    return None


def _get_scalar(builder: GraphBuilder, value: ir.Value) -> float:
    """Return the only element of the constant `value`, or NaN for any other value."""
    if (node := value.producer()) and node.op_type in ("Cast", "CastLike"):
        return _get_scalar(builder, _get_operands(node)[0])
    elements = builder.infos[value].floats or builder.infos[value].contents or ()
    return elements[0] if len(elements) == 1 and isinstance(elements[0], int | float) else math.nan


def _has_stable_log(builder: GraphBuilder, value: ir.Value, sign: int = 0) -> bool:
    """Return True if the logarithm of `value` has a finite form, or that of `1 + sign * value` if `sign` is not 0."""
    if not sign and (match := _match_one_plus(builder, value)):
        return _has_stable_log(builder, match[1], match[0])
    if moved := _get_moved_operands(value):
        return all(_has_stable_log(builder, operand, sign) for operand in moved)
    return _get_op_type(value) in _STABLE_OPS[sign]


def _write_log(tensor: SymbolicTensor, sign: int = 0) -> SymbolicTensor:
    """Return the logarithm of `tensor`, for which `_has_stable_log` must hold with this `sign`."""
    builder, node = tensor.builder, tensor.value.producer()
    assert node is not None
    if not sign and (match := _match_one_plus(builder, tensor.value)):
        return _write_log(builder.wrap_value(match[1]), match[0])
    source = _get_source(tensor)
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    match node.op_type:
        case "Sigmoid":
            return -_write_softplus(source if sign else -source)
        case "Softmax":
            return source.op("LogSoftmax", **attributes)
        case "Exp":
            return _write_softplus(source) if sign else source.op("Identity")
    moved = _get_moved_operands(tensor.value)
    inputs = [builder.wrap_value(value) if value else None for value in node.inputs]
    operands = [_write_log(operand, sign) if operand and operand.value in moved else operand for operand in inputs]
    return builder.emit(node.op_type, *operands, **attributes)


def _write_finite_log(probabilities: SymbolicTensor) -> SymbolicTensor:
    if _has_stable_log(probabilities.builder, probabilities.value):
        return _write_log(probabilities)
    upcast = probabilities.cast(get_cotangent_dtype(probabilities.dtype))
    return upcast.op("Max", np.finfo(upcast.dtype.numpy()).tiny).op("Log").cast(probabilities.dtype)


def _write_softplus(x: SymbolicTensor) -> SymbolicTensor:
    if x.dtype == ir.DataType.DOUBLE:  # ONNX Runtime has no such kernel
        return x.op("Max", 0) + ((-x.op("Abs")).op("Exp") + 1).op("Log")
    return x.cast(ir.DataType.FLOAT).op("Softplus").cast(x.dtype)
