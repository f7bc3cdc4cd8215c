"""Symbolic tensor indices: proves bounds on them, and maps them through the ops that only move elements."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import product

import onnx_ir as ir

import autoparallel as ap
from autoparallel.pass_api import (
    Facts,
    Op,
    Size,
    describe_node,
    exact_quotient,
    get_symbols,
    is_at_most,
    substitute,
    symbol,
)

type Index = tuple[Size, ...]

RESHAPING_OPS = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"}
VIEW_OPS = {*RESHAPING_OPS, "Transpose", "Expand", "Slice"}


def get_operand(node: ir.Node, position: int = 0) -> ir.Value:
    if position >= len(node.inputs) or (value := node.inputs[position]) is None:
        raise ap.Unknown(f"{describe_node(node)} has no input {position}")
    return value


def get_producer(value: ir.Value, *op_types: str) -> ir.Node | None:
    """Return the node that computes `value`, if it is a standard op of one of `op_types`."""
    node = value.producer()
    return node if node is not None and not node.domain and node.op_type in op_types else None


def get_permutation(op: Op) -> tuple[int, ...]:
    return op.attributes.get("perm") or tuple(reversed(range(op.rank())))


def get_slice_starts(op: Op) -> dict[int, Size]:
    """Return the `starts` of a Slice by axis. Raise Unknown unless all steps are 1."""
    if set(op.ints(4) or [1]) != {1}:
        raise ap.Unknown("a Slice has a step other than 1")
    starts = op.contents(1)
    return {axis % op.rank(): start for axis, start in zip(op.ints(3) or range(len(starts)), starts)}


class IndexSpace:
    """A set of index variables, each of which ranges from 0 to below its limit.

    Args:
        facts: The shapes of the program's values.
        limits: The exclusive upper bound of each variable, by name.
        aliases: The sizes that some of the program's symbols are known to equal.
    """

    def __init__(self, facts: Facts, limits: Mapping[str, Size], aliases: Mapping[str, Size]) -> None:
        self.facts, self._limits, self._aliases = facts, limits, aliases
        self._unravel_offset = cache(self._compute_unraveled_index)

    def get_variable(self, name: str) -> Size:
        return 0 if self._limits[name] == 1 else symbol(name)

    def resolve_aliases(self, size: Size) -> Size:
        return substitute(size, self._aliases)

    def get_shape(self, value: ir.Value) -> Index:
        if (shape := self.facts.infos[value].shape) is None:
            raise ap.Unknown(f"the shape of '{value.name}' is not known")
        return tuple(map(self.resolve_aliases, shape))

    def is_nonnegative(self, size: Size) -> bool:
        """Return True if `size` is provably at least 0, with each variable counted from either end of its range."""
        names = sorted(get_symbols(size).intersection(self._limits))
        choices = [(symbol(name), self._limits[name] - 1 - symbol(name)) for name in names]
        return any(is_at_most(0, substitute(size, dict(zip(names, choice)))) for choice in product(*choices))

    def is_in_range(self, position: Size, size: Size) -> bool:
        return self.is_nonnegative(position) and self.is_nonnegative(size - 1 - position)

    def broadcast_index(self, index: Index, shape: Index, operand: ir.Value) -> Index:
        """Return the index into `operand` that corresponds to `index` once `operand` is broadcast to `shape`."""
        operand_shape = self.get_shape(operand)
        dims = list(zip(reversed(operand_shape), reversed(shape), reversed(index)))[::-1]
        if len(operand_shape) > len(shape) or any(size not in (1, full_size) for size, full_size, _ in dims):
            raise ap.Unknown(f"'{operand.name}' of shape {list(operand_shape)} may not broadcast to {list(shape)}")
        return tuple(0 if size == 1 else position for size, _, position in dims)

    def map_index(self, node: ir.Node, index: Index) -> Index:
        """Return the index of the element of its first input that `node`, one of `VIEW_OPS`, puts at `index`."""
        op, operand, shape = self.facts.ops[node], get_operand(node), self.get_shape(node.outputs[0])
        if node.op_type == "Transpose":
            return tuple(index[get_permutation(op).index(axis)] for axis in range(len(index)))
        if node.op_type == "Expand":
            return self.broadcast_index(index, shape, operand)
        operand_shape = self.get_shape(operand)
        if shape == operand_shape and (node.op_type != "Slice" or get_slice_starts(op)):
            return index
        if node.op_type in RESHAPING_OPS:
            offset = sum(position * stride for position, stride in zip(index, _compute_strides(shape)))
            return self._unravel_offset(offset, operand_shape)
        positions = list(index)
        for axis, start in get_slice_starts(op).items():
            start = self.resolve_aliases(start)
            first = start + operand_shape[axis] if is_at_most(start, -1) else start
            if not is_at_most(0, first):
                raise ap.Unknown(f"{describe_node(node)} may start before its input's first element")
            positions[axis] += first
        return tuple(positions)

    def _compute_unraveled_index(self, offset: Size, shape: Index) -> Index:
        index: list[Size] = []
        for size, stride in zip(shape, _compute_strides(shape)):
            position = 0 if size == 1 else self._divide_terms(offset, stride)
            offset -= position * stride
            if not self.is_in_range(offset, stride):
                raise ap.Unknown(f"an index cannot be followed through a reshape from {list(shape)}")
            index.append(position)
        return tuple(index)

    def _divide_terms(self, offset: Size, stride: Size) -> Size:
        """Return the quotient of those terms of `offset` that are multiples of `stride`."""
        origin: dict[str, Size] = dict.fromkeys(self._limits, 0)
        constant = substitute(offset, origin)
        terms = [substitute(offset, origin | {name: symbol(name)}) - constant for name in self._limits]
        return sum(exact_quotient(term, stride) or 0 for term in (constant, *terms))


def _compute_strides(shape: Sequence[Size]) -> list[Size]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
