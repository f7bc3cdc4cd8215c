"""Fused attention, split by batch, heads or queries. The lowered node's attributes hold the local head counts.

The factor `group` is the key/value head, and `head` enumerates the query heads that share one. Ranks that split `head`
all hold the keys and values of their groups, so there may be more ranks than groups. If neither factor is large enough
for the rank count, all query heads form one factor, `query`, and each rank selects the groups that it needs from
replicated keys and values.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil
from typing import Any

import numpy as np
import onnx_ir as ir

from autoparallel.ir import Op, TensorInfo, Unknown
from autoparallel.ir.inference import UNKNOWN_SIZE, register_shapes
from autoparallel.ir.op import CONTRIB_DOMAIN
from autoparallel.ops.attention_by_length import add_length_factor, lower_attention_by_length
from autoparallel.ops.quantized import has_activation_input
from autoparallel.partitioner import DistOpContext, register_dist_op
from autoparallel.rules import Signature, register_spmd_rule, signature
from autoparallel.rules.traits import declare_traits
from autoparallel.sharding import Shape, Size
from autoparallel.sharding.factors import get_dim_size
from autoparallel.sharding.sizes import evaluate, exact_quotient, maximum, product, quotient

QUERIES, KEYS = "b s (group head _)", "b _ (group _)"

CACHE, SCORES = "b group _ _", "b (group head) s _"
_MHA_ATTRIBUTES = "mask_filter_value num_heads scale unidirectional"


def _declare_attention(op_type: str, states: dict[int, int], domain: str = CONTRIB_DOMAIN, **traits: Any) -> None:
    """Declare the traits of an attention op whose `states` are all key/value caches."""
    declare_traits(op_type, domain=domain, attention=True, states=states, cache_operands=[*states.values()], **traits)


_declare_attention("Attention", {1: 4, 2: 5}, domain="", mask_operands=[3], lengths_operand=6, ragged_operands=[1, 2])
_declare_attention("Attention", {1: 4}, mask_operands=[3])
_declare_attention(
    "GroupQueryAttention", {1: 3, 2: 4}, lengths_operand=5, ragged_operands=[3, 4], appends_by_length=True
)
_declare_attention("MultiHeadAttention", {1: 6, 2: 7}, mask_operands=[4])
_declare_attention(
    "QAttention", {1: 8}, mask_operands=[5], rounds_activations=has_activation_input, has_quantized_input=True
)


def _make_infos(op: Op, *shapes: Shape, dtype_input: int = 0) -> list[TensorInfo]:
    """Return a `TensorInfo` for each of `shapes`, with the dtype of input `dtype_input`."""
    return [TensorInfo(op.input(dtype_input).dtype, shape) for shape in shapes]


def _split_heads(shape: Shape, heads: int) -> Shape:
    """Return `shape` as (batch, heads, tokens, head size). A 3-D shape has the heads in its last dim."""
    return shape if len(shape) == 4 else (shape[0], heads, shape[1], quotient(shape[2], heads))


def _get_past_length(op: Op, index: int) -> Size:
    """Return the sequence length of the cache at input `index`, or 0 if it is omitted."""
    return op.shape(index)[-2] if op.has(index) else 0


def _infer_outputs(op: Op, heads: int, kv_heads: int, past: Size, is_3d: bool) -> list[TensorInfo]:
    """Return the infos of the output, both caches and the scores, for separate Q, K and V inputs."""
    batch, query_heads, tokens, _ = _split_heads(op.shape(0), heads)
    (_, groups, length, key_size), (*_, value_size) = (_split_heads(op.shape(index), kv_heads) for index in (1, 2))
    total = past + length
    result = (batch, tokens, query_heads * value_size) if is_3d else (batch, query_heads, tokens, value_size)
    caches = ((batch, groups, total, size) for size in (key_size, value_size))
    return _make_infos(op, result, *caches, (batch, query_heads, tokens, total))


def build_grouped_signature(
    op: Op, text: str, heads: Size, groups: Size, key_count: Size, whole: str = "s"
) -> Signature:
    """Bind the notation `text` of an attention op with `heads` query heads and `groups` key/value heads.

    `key_count` is the number of keys per query. The factors in `whole` are not split. By default that is the
    query dim `s`, which may be split only if the op does not depend on a query's position.
    """
    group_size = exact_quotient(heads, groups)
    if not isinstance(group_size, int) or not isinstance(heads, int):
        raise Unknown(f"the query head count {heads} is not a static multiple of the key/value head count {groups}")
    result = op.result_shape()
    width = result[-1] if len(result) == 4 else quotient(result[-1], heads)
    sizes = {"group": groups, "head": group_size} | ({"_third": 3} if "_third" in text else {})
    contiguous = "s" if op.attributes.get("is_causal") else ""

    def build_variant(rank_count: int) -> Signature | None:
        if "group" in whole or not _should_select_groups(heads // group_size, group_size, rank_count):
            return None
        ungrouped = text.replace("group head", "query")
        variant = signature(op, ungrouped, sizes={"group": groups, "query": heads}, whole=f"{whole} group {contiguous}")
        return replace(variant, flops=grouped.flops)

    grouped = signature(op, text, sizes=sizes, whole=whole, contiguous=contiguous, flops=4 * width * key_count)
    return replace(grouped, build_variant=build_variant)


def _should_select_groups(groups: int, group_size: int, rank_count: int) -> bool:
    """Return True if splitting all query heads as one factor is better than splitting `group` and `head`.

    It must leave a rank fewer query heads, and no more query and key/value heads in total than one group has.
    """
    local_heads = ceil(groups * group_size / rank_count)
    grouped_heads = groups * ceil(group_size / rank_count) if group_size >= rank_count else groups * group_size
    is_better = local_heads < grouped_heads and local_heads + groups <= group_size + 1
    return groups < rank_count <= groups * group_size and is_better


def get_head_count(op: Op, name: str) -> int:
    count: int = op.attributes.get(name, 0)
    if count <= 0:
        raise Unknown(f"the attribute {name} must be positive, got {count}")
    return count


def _format_padding_mask(op: Op, index: int) -> str:
    """Return the notation for an ONNX Runtime padding mask at input `index`.

    The mask holds row lengths, or end indices followed by start indices, or one entry per key or per query and key.
    """
    if not op.has(index) or op.rank(index) > 1:
        return "b *_"
    if op.shape(index) == op.shape()[:1]:
        return "b"
    if op.shape(index) == (2 * op.shape()[0],):
        return "(_ b)"
    raise Unknown("the length of its 1-D mask is not known to be the batch size or twice the batch size")


def format_cache_scales(op: Op, index: int, by_channel: str) -> str:
    """Return the notation for the scales of a quantized cache: a single scale, or one per group and channel."""
    if not op.has(index) or product(op.shape(index)) == 1:
        return "*_"
    if op.rank(index) < 3:
        raise Unknown(f"the cache scales at input {index} have no head dim")
    return by_channel


@register_shapes("Attention")
def infer_attention_shapes(op: Op) -> list[Shape | None]:
    heads = (op.attributes.get(name, 1) for name in ("q_num_heads", "kv_num_heads"))
    infos = _infer_outputs(op, next(heads), next(heads), _get_past_length(op, 4), op.rank() == 3)
    return [info.shape for info in infos]


@register_spmd_rule(
    "Attention",
    attributes="is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode right_window_size scale "
    "softcap softmax_precision",
)
def build_attention_rule(op: Op) -> Signature:
    is_3d = op.rank() == 3
    queries, keys = (QUERIES, KEYS) if is_3d else (SCORES, CACHE)
    heads = get_head_count(op, "q_num_heads") if is_3d else op.shape()[1]
    groups = get_head_count(op, "kv_num_heads") if is_3d else op.shape(1)[1]
    is_windowed = any(op.attributes.get(f"{side}_window_size", -1) >= 0 for side in ("left", "right"))
    text = f"{queries}, {keys}, {keys}, {SCORES}, {CACHE}, {CACHE}, b -> {queries}, {CACHE}, {CACHE}, {SCORES}"
    has_only_qkv = not any(map(op.has, range(3, len(op.inputs)))) and not any(op.outputs[1:])
    whole = "s" if is_windowed or (op.attributes.get("is_causal") and not has_only_qkv) else ""
    key_count = op.shape(1)[-2] + _get_past_length(op, 4)
    return add_length_factor(op, build_grouped_signature(op, text, heads, groups, key_count, whole))


@register_shapes("GroupQueryAttention", domain=CONTRIB_DOMAIN)
def infer_group_query_attention_shapes(op: Op) -> list[TensorInfo]:
    """A cache with spare capacity or a sliding window is updated in place. Any other cache grows."""
    heads, groups = op.attributes["num_heads"], op.attributes["kv_num_heads"]
    batch, tokens, width = op.shape()
    size = quotient(width, heads if op.has(1) else heads + 2 * groups)
    result = _make_infos(op, (batch, tokens, heads * size))
    (total,) = op.input(6).contents or (UNKNOWN_SIZE,)
    past = _get_past_length(op, 3)
    length = past if op.attributes.get("sliding_window_cache") else maximum(past, total)
    stored_size = quotient(size + 1, 2) if op.attributes.get("kv_cache_bit_width") == 4 else size
    cache = TensorInfo(op.input(3 if op.has(3) else 0).dtype, (batch, groups, length, stored_size))
    return [*result, cache, cache, *_make_infos(op, (batch, heads, tokens, total))]


@register_spmd_rule(
    "GroupQueryAttention",
    domain=CONTRIB_DOMAIN,
    attributes="causal do_rotary k_norm_epsilon k_quant_type kv_cache_bit_width kv_num_heads local_window_size "
    "num_heads q_norm_epsilon qk_norm_epsilon qk_output rotary_interleaved scale sliding_window_cache smooth_softmax "
    "softcap v_quant_type",
)
def build_group_query_attention_rule(op: Op) -> Signature:
    """Packed QKV can be split only if Q, K and V have equal widths. The pass split_projections unpacks the rest."""
    heads, groups = get_head_count(op, "num_heads"), get_head_count(op, "kv_num_heads")
    whole, queries = "s", QUERIES
    if not op.has(1):
        queries, whole = ("b s (_third group head _)", "s") if heads == groups else ("b s _", "s group head")
    # For the first prompt, the kernel derives the positions of all rows from those of row 0.
    if op.has(9) and op.attributes.get("do_rotary"):
        whole += " b"
    inputs = f"{queries}, {KEYS}, {KEYS}, {CACHE}, {CACHE}, b *_, *_, *_, *_, b _, {SCORES}, (group head)"
    scales = f"{format_cache_scales(op, 12, '_ group _ _')}, {format_cache_scales(op, 13, '_ group _ _')}"
    text = f"{inputs}, {scales}, _, _, b -> {QUERIES}, {CACHE}, {CACHE}, {SCORES}"
    key_count = op.shape()[1] + _get_past_length(op, 3)
    return add_length_factor(op, build_grouped_signature(op, text, heads, groups, key_count, whole))


@register_shapes("MultiHeadAttention", domain=CONTRIB_DOMAIN)
def infer_multi_head_attention_shapes(op: Op) -> list[TensorInfo]:
    if op.has(8) or op.rank() != 3:
        raise Unknown("an in-place cache (input 8) and packed inputs are not supported")
    heads = op.attributes["num_heads"]
    return _infer_outputs(op, heads, heads, _get_past_length(op, 6), is_3d=True)


@register_spmd_rule("MultiHeadAttention", domain=CONTRIB_DOMAIN, attributes=_MHA_ATTRIBUTES)
def build_multi_head_attention_rule(op: Op) -> Signature:
    if op.rank() != 3 or not op.has(2):
        raise Unknown("packed Q, K or V inputs are not supported")
    heads, keys = get_head_count(op, "num_heads"), KEYS if op.rank(1) == 3 else CACHE
    has_equal_widths = op.shape()[2] == op.result_shape()[2]
    bias = "(_third group _)" if has_equal_widths else "_"
    text = f"{QUERIES}, {keys}, {keys}, {bias}, {_format_padding_mask(op, 4)}, {SCORES}, {CACHE}, {CACHE}"
    text += f" -> {QUERIES}, {CACHE}, {CACHE}, {SCORES}"
    mask_has_queries = op.has(4) and op.rank(4) > 2
    uses_positions = op.attributes.get("unidirectional") or mask_has_queries or op.has(6) or any(op.outputs[1:])
    whole = f"{'s' if uses_positions else ''} {'' if has_equal_widths or not op.has(3) else 'group'}"
    return build_grouped_signature(op, text, heads, heads, op.shape(1)[-2] + _get_past_length(op, 6), whole)


@register_shapes("Attention", "QAttention", domain=CONTRIB_DOMAIN)
def infer_self_attention_shapes(op: Op) -> list[TensorInfo]:
    batch, tokens, _ = op.shape()
    heads, width = op.attributes["num_heads"], op.attributes.get("qkv_hidden_sizes", [quotient(op.shape(1)[1], 3)])[-1]
    past = _get_past_length(op, 8 if op.type == "QAttention" else 4)
    total = past if op.attributes.get("past_present_share_buffer") else past + tokens
    cache = (2, batch, heads, total, quotient(width, heads))
    return _make_infos(op, (batch, tokens, width), cache, dtype_input=2 * op.has(2))


@register_spmd_rule("Attention", "QAttention", domain=CONTRIB_DOMAIN, attributes=f"{_MHA_ATTRIBUTES} qkv_hidden_sizes")
def build_self_attention_rule(op: Op) -> Signature:
    """The op includes the QKV projection. Each third of the weight is split by heads."""
    heads, has_equal_widths = get_head_count(op, "num_heads"), len(set(op.attributes.get("qkv_hidden_sizes", [0]))) == 1
    columns, cache = "(_third group _)" if has_equal_widths else "_", f"_ {CACHE}"
    if op.type == "QAttention":
        scale, zero = (columns if op.has(index) and op.shape(index) not in ((), (1,)) else "*_" for index in (4, 7))
        other_inputs = f"*_, {scale}, {_format_padding_mask(op, 5)}, *_, {zero}, {cache}"
    else:
        other_inputs = f"{_format_padding_mask(op, 3)}, {cache}, {SCORES}"
    text = f"b s _, _ {columns}, {columns}, {other_inputs} -> {QUERIES}, {cache}"
    projection_cost = quotient(3 * op.shape()[2], 2)  # the projection's FLOPs, as an equivalent key count
    whole = "s" if has_equal_widths else "s group"
    return build_grouped_signature(op, text, heads, heads, op.shape()[1] + projection_cost, whole)


def _get_local_count(context: DistOpContext, factor: str) -> int:
    """Return the local size of `factor`, at least 1: a rank with an empty shard runs a dummy entry to get sizes."""
    return max(evaluate(context.span(factor)[1], {}), 1)


@register_dist_op("Attention")
@register_dist_op("Attention", "QAttention", "MultiHeadAttention", domain=CONTRIB_DOMAIN)
def lower_attention(context: DistOpContext) -> Sequence[ir.Value]:
    if context.exchanges:
        return lower_attention_by_length(context)
    if any(factor.name == "query" for factor in context.dist_attr.signature.factors):
        return _lower_on_selected_groups(context) if context.axes("query") else context.copy()
    inputs, overrides = list(context.inputs), {}
    if context.op.attributes.get("is_causal") and context.axes("s"):
        inputs, overrides = [*inputs[:3], _emit_causal_mask(context)], {"is_causal": 0}
    if not context.axes("group") + context.axes("head"):
        return context.copy(inputs, **overrides)
    groups = _get_local_count(context, "group")
    return _copy_with_head_counts(context, inputs, groups * _get_local_count(context, "head"), groups, **overrides)


def _emit_causal_mask(context: DistOpContext) -> ir.Value:
    """Emit the causal mask of the local queries. With `is_causal`, the kernel would assume that they start at 0."""
    build, (start, length) = context.build, context.span("s")
    queries = build.unsqueeze(build.range(start, start + length), [1])
    return build.emit("LessOrEqual", build.range(0, context.op.shape(1)[-2]), queries)


@register_dist_op("GroupQueryAttention", domain=CONTRIB_DOMAIN)
def lower_group_query_attention(context: DistOpContext) -> Sequence[ir.Value]:
    build, inputs = context.build, list(context.inputs)
    if context.op.introduces_symbols and build.get_guard_lengths([context.get_layout("b")]):
        # The kernel rejects a dummy row of length 0.
        is_dummy_row = build.emit("Equal", build.sizes.scalar(context.span("b")[1]), build.constant(0))
        last_index = build.emit("Sub", inputs[6], build.constant(1, ir.DataType.INT32))
        inputs[5] = build.emit("Where", is_dummy_row, last_index, inputs[5])
    return lower_attention(replace(context, inputs=inputs))


def _copy_with_head_counts(
    context: DistOpContext, inputs: Sequence[ir.Value | None], heads: int, groups: int, **overrides: int
) -> Sequence[ir.Value]:
    attributes = context.op.attributes
    widths = [width // attributes["num_heads"] * heads for width in attributes.get("qkv_hidden_sizes", ())]
    counts = {"num_heads": heads, "q_num_heads": heads, "kv_num_heads": groups, "qkv_hidden_sizes": widths}
    return context.copy(inputs, **{name: count for name, count in counts.items() if name in attributes}, **overrides)


def _lower_on_selected_groups(context: DistOpContext) -> Sequence[ir.Value]:
    """Run the op on the key/value groups of the local query heads, or on all groups if it must return the caches.

    The kernel requires equally many query heads per group, so groups are padded with copies that are dropped
    afterwards.
    """
    build, signature = context.build, context.dist_attr.signature
    names = [factor.name for factor in signature.factors]
    dims = [operand.dims if operand else () for operand in signature.tensors]
    axes = [{names[dim[0]]: axis for axis, dim in enumerate(operand_dims)} for operand_dims in dims]
    heads, groups = (evaluate(get_dim_size(context.get_layout(name)), {}) for name in ("query", "group"))
    group_of_head = context.get_indices("query") // (heads // groups)
    returns_caches = any("group" in operand_axes for operand_axes in axes[len(context.inputs) :])
    selected_groups = list(range(groups)) if returns_caches else np.unique(group_of_head).tolist()
    members = [np.flatnonzero(group_of_head == group).tolist() for group in selected_groups]
    group_size = max(map(len, members))
    padded_heads = [head for group_heads in members for head in group_heads + [0] * (group_size - len(group_heads))]
    valid_slots = [row * group_size + offset for row, member in enumerate(members) for offset in range(len(member))]

    def select(x: ir.Value, index: int, factor: str, selected: list[int], count: int) -> ir.Value:
        axis = axes[index].get(factor)
        if axis is None or selected == list(range(count)):
            return x
        width = quotient(context.shape(index)[axis], len(group_of_head) if factor == "query" else groups)
        slices = {head: build.slice(x, {axis: (head * width, (head + 1) * width)}) for head in dict.fromkeys(selected)}
        return build.emit("Concat", *(slices[head] for head in selected), axis=axis)

    def select_heads(x: ir.Value, index: int) -> ir.Value:
        x = select(x, index, "query", padded_heads, len(group_of_head))
        return select(x, index, "group", selected_groups, groups)

    inputs = [x and select_heads(x, index) for index, x in enumerate(context.inputs)]
    results = _copy_with_head_counts(context, inputs, len(padded_heads), len(selected_groups))
    return [select(x, index, "query", valid_slots, len(padded_heads)) for index, x in enumerate(results, len(inputs))]
