"""Convolutions and pooling.

Factors: `b` is the batch, `g` the groups, `c` and `m` the input and output channels of a group, and `s0`, `s1` and so
on the spatial dims. A tap is one element of the kernel.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import onnx_ir as ir

from autoparallel.autodiff import Dim, ForwardCall, Gradients, SymbolicTensor, decomposes, differentiates
from autoparallel.autodiff.registry import QUANTIZATION, freeze_operands
from autoparallel.ir import UNKNOWN_SIZE, Op, TensorInfo, Unknown
from autoparallel.ir.inference import Assumption, assumes, equal, register_shapes
from autoparallel.ir.op import CONTRIB_DOMAIN
from autoparallel.ops.normalization import standardize
from autoparallel.ops.unary import apply_activation
from autoparallel.ops.windows import (
    POOLS,
    Window,
    compute_pads,
    extract_patches,
    flatten_windows,
    get_first_spatial_dim,
    get_kernel_input_index,
    get_kernel_shape,
    get_windows,
    has_same_padding,
)
from autoparallel.partitioner import DistOpContext, register_dist_op
from autoparallel.partitioner.halo import ReceptiveField, write_with_halos
from autoparallel.rules import Signature, register_spmd_rule, signature
from autoparallel.rules.traits import CostClass, QuantizationRole, declare_traits
from autoparallel.sharding import Shape, Size
from autoparallel.sharding.sizes import is_at_most, maximum, minimum, product, quotient

WINDOW_ATTRIBUTES = "auto_pad dilations kernel_shape pads strides"
CONV_ATTRIBUTES = f"{WINDOW_ATTRIBUTES} group"

_T = ir.DataType


def _get_input_channels(node: ir.Node, kernel: list[int]) -> tuple[int, int]:
    return 1, kernel[1] * (node.attributes.get_int("group") or 1)


declare_traits("Conv", cost_class=CostClass.CONVOLUTION, contracted_size=_get_input_channels)

declare_traits("NhwcConv", domain=CONTRIB_DOMAIN, cost_class=CostClass.CONVOLUTION)

declare_traits("ConvInteger", quantization_role=QuantizationRole.INTEGER_PRODUCT)


def _infer_output_shape(op: Op, channels: Size) -> Shape:
    return (op.shape()[0], channels, *(window.output_size for window in get_windows(op)))


@register_shapes("Conv", "ConvInteger", "QLinearConv", "DeformConv")
def infer_convolution_shapes(op: Op) -> list[Shape]:
    return [_infer_output_shape(op, op.shape(get_kernel_input_index(op))[0])]


@register_shapes("FusedConv", domain=CONTRIB_DOMAIN)
def infer_fused_convolution_shapes(op: Op) -> list[TensorInfo]:
    return [TensorInfo(op.input().dtype, _infer_output_shape(op, op.shape(1)[0]))]


@register_shapes("NhwcConv", domain=CONTRIB_DOMAIN)
def infer_channels_last_convolution_shapes(op: Op) -> list[TensorInfo]:
    batch, channels, *spatial = _infer_output_shape(op, op.shape(1)[0])
    return [TensorInfo(op.input().dtype, (batch, *spatial, channels))]


@register_shapes("ConvTranspose")
def infer_transposed_convolution_shapes(op: Op) -> list[Shape]:
    return [_infer_output_shape(op, op.shape(1)[1] * op.attributes.get("group", 1))]


@register_shapes(*POOLS)
def infer_pool_shapes(op: Op) -> list[Shape]:
    return [_infer_output_shape(op, op.shape()[1])] * 2


@assumes("CausalConvWithState")
def get_causal_convolution_assumptions(op: Op) -> Iterator[Assumption]:
    """ONNX Runtime expands the op to a grouped Conv, which also accepts several kernels per channel."""
    return equal(op.shape()[1], op.shape(1)[0], "that {op} has one kernel for each channel")


def _is_pointwise(window: Window) -> bool:
    return (window.extent, window.stride, window.before, window.after, window.output_size) == (1, 1, 0, 0, window.size)


def _supports_halo(op: Op, window: Window) -> bool:
    """Return False if an output may read only padding, or if the output size is explicit or data-dependent."""
    if op.introduces_symbols or "output_shape" in op.attributes or (op.type == "FusedConv" and op.has(3)):
        return False
    pads = window.before, window.after
    return op.type == "ConvTranspose" or has_same_padding(op) or all(is_at_most(pad, window.extent - 1) for pad in pads)


def _build_window_signature(op: Op, text: str, exchanges: str = "", **options: Any) -> Signature:
    """Bind `text`, in which `{s}` is a placeholder for the spatial dims. `options` go to `signature`."""
    by_factor = {f"s{dim}": window for dim, window in enumerate(get_windows(op))}
    loose = [name for name, window in by_factor.items() if not _is_pointwise(window)]
    whole = [name for name in loose if not _supports_halo(op, by_factor[name])]
    options.setdefault("width", max((by_factor[name].extent - 1 for name in loose), default=0))
    factor_lists = {"loose": loose, "whole": whole, "exchanges": [*loose, exchanges]}
    options.update({keyword: " ".join(names) for keyword, names in factor_lists.items()})
    return signature(op, text.format(s=" ".join(by_factor)), **options)


def _build_conv_signature(op: Op, text: str, **options: Any) -> Signature:
    taps = math.prod(get_kernel_shape(op))
    if op.type == "ConvTranspose":
        taps = max(taps // math.prod(window.stride for window in get_windows(op)), 1)
    return _build_window_signature(op, text, sizes={"g": op.attributes.get("group", 1)}, flops=2 * taps, **options)


@register_spmd_rule("Conv", attributes=CONV_ATTRIBUTES)
def build_conv_rule(op: Op) -> Signature:
    text = "b (g c) {s}, (g m) c *_, (g m) -> b (g m) {s}"
    return _build_conv_signature(op, text, reduces="c", linear=[[0], [1]], addends=[2])


@register_spmd_rule("NhwcConv", domain=CONTRIB_DOMAIN, attributes=CONV_ATTRIBUTES)
def build_channels_last_conv_rule(op: Op) -> Signature:
    text = "b {s} (g c), (g m) *_ c, (g m) -> b {s} (g m)"
    return _build_conv_signature(op, text, reduces="c", linear=[[0], [1]], addends=[2])


@register_spmd_rule("ConvTranspose", attributes=f"{CONV_ATTRIBUTES} output_padding output_shape")
def build_conv_transpose_rule(op: Op) -> Signature:
    text = "b (g c) {s}, (g c) m *_, (g m) -> b (g m) {s}"
    return _build_conv_signature(op, text, reduces="c", linear=[[0], [1]], addends=[2])


@register_spmd_rule("FusedConv", domain=CONTRIB_DOMAIN, attributes=f"{CONV_ATTRIBUTES} activation activation_params")
def build_fused_conv_rule(op: Op) -> Signature:
    """`c` is not split, because the activation needs the complete sum."""
    return _build_conv_signature(op, "b (g c) {s}, (g m) c *_, (g m), b (g m) {s} -> b (g m) {s}")


@register_spmd_rule("ConvInteger", attributes=CONV_ATTRIBUTES)
def build_conv_integer_rule(op: Op) -> Signature:
    return _build_conv_signature(op, "b (g c) {s}, (g m) c *_, *_, (g m) -> b (g m) {s}", reduces="c")


@register_spmd_rule("QLinearConv", attributes=CONV_ATTRIBUTES)
def build_qlinear_conv_rule(op: Op) -> Signature:
    """With `c` split, the partial sums are all-reduced in int32 before requantization."""
    text = "b (g c) {s}, *_, *_, (g m) c *_, (g m), (g m), *_, *_, (g m) -> b (g m) {s}"
    if op.attributes.get("group", 1) > 1 and product(op.shape(5)) != 1:
        return _build_conv_signature(op, text)
    accumulator_width = quotient(4 * op.shape(3)[0], math.prod(window.stride for window in get_windows(op)))
    return _build_conv_signature(op, text, exchanges="c", width=accumulator_width)


@register_spmd_rule(*POOLS, attributes=f"{WINDOW_ATTRIBUTES} ceil_mode count_include_pad p storage_order")
def build_pool_rule(op: Op) -> Signature:
    if any(op.outputs[1:]):
        return signature(op, "b c *_ -> b c *_, b c *_", contiguous="b c")
    linear = [[0]] if op.type == "AveragePool" else []
    return _build_window_signature(op, "b c {s} -> b c {s}", linear=linear)


@register_spmd_rule("BatchNormalization", attributes="epsilon momentum training_mode")
def build_batch_normalization_rule(op: Op) -> str:
    """In training mode the statistics span all dims except the channels, so only those can be split."""
    is_training = op.attributes.get("training_mode") or len(op.outputs) > 1
    operand = "_ c *_" if is_training else "b c *s"
    return f"{operand}, c, c, c, c -> {operand}, c, c, c, c"


@register_dist_op("Conv", "ConvTranspose", "ConvInteger")
@register_dist_op("FusedConv", "NhwcConv", domain=CONTRIB_DOMAIN)
def lower_convolution(context: DistOpContext) -> Sequence[ir.Value]:
    return _lower_windowed(context, group=context.span("g")[1])


@register_dist_op(*POOLS)
def lower_pool(context: DistOpContext) -> Sequence[ir.Value]:
    if not any(context.op.outputs[1:]) or not context.dist_attr.axes:
        return _lower_windowed(context)
    values, indices = context.copy()
    return [values, context.build.emit("Add", indices, _emit_index_offsets(context))]


def _lower_windowed(context: DistOpContext, **attributes: Any) -> Sequence[ir.Value]:
    if not context.exchanges:
        return context.copy(**attributes)

    def emit_local(x: ir.Value, fields: Mapping[int, ReceptiveField]) -> ir.Value:
        return context.copy([x, *context.inputs[1:]], **attributes, **_get_local_pads(context, fields))[0]

    return [write_with_halos(context, partial(_get_input_range, context.op), emit_local)]


def _get_input_range(op: Op, axis: int, start: Size, end: Size) -> ReceptiveField:
    """Return the input range along `axis` that is needed to compute the outputs from `start` to `end`."""
    window = get_windows(op)[axis - get_first_spatial_dim(op)]
    if op.type == "ConvTranspose":
        return _get_transposed_input_range(window, start, end)
    size, stride = window.size, window.stride
    low, high = start * stride - window.before, (end - 1) * stride - window.before + window.extent
    # auto_pad pads a slice like the full input if their lengths differ by a multiple of the stride.
    stop = size - quotient(maximum(size - high, 0), stride) * stride if has_same_padding(op) else minimum(high, size)
    omits_before, omits_after = _find_unused_pads(op, window, start, end)
    surplus = not omits_after and end != window.output_size
    if omits_before:
        return ReceptiveField(low, stop, 0, surplus)
    skipped = quotient(maximum(low, 0), stride)
    return ReceptiveField(skipped * stride, stop, start - skipped, surplus)


def _get_transposed_input_range(window: Window, first: Size, end: Size) -> ReceptiveField:
    """Return the ConvTranspose inputs that contribute to outputs `first` to `end`.

    The range is extended so that `pads` crop none of those outputs.
    """
    size, stride = window.size, window.stride
    first_contributor = quotient(maximum(first + window.before - window.extent + stride, 0), stride)
    start = minimum(minimum(first_contributor, quotient(first, stride)), size - 1)
    stop = maximum(quotient(end - 1 + window.before, stride) + 1, size - quotient(window.output_size - end, stride))
    return ReceptiveField(start, minimum(stop, size), first - start * stride, end != window.output_size)


def _find_unused_pads(op: Op, window: Window, start: Size, end: Size) -> tuple[bool, bool]:
    """Return whether outputs `start` to `end` provably do not read the leading padding, and the trailing padding."""
    if op.type == "ConvTranspose" or has_same_padding(op):
        return False, False
    high = (end - 1) * window.stride - window.before + window.extent
    return is_at_most(window.before, start * window.stride), is_at_most(high, window.size)


def _get_local_pads(context: DistOpContext, axes: Mapping[int, ReceptiveField]) -> dict[str, list[Size]]:
    """Return the `pads` attribute without the pads that this rank does not read, which avoids surplus outputs."""
    op = context.op
    pads = list(op.attributes.get("pads", ()))
    for dim in (axis - get_first_spatial_dim(op) for axis in axes if pads):
        start, count = context.span(f"s{dim}")
        unused = _find_unused_pads(op, get_windows(op)[dim], start, start + count)
        for index, is_unused in zip((dim, dim + len(pads) // 2), unused):
            pads[index] = 0 if is_unused else pads[index]
    return {"pads": pads} if pads else {}


@register_dist_op("QLinearConv")
def lower_qlinear_conv(context: DistOpContext) -> Sequence[ir.Value]:
    if not context.axes("c"):
        return _lower_windowed(context, group=context.span("g")[1])
    build, shape, dtype = context.build, context.result_shape(), context.dtype(7)
    stencil = partial(_get_input_range, context.op)
    sums = write_with_halos(context, stencil, partial(_emit_integer_conv, context), _T.INT32)
    sums = build.all_reduce(sums, TensorInfo(_T.INT32, shape), context.axes("c"))

    def requantize() -> list[ir.Value]:
        total = build.emit("Add", sums, _reshape_per_channel(context, context.input(8))) if context.op.has(8) else sums
        scale = build.emit("Div", build.emit("Mul", context.input(1), context.input(4)), context.input(6))
        scaled = build.emit("Mul", build.cast(total, _T.FLOAT), _reshape_per_channel(context, scale))
        zero_point = build.reshape(context.input(7), context.shape(7), ())
        return [build.emit("QuantizeLinear", scaled, build.constant(1, _T.FLOAT), zero_point)]

    lengths = build.get_guard_lengths(context.dist_attr.attr(len(context.inputs)).dims)
    return build.unless_empty(lengths, requantize, [TensorInfo(dtype, shape)])


def _emit_integer_conv(context: DistOpContext, x: ir.Value, fields: Mapping[int, ReceptiveField]) -> ir.Value:
    build, x_zero, w, w_zero = context.build, context.input(2), context.input(3), context.input(5)
    attributes = {**context.src_op.attributes, "group": context.span("g")[1], **_get_local_pads(context, fields)}
    if product(context.op.shape(5)) == 1:
        return build.emit("ConvInteger", x, w, x_zero, w_zero, **attributes)
    # ConvInteger takes a single weight zero point, so per-channel zero points are subtracted afterwards.
    ones = build.fill(TensorInfo(context.op.input(3).dtype, (1, *context.shape(3)[1:])), 1)
    products, window_sums = (build.emit("ConvInteger", x, kernel, x_zero, **attributes) for kernel in (w, ones))
    correction = build.emit("Mul", window_sums, _reshape_per_channel(context, build.cast(w_zero, _T.INT32)))
    return build.emit("Sub", products, correction)


def _reshape_per_channel(context: DistOpContext, vector: ir.Value) -> ir.Value:
    return context.build.emit("Reshape", vector, context.build.constant([-1] + [1] * (context.op.rank() - 2)))


def _emit_index_offsets(context: DistOpContext) -> ir.Value:
    """Return the offset, per row and channel, that converts local MaxPool indices to indices into the global input."""
    build, (_, channels, *spatial) = context.build, context.op.shape()
    (first_row, rows), (first_channel, local_channels) = context.span("b"), context.span("c")
    skipped = build.emit("Mul", build.range(0, rows), build.sizes.scalar(channels - local_channels))
    planes = build.emit("Add", skipped, build.sizes.scalar(first_row * channels + first_channel))
    return build.unsqueeze(build.emit("Mul", planes, build.sizes.scalar(product(spatial))), range(1, len(spatial) + 2))


@differentiates("Conv", "ConvTranspose")
def differentiate_convolution(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    """Conv and ConvTranspose are adjoints of each other."""
    x, w = call.input(0), call.input(1)
    inner, outer = (dy, x) if call.op.type == "Conv" else (x, dy)
    dx = _emit_adjoint(call, dy, compute_pads(call.op, inner, outer))
    dw = _compute_kernel_gradient(call, inner, outer).reshape_as(w)
    return dx, dw, dy.sum([0, *range(2, dy.rank)], keepdims=False)


def _emit_adjoint(call: ForwardCall, dy: SymbolicTensor, pads: Mapping[int, tuple[Dim, Dim]]) -> SymbolicTensor:
    """Emit the adjoint op. Static pads become attributes, which saves a copy and keeps spatial dims splittable."""
    folded = {axis: [_clamp_static_pad(end) for end in ends] for axis, ends in pads.items()}
    remaining = {axis: [end - pad if pad else end for end, pad in zip(pads[axis], folded[axis])] for axis in pads}
    geometry = {name: call.attribute(name) for name in ("dilations", "group", "strides")}
    geometry["kernel_shape"] = get_kernel_shape(call.op)
    geometry["pads"] = [ends[side] for side in (0, 1) for ends in folded.values()]
    if call.op.type == "ConvTranspose":
        padded = dy.pad({axis: (before, after) for axis, (before, after) in remaining.items()})
        return padded.op("Conv", call.input(1), **geometry)
    upsampled = dy.op("ConvTranspose", call.input(1), **geometry)
    return upsampled.pad({axis: (-before, -after) for axis, (before, after) in remaining.items()})


def _clamp_static_pad(length: Dim) -> int:
    """Return `length` if it is static and positive, and 0 otherwise."""
    return max(length, 0) if isinstance(length, int) else 0


@decomposes("FusedConv", "NhwcConv", domain=CONTRIB_DOMAIN)
def decompose_fused_conv(call: ForwardCall) -> list[SymbolicTensor]:
    x, w = call.input(0), call.input(1)
    geometry = {name: call.attribute(name) for name in CONV_ATTRIBUTES.split()}
    if call.op.type == "NhwcConv":
        x, w = (operand.transpose(0, x.rank - 1, *range(1, x.rank - 1)) for operand in (x, w))
        return [x.op("Conv", w, call.optional_input(2), **geometry).transpose(0, *range(2, x.rank), 1)]
    y = call.builder.add_all([x.op("Conv", w, call.optional_input(2), **geometry), call.optional_input(3)])
    return [apply_activation(y, call.attribute("activation"), call.attribute("activation_params", ()))]


def _compute_kernel_gradient(call: ForwardCall, inner: SymbolicTensor, outer: SymbolicTensor) -> SymbolicTensor:
    """Return the weight gradient. `inner` has one entry per window over `outer`.

    The channels are moved last, so that patches are gathered in long contiguous runs and the product needs no
    transpose.
    """
    groups, (batch, channels), inner_channels = call.attribute("group", 1), outer.dims[:2], inner.dim(1)
    planes, indices = flatten_windows(call.op, inner, outer)
    count, taps = indices.dims
    patch_values = planes.swapaxes().gather(indices, 1)
    by_window = inner.reshape(batch, inner_channels, count).swapaxes()
    if groups == 1:
        by_tap = by_window.to_matrix().op("Gemm", patch_values.op("Flatten", axis=2), transA=1)
        return by_tap.reshape(inner_channels, taps, channels).swapaxes()
    if outer.shape[1] == inner.shape[1] == groups:  # depthwise: one product per channel would be too small to be fast
        return (patch_values * by_window.unsqueeze(2)).sum([0, 1], keepdims=False).swapaxes()
    patch_values = patch_values.reshape(batch, count, taps, groups, channels // groups)
    by_group = by_window.reshape(batch, count, groups, inner_channels // groups)
    return by_group.op("Einsum", patch_values, equation="bpgm,bptgc->gmct")


@differentiates("MaxPool")
def differentiate_max_pool(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    """Among tied maxima the first receives the full gradient, as in PyTorch."""
    x, builder = call.input(), call.builder
    geometry = {name: call.attribute(name) for name in (*WINDOW_ATTRIBUTES.split(), "ceil_mode")}
    _, indices = builder.emit_node("MaxPool", [x], 2, **geometry)
    planes, (input_size, output_size) = x.dims[:2], (tensor.count_elements(range(2, x.rank)) for tensor in (x, dy))
    within_plane = indices.reshape(*planes, output_size).op("Mod", builder.scalar(input_size))
    zeros = builder.full([*planes, input_size], 0, dy.dtype)
    dx = zeros.op("ScatterElements", within_plane, dy.reshape(*planes, output_size), axis=2, reduction="add")
    return [dx.reshape_as(x)]


@decomposes("AveragePool", "LpPool")
def decompose_pool(call: ForwardCall) -> list[SymbolicTensor]:
    op, x, y = call.op, call.input(), call.output()
    if any(window.output_size == UNKNOWN_SIZE for window in get_windows(op)):
        raise Unknown("ONNX Runtime and the ONNX standard pad its input differently")
    taps = range(2, 2 * x.rank - 2, 2)
    if op.type == "LpPool":
        power = call.attribute("p", 2)
        return [extract_patches(op, y, x).op("Abs").op("Pow", power).sum(taps, keepdims=False).op("Pow", 1 / power)]
    # Pooling a tensor of ones gives the divisor that the op uses, including its treatment of padding.
    ones = call.builder.full([1, 1, *x.dims[2:]], 1, _T.FLOAT)
    scale = ones.op("AveragePool", **op.attributes) / extract_patches(op, y, ones).sum(taps, keepdims=False)
    return [extract_patches(op, y, x).sum(taps, keepdims=False) * scale.cast(x.dtype)]


freeze_operands("BatchNormalization", operands=dict.fromkeys((3, 4), "running statistics"))
freeze_operands("QLinearConv", operands=dict.fromkeys((1, 4, 6), QUANTIZATION))


@decomposes("BatchNormalization")
def decompose_batch_normalization(call: ForwardCall) -> list[SymbolicTensor]:
    x, *parameters = call.inputs
    scale, bias, mean, variance = (parameter.unsqueeze(*range(1, x.rank - 1)) for parameter in parameters)
    epsilon = call.attribute("epsilon", 1e-5)
    if call.attribute("training_mode"):
        return [standardize(x, [0, *range(2, x.rank)], epsilon)[0] * scale + bias]
    return [(x - mean) * (scale / (variance + epsilon).op("Sqrt")) + bias]
