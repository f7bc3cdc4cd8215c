"""Checks that, once attention is fused, no node depends on the length of a cache or on the attention mask.

A fused cache may be a buffer that is longer than its rows, and each row has a length of its own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

import autoparallel as ap
from autoparallel.pass_api import Size, describe_node

from .attention_masks import StepDims
from .symbolic_indices import get_permutation

_BROADCASTING_OPS = {"Add", "Sub", "Mul", "Div", "Neg", "Cos", "Sin", "Cast", "Identity", "Expand"}


@dataclass
class RemainingValues:
    """The values on which the outputs depend after fusion.

    Attributes:
        input_dims: An input and an axis for each dynamic dim, except for the lengths.
        kept: All of the values, including those in `sizes` and `positions`.
        sizes: The results of shape arithmetic that consist of constants and `input_dims`. They are computed again from
            those, since they may be derived from a tensor that fusion removes.
        positions: The tensors of token positions, each with its token axis. They are computed again for each row.
    """

    input_dims: Mapping[Size, tuple[ir.Value, int]]
    kept: set[ir.Value] = field(default_factory=set)
    sizes: list[ir.Value] = field(default_factory=list)
    positions: dict[ir.Value, int] = field(default_factory=dict)


def find_remaining_values(
    program: ap.Program, dims: StepDims, fused_operands: Mapping[ir.Value, Sequence[ir.Value]]
) -> RemainingValues:
    """Return what remains if each key of `fused_operands` is computed from its operands. Raise Unknown for a misuse."""
    block, infos = program.main_block, program.facts.infos
    input_dims: dict[Size, tuple[ir.Value, int]] = {}
    for value in sorted(block.inputs, key=dims.depends_on_length):
        for axis, size in enumerate(infos[value].shape or ()):
            if not isinstance(size, int) and str(size) not in dims.length_symbols:
                input_dims.setdefault(size, (value, axis))
    caches = set(filter(dims.depends_on_length, fused_operands))
    remaining = RemainingValues(input_dims, kept=set(caches))
    pending = [(value, "attention") for value in fused_operands if value not in caches]
    pending += [(value, f"the output '{value.name}'") for value in block.outputs if value not in caches]
    while pending:
        value, consumer = pending.pop()
        if dims.depends_on_length(value):
            raise ap.Unknown(f"{consumer} depends on the cache's length or the attention mask, through '{value.name}'")
        if value in remaining.kept:
            continue
        remaining.kept.add(value)
        node, info = value.producer(), infos[value]
        is_replaceable = node is not None and not value.is_graph_output() and value not in program.pinned
        is_size = info.contents and info.dtype == ir.DataType.INT64 and len(info.shape or ()) <= 1
        if value in fused_operands:
            pending += [(operand, "attention") for operand in fused_operands[value]]
        elif is_replaceable and is_size and all(isinstance(n, int) or n in input_dims for n in info.contents or ()):
            remaining.sizes.append(value)
        elif is_replaceable and (token_axis := dims.find_position_axis(value)):
            remaining.positions[value] = token_axis
        elif node is not None:
            pending += [(operand, describe_node(node)) for operand in block.get_used_values(node)]
    _check_positions_broadcast(program, dims, remaining, fused_operands)
    preserved = remaining.kept.difference(fused_operands) | caches
    if lost := [value for value in program.pinned if value.producer() and value not in preserved]:
        raise ap.Unknown(f"fusion would remove the annotated value '{min(value.name or '' for value in lost)}'")
    return remaining


def _check_positions_broadcast(
    program: ap.Program, dims: StepDims, remaining: RemainingValues, fused: Mapping[ir.Value, Sequence[ir.Value]]
) -> None:
    """Raise Unknown unless positions that all rows share, with a first dim of 1, can get a row for each sequence."""
    facts, replaced = program.facts, {*remaining.sizes, *remaining.positions, *fused}
    widened = {value for value in remaining.positions if (facts.infos[value].shape or ())[:1] == (1,)}
    for node in program.main_block if widened else ():
        is_kept = any(value in remaining.kept and value not in replaced for value in node.outputs)
        if not is_kept or widened.isdisjoint(program.main_block.get_used_values(node)):
            continue
        is_row_wise = _is_row_wise(program, node, widened) and facts.ops[node].result_shape()[0] in (1, dims.batch)
        if not is_row_wise or node.outputs[0].is_graph_output():
            raise ap.Unknown(f"{describe_node(node)} needs the same token positions for all rows")
        if facts.ops[node].result_shape()[0] == 1:
            widened.add(node.outputs[0])


def _is_row_wise(program: ap.Program, node: ir.Node, widened: set[ir.Value]) -> bool:
    """Return True if `node` maps the first dim of its `widened` inputs to that of its result, at any size."""
    op = program.facts.ops[node]
    positions = [position for position, value in enumerate(node.inputs) if value in widened]
    match None if node.domain else node.op_type:
        case "Transpose":
            return get_permutation(op)[0] == 0
        case "Unsqueeze":
            return all(axis % len(op.result_shape()) for axis in op.ints(1, "axes") or ())
        case "Concat":
            return op.axis() != 0 and len(positions) == len(node.inputs)
        case "Gather":
            return op.axis() == 0 and positions == [1]
        case name if name in _BROADCASTING_OPS or (name == "MatMul" and len(op.result_shape()) > 2):
            return all(op.rank(position) == len(op.result_shape()) for position in positions)
    return False
