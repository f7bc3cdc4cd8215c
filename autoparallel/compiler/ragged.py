"""Finds the attention ops that take row lengths, and the model inputs that supply their caches and lengths."""

from collections.abc import Collection, Iterator

import onnx_ir as ir

from autoparallel.formats.metadata import REPLACES_MASK
from autoparallel.formats.ragged import RaggedAttention
from autoparallel.ir import Program
from autoparallel.ir.block import get_subgraphs
from autoparallel.rules.traits import Primitive, get_traits

_CACHE_RANK = 4
_POSITION_IDS_OPERAND, _BIAS_OPERAND = 9, 10  # of GroupQueryAttention


def find_ragged_attention(program: Program) -> RaggedAttention | None:
    """Return the manifest's description of ragged attention, or None if the caches can be treated as masked ones."""
    nodes = [node for block in program.blocks for node in block]
    lengths = {node: value for node in nodes if (value := _get_operand(node, get_traits(node).lengths_operand))}
    has_uniform_lengths = not any(map(_depends_on_input_values, set(lengths.values())))
    if has_uniform_lengths and not any(map(_derives_positions, lengths)):
        return None
    inputs, infos = set(program.main_block.inputs), program.facts.infos
    caches = {
        source.name or "": node
        for node in lengths
        for index in get_traits(node).ragged_operands
        if (source := _skip_copies(node.inputs[index])) in inputs and len(infos[source].shape or ()) == _CACHE_RANK
    }
    mask, last_indices, query_shape = None, None, None
    if first := next((node for node in lengths if get_traits(node).appends_by_length), None):
        source = _skip_copies(lengths[first])
        last_indices = source if source in inputs else None
        mask = _find_summed_input(lengths[first], inputs)
        query_shape = first.inputs[0] and infos[first.inputs[0]].shape
    has_cumulative_sum = any(node.op_type == "CumSum" for node in nodes)
    return RaggedAttention(
        caches=tuple(caches),
        sliding_caches=tuple(name for name, node in caches.items() if node.attributes.get_int("sliding_window_cache")),
        query_dims=tuple(size if isinstance(size, int) else str(size) for size in (query_shape or ())[:2]),
        mask=mask.name if mask is not None and len(infos[mask].shape or ()) == 2 else None,
        last_indices=last_indices.name if last_indices else None,
        has_implicit_positions=has_cumulative_sum or any(node.attributes.get_int("do_rotary") for node in lengths),
        has_uniform_lengths=has_uniform_lengths,
        has_bias=any(_get_operand(node, _BIAS_OPERAND) for node in lengths),
        replaces_mask=any(REPLACES_MASK in node.metadata_props for node in lengths),
    )


def _get_operand(node: ir.Node, index: int | None) -> ir.Value | None:
    return node.inputs[index] if index is not None and index < len(node.inputs) else None


def _derives_positions(node: ir.Node) -> bool:
    """Return True if `node` computes rotary positions, or indices into a sliding cache, from the lengths."""
    rotates_by_length = node.attributes.get_int("do_rotary") and not _get_operand(node, _POSITION_IDS_OPERAND)
    return bool(rotates_by_length or node.attributes.get_int("sliding_window_cache"))


def _skip_copies(value: ir.Value | None) -> ir.Value | None:
    """Return the value of which `value` is a view, a copy, a cast or an in-place update."""
    while value is not None and (node := value.producer()) is not None:
        traits = get_traits(node)
        is_copy = traits.view or traits.primitive in (Primitive.COPY, Primitive.CAST)
        index = 0 if is_copy else traits.states.get(node.outputs.index(value))
        if index is None:
            break
        value = node.inputs[index]
    return value


def _find_summed_input(lengths: ir.Value, inputs: Collection[ir.Value]) -> ir.Value | None:
    """Return the input that a ReduceSum upstream of `lengths` reads."""
    for node in filter(None, map(ir.Value.producer, _iterate_sources(lengths))):
        if node.op_type == "ReduceSum" and (source := _skip_copies(node.inputs[0])) in inputs:
            return source
    return None


def _depends_on_input_values(value: ir.Value) -> bool:
    """Return False if `value` follows from shapes and constants alone. A subgraph is assumed to read an input."""
    for source in _iterate_sources(value):
        if (node := source.producer()) is None:
            if source.is_graph_input() or source.const_value is None:
                return True
        elif get_subgraphs(node):
            return True
    return False


def _iterate_sources(value: ir.Value) -> Iterator[ir.Value]:
    """Yield `value`, and every value from whose elements it is computed."""
    visited, pending = {value}, [value]
    while pending:
        yield (source := pending.pop())
        if (node := source.producer()) is not None and node.op_type not in ("Shape", "Size"):
            operands = [operand for operand in node.inputs if operand is not None and operand not in visited]
            visited.update(operands)
            pending += operands
