"""Softmax and normalization ops. Along a split dim, ranks exchange only the statistics."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

import onnx_ir as ir

from autoparallel.autodiff import ForwardCall, Gradients, SymbolicTensor, decomposes, differentiates
from autoparallel.ir import Op, TensorInfo, Unknown
from autoparallel.ir.inference import infer_like_input, register_shapes
from autoparallel.ir.op import CONTRIB_DOMAIN, normalize_axis
from autoparallel.ops.reductions import format_factors
from autoparallel.partitioner import DistOpContext, register_dist_op
from autoparallel.partitioner.context import require_split
from autoparallel.partitioner.reductions import REDUCTIONS, DimReducer
from autoparallel.rules import FactorKind, Signature, register_spmd_rule, signature
from autoparallel.rules.notation import format_dims, repeat_notation
from autoparallel.rules.traits import Primitive, declare_traits
from autoparallel.sharding import Shape

LAYER_NORMS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")

SKIP_NORMS = ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")

CENTERED_NORMS = ("LayerNormalization", "SkipLayerNormalization")

declare_traits("Softmax", primitive=Primitive.SOFTMAX)

register_shapes("GroupNormalization", "MeanVarianceNormalization")(infer_like_input)


def get_normalized_axes(op: Op) -> tuple[int, ...]:
    if op.type == "MeanVarianceNormalization":
        if not (axes := op.attributes.get("axes", (0, 2, 3))):
            raise Unknown("its axes attribute is empty")
        return tuple(sorted({normalize_axis(axis, op.rank()) for axis in axes}))
    if op.type in LAYER_NORMS + SKIP_NORMS:
        return tuple(range(op.axis(-1), op.rank()))
    # Before opset 13, Softmax, LogSoftmax and Hardmax flatten all dims from `axis` on.
    flattens = op.type != "LpNormalization" and op.opset < 13
    return tuple(range(op.axis(1), op.rank())) if flattens else (op.axis(-1),)


def upcast_inputs(context: DistOpContext, reducer: DimReducer) -> list[ir.Value | None]:
    return [value and reducer.upcast(value, context.dtype(index)) for index, value in enumerate(context.inputs)]


def _subtract_max(reducer: DimReducer, x: ir.Value) -> ir.Value:
    return reducer.builder.emit("Sub", x, reducer.reduce(REDUCTIONS["Max"], x))


def emit_log_softmax(reducer: DimReducer, x: ir.Value) -> ir.Value:
    x = _subtract_max(reducer, x)
    return reducer.builder.emit("Sub", x, reducer.reduce(REDUCTIONS["LogSumExp"], x))


def emit_standardization(reducer: DimReducer, x: ir.Value, epsilon: float, centered: bool = True) -> Sequence[ir.Value]:
    """Return `x` standardized across ranks, its mean, and its inverse standard deviation."""
    x, mean, inverse_std = _emit_statistics(reducer, x, epsilon, centered)
    return reducer.builder.emit("Mul", x, inverse_std), mean, inverse_std


def _emit_statistics(reducer: DimReducer, x: ir.Value, epsilon: float, centered: bool = True) -> Sequence[ir.Value]:
    """Return `x` minus its mean, the mean, and the inverse standard deviation.

    This takes two collectives, because the one-pass formula E[x²] - E[x]² suffers from catastrophic cancellation.
    """
    emit = reducer.builder.emit
    if centered:
        mean = reducer.reduce(REDUCTIONS["Mean"], x)
        x = emit("Sub", x, mean)
    else:
        mean = reducer.builder.fill_with_identity(reducer.reduced_info)
    variance = reducer.reduce(REDUCTIONS["MeanSquare"], x)
    inverse_std = emit("Reciprocal", emit("Sqrt", emit("Add", variance, reducer.make_constant(epsilon))))
    return x, mean, inverse_std


def _emit_affine(reducer: DimReducer, x: ir.Value, scale: ir.Value | None, bias: ir.Value | None = None) -> ir.Value:
    x = reducer.builder.emit("Mul", x, scale)
    return reducer.builder.emit("Add", x, bias) if bias else x


@register_spmd_rule("Softmax", "LogSoftmax", attributes="axis")
@register_spmd_rule("LpNormalization", attributes="axis p")
@register_spmd_rule("MeanVarianceNormalization", attributes="axes")
def build_normalization_rule(op: Op) -> Signature:
    operand, rounds = format_dims(op.rank()), 1 if op.type == "LpNormalization" else 2
    return signature(op, f"{operand} -> {operand}", exchanges=format_factors(get_normalized_axes(op)), rounds=rounds)


@register_dist_op("Softmax", "LogSoftmax", "LpNormalization", "MeanVarianceNormalization")
@require_split(FactorKind.EXCHANGED)
def lower_normalization(context: DistOpContext) -> Sequence[ir.Value]:
    op, emit = context.op, context.build.emit
    reducer = DimReducer.from_context(context, get_normalized_axes(op))
    x = reducer.upcast(context.input(), context.dtype())
    match op.type:
        case "Softmax":
            x = emit("Exp", _subtract_max(reducer, x))
            x = emit("Div", x, reducer.reduce(REDUCTIONS["Sum"], x))
        case "LogSoftmax":
            x = emit_log_softmax(reducer, x)
        case "LpNormalization":
            norm, zero = reducer.reduce(REDUCTIONS[f"L{op.attributes.get('p', 2)}"], x), reducer.make_constant(0)
            x = emit("Where", emit("Equal", norm, zero), zero, emit("Div", x, norm))
        case _:
            x = emit_standardization(reducer, x, epsilon=0)[0]
    return [reducer.downcast(x, context.dtype())]


@differentiates("Softmax")
def differentiate_softmax(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    y = _get_output_without_nan(call)
    return [y * (dy - (dy * y).sum(get_normalized_axes(call.op)))]


def _get_output_without_nan(call: ForwardCall) -> SymbolicTensor:
    """Return the Softmax output. A fully masked row is NaN, which PyTorch's attention exports replace with zeros."""
    y = call.output()
    for nan_check in (consumer for consumer in call.node.outputs[0].consumers() if consumer.op_type == "IsNaN"):
        for guard in nan_check.outputs[0].consumers():
            selects_output = guard.op_type == "Where" and guard.inputs[2] is y.value
            if selects_output and call.builder.get_op(guard).input(1).floats == (0,):
                return call.builder.wrap_value(guard.outputs[0])
        return y.masked_fill(y.op("IsNaN"))
    return y


@differentiates("LogSoftmax")
def differentiate_log_softmax(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    return [dy - call.output().op("Exp") * dy.sum(get_normalized_axes(call.op))]


@decomposes("LpNormalization")
def decompose_lp_norm(call: ForwardCall) -> list[SymbolicTensor]:
    norm = call.input().reduce(f"L{call.attribute('p', 2)}", get_normalized_axes(call.op))
    return [call.input() / norm.masked_fill(norm.equals(0), 1)]


def standardize(
    x: SymbolicTensor, axes: Sequence[int], epsilon: float, centered: bool = True
) -> tuple[SymbolicTensor, SymbolicTensor]:
    """Return `x` standardized over `axes`, and its inverse standard deviation."""
    x = x - x.mean(axes) if centered else x
    inverse_std = ((x * x).mean(axes) + epsilon).op("Sqrt").op("Reciprocal")
    return x * inverse_std, inverse_std


@decomposes("MeanVarianceNormalization")
def decompose_mean_variance_norm(call: ForwardCall) -> list[SymbolicTensor]:
    return [standardize(call.input(), get_normalized_axes(call.op), 0)[0]]


def _infer_statistic(op: Op) -> TensorInfo:
    dtype = ir.DataType(op.attributes.get("stash_type", ir.DataType.FLOAT))
    axis = op.axis(-1)
    return TensorInfo(dtype, (*op.shape()[:axis], *[1] * (op.rank() - axis)))


@register_shapes("LayerNormalization")
def infer_layer_norm_shapes(op: Op) -> list[TensorInfo]:
    """ONNX defines the op from opset 17 on, but ONNX Runtime's optimizer also inserts it into older models."""
    return [*infer_like_input(op), _infer_statistic(op), _infer_statistic(op)]


@register_shapes("SimplifiedLayerNormalization")
def infer_simplified_layer_norm_shapes(op: Op) -> list[TensorInfo]:
    return [TensorInfo(op.input(1).dtype, op.shape()), _infer_statistic(op)]


@register_shapes("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=CONTRIB_DOMAIN)
def infer_skip_layer_norm_shapes(op: Op) -> list[TensorInfo]:
    return [*infer_like_input(op), _infer_statistic(op), _infer_statistic(op), *infer_like_input(op)]


@register_spmd_rule(*LAYER_NORMS, attributes="axis epsilon stash_type")
@register_spmd_rule(*SKIP_NORMS, domain=CONTRIB_DOMAIN, attributes="epsilon")
def build_layer_norm_rule(op: Op) -> Signature:
    axes = get_normalized_axes(op)
    operand, statistic = format_dims(op.rank()), format_dims(op.rank(), dict.fromkeys(axes, "_"))
    text = f"{repeat_notation(op.inputs, operand)} -> {operand}, {statistic}, {statistic}, {operand}"
    return signature(op, text, exchanges=format_factors(axes), rounds=1 + (op.type in CENTERED_NORMS))


@register_dist_op(*LAYER_NORMS)
@register_dist_op(*SKIP_NORMS, domain=CONTRIB_DOMAIN)
@require_split(FactorKind.EXCHANGED)
def lower_layer_norm(context: DistOpContext) -> Sequence[ir.Value]:
    op, reducer = context.op, DimReducer.from_context(context, get_normalized_axes(context.op))
    centered = op.type in CENTERED_NORMS
    inputs, has_skip = upcast_inputs(context, reducer), op.type in SKIP_NORMS
    # Input order: x, skip (skip norms only), scale, output bias (centered norms only), input bias.
    first, last = 1 + has_skip, 2 + has_skip + centered
    x = reduce(partial(context.build.emit, "Add"), filter(None, inputs[:first] + inputs[last:]))
    epsilon = op.attributes.get("epsilon", 1e-12 if has_skip else 1e-5)
    y, mean, inverse_std = emit_standardization(reducer, x, epsilon, centered)
    results = [_emit_affine(reducer, y, *inputs[first:last]), *[mean] * (centered or has_skip), inverse_std, x]
    return [
        reducer.downcast(value, info.dtype) if info and info.dtype else ir.Value(name="")
        for value, info in zip(results, op.outputs)
    ]


@differentiates(*LAYER_NORMS)
def differentiate_layer_norm(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    return _compute_layer_norm_gradients(call, call.input(), call.input(1), dy, call.attribute("epsilon", 1e-5))


def _compute_layer_norm_gradients(
    call: ForwardCall, x: SymbolicTensor, scale: SymbolicTensor, dy: SymbolicTensor, epsilon: float
) -> tuple[SymbolicTensor, SymbolicTensor, SymbolicTensor]:
    """Return the gradients of the input, the scale and the bias."""
    axes, centered = get_normalized_axes(call.op), call.op.type in CENTERED_NORMS
    normalized, inverse_std = standardize(x, axes, epsilon, centered)
    d_normalized = dy * scale
    residual = d_normalized - normalized * (d_normalized * normalized).mean(axes)
    return (residual - d_normalized.mean(axes) if centered else residual) * inverse_std, dy * normalized, dy


@differentiates(*SKIP_NORMS, domain=CONTRIB_DOMAIN, all_results=True)
def differentiate_skip_norm(call: ForwardCall, dy: SymbolicTensor | None, *others: SymbolicTensor | None) -> Gradients:
    """`others` are the cotangents of the two statistics, and of the sum before normalization."""
    if any(others[:2]):
        raise Unknown("the loss depends on output 1 or 2, which are not differentiable")
    centered = call.op.type in CENTERED_NORMS
    x = call.builder.add_all(map(call.optional_input, (0, 1, 4 if centered else 3)))
    epsilon = call.attribute("epsilon", 1e-12)
    dx, d_scale, d_bias = _compute_layer_norm_gradients(call, x, call.input(2), dy or x.full_like(0), epsilon)
    d_sum = call.builder.add_all([dx, *others[2:]])
    return [d_sum, d_sum, d_scale, *([d_bias] if centered else []), d_sum]


@register_spmd_rule("InstanceNormalization", attributes="epsilon")
def build_instance_norm_rule(op: Op) -> Signature:
    return signature(op, "n c *s, c, c -> n c *s", exchanges="*s", rounds=2)


@register_dist_op("InstanceNormalization")
@require_split(FactorKind.EXCHANGED)
def lower_instance_norm(context: DistOpContext) -> Sequence[ir.Value]:
    reducer = DimReducer.from_context(context, range(2, context.op.rank()))
    return [_emit_channel_norm(context, reducer, reducer.shape[1:2])]


@register_spmd_rule("GroupNormalization", attributes="epsilon num_groups stash_type")
def build_group_norm_rule(op: Op) -> Signature:
    weight = "(g c)" if op.opset >= 21 else "g"
    text = f"n (g c) *s, {weight}, {weight} -> n (g c) *s"
    return signature(op, text, sizes={"g": op.attributes.get("num_groups", 1)}, exchanges="c *s", rounds=2)


@register_dist_op("GroupNormalization")
def lower_group_norm(context: DistOpContext) -> Sequence[ir.Value]:
    groups, channels = context.span("g")[1], context.span("c")[1]
    if not context.exchanges:
        return context.copy(num_groups=groups)
    reducer = DimReducer.from_context(context, range(2, context.op.rank() + 1))
    batch, _, *spatial = reducer.layouts
    reducer = replace(reducer, layouts=(batch, context.get_layout("g"), context.get_layout("c"), *spatial))
    return [_emit_channel_norm(context, reducer, (groups, channels if context.op.opset >= 21 else 1))]


@decomposes("InstanceNormalization", "GroupNormalization")
def decompose_group_norm(call: ForwardCall) -> list[SymbolicTensor]:
    x, scale, bias = call.inputs
    return [normalize_groups(x, scale, bias, call.attribute("num_groups"), call.attribute("epsilon", 1e-5))]


def normalize_groups(
    x: SymbolicTensor, scale: SymbolicTensor, bias: SymbolicTensor, groups: int | None, epsilon: float
) -> SymbolicTensor:
    """Apply group normalization, per channel if `groups` is None. `scale` and `bias` are per group or per channel."""
    batch, channels, *spatial = x.dims
    count = groups or channels
    grouped = x.reshape(batch, count, channels // groups if groups else 1, *spatial)
    normalized, _ = standardize(grouped, range(2, grouped.rank), epsilon)
    scale, bias = (parameter.reshape(count, -1, *[1] * len(spatial)) for parameter in (scale, bias))
    return (normalized * scale + bias).reshape_as(x)


def _emit_channel_norm(context: DistOpContext, reducer: DimReducer, channels: Shape) -> ir.Value:
    """Normalize input 0. `reducer` may view the channels as several dims; `channels` is the shape of scale and bias."""
    build = context.build
    x, *weights = filter(None, upcast_inputs(context, reducer))
    x = build.reshape(x, context.shape(), reducer.shape)
    x, _, inverse_std = _emit_statistics(reducer, x, context.op.attributes.get("epsilon", 1e-5))
    aligned = (*channels, *[1] * (context.op.rank() - 2))
    scale, bias = (build.reshape(weight, context.shape(1), aligned) for weight in weights)
    x = _emit_affine(reducer, x, build.emit("Mul", inverse_std, scale), bias)
    return reducer.downcast(build.reshape(x, reducer.shape, context.shape()), context.dtype())


@register_spmd_rule("LRN", attributes="alpha beta bias size")
def build_lrn_rule(op: Op) -> str:
    return "n _ *s -> n _ *s"


@decomposes("LRN")
def decompose_lrn(call: ForwardCall) -> list[SymbolicTensor]:
    x, size = call.input(), call.attribute("size")
    squares = (x * x).pad({1: ((size - 1) // 2, size // 2)})
    sums = call.builder.add_all(squares.slice(1, start, x.dim(1) + start) for start in range(size))
    base = sums * (call.attribute("alpha", 1e-4) / size) + call.attribute("bias", 1.0)
    return [x * base.op("Pow", -call.attribute("beta", 0.75))]
