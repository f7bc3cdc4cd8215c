"""Evaluates one element of a tensor at a symbolic index, by following the nodes that compute it."""

import math
import operator
from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import numpy as np
import onnx_ir as ir

import autoparallel as ap
from autoparallel.pass_api import Size, describe_node

from .symbolic_indices import VIEW_OPS, Index, IndexSpace, get_operand

type Element = Any
"""A float, or a `Size` for an integer tensor. A bool is 0 or 1."""

_MAX_CONSTANT_ELEMENTS = 2**16
_INDEX_TYPES = (ir.DataType.INT64, ir.DataType.INT32)
_POLYNOMIAL_OPS: dict[str, Callable[..., Element]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "And": operator.and_,
    "Or": operator.or_,
    "Xor": operator.xor,
    "Not": lambda x: 1 - x,
}
_FLOAT_OPS: dict[str, Callable[..., Element]] = {
    "Div": np.divide,
    "Pow": np.power,
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
}
_COMPARISONS: dict[str, Callable[[Callable[[Element, Element], bool], Element, Element], Element]] = {
    "LessOrEqual": lambda is_at_most, a, b: is_at_most(a, b),
    "GreaterOrEqual": lambda is_at_most, a, b: is_at_most(b, a),
    "Less": lambda is_at_most, a, b: not is_at_most(b, a),
    "Greater": lambda is_at_most, a, b: not is_at_most(a, b),
    "Equal": lambda is_at_most, a, b: is_at_most(a, b) and is_at_most(b, a),
}


class ElementEvaluator:
    """`evaluate(value, index)` returns an `Element` that holds for all values of the variables, or raises Unknown.

    A subclass adds assumptions by overriding `read_input` and `is_nonnegative`.
    """

    def __init__(self, space: IndexSpace) -> None:
        self.space = space
        self.evaluate = cache(self._compute_element)

    def find_scalar(self, value: ir.Value) -> float | None:
        """Return the only element of `value`, or None unless that is a constant float."""
        try:
            shape = self.space.get_shape(value)
            element = self.evaluate(value, (0,) * len(shape)) if set(shape) <= {1} else None
        except ap.Unknown:
            return None
        return element if isinstance(element, float) else None

    def evaluate_broadcast(self, value: ir.Value, index: Index, shape: Index) -> Element:
        return self.evaluate(value, self.space.broadcast_index(index, shape, value))

    def read_input(self, value: ir.Value, index: Index) -> Element:
        raise ap.Unknown(f"it depends on the input '{value.name}'")

    def is_nonnegative(self, size: Size) -> bool:
        """Return whether `size` is at least 0. Raise Unknown if that varies."""
        if (is_proved := self.space.is_nonnegative(size)) or self.space.is_nonnegative(-1 - size):
            return is_proved
        raise ap.Unknown(f"it depends on the sign of {size}")

    def _is_at_most(self, a: Element, b: Element) -> bool:
        if isinstance(a, float) and (math.isnan(a) or math.isnan(b)):
            raise ap.Unknown("it compares NaN")
        return bool(a <= b) if isinstance(a, float) else self.is_nonnegative(b - a)

    def _compute_element(self, value: ir.Value, index: Index) -> Element:
        info, node = self.space.facts.infos[value], value.producer()
        if info.contents and (element := _select_element(np.array(info.contents, object), info, index)) is not None:
            return self.space.resolve_aliases(element)
        if node is not None:
            return _round_element(self._evaluate_node(node, index), info.dtype)
        if (tensor := value.const_value) is None:
            return self.read_input(value, index)
        is_readable = 0 < tensor.size <= _MAX_CONSTANT_ELEMENTS and (tensor.size > 1 or info.floats or info.contents)
        if not is_readable or (element := _select_element(tensor.numpy(), info, index)) is None:
            raise ap.Unknown(f"it depends on the elements of the constant '{value.name}'")
        return _round_element(element.item(), info.dtype)

    def _evaluate_node(self, node: ir.Node, index: Index) -> Element:
        op, space, shape = self.space.facts.ops[node], self.space, self.space.get_shape(node.outputs[0])

        def read(position: int) -> Element:
            return self.evaluate_broadcast(get_operand(node, position), index, shape)

        operands = map(read, range(len(node.inputs)))
        match None if node.domain else node.op_type:
            case name if name in VIEW_OPS:
                return self.evaluate(get_operand(node), space.map_index(node, index))
            case str(name) if name in _POLYNOMIAL_OPS:
                return _POLYNOMIAL_OPS[name](*operands)
            case str(name) if name in _FLOAT_OPS:
                numbers = list(operands)
                if isinstance(numbers[0], float) and isinstance(numbers[-1], int | float):  # not a symbolic exponent
                    with np.errstate(all="ignore"):
                        return _FLOAT_OPS[name](*numbers)
            case str(name) if name in _COMPARISONS:
                return _COMPARISONS[name](self._is_at_most, *operands)
            case "Min" | "Max":
                return reduce(lambda a, b: a if self._is_at_most(a, b) == (node.op_type == "Min") else b, operands)
            case "Cast" | "CastLike":
                return read(0)
            case "Where":
                return read(1 if read(0) else 2)
            case "Range" if op.input().dtype in _INDEX_TYPES:
                start, step = (self.evaluate(get_operand(node, position), ()) for position in (0, 2))
                return start + index[0] * step
            case "ConstantOfShape":
                fill = node.attributes.get_tensor("value")
                return 0 if fill is None else fill.numpy().item()
            case "Trilu":
                diagonal = index[-2] + (self.evaluate(get_operand(node, 1), ()) if op.has(1) else 0)
                bounds = (diagonal, index[-1]) if op.attributes.get("upper", 1) else (index[-1], diagonal)
                return read(0) if self._is_at_most(*bounds) else 0
            case "Concat":
                return self._evaluate_concat(node, index, op.axis())
            case "Gather":
                start, stop = op.axis(), op.axis() + op.rank(1)
                position = self.evaluate(get_operand(node, 1), index[start:stop])
                return self._gather_element(node, (*index[:start], position, *index[stop:]))
            case "GatherND" if not op.attributes.get("batch_dims"):
                count = op.rank(1) - 1
                return self._gather_element(node, (*self._read_coordinates(node, index[:count]), *index[count:]))
            case "ScatterND" if op.attributes.get("reduction", "none") == "none":
                # An assignment to a slice that covers the entire tensor.
                prefix, updates = index[: op.rank(1) - 1], get_operand(node, 2)
                if space.get_shape(updates) == shape and self._read_coordinates(node, prefix) == prefix:
                    return self.evaluate(updates, index)
        raise ap.Unknown(f"{describe_node(node)} cannot be evaluated symbolically")

    def _evaluate_concat(self, node: ir.Node, index: Index, axis: int) -> Element:
        position = index[axis]
        for operand in filter(None, node.inputs):
            size = self.space.get_shape(operand)[axis]
            if not self.is_nonnegative(position - size):
                return self.evaluate(operand, (*index[:axis], position, *index[axis + 1 :]))
            position -= size
        raise ap.Unknown(f"an index into {describe_node(node)} is out of range")

    def _read_coordinates(self, node: ir.Node, index: Index) -> Index:
        indices = get_operand(node, 1)
        if not isinstance(count := self.space.get_shape(indices)[-1], int):
            raise ap.Unknown(f"the indices of {describe_node(node)} have a dynamic last dim")
        return tuple(self.evaluate(indices, (*index, coordinate)) for coordinate in range(count))

    def _gather_element(self, node: ir.Node, index: Index) -> Element:
        table = get_operand(node)
        if not all(map(self.space.is_in_range, index, self.space.get_shape(table))):
            raise ap.Unknown(f"the indices of {describe_node(node)} may be negative or out of range")
        return self.evaluate(table, index)


def _select_element(array: np.ndarray, info: ap.TensorInfo, index: Index) -> Element | None:
    """Return the element of `array` at `index`, or None if it varies with the symbolic positions in `index`."""
    selection: tuple[Any, ...] = tuple(position if isinstance(position, int) else slice(None) for position in index)
    candidates = array.reshape(info.shape)[(*selection, None)].ravel()  # type: ignore[arg-type]
    return candidates[0] if (candidates == candidates[:1]).all() else None


def _round_element(element: Element, dtype: ir.DataType | None) -> Element:
    """Return `element` as a tensor of `dtype` stores it."""
    if dtype is not None and isinstance(element, int | float):
        with np.errstate(all="ignore"):
            stored = np.array(element).astype(dtype.numpy())
        return float(stored) if dtype.is_floating_point() else int(stored)
    if dtype not in _INDEX_TYPES:
        raise ap.Unknown("it uses positions as numbers, as ALiBi does")
    return element
