"""Recognizes a rotary embedding of queries or keys, so that it can run on tokens whose heads are not transposed."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import permutations

import onnx_ir as ir

import autoparallel as ap
from autoparallel.pass_api import Facts, Size

from .symbolic_indices import get_operand, get_producer, get_slice_starts

ROTARY_OPSET = 23
_MIN_UPGRADABLE_OPSET = 18
_OPS_CHANGED_AFTER_18 = {"AveragePool", "DFT", "GridSample", "GroupNormalization", "LpPool", "MaxPool"}
# ONNX Runtime has no CPU kernel for these in `ROTARY_OPSET`. It expands Bernoulli to RandomUniformLike.
_RANDOM_OPS = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
_OPS_WITHOUT_KERNEL = {*_RANDOM_OPS, "GlobalLpPool", "MaxRoiPool", "RoiAlign"}


@dataclass(frozen=True)
class Rotation:
    """The standard RotaryEmbedding of `operand`, which is [batch, heads, tokens, head size].

    Attributes:
        tables: The op's other inputs, starting with the cosines and sines.
        attributes: The op's attributes, except for `num_heads`.
        pair_count: If not 0, `tables` are [batch or 1, tokens, 2 * pair_count], with each angle in both halves.
    """

    operand: ir.Value
    tables: tuple[ir.Value, ...]
    attributes: Mapping[str, int]
    pair_count: int = 0


def can_use_rotary_op(program: ap.Program) -> bool:
    """Return True if `program` has `ROTARY_OPSET`, or if all its nodes would run and mean the same there."""
    blocking_ops = {node.op_type for node in program.facts.ops} & (_OPS_CHANGED_AFTER_18 | _OPS_WITHOUT_KERNEL)
    is_upgradable = program.opset >= _MIN_UPGRADABLE_OPSET and not blocking_ops
    return program.opset >= ROTARY_OPSET or is_upgradable


def match_rotation(facts: Facts, value: ir.Value) -> Rotation | None:
    """Return the rotation that computes `value`, or None if it has no known form."""
    if len(facts.infos[value].shape or ()) != 4:
        return None
    if node := get_producer(value, "RotaryEmbedding"):
        attributes = {name: number for name, number in facts.ops[node].attributes.items() if name != "num_heads"}
        return Rotation(get_operand(node), tuple(filter(None, node.inputs[1:])), attributes)
    with suppress(ap.Unknown):
        if not (parts := _get_concatenated_pair(facts, value)):
            return _match_full_rotation(facts, value)
        rotation = _match_full_rotation(facts, parts[0])  # only the first columns of each head rotate
        if rotation and (operand := _find_split_tensor(facts, rotation.operand, parts[1])):
            attributes = {"rotary_embedding_dim": 2 * rotation.pair_count}
            return Rotation(operand, rotation.tables, attributes, rotation.pair_count)
    return None


def _match_full_rotation(facts: Facts, value: ir.Value) -> Rotation | None:
    """Match `x * cos + concat(-x[half:], x[:half]) * sin`."""
    total, shape = get_producer(value, "Add"), facts.infos[value].shape
    products = [get_producer(get_operand(total, position), "Mul") for position in (0, 1)] if total else []
    factors = [(get_operand(node), get_operand(node, 1)) for node in products if node]
    if len(factors) != 2 or not shape or not isinstance(width := shape[-1], int):
        return None
    for first, second in permutations(factors):
        for swapped, sin in permutations(second):
            halves = _get_concatenated_pair(facts, swapped)
            if not halves or not (negation := get_producer(halves[0], "Neg")):
                continue
            x = _find_split_tensor(facts, halves[1], get_operand(negation))
            if (
                x is None
                or x not in first
                or facts.infos[x].shape != shape
                or 2 * _get_width(facts, halves[1]) != width
            ):
                continue
            tables = [_find_table(facts, table, shape) for table in (first[1 - first.index(x)], sin)]
            if all(tables):
                return Rotation(x, tuple(filter(None, tables)), {}, width // 2)
    return None


def _get_width(facts: Facts, value: ir.Value) -> Size:
    return (facts.infos[value].shape or (0,))[-1]


def _get_concatenated_pair(facts: Facts, value: ir.Value) -> tuple[ir.Value, ir.Value] | None:
    """Return the two tensors of which `value` is the concatenation along its last dim."""
    node = get_producer(value, "Concat")
    if not node or len(node.inputs) != 2 or facts.ops[node].axis() != facts.ops[node].rank() - 1:
        return None
    return get_operand(node), get_operand(node, 1)


def _find_split_tensor(facts: Facts, first: ir.Value, second: ir.Value) -> ir.Value | None:
    """Return the tensor whose last dim consists of the slices `first` and `second`."""
    nodes = [node for part in (first, second) if (node := get_producer(part, "Slice"))]
    if len(nodes) != 2 or (whole := get_operand(nodes[0])) is not get_operand(nodes[1]):
        return None
    boundary = _get_width(facts, first)
    is_adjacent = [get_slice_starts(facts.ops[node]) for node in nodes] == [{3: 0}, {3: boundary}]
    return whole if is_adjacent and boundary + _get_width(facts, second) == _get_width(facts, whole) else None


def _find_table(facts: Facts, factor: ir.Value, shape: tuple[Size, ...]) -> ir.Value | None:
    """Return `factor` without its dim for the heads, if it has equal halves and a row for each token of `shape`."""
    node = get_producer(factor, "Unsqueeze")
    if not node or facts.ops[node].ints(1, "axes") not in ((1,), (-3,)):
        return None
    table = get_operand(node)
    has_expected_shape = facts.infos[table].shape in ((shape[0], *shape[2:]), (1, *shape[2:]))
    return table if has_expected_shape and _has_equal_halves(facts, table) else None


def _has_equal_halves(facts: Facts, value: ir.Value) -> bool:
    if pair := _get_concatenated_pair(facts, value):
        return pair[0] is pair[1]
    if not (node := get_producer(value, "Cos", "Sin", "Cast", "Identity", "Mul")):
        return False
    operands = [operand for operand in node.inputs if operand and len(facts.infos[operand].floats or ()) != 1]
    return all(_has_equal_halves(facts, operand) for operand in operands)
