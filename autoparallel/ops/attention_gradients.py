"""Decompositions of fused attention, for differentiation. Only the backward pass materializes the scores."""

from collections.abc import Iterable, Sequence
from functools import reduce

import onnx_ir as ir

from autoparallel.autodiff import Dim, ForwardCall, SymbolicTensor, decomposes
from autoparallel.autodiff.registry import MASKS, QUANTIZATION, ROTATIONS, freeze_operands
from autoparallel.ir import Unknown
from autoparallel.ir.op import CONTRIB_DOMAIN
from autoparallel.ops.attention_by_length import LOWEST_BY_DTYPE
from autoparallel.ops.normalization import standardize
from autoparallel.ops.rotary import apply_rotary

_T = ir.DataType
_DEFAULT_MASK_FILTER_VALUE = -10000.0  # the score of a masked key in ONNX Runtime's contrib ops
_MASKED_SCORE = -3e38  # unlike -inf, it gives no NaN in a fully masked row


freeze_operands("Attention", operands={3: MASKS})
_GQA_FROZEN_OPERANDS = {7: ROTATIONS, 8: ROTATIONS, 12: QUANTIZATION, 13: QUANTIZATION}
freeze_operands("GroupQueryAttention", domain=CONTRIB_DOMAIN, operands=_GQA_FROZEN_OPERANDS)
freeze_operands("QAttention", domain=CONTRIB_DOMAIN, operands=dict.fromkeys((3, 4), QUANTIZATION))


def split_heads(x: SymbolicTensor, heads: Dim) -> SymbolicTensor:
    """Return `x` as (batch, heads, tokens, head size)."""
    if x.rank == 4:
        return x
    return x.reshape(x.dim(0), x.dim(1), heads, x.dim(2) // heads).swapaxes(1, 2)


def _merge_heads(x: SymbolicTensor) -> SymbolicTensor:
    return x.swapaxes(1, 2).reshape(x.dim(0), x.dim(2), x.dim(1) * x.dim(3))


def _append_to_cache(past: SymbolicTensor | None, new: SymbolicTensor) -> SymbolicTensor:
    return new.builder.concat([past, new], 2) if past else new


def _multiply_grouped(x: SymbolicTensor, group_matrices: SymbolicTensor) -> SymbolicTensor:
    """Multiply each head of `x` by the matrix of its key/value group."""
    if x.shape[1] == group_matrices.shape[1]:
        return x @ group_matrices
    batch, heads, tokens, width = x.dims
    grouped = x.reshape(batch, group_matrices.dim(1), heads // group_matrices.dim(1), tokens, width)
    return (grouped @ group_matrices.unsqueeze(2)).reshape(batch, heads, tokens, group_matrices.dim(3))


def _compute_scores(call: ForwardCall, queries: SymbolicTensor, keys: SymbolicTensor) -> SymbolicTensor:
    scale = call.attribute("scale") or 1 / call.builder.scalar(queries.dim(3), queries.dtype).op("Sqrt")
    scores = _multiply_grouped(queries * scale, keys.swapaxes())
    return (scores / cap).op("Tanh") * cap if (cap := call.attribute("softcap")) else scores


def _attend(
    scores: SymbolicTensor,
    values: SymbolicTensor,
    conditions: Iterable[SymbolicTensor] = (),
    sinks: SymbolicTensor | None = None,
) -> SymbolicTensor:
    """Return the softmax-weighted sum of `values` over the keys that satisfy all `conditions`, or 0 if none does.

    `sinks` holds each head's score for an extra key whose value is 0.
    """
    is_visible = reduce(SymbolicTensor.__and__, conditions) if (conditions := list(conditions)) else None
    scores = scores.where(is_visible, _MASKED_SCORE) if is_visible else scores
    if sinks:
        with_sinks = scores.builder.concat([scores, sinks.reshape(-1, 1, 1).expand(*scores.dims[:3], 1)], 3)
        return _multiply_grouped(with_sinks.op("Softmax").split(3, [scores.dim(3), 1])[0], values)
    result = _multiply_grouped(scores.op("Softmax"), values)
    return result * is_visible.cast(scores.dtype).reduce("Max", [-1]) if is_visible else result


def _compute_distances(scores: SymbolicTensor, past: Dim) -> SymbolicTensor:
    """Return the query position minus the key position, for each query and key."""
    builder = scores.builder
    return builder.range(past + scores.dim(2), past).unsqueeze(1) - builder.range(scores.dim(3))


@decomposes("Attention")
def decompose_attention(call: ForwardCall) -> list[SymbolicTensor]:
    call.reject(inputs=[6])
    queries = split_heads(call.input(0), call.attribute("q_num_heads"))
    keys, values = (
        _append_to_cache(call.optional_input(3 + index), split_heads(call.input(index), call.attribute("kv_num_heads")))
        for index in (1, 2)
    )
    scores, conditions = _compute_scores(call, queries, keys), []
    if (mask := call.optional_input(3)) and mask.dtype == _T.BOOL:
        conditions.append(mask)
    elif mask:
        scores = scores + mask
        # The kernel treats the lowest finite value as fully masked.
        conditions.append(mask > LOWEST_BY_DTYPE.get(call.op.input(3).dtype or _T.FLOAT, LOWEST_BY_DTYPE[_T.FLOAT]))
    distances = _compute_distances(scores, call.input(4).dim(2) if call.op.has(4) else 0)
    left, right = (call.attribute(f"{side}_window_size", -1) for side in ("left", "right"))
    right = 0 if call.attribute("is_causal") else right
    conditions += [distances < left + 1] if left >= 0 else []
    conditions += [distances > -right - 1] if right >= 0 else []
    result = _attend(scores, values, conditions)
    return [result if call.op.rank() == 4 else _merge_heads(result), keys, values]


@decomposes("GroupQueryAttention", domain=CONTRIB_DOMAIN)
def decompose_group_query_attention(call: ForwardCall) -> list[SymbolicTensor]:
    """Each row has its own length, and the cache may have unused capacity."""
    call.reject(inputs=[12, 13, *range(16, len(call.op.inputs))])
    call.reject(attributes=["sliding_window_cache", "q_norm_epsilon", "k_norm_epsilon"])
    builder, (queries, keys, values) = call.builder, _prepare_qkv(call)
    lengths = call.input(5).cast(_T.INT64).reshape(queries.dim(0), 1) + 1
    past = (lengths - queries.dim(2)).op("Max", 0)
    positions = past + builder.range(queries.dim(2))
    if call.attribute("do_rotary"):
        cos, sin = (call.input(index).gather(_get_rotary_positions(call, positions)).unsqueeze(1) for index in (7, 8))
        queries, keys = (apply_rotary(x, cos, sin, call.attribute("rotary_interleaved")) for x in (queries, keys))
    key_positions = positions
    if cache := call.optional_input(3):
        slots = builder.range(cache.dim(2))
        key_positions = builder.concat([slots.where(slots < past, lengths), positions], 1)
    key_positions = key_positions.unsqueeze(1, 2)
    distances = positions.unsqueeze(1, 3) - key_positions
    conditions = [key_positions < lengths.unsqueeze(2, 3)]
    conditions += [distances > -1] if call.attribute("causal", 1) else []
    conditions += [distances < window] if (window := call.attribute("local_window_size", -1)) >= 0 else []
    scores = _compute_scores(call, queries, _append_to_cache(cache, keys))
    if bias := call.optional_input(10):  # its columns are indexed by position, not by cache slot
        columns = key_positions.op("Min", builder.scalar(bias.dim(3) - 1)).expand_as(scores)
        scores = scores + bias.expand(*scores.dims[:3], bias.dim(3)).op("GatherElements", columns, axis=3)
    sinks = call.optional_input(11) or (scores.to_tensor(0) if call.attribute("smooth_softmax") == 1 else None)
    return [_merge_heads(_attend(scores, _append_to_cache(call.optional_input(4), values), conditions, sinks))]


def _prepare_qkv(call: ForwardCall) -> list[SymbolicTensor]:
    """Return the queries, keys and values split into heads, after the op's optional Q and K normalization."""
    counts = [call.attribute(name) for name in ("num_heads", "kv_num_heads", "kv_num_heads")]
    if call.op.has(1):
        operands = [call.input(index) for index in range(3)]
    else:
        width = call.input().dim(2) // sum(counts)
        operands = call.input().split(2, [count * width for count in counts])
    operands = list(map(split_heads, operands, counts))
    for index, scale in enumerate(map(call.optional_input, (14, 15))):
        if scale:
            normalized, _ = standardize(operands[index], [3], call.attribute("qk_norm_epsilon", 1e-6), centered=False)
            operands[index] = normalized * scale
    return operands


def _get_rotary_positions(call: ForwardCall, default_positions: SymbolicTensor) -> SymbolicTensor:
    """For the first prompt, the kernel counts up from `position_ids[0, 0]` and ignores the other entries."""
    if not (position_ids := call.optional_input(9)):
        return default_positions
    if position_ids.rank != 2:
        raise Unknown(f"position_ids must have rank 2, got rank {position_ids.rank}")
    is_first_prompt = call.input(6).cast(_T.INT64).equals(call.builder.scalar(default_positions.dim(1)))
    return (position_ids.slice(0, 0, 1).slice(1, 0, 1) + default_positions).where(is_first_prompt, position_ids)


@decomposes("MultiHeadAttention", domain=CONTRIB_DOMAIN)
def decompose_multi_head_attention(call: ForwardCall) -> list[SymbolicTensor]:
    call.reject(inputs=[8, 9])
    operands = [call.input(index) for index in range(3)]
    if bias := call.optional_input(3):
        biases = bias.split(0, [operands[0].dim(2)] * 2 + [bias.dim(0) - 2 * operands[0].dim(2)])
        operands = [x if x.rank == 4 else x + part for x, part in zip(operands, biases)]  # 4-D: already added
    caches = [call.optional_input(6), call.optional_input(7)]
    return _attend_with_padding(call, operands, caches, call.optional_input(4), call.optional_input(5))


@decomposes("Attention", domain=CONTRIB_DOMAIN)
def decompose_self_attention(call: ForwardCall) -> list[SymbolicTensor]:
    call.reject(inputs=[6], attributes=["do_rotary"])
    packed = call.builder.add_all([call.input(0) @ call.input(1), call.optional_input(2)])
    operands = packed.split(2, call.attribute("qkv_hidden_sizes") or [packed.dim(2) // 3] * 3)
    caches = [past and past.gather(call.builder.constant(i)) for i, past in enumerate([call.optional_input(4)] * 2)]
    return _attend_with_padding(call, operands, caches, call.optional_input(3), call.optional_input(5))[:1]


def _attend_with_padding(
    call: ForwardCall,
    operands: Sequence[SymbolicTensor],
    caches: Sequence[SymbolicTensor | None],
    padding: SymbolicTensor | None,
    bias: SymbolicTensor | None,
) -> list[SymbolicTensor]:
    queries, *new = (split_heads(operand, call.attribute("num_heads")) for operand in operands)
    keys, values = map(_append_to_cache, caches, new)
    scores = call.builder.add_all([_compute_scores(call, queries, keys), bias])
    if padding:
        filter_value = call.attribute("mask_filter_value", _DEFAULT_MASK_FILTER_VALUE)
        scores = scores + scores.to_tensor(0).where(_expand_padding_mask(padding, scores), filter_value)
    conditions = []
    if call.attribute("unidirectional"):
        conditions.append(_compute_distances(scores, caches[0].dim(2) if caches[0] else 0) > -1)
    return [_merge_heads(_attend(scores, values, conditions)), keys, values]


def _expand_padding_mask(padding: SymbolicTensor, scores: SymbolicTensor) -> SymbolicTensor:
    """Return which keys are visible. `padding` has row lengths, or one entry per key or per query and key."""
    if padding.rank in (2, 3):
        return (padding > 0).unsqueeze(*range(1, 5 - padding.rank))
    if padding.shape != scores.shape[:1]:
        raise Unknown("a mask with start indices or with 4 dims is not supported")
    return scores.builder.range(scores.dim(3)) < padding.cast(_T.INT64).unsqueeze(1, 2, 3)
