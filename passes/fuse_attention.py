"""Replaces causal self-attention with GroupQueryAttention, which can update its KV cache in place."""

import warnings
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir

import autoparallel as ap
from autoparallel.pass_api import REPLACES_MASK, Size

from .attention_masks import StepDims, prove_windows
from .attention_matching import AttentionLayer, find_attention_layers
from .editing import replace_uses
from .length_uses import RemainingValues, find_remaining_values
from .rotary_matching import ROTARY_OPSET, Rotation, can_use_rotary_op, match_rotation
from .symbolic_indices import get_operand, get_permutation, get_producer

_CONTRIB_DOMAIN, _FUSED_OP = "com.microsoft", "GroupQueryAttention"
_SWAP_HEADS_AND_TOKENS = (0, 2, 1, 3)


@ap.register_pass("fuse_attention")
class FuseAttention(ap.Pass):
    """Fuse all layers of attention with a KV cache, or else none, with a warning that gives the reason."""

    works_on = "source"

    def run(self, program: ap.Program) -> bool:
        try:
            layers = find_attention_layers(program)
            dims = StepDims(program, layers)
            windows = prove_windows(dims, layers)
            rotations = _match_rotations(program, layers)
            remaining = find_remaining_values(program, dims, _list_fused_operands(layers, rotations))
        except ap.Unknown as reason:
            if not any(node.op_type == _FUSED_OP for node in program.facts.ops):
                warnings.warn(f"Attention is not fused, since {reason}.", stacklevel=1)
            return False
        rewriter = _AttentionRewriter(program, dims, rotations, remaining)
        for layer, window in zip(layers, windows):
            rewriter.replace_layer(layer, window)
        rewriter.replace_sizes_and_positions()
        program.model.opset_imports.setdefault(_CONTRIB_DOMAIN, 1)
        if rotations:
            program.model.opset_imports[""] = max(program.opset, ROTARY_OPSET)
        program.main_block.remove_dead_nodes(program.pinned)
        return True


def _match_rotations(program: ap.Program, layers: Sequence[AttentionLayer]) -> dict[ir.Value, Rotation]:
    if not can_use_rotary_op(program):
        return {}
    operands = [value for layer in layers for value in (layer.query, layer.keys.new)]
    return {value: rotation for value in operands if (rotation := match_rotation(program.facts, value))}


def _list_fused_operands(
    layers: Sequence[AttentionLayer], rotations: Mapping[ir.Value, Rotation]
) -> dict[ir.Value, list[ir.Value]]:
    """Return the values, other than the caches and lengths, from which each result of fused attention is computed."""
    operands: dict[ir.Value, list[ir.Value]] = {}
    for layer in layers:
        sources: list[ir.Value] = []
        for value in (layer.query, layer.keys.new, layer.values.new):
            sources += (rotation.operand, *rotation.tables) if (rotation := rotations.get(value)) else (value,)
        operands |= dict.fromkeys((layer.node.outputs[0], layer.keys.present, layer.values.present), sources)
    if chained := next((value for sources in operands.values() for value in sources if value in operands), None):
        raise ap.Unknown(f"'{chained.name}' is both a result and an operand of attention")
    return operands


def _create_constant(elements: Any, dtype: type = np.int64) -> ir.Value:
    return ir.val("constant", const_value=ir.Tensor(np.array(elements, dtype)))


class _AttentionRewriter:
    """Adds the fused nodes and redirects the consumers of the old ones, which it leaves in the graph."""

    def __init__(
        self, program: ap.Program, dims: StepDims, rotations: Mapping[ir.Value, Rotation], remaining: RemainingValues
    ) -> None:
        self._program, self._facts, self._graph = program, program.facts, program.main_block.graph
        self._dims, self._rotations, self._remaining = dims, rotations, remaining
        self._first_node = self._graph[0]
        self._get_sizes, self._get_half_table = cache(self._emit_sizes), cache(self._emit_half_table)
        mask = dims.attention_mask
        counts = self._emit("Cast", self._emit("Cast", mask, to=ir.DataType.BOOL), to=ir.DataType.INT32)
        self._row_lengths = self._emit_with_axes("ReduceSum", counts, [1], keepdims=0)
        self._last_indices = self._emit("Sub", self._row_lengths, _create_constant(1, np.int32))
        width = self._emit("Gather", self._emit("Shape", mask), _create_constant(1))
        self._total_length = self._emit("Cast", width, to=ir.DataType.INT32)

    def replace_layer(self, layer: AttentionLayer, window: int | None) -> None:
        old_output, caches = layer.node.outputs[0], (layer.keys, layer.values)
        inputs = [self._emit_tokens(layer.query, layer.head_count, layer)]
        inputs += [self._emit_tokens(cache.new, layer.kv_head_count, layer) for cache in caches]
        inputs += [layer.keys.past, layer.values.past, self._last_indices, self._total_length]
        attributes = {"num_heads": layer.head_count, "kv_num_heads": layer.kv_head_count, "scale": layer.scale}
        attributes |= {"softcap": layer.softcap} if layer.softcap else {}
        attributes |= {"local_window_size": window} if window else {}
        # The model's outputs keep their identity, because annotations and ties refer to them.
        presents = [layer.keys.present, layer.values.present]
        for present in presents:
            for consumer, position in present.uses():
                consumer.replace_input_with(position, None)
        for producer in dict.fromkeys(filter(None, map(ir.Value.producer, presents))):
            for value in producer.outputs[3:]:  # the scores, which no remaining node reads
                for consumer, position in value.uses():
                    consumer.replace_input_with(position, None)
            producer.resize_outputs(1 if producer is layer.node else 0)
        output = ir.Value(name=f"{old_output.name}/fused")
        fused = ir.node(_FUSED_OP, inputs, attributes, domain=_CONTRIB_DOMAIN, outputs=[output, *presents])
        fused.name, fused.metadata_props[REPLACES_MASK] = output.name, "true"
        self._graph.insert_before(layer.node, fused)
        self._replace_output(layer, output)

    def replace_sizes_and_positions(self) -> None:
        for value in self._remaining.sizes:
            info = self._facts.infos[value]
            value.replace_all_uses_with(self._get_sizes(info.contents or (), is_scalar=not info.shape))
        for value, token_axis in self._remaining.positions.items():
            positions, rank = self._emit_positions(), len(self._facts.infos[value].shape or ())
            axes = [axis for axis in range(1, rank) if axis != token_axis]
            value.replace_all_uses_with(self._emit_with_axes("Unsqueeze", positions, axes) if axes else positions)

    def _emit(self, op_type: str, *inputs: ir.Value, before: ir.Node | None = None, **attributes: Any) -> ir.Value:
        """Add a node before the node `before`, or else at the start of the graph, and return its result."""
        node = ir.node(op_type, inputs, attributes)
        node.name = node.outputs[0].name = f"{(before or self._dims.attention_mask).name}/{op_type}_{len(self._graph)}"
        self._graph.insert_before(before or self._first_node, node)
        return node.outputs[0]

    def _emit_with_axes(self, op_type: str, x: ir.Value, axes: Sequence[int], **attributes: Any) -> ir.Value:
        if self._program.opset < 13:
            return self._emit(op_type, x, axes=axes, **attributes)
        return self._emit(op_type, x, _create_constant(axes), **attributes)

    def _emit_sizes(self, sizes: tuple[Size, ...], is_scalar: bool = False) -> ir.Value:
        if all(isinstance(size, int) for size in sizes):
            return _create_constant(sizes[0] if is_scalar else sizes)
        if len(sizes) > 1:
            return self._emit("Concat", *(self._get_sizes((size,)) for size in sizes), axis=0)
        source, axis = self._remaining.input_dims[sizes[0]]
        return self._emit("Gather", self._emit("Shape", source), _create_constant(axis if is_scalar else [axis]))

    def _emit_positions(self) -> ir.Value:
        """Return the positions [batch, new tokens]. A row that is shorter than the step is a padded prompt."""
        count, zero = self._get_sizes((self._dims.token_count,), is_scalar=True), _create_constant(0)
        starts = self._emit("Sub", self._emit("Cast", self._row_lengths, to=ir.DataType.INT64), count)
        starts = self._emit("Where", self._emit("Less", starts, zero), zero, starts)
        offsets = self._emit("Range", zero, count, _create_constant(1))
        return self._emit("Add", self._emit_with_axes("Unsqueeze", starts, [1]), offsets)

    def _emit_tokens(self, value: ir.Value, head_count: int, layer: AttentionLayer) -> ir.Value:
        """Return the queries, keys or values `value` as [batch, tokens, heads * head size]."""
        if rotation := self._rotations.get(value):
            tokens, tables = self._emit_tokens(rotation.operand, head_count, layer), rotation.tables
            if rotation.pair_count:
                tables = tuple(self._get_half_table(table, rotation.pair_count) for table in tables)
            attributes: dict[str, Any] = {**rotation.attributes, "num_heads": head_count}
            return self._emit("RotaryEmbedding", tokens, *tables, before=layer.node, **attributes)
        if len(self._facts.infos[value].shape or ()) == 3:
            return value
        shape = self._dims.batch, self._dims.token_count, head_count * layer.head_size
        if transpose := self._find_head_transpose(value):
            value = get_operand(transpose)
            reshape = get_producer(value, "Reshape")
            if reshape and self._facts.infos[get_operand(reshape)].shape == shape:
                return get_operand(reshape)
        else:
            value = self._emit("Transpose", value, before=layer.node, perm=_SWAP_HEADS_AND_TOKENS)
        return self._emit("Reshape", value, _create_constant([0, 0, shape[2]]), before=layer.node)

    def _emit_half_table(self, table: ir.Value, pair_count: int) -> ir.Value:
        """Return the first `pair_count` columns of `table`, with a row for each sequence."""
        consumers = set(table.consumers())
        anchor = next(node for node in self._graph if node in consumers)
        half = self._emit("Slice", table, *(_create_constant([n]) for n in (0, pair_count, 2)), before=anchor)
        if (self._facts.infos[table].shape or ())[:1] == (self._dims.batch,):
            return half
        return self._emit("Expand", half, self._get_sizes((self._dims.batch, 1, 1)), before=anchor)

    def _find_head_transpose(self, value: ir.Value) -> ir.Node | None:
        node = get_producer(value, "Transpose")
        return node if node and get_permutation(self._facts.ops[node]) == _SWAP_HEADS_AND_TOKENS else None

    def _replace_output(self, layer: AttentionLayer, tokens: ir.Value) -> None:
        """Replace the result of `layer` with `tokens`, which is [batch, tokens, heads * head size]."""
        infos, old_output = self._facts.infos, layer.node.outputs[0]
        if len(infos[old_output].shape or ()) == 4:
            shape = self._dims.batch, self._dims.token_count, layer.head_count * layer.head_size
            for transpose in filter(None, (self._find_head_transpose(n.outputs[0]) for n in old_output.consumers())):
                for merged in (node.outputs[0] for node in transpose.outputs[0].consumers()):
                    is_replaceable = not merged.is_graph_output() and merged not in self._program.pinned
                    if is_replaceable and get_producer(merged, "Reshape") and infos[merged].shape == shape:
                        self._redirect_uses(merged, tokens)
            target = _create_constant([0, 0, layer.head_count, layer.head_size])
            tokens = self._emit("Reshape", tokens, target, before=layer.node)
            tokens = self._emit("Transpose", tokens, before=layer.node, perm=_SWAP_HEADS_AND_TOKENS)
        tokens.name, tokens.type, tokens.shape = old_output.name, old_output.type, old_output.shape
        self._redirect_uses(old_output, tokens)

    def _redirect_uses(self, old: ir.Value, new: ir.Value) -> None:
        self._facts.infos[new] = self._facts.infos[old]
        replace_uses([old], [new])
