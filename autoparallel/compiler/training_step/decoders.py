"""Recognizes a causal language model, whose logits at one position depend on no later token."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from autoparallel.compiler.training_step.weight_uses import RECURRENT_OPS, get_tensor, has_data
from autoparallel.ir import Op, Program
from autoparallel.ir.block import is_control_flow
from autoparallel.plan.states import find_states
from autoparallel.rules.traits import Primitive, get_traits

_CAUSAL_OPS = ("GroupQueryAttention", "PagedAttention", "LinearAttention")
_CAUSAL_ATTRIBUTES = ("is_causal", "unidirectional")
_ORDER_COMPARISONS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_MASK_SAMPLE_SIZE = 64


def find_decoder_input(program: Program, class_count: int | None) -> str | None:
    """Return the name of the input whose token ids are read causally, or None if there is none.

    These are the ids whose embeddings first reach a causal op, a causal mask or a KV cache. In an encoder-decoder that
    is the decoder's self-attention, which precedes any cross-attention, so the encoder's ids are never returned.
    Among several embedded inputs, the tokens are those whose table's length is nearest to `class_count`.
    """
    causal = {*find_states(program), *_find_causal_masks(program)}
    origins = {value: value for value in program.main_block.inputs}  # the graph input that a value is a copy of
    lookups: dict[ir.Value, dict[str, int]] = {}  # the embedded inputs that a value depends on, with table lengths
    for node in program.model.graph.all_nodes():
        if (op := program.facts.ops.get(node)) is None or op.type in ("Shape", "Size"):
            continue
        operands, traits = program.main_block.get_used_values(node), get_traits(node)
        embedded = {name: length for value in operands for name, length in lookups.get(value, {}).items()}
        for index_position, table_position in traits.tables.items():
            if op.has(index_position) and op.has(table_position) and (ids := node.inputs[index_position]) in origins:
                length = (op.input(table_position).shape or (None,))[0]
                if isinstance(length, int):
                    embedded[origins[ids].name or ""] = length
        is_causal = _is_causal_op(op) or not causal.isdisjoint(operands)
        if embedded and is_causal and not is_control_flow(node):
            return min(embedded, key=lambda name: abs(embedded[name] - (class_count or 2**63)))
        for result in node.outputs:
            lookups[result] = embedded
            if is_causal:
                causal.add(result)
            if 0 in traits.moved_operands and (operand := node.inputs[0]) in origins:
                origins[result] = origins[operand]
    return None


def _is_causal_op(op: Op) -> bool:
    if op.type in RECURRENT_OPS:
        return bool(op.attributes.get("direction", "forward") == "forward")
    return op.type in _CAUSAL_OPS or any(map(op.attributes.get, _CAUSAL_ATTRIBUTES))


def _find_causal_masks(program: Program) -> Iterator[ir.Value]:
    """Yield the results of Trilu, comparisons of two ranges of positions, and triangular constants."""
    positions: set[ir.Value] = set()
    for node in program.model.graph.all_nodes():
        traits, is_position = get_traits(node), [value in positions for value in node.inputs]
        if node.op_type == "Trilu" or (node.op_type in _ORDER_COMPARISONS and all(is_position)):
            yield node.outputs[0]
        is_moved = 0 in traits.moved_operands and is_position[0]
        if traits.primitive is Primitive.RANGE or is_moved or (traits.primitive is Primitive.ADD and any(is_position)):
            positions.update(node.outputs)
    yield from (value for value in program.values() if value.const_value and _is_triangular(value))


def _is_triangular(constant: ir.Value) -> bool:
    """Return True if `constant` is a square matrix with one value above the diagonal and another elsewhere."""
    shape = (tensor := get_tensor(constant)).shape.numpy()
    is_square = len(shape) >= 2 and shape[-1] == shape[-2] > 1 and tensor.size > 0
    if not is_square or not has_data(constant):
        return False
    corner = tensor.numpy()[(0,) * (len(shape) - 2)][:_MASK_SAMPLE_SIZE, :_MASK_SAMPLE_SIZE]
    visible, masked = corner[0, :2]
    return bool(visible != masked) and np.array_equal(corner, np.where(np.tri(len(corner)), visible, masked))
