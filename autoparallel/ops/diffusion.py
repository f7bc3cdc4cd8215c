"""The fused ops that ONNX Runtime's optimizer inserts into diffusion models for GPUs."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from autoparallel.autodiff import ForwardCall, Gradients, SymbolicTensor, decomposes, differentiates
from autoparallel.ir import Op, TensorInfo, Unknown
from autoparallel.ir.inference import infer_like_input, register_shapes
from autoparallel.ir.op import CONTRIB_DOMAIN
from autoparallel.ops.normalization import emit_standardization, normalize_groups, upcast_inputs
from autoparallel.ops.unary import apply_gelu, apply_silu
from autoparallel.partitioner import DistOpContext, register_dist_op
from autoparallel.partitioner.reductions import DimReducer
from autoparallel.rules import Signature, register_spmd_rule, signature
from autoparallel.sharding import Shape, TensorDistAttr
from autoparallel.sharding.sizes import quotient

_GROUP_NORMS = ("GroupNorm", "SkipGroupNorm")

register_shapes("BiasAdd", "GroupNorm", domain=CONTRIB_DOMAIN)(infer_like_input)


@register_spmd_rule("BiasAdd", domain=CONTRIB_DOMAIN)
def build_bias_add_rule(op: Op) -> str:
    """Channels are not split, because the CUDA kernel supports only the channel counts of Stable Diffusion."""
    return "*b _, _, *b _ -> *b _"


@differentiates("BiasAdd", domain=CONTRIB_DOMAIN)
def differentiate_bias_add(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    return dy, dy, dy


@register_shapes("BiasSplitGelu", domain=CONTRIB_DOMAIN)
def infer_bias_split_gelu_shapes(op: Op) -> list[TensorInfo]:
    return [TensorInfo(op.input().dtype, (*op.shape()[:-1], quotient(op.shape()[-1], 2)))]


@register_spmd_rule("BiasSplitGelu", domain=CONTRIB_DOMAIN)
def build_bias_split_gelu_rule(op: Op) -> str:
    return "*b (_ c), (_ c) -> *b c"


@register_dist_op("BiasSplitGelu", domain=CONTRIB_DOMAIN)
def lower_bias_split_gelu(context: DistOpContext) -> Sequence[ir.Value]:
    """The CUDA kernel supports only a few channel counts, so a channel shard is computed with standard ops."""
    if not context.axes("c"):
        return context.copy()
    build, width, last_axis = context.build, context.span("c")[1], context.op.rank() - 1
    biased = build.emit("Add", context.input(), context.input(1))
    value, gate = (build.slice(biased, {last_axis: (start, start + width)}) for start in (0, width))
    return [build.emit("Mul", value, build.emit_node("Gelu", [gate], 1, CONTRIB_DOMAIN)[0])]


@decomposes("BiasSplitGelu", domain=CONTRIB_DOMAIN)
def decompose_bias_split_gelu(call: ForwardCall) -> list[SymbolicTensor]:
    value, gate = (call.input(0) + call.input(1)).split(-1, [call.input().dim(-1) // 2] * 2)
    return [value * apply_gelu(gate, use_tanh=False)]


@register_shapes("SkipGroupNorm", domain=CONTRIB_DOMAIN)
def infer_skip_group_norm_shapes(op: Op) -> list[TensorInfo]:
    return infer_like_input(op) * 2


def _has_channels_last(op: Op) -> bool:
    return bool(op.attributes.get("channels_last", 1))


@register_spmd_rule(*_GROUP_NORMS, domain=CONTRIB_DOMAIN, attributes="activation channels_last epsilon groups")
def build_group_norm_rule(op: Op) -> Signature:
    if op.has(3) and not _has_channels_last(op):
        raise Unknown("a skip input requires channels_last=1")
    x = "b h w (g _)" if _has_channels_last(op) else "b (g _) h w"
    skip = "b (g _)" if op.has(3) and op.rank(3) == 2 else x
    text = f"{x}, (g _), (g _), {skip}, (g _) -> {x}, {x}"
    return signature(op, text, sizes={"g": op.attributes.get("groups", 1)}, exchanges="h w", rounds=2)


@register_dist_op(*_GROUP_NORMS, domain=CONTRIB_DOMAIN)
def lower_group_norm(context: DistOpContext) -> Sequence[ir.Value]:
    if not context.exchanges:
        return context.copy(groups=context.span("g")[1])
    build, op, dtype = context.build, context.op, context.dtype()
    channels = context.shape(1)[0]
    reducer, per_channel = _build_group_reducer(context), (channels,) if _has_channels_last(op) else (channels, 1, 1)
    x, scale, bias, skip, input_bias = [*upcast_inputs(context, reducer), None, None][:5]
    assert x and scale and bias
    if skip:
        x = build.emit("Add", x, build.unsqueeze(skip, [1, 2] if op.rank(3) == 2 else []))
    total = build.emit("Add", x, input_bias) if input_bias else x
    epsilon = op.attributes.get("epsilon", 1e-5)
    y = emit_standardization(reducer, build.reshape(total, context.shape(), reducer.shape), epsilon)[0]
    y = build.reshape(y, reducer.shape, context.shape())
    y = build.emit("Mul", y, build.reshape(scale, (channels,), per_channel))
    y = build.emit("Add", y, build.reshape(bias, (channels,), per_channel))
    if op.attributes.get("activation"):
        y = build.emit("Mul", y, build.emit("Sigmoid", y))
    return [reducer.downcast(value, dtype) for value in (y, total)[: len(op.outputs)]]


def _build_group_reducer(context: DistOpContext) -> DimReducer:
    """Return a reducer that views the channels as (groups, channels per group) and reduces within each group."""
    op, reducer = context.op, DimReducer.from_context(context, ())
    per_group: Shape = (quotient(op.shape(1)[0], op.attributes.get("groups", 1)),)
    channels = (context.get_layout("g"), *TensorDistAttr.replicated(context.build.mesh, per_group).dims)
    batch, spatial = context.get_layout("b"), (context.get_layout("h"), context.get_layout("w"))
    if _has_channels_last(op):
        return replace(reducer, layouts=(batch, *spatial, *channels), dims=(1, 2, 4))
    return replace(reducer, layouts=(batch, *channels, *spatial), dims=(2, 3, 4))


@decomposes(*_GROUP_NORMS, domain=CONTRIB_DOMAIN)
def decompose_group_norm(call: ForwardCall) -> list[SymbolicTensor]:
    skip, channels_last = call.optional_input(3), _has_channels_last(call.op)
    if skip and not channels_last:
        raise Unknown("a skip input requires channels_last=1")
    skip = skip.unsqueeze(1, 2) if skip and skip.rank == 2 else skip
    total = call.builder.add_all([call.input(), skip, call.optional_input(4)])
    x = total.transpose(0, 3, 1, 2) if channels_last else total
    y = normalize_groups(x, call.input(1), call.input(2), call.attribute("groups"), call.attribute("epsilon", 1e-5))
    y = y.transpose(0, 2, 3, 1) if channels_last else y
    return [apply_silu(y) if call.attribute("activation") else y, total]
