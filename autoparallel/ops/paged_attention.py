"""PagedAttention, split by heads only: its tokens are packed, and its cache pages are not tied to batch rows."""

from autoparallel.autodiff.registry import QUANTIZATION, ROTATIONS, freeze_operands
from autoparallel.ir import Op, TensorInfo
from autoparallel.ir.inference import register_shapes
from autoparallel.ir.op import CONTRIB_DOMAIN
from autoparallel.ops.attention import build_grouped_signature, format_cache_scales, get_head_count, lower_attention
from autoparallel.partitioner import register_dist_op
from autoparallel.rules import Signature, register_spmd_rule
from autoparallel.rules.traits import declare_traits
from autoparallel.sharding.sizes import quotient

declare_traits("PagedAttention", domain=CONTRIB_DOMAIN, attention=True, states={1: 3, 2: 4})


@register_shapes("PagedAttention", domain=CONTRIB_DOMAIN)
def infer_paged_attention_shapes(op: Op) -> list[TensorInfo | None]:
    heads, groups = get_head_count(op, "num_heads"), get_head_count(op, "kv_num_heads")
    tokens, width = op.shape()
    size = op.attributes.get("v_head_size") or quotient(width, heads if op.has(1) else heads + 2 * groups)
    caches = (TensorInfo(op.input(index).dtype, op.shape(index)) if op.has(index) else None for index in (3, 4))
    return [TensorInfo(op.input().dtype, (tokens, heads * size)), *caches]


@register_spmd_rule(
    "PagedAttention",
    domain=CONTRIB_DOMAIN,
    attributes="do_rotary is_causal k_cache_dtype k_quant_type kv_cache_layout kv_num_heads local_window_size "
    "num_heads qk_norm_epsilon rotary_interleaved rotary_offset scale softcap v_cache_dtype v_head_size v_quant_type",
)
def build_paged_attention_rule(op: Op) -> Signature:
    heads, groups = get_head_count(op, "num_heads"), get_head_count(op, "kv_num_heads")
    result, keys, cache = "s (group head _)", "s (group _)", "_ _ group _"
    queries, whole = result, "s"
    if not op.has(1):  # the pass split_projections unpacks Q, K and V of unequal widths
        queries, whole = ("s (_third group head _)", "s") if heads == groups else ("s _", "s group head")
    scales = f"{format_cache_scales(op, 14, 'group _ _')}, {format_cache_scales(op, 15, 'group _ _')}"
    inputs = f"{queries}, {keys}, {keys}, {cache}, {cache}, {'*_, ' * 6}(group head), *_, *_, {scales}, *_"
    max_length = op.shape(7)[1] * op.shape(3)[1]
    return build_grouped_signature(op, f"{inputs} -> {result}, {cache}, {cache}", heads, groups, max_length, whole)


register_dist_op("PagedAttention", domain=CONTRIB_DOMAIN)(lower_attention)


freeze_operands(
    "PagedAttention", domain=CONTRIB_DOMAIN, operands={8: ROTATIONS, 9: ROTATIONS, 14: QUANTIZATION, 15: QUANTIZATION}
)
