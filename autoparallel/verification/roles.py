"""Infers the role of each input of a graph, by following the input to the ops that consume it."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from autoparallel.errors import InputError
from autoparallel.ir.block import is_loop
from autoparallel.ir.control_flow import is_trip_count
from autoparallel.rules.traits import Primitive, QuantizationRole, get_traits


class InputRole(enum.Enum):
    DATA = enum.auto()  # floats, and bytes such as pixels
    INDEX = enum.auto()  # rows of a table: token ids, token types, learned positions
    MASK = enum.auto()
    SWITCH = enum.auto()  # one bool
    TRIP_COUNT = enum.auto()
    NUMBER = enum.auto()  # any other integers: rotary positions, lengths


@dataclass(frozen=True)
class InputInfo:
    name: str
    dtype: np.dtype
    dims: tuple[int | str, ...]  # a dim with no name is called `input:axis`
    role: InputRole
    table_rows: int | None  # the row count of the smallest table that it indexes
    cache_axis: int | None  # the axis along which the model appends to it
    fixed_sizes: dict[int, int]  # axis -> the size that a weight requires


_SHAPE_PRESERVING = (Primitive.COPY, Primitive.CAST)


def analyze_inputs(graph: ir.Graph) -> list[InputInfo]:
    """Return the inputs that have no default."""
    return [analyze_input(value) for value in graph.inputs if not value.is_initializer()]


def analyze_input(value: ir.Value) -> InputInfo:
    if not isinstance(value.type, ir.TensorType) or value.type.dtype == ir.DataType.STRING or value.shape is None:
        raise InputError(
            f"Cannot generate the input '{value.name}': it is not a tensor of numbers with a declared shape.\n"
            "Give the inputs with --input."
        )
    dims = tuple(
        dim if isinstance(dim, int) and dim >= 0 else getattr(dim, "value", None) or f"{value.name}:{axis}"
        for axis, dim in enumerate(value.shape)
    )
    dtype, uses = value.type.dtype.numpy(), list(_trace_uses(value))
    rows = min(filter(None, (_get_table_rows(node, operand) for node, operand in uses)), default=None)
    role = _infer_role(dtype, dims, uses)
    cache_axis, fixed_sizes = _find_cache_axis(value, len(dims)), _find_fixed_sizes(value, len(dims))
    return InputInfo(str(value.name), dtype, dims, role, rows, cache_axis, fixed_sizes)


def _infer_role(dtype: np.dtype, dims: tuple[int | str, ...], uses: list[tuple[ir.Node, int]]) -> InputRole:
    if dtype.kind == "b":
        return InputRole.SWITCH if all(dim == 1 for dim in dims) else InputRole.MASK
    if dtype.kind not in "iu":
        return InputRole.DATA
    if any(is_trip_count(node, operand) for node, operand in uses):
        return InputRole.TRIP_COUNT
    if any(operand in get_traits(node).tables for node, operand in uses):
        return InputRole.INDEX
    if len(dims) > 1 and any(_is_mask_operand(node, operand) for node, operand in uses):
        return InputRole.MASK
    return InputRole.DATA if dtype.itemsize == 1 else InputRole.NUMBER


def _is_mask_operand(node: ir.Node, operand: int) -> bool:
    traits = get_traits(node)
    casts_to_bool = traits.primitive is Primitive.CAST and node.attributes.get_int("to") == ir.DataType.BOOL
    return casts_to_bool or operand in traits.mask_operands


def _trace_uses(source: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    """Yield every use of `source`, also after ops and loops that only move its elements."""
    pending, seen = [source], {source}
    while pending:
        for node, operand in pending.pop().uses():
            yield node, operand
            successors = [value for value in _get_moved_values(node, operand) if value not in seen]
            seen.update(successors)
            pending += successors


def _get_moved_values(node: ir.Node, operand: int) -> list[ir.Value]:
    if is_loop(node):
        return [] if is_trip_count(node, operand) else [node.attributes["body"].as_graph().inputs[operand]]
    return list(node.outputs) if operand in get_traits(node).moved_operands else []


def _get_table_rows(node: ir.Node, operand: int) -> int | None:
    table = get_traits(node).tables.get(operand)
    if table is None or not (shape := _get_weight_shape(node.inputs[table])):
        return None
    return shape[node.attributes.get_int("axis") or node.attributes.get_int("gather_axis") or 0]


def _get_weight_shape(value: ir.Value | None) -> list[int]:
    """Return the shape of a weight, looking through casts, dequantization and Transpose. Empty if it is unknown."""
    transposes = []
    while value is not None and not (shape := _get_static_shape(value)):
        node = value.producer()
        traits = get_traits(node)
        if traits.primitive is Primitive.TRANSPOSE and node is not None:
            transposes.append(node.attributes.get_ints("perm"))
        elif traits.primitive not in _SHAPE_PRESERVING and traits.quantization_role is not QuantizationRole.DEQUANTIZE:
            return []
        value = node.inputs[0] if node else None
    if value is None:
        return []
    for permutation in reversed(transposes):
        shape = [shape[axis] for axis in permutation or reversed(range(len(shape)))]
    return shape


def _get_static_shape(value: ir.Value) -> list[int]:
    if value.shape is not None and value.shape.is_static():
        return list(value.shape.numpy())
    tensor = ir.convenience.get_const_tensor(value)
    return [] if tensor is None else list(tensor.shape.numpy())


def _find_direct_uses(value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    """Yield the uses of `value`, looking through ops that preserve its shape."""
    uses = list(value.uses())
    for node, operand in uses:
        if get_traits(node).primitive in _SHAPE_PRESERVING:
            uses += node.outputs[0].uses()
        else:
            yield node, operand


def _find_cache_axis(value: ir.Value, rank: int) -> int | None:
    """Return the axis along which an op appends to `value`. Unlike a `StateSpec`, this needs no matching output."""
    for node, operand in _find_direct_uses(value):
        if get_traits(node).primitive is Primitive.CONCATENATE and operand == 0:
            return node.attributes["axis"].as_int() % rank
        if operand in get_traits(node).cache_operands:
            return rank - 2
    return None


def _find_fixed_sizes(value: ir.Value, rank: int) -> dict[int, int]:
    for node, operand in _find_direct_uses(value):
        contracted_size = get_traits(node).contracted_size
        if operand == 0 and contracted_size and (weight := _get_weight_shape(node.inputs[1])):
            axis, size = contracted_size(node, weight)
            return {axis % max(rank, 1): size}
    return {}
