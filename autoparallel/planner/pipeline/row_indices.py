"""Tracks the row indices `Range(batch)`, which exporters use to index each row of a mask by its own batch position.

In a micro-batch, both the indices and the rows of the indexed tensor start at 0, so this pattern keeps rows
independent. Any other use of row indices does not.
"""

from collections.abc import Mapping
from typing import NamedTuple

import onnx_ir as ir

from autoparallel.ir.inference import Facts
from autoparallel.plan import PlanNode, Tensor
from autoparallel.rules.traits import Primitive, Traits, get_traits
from autoparallel.sharding import Expr, Shape, Size, TensorDistAttr
from autoparallel.sharding.sizes import get_symbols, is_at_most, product


class _IndexPattern(NamedTuple):
    """Describes a tensor in which each element is `stride` times the index of its row."""

    stride: Size = 1
    is_shifted: bool = False  # plus a non-negative offset that is equal in all rows
    leads_tuple: bool = False  # this applies only to the first element along the last dim


class RowIndexTracker:
    """The set of visited tensors that contain row indices."""

    def __init__(self, facts: Facts, batch: Expr) -> None:
        self._facts, self._batch = facts, batch
        self._patterns: dict[Tensor, _IndexPattern] = {}

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor in self._patterns

    def track_range(self, node: PlanNode) -> bool:
        """Return True, and record the result, if `node` is `Range(0, batch, 1)`."""
        is_range = node.traits.primitive is Primitive.RANGE
        is_row_range = is_range and self._get_contents(node) == [(0,), (self._batch,), (1,)]
        if is_row_range:
            self._patterns.update(dict.fromkeys(node.results.values(), _IndexPattern()))
        return is_row_range

    def track_derived(self, node: PlanNode) -> bool:
        """Return True, and record the result, if `node` derives row indices from row indices."""
        positions = [position for position, tensor in node.operands.items() if tensor in self._patterns]
        pattern = self._derive_pattern(node, positions[0]) if len(positions) == 1 and len(node.results) == 1 else None
        if pattern is not None:
            self._patterns.update(dict.fromkeys(node.results.values(), pattern))
        return pattern is not None

    def is_row_local_lookup(self, node: PlanNode, layouts: Mapping[Tensor, TensorDistAttr]) -> bool:
        """Return True if `node` gathers along the batch by row indices. `layouts` has the tensors with a batch dim.

        An offset cannot reach the next row: it is equal in all rows, so the last row would index out of range.
        """
        primitive = node.traits.primitive
        if node.op is None or primitive not in (Primitive.LOOKUP, Primitive.TUPLE_LOOKUP):
            return False
        attributes, table, indices = self._facts.ops[node.op].attributes, node.tensors[0], node.tensors[1]
        pattern, layout = self._patterns.get(indices), layouts.get(table)
        if pattern is None or layout is None or table in self._patterns or attributes.get("batch_dims"):
            return False
        major, *minor = layout.dims[attributes.get("axis", 0)]
        matches_op = pattern.leads_tuple == (primitive is Primitive.TUPLE_LOOKUP)
        has_row_stride = pattern.stride == product(factor.size for factor in minor)
        return bool(major.axes) and matches_op and has_row_stride

    def _derive_pattern(self, node: PlanNode, position: int) -> _IndexPattern | None:
        """Return the pattern of the result of `node`, whose only operand with row indices is at `position`."""
        if node.op is None:
            return None
        pattern, op, primitive = self._patterns[node.tensors[position]], self._facts.ops[node.op], node.traits.primitive
        all_contents = enumerate(self._get_contents(node))
        others = [contents for index, contents in all_contents if index != position and index in node.operands]
        if pattern.leads_tuple or any(self._has_batch(size) for contents in others for size in contents or ()):
            return None
        if _preserves_elements(node.traits) and position == 0:
            return pattern
        if primitive is Primitive.MULTIPLY and not pattern.is_shifted and others[0] and len(others[0]) == 1:
            return _IndexPattern(pattern.stride * others[0][0])
        if primitive is Primitive.ADD and self._is_valid_offset(node.op.inputs[1 - position]):
            return pattern._replace(is_shifted=True)
        if primitive is Primitive.CONCATENATE and position == 0 and (shape := op.input().shape):
            makes_tuples = shape[-1] == 1 and op.axis() == len(shape) - 1
            return pattern._replace(leads_tuple=True) if makes_tuples else None
        return None

    def _get_contents(self, node: PlanNode) -> list[Shape | None]:
        return [info and info.contents for info in self._facts.ops[node.op].inputs] if node.op else []

    def _has_batch(self, size: Size) -> bool:
        return str(self._batch) in get_symbols(size)

    def _is_valid_offset(self, value: ir.Value | None) -> bool:
        """Return True if `value` is computed only from sizes other than the batch, and has no negative element."""
        if value is None:
            return False
        contents, op = self._facts.infos[value].contents, value.producer()
        if contents is not None:
            return all(is_at_most(0, size) and not self._has_batch(size) for size in contents)
        if op is None:
            return False
        if get_traits(op).primitive in (Primitive.RANGE, Primitive.ADD):
            return all(map(self._is_valid_offset, op.inputs))
        return _preserves_elements(get_traits(op)) and self._is_valid_offset(op.inputs[0])


def _preserves_elements(traits: Traits) -> bool:
    return traits.view or traits.primitive is Primitive.BROADCAST
