"""Fused attention on a key/value cache that is split along the sequence length, the factor `t`.

The fused kernels do not return softmax statistics, so the op is decomposed. Each rank scores all queries against its
local keys. One all-reduce computes each query's maximum score, and a second sums the softmax weights and the weighted
values. As the cache grows the shard boundaries move, and ranks exchange the few entries whose owner changes.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from autoparallel.ir import Op, TensorInfo
from autoparallel.ir.op import CONTRIB_DOMAIN
from autoparallel.ops.slicing import make_shift_stencil
from autoparallel.partitioner import DistOpContext
from autoparallel.partitioner.builder.nodes import declare_type
from autoparallel.partitioner.halo import exchange_halo
from autoparallel.rules import FactorKind, Signature
from autoparallel.rules.factors import Operand, RuleFactor
from autoparallel.rules.traits import get_traits
from autoparallel.sharding import Shape, Size
from autoparallel.sharding.sizes import evaluate, maximum, minimum, quotient, with_size

_T = ir.DataType
_FLOAT32_LOWEST = float(np.finfo(np.float32).min)
LOWEST_BY_DTYPE = {_T.FLOAT: _FLOAT32_LOWEST, _T.FLOAT16: -65504.0, _T.BFLOAT16: -(2 - 2**-7) * 2.0**127}
_MASK, _UNPADDED_LENGTHS = 3, 6  # input indices of Attention
_LAST_INDICES, _TOTAL_LENGTH, _COSINES, _SINES, _SINKS = 5, 6, 7, 8, 11  # inputs of GroupQueryAttention


def add_length_factor(op: Op, signature: Signature) -> Signature:
    """Return `signature` with the factor `t` added, or unchanged if this module cannot decompose `op`."""
    if not _can_decompose(op):
        return signature
    index, length, input_count = len(signature.factors), op.result_shape(1)[2], len(op.inputs)
    dims = {cache: 2 for new, old in get_traits(op).states.items() for cache in (old, input_count + new)}
    dims |= {_MASK: op.rank(_MASK) - 1} if not _is_gqa(op) and op.has(_MASK) else {}

    def add_factor(operand_index: int, operand: Operand | None) -> Operand | None:
        if operand is None or operand_index not in dims:
            return operand
        axis = dims[operand_index]
        return operand._replace(dims=(*operand.dims[:axis], (index,), *operand.dims[axis + 1 :]))

    tensors = tuple(map(add_factor, range(len(signature.tensors)), signature.tensors))
    factors = (*signature.factors, RuleFactor("t", length, FactorKind.EXCHANGED, loose=True))
    inputs, outputs = tensors[:input_count], tensors[input_count:]
    return replace(signature, factors=factors, inputs=inputs, outputs=outputs, rounds=3, width=quotient(length, 2))


def _is_gqa(op: Op) -> bool:
    """Return True for ONNX Runtime's GroupQueryAttention, and False for the standard Attention op."""
    return op.domain == CONTRIB_DOMAIN


def _can_decompose(op: Op) -> bool:
    attributes, caches = op.attributes, get_traits(op).states.values()
    returns_only_caches = len(op.outputs) >= 3 and all(op.outputs[:3]) and not any(op.outputs[3:])
    if not (returns_only_caches and op.has(1) and all(map(op.has, caches))) or op.introduces_symbols:
        return False
    has_one_dtype = all(op.input(index).dtype == op.input().dtype != _T.DOUBLE for index in caches)
    if not has_one_dtype or not all(isinstance(op.result_shape(new)[3], int) for new in (1, 2)):
        return False
    if _is_gqa(op):
        has_other_operands = any(op.has(index) for index in range(_SINES + 1, len(op.inputs)) if index != _SINKS)
        is_causal = attributes.get("causal", 1)
        is_plain = is_causal and not attributes.get("sliding_window_cache") and op.shape(1)[1] == op.shape()[1]
        return bool(is_plain) and not has_other_operands
    is_windowed = any(attributes.get(f"{side}_window_size", -1) >= 0 for side in ("left", "right"))
    # With one query and several new keys, ONNX Runtime ignores `is_causal`.
    if attributes.get("is_causal") and op.shape()[-2] != op.shape(1)[-2]:
        return False
    has_plain_mask = not op.has(_MASK) or op.input(_MASK).dtype in (_T.BOOL, op.input().dtype)
    mask_has_all_keys = not op.has(_MASK) or op.shape(_MASK)[-1:] == op.result_shape(1)[2:3]
    return has_plain_mask and mask_has_all_keys and not is_windowed and not op.has(_UNPADDED_LENGTHS)


def lower_attention_by_length(context: DistOpContext) -> Sequence[ir.Value]:
    return _AttentionEmitter(context).emit()


class _LocalSizes(NamedTuple):
    """The local shape of the attention scores."""

    batch: Size
    groups: Size
    heads: Size  # query heads per group
    tokens: Size
    keys: Size


class _AttentionEmitter:
    """Emits the nodes of one rank."""

    def __init__(self, context: DistOpContext) -> None:
        self._context, self._build, self._op = context, context.build, context.op
        self._sizes = _LocalSizes(*(context.span(factor)[1] for factor in ("b", "group", "head", "s", "t")))
        self._caches = dict(get_traits(self._op).states)
        self._guard_lengths = self._build.get_guard_lengths(context.dist_attr.layouts)
        self._value_width = context.result_shape(2)[3]

    def emit(self) -> list[ir.Value]:
        context, build, axes = self._context, self._build, self._context.axes("t")
        past_caches = [self._realign_cache(new, old) for new, old in self._caches.items()]
        per_query = self._sizes[:-1]
        max_info, sums_info = (TensorInfo(_T.FLOAT, (*per_query, last)) for last in (1, self._value_width + 1))
        infos = [*context.results[1:3], TensorInfo(_T.FLOAT, self._sizes), max_info]
        compute_scores = partial(self._compute_scores, past_caches)
        keys, values, scores, local = build.unless_empty(self._guard_lengths, compute_scores, infos, "max")
        max_score = build.all_reduce(declare_type(local, max_info), max_info, axes, "max")
        sum_values = partial(self._sum_weighted_values, scores, max_score, values)
        (local,) = build.unless_empty(self._guard_lengths, sum_values, [sums_info])
        sums = build.all_reduce(declare_type(local, sums_info), sums_info, axes)
        lengths = build.get_guard_lengths(context.dist_attr.attr(0).dims)
        (result,) = build.unless_empty(lengths, lambda: [self._normalize(sums, max_score)], context.results[:1])
        return [result, keys, values, *(ir.Value(name="") for _ in self._op.outputs[3:])]

    def _realign_cache(self, new: int, old: int) -> ir.Value:
        """Reshard the past cache to the shard boundaries of the new one, padded with zeros and one scratch slot."""
        context, past = self._context, self._op.shape(old)[2]
        (start, length), shape = context.span("t"), context.shape(old)
        shifted_past, _ = exchange_halo(context, context.input(old), shape, 2, make_shift_stencil(0, past), old, new)
        missing = length + 1 - maximum(minimum(start + length, past) - minimum(start, past), 0)
        zeros = self._build.fill_with_identity(TensorInfo(context.dtype(old), with_size(shape, 2, missing)))
        return self._build.emit("Concat", shifted_past, zeros, axis=2)

    def _compute_scores(self, past_caches: Sequence[ir.Value]) -> list[ir.Value]:
        """Return both updated caches, the local scores, and the local maximum score of each query."""
        build, sizes, attributes = self._build, self._sizes, self._op.attributes
        first_positions = self._get_first_positions()
        queries, keys = (self._split_heads(index, self._apply_rotary(index, first_positions)) for index in (0, 1))
        updates = enumerate(zip(past_caches, (keys, self._split_heads(2))), 1)
        caches = [self._update_cache(old, new, first_positions, output_index) for output_index, (old, new) in updates]
        width = self._context.result_shape(1)[3]
        stacked = (sizes.batch, sizes.groups, sizes.heads * sizes.tokens)
        shape = (sizes.batch, sizes.groups * sizes.heads, sizes.tokens, width)
        queries = build.reshape(queries, shape, (*stacked, width))
        keys_transposed = build.emit("Transpose", self._upcast(caches[0]), perm=[0, 1, 3, 2])
        scale = attributes.get("scale") or evaluate(width, {}) ** -0.5
        scaled = build.emit("Mul", self._upcast(queries), self._make_float(scale))
        scores = build.emit("MatMul", scaled, keys_transposed)
        scores = build.reshape(scores, (*stacked, sizes.keys), sizes)
        if cap := attributes.get("softcap"):
            capped = build.emit("Tanh", build.emit("Div", scores, self._make_float(cap)))
            scores = build.emit("Mul", capped, self._make_float(cap))
        scores = self._mask_scores(scores, first_positions)
        row_max = build.reduce("ReduceMax", scores, [4])
        return [*caches, scores, build.emit("Max", row_max, self._make_float(_FLOAT32_LOWEST))]

    def _get_first_positions(self) -> ir.Value:
        """Return the cache position of the first new token, per row or as one value for all rows."""
        build, op, tokens = self._build, self._op, self._op.shape(1)[-2]
        if not _is_gqa(op):
            return build.sizes.vector((op.shape(self._caches[1])[2],))
        is_prompt = build.emit("Equal", build.sizes.scalar(op.contents(_TOTAL_LENGTH)[0]), build.sizes.scalar(tokens))
        past_length = build.emit("Sub", self._get_row_lengths(), build.sizes.scalar(tokens))
        first_positions = build.emit("Where", is_prompt, build.constant(0), past_length)
        # The kernel rejects a row whose tokens fall outside the cache. The Gather below fails in the same case.
        position_count = maximum(op.result_shape(1)[2] - tokens + 1, 0)
        is_negative = build.emit("Less", first_positions, build.constant(0))
        checked = build.emit("Where", is_negative, build.sizes.scalar(position_count), first_positions)
        return build.emit("Gather", build.range(0, position_count), checked)

    def _get_row_lengths(self) -> ir.Value:
        """Return the unpadded length of each row of a GroupQueryAttention."""
        build = self._build
        flat = build.emit("Reshape", self._context.input(_LAST_INDICES), build.constant([-1]))
        last_indices = build.emit("Cast", flat, to=_T.INT64)
        return build.emit("Add", last_indices, build.constant(1))

    def _get_positions(self, first_positions: ir.Value, count: Size) -> ir.Value:
        """Return the cache positions of `count` new tokens, per row."""
        return self._build.emit("Add", self._build.unsqueeze(first_positions, [1]), self._build.range(0, count))

    def _apply_rotary(self, index: int, first_positions: ir.Value) -> ir.Value:
        context, attributes, x = self._context, self._op.attributes, self._context.input(index)
        if not attributes.get("do_rotary"):
            return x
        positions = self._get_positions(first_positions, self._sizes.tokens)
        operands = [x, positions, context.input(_COSINES), context.input(_SINES)]
        heads = self._sizes.groups * (self._sizes.heads if index == 0 else 1)
        width = 2 * self._op.shape(_COSINES)[1]
        settings = {"interleaved": attributes.get("rotary_interleaved", 0), "rotary_embedding_dim": width}
        return self._build.emit_node("RotaryEmbedding", operands, 1, CONTRIB_DOMAIN, num_heads=heads, **settings)[0]

    def _split_heads(self, index: int, x: ir.Value | None = None) -> ir.Value:
        """Return input `index`, or `x` in its place, as (batch, heads, tokens, head size)."""
        x, shape = x or self._context.input(index), self._context.shape(index)
        if len(shape) == 4:
            return x
        heads = self._sizes.groups * (self._sizes.heads if index == 0 else 1)
        unflattened = self._build.reshape(x, shape, (*shape[:2], heads, quotient(shape[2], heads)))
        return self._build.emit("Transpose", unflattened, perm=[0, 2, 1, 3])

    def _update_cache(self, old: ir.Value, new: ir.Value, first_positions: ir.Value, output_index: int) -> ir.Value:
        """Write `new` into `old`. Entries of other ranks go to the scratch slot. Entries after the new tokens are 0."""
        build, dtype, (start, length) = self._build, self._context.dtype(), self._context.span("t")
        tokens, scratch = self._op.shape(1)[-2], build.sizes.scalar(length)
        is_old = build.emit("Less", build.range(start, start + length + 1), build.unsqueeze(first_positions, [1]))
        old = build.where(build.unsqueeze(is_old, [1, 3]), old, build.constant(0, dtype), dtype)
        local = build.emit("Sub", self._get_positions(first_positions, tokens), build.sizes.scalar(start))
        is_before = build.emit("Less", local, build.constant(0))
        local = build.emit("Where", is_before, scratch, build.minimum(local, scratch))
        shape = build.sizes.vector(with_size(self._context.result_shape(output_index), 2, tokens))
        indices = build.emit("Expand", build.unsqueeze(local, [1, 3]), shape)
        return build.slice(build.emit("ScatterElements", old, indices, new, axis=2), {2: (0, -1)})

    def _mask_scores(self, scores: ir.Value, first_positions: ir.Value) -> ir.Value:
        build, op, (start, length) = self._build, self._op, self._context.span("t")
        keys, minus_inf = build.range(start, start + length), self._make_float(-np.inf)
        if not _is_gqa(op) and op.has(_MASK):
            scores = self._apply_mask(scores, self._reshape_mask())
        if not (_is_gqa(op) or op.attributes.get("is_causal")):
            return scores
        queries = build.unsqueeze(self._get_positions(first_positions, self._sizes.tokens), [1, 2, 4])
        is_masked = build.emit("Greater", keys, queries)
        if _is_gqa(op):
            row_lengths = build.unsqueeze(self._get_row_lengths(), [1, 2, 3, 4])
            is_padding = build.emit("Less", row_lengths, build.emit("Add", keys, build.constant(1)))
            is_masked = build.emit("Or", is_masked, is_padding)
        if (window := op.attributes.get("local_window_size", -1)) >= 0:
            is_outside_window = build.emit("Less", build.emit("Add", keys, build.constant(window - 1)), queries)
            is_masked = build.emit("Or", is_masked, is_outside_window)
        return build.emit("Where", is_masked, minus_inf, scores)

    def _apply_mask(self, scores: ir.Value, mask: ir.Value) -> ir.Value:
        """Apply `mask`. Like the kernel, treat the lowest finite value of a float mask as fully masked."""
        build, dtype, minus_inf = self._build, self._context.dtype(_MASK), self._make_float(-np.inf)
        if dtype == _T.BOOL:
            return build.emit("Where", mask, scores, minus_inf)
        bias = build.cast(mask, _T.FLOAT)
        is_visible = build.emit("Greater", bias, self._make_float(LOWEST_BY_DTYPE[dtype]))
        return build.emit("Where", is_visible, build.emit("Add", scores, bias), minus_inf)

    def _reshape_mask(self) -> ir.Value:
        shape = self._context.shape(_MASK)
        batch, _, *rest = (1,) * (4 - len(shape)) + shape
        has_heads = len(shape) > 2 and self._op.shape(_MASK)[-3] != 1
        heads: Shape = (self._sizes.groups, self._sizes.heads) if has_heads else (1, 1)
        return self._build.reshape(self._context.input(_MASK), shape, (batch, *heads, *rest))

    def _sum_weighted_values(self, scores: ir.Value, max_score: ir.Value, values: ir.Value) -> list[ir.Value]:
        """Return the weighted sum of `values`, with the sum of the weights appended as one more channel."""
        build, sizes = self._build, self._sizes
        weights = build.emit("Exp", build.emit("Sub", scores, max_score))
        stacked = (sizes.batch, sizes.groups, sizes.heads * sizes.tokens)
        weighted = build.emit("MatMul", build.reshape(weights, sizes, (*stacked, sizes.keys)), self._upcast(values))
        weighted = build.reshape(weighted, (*stacked, self._value_width), (*sizes[:-1], self._value_width))
        return [build.emit("Concat", weighted, build.reduce("ReduceSum", weights, [4]), axis=4)]

    def _normalize(self, sums: ir.Value, max_score: ir.Value) -> ir.Value:
        """Divide by the sum of weights.

        The maximum score has weight 1, so a sum below 1 means that the query is fully masked, and its output is 0.
        """
        build, sizes, width = self._build, self._sizes, self._value_width
        weighted, total = build.slice(sums, {4: (0, width)}), build.slice(sums, {4: (width, width + 1)})
        if (sinks := self._get_sinks()) is not None:
            total = build.emit("Add", total, build.emit("Exp", build.emit("Sub", sinks, max_score)))
        divisor = build.emit("Max", total, self._make_float(1))
        result = build.cast(build.emit("Div", weighted, divisor), self._context.dtype())
        heads, shape = sizes.groups * sizes.heads, self._context.result_shape()
        result = build.reshape(result, (*sizes[:-1], width), (sizes.batch, heads, sizes.tokens, width))
        if len(shape) == 4:
            return result
        transposed = build.emit("Transpose", result, perm=[0, 2, 1, 3])
        return build.reshape(transposed, (sizes.batch, sizes.tokens, heads, width), shape)

    def _get_sinks(self) -> ir.Value | None:
        """Return each head's attention sink: the score of an extra key whose value is 0."""
        if _is_gqa(self._op) and self._op.has(_SINKS):
            by_group = (self._sizes.groups, self._sizes.heads, 1, 1)
            return self._upcast(self._build.reshape(self._context.input(_SINKS), self._context.shape(_SINKS), by_group))
        return self._make_float(0) if self._op.attributes.get("smooth_softmax") == 1 else None

    def _upcast(self, x: ir.Value) -> ir.Value:
        return x if self._context.dtype() == _T.FLOAT else self._build.cast(x, _T.FLOAT)

    def _make_float(self, value: float) -> ir.Value:
        return self._build.constant(value, _T.FLOAT)
