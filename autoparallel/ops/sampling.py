"""Ops that resample images and signals."""

import itertools
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from autoparallel.autodiff import Dim, ForwardCall, Gradients, SymbolicTensor, decomposes, differentiates
from autoparallel.autodiff.registry import ARITHMETIC, freeze_operands
from autoparallel.ir import Op, TensorInfo, Unknown
from autoparallel.ir.inference import UNKNOWN_SIZE, register_shapes
from autoparallel.ir.op import normalize_axis
from autoparallel.ops.convolution import CONV_ATTRIBUTES
from autoparallel.partitioner import DistOpContext, register_dist_op
from autoparallel.partitioner.halo import ReceptiveField, write_with_halos
from autoparallel.rules import Signature, register_spmd_rule, signature
from autoparallel.rules.notation import format_dims
from autoparallel.rules.traits import declare_traits
from autoparallel.sharding import Shape, Size
from autoparallel.sharding.sizes import exact_quotient, maximum, minimum, product, quotient, with_size

_SHIFT_INVARIANT_MODES = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "asymmetric")
"""The coordinate transformation modes that do not depend on the size of a dim."""


_SUPPORTED_MODES = (*_SHIFT_INVARIANT_MODES, "align_corners")


class ResizedAxis(NamedTuple):
    """The output size of one Resize axis. `factor` is its scale if that is known to be an integer."""

    size: Size
    factor: int | None


def _has_sizes_input(op: Op) -> bool:
    return op.has(3) and op.shape(3) != (0,)


def _get_resized_axes(op: Op) -> dict[int, ResizedAxis]:
    """Return the resized axes, in the order of the op's scales or sizes."""
    axes = [normalize_axis(axis, op.rank()) for axis in op.attributes.get("axes") or range(op.rank())]
    input_sizes = [op.shape()[axis] for axis in axes]
    entries = op.input(3).contents if _has_sizes_input(op) else op.input(2).floats
    stretches = op.attributes.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    if entries is None or len(entries) != len(axes) or not stretches:
        return dict.fromkeys(axes, ResizedAxis(UNKNOWN_SIZE, None))
    return {axis: _resize_axis(size, entry) for axis, size, entry in zip(axes, input_sizes, entries)}


def _resize_axis(size: Size, entry: Size | float) -> ResizedAxis:
    if not isinstance(entry, float):
        ratio = exact_quotient(entry, size)
        return ResizedAxis(entry, ratio if isinstance(ratio, int) else None)
    scale, factor = Fraction(entry), int(entry) if entry.is_integer() else None
    if isinstance(size, int):
        return ResizedAxis(int(np.float32(entry) * np.float32(size)), factor)
    # The kernel multiplies in float32, which is exact only if the scale has few significant bits.
    if scale.denominator > 16:
        return ResizedAxis(UNKNOWN_SIZE, None)
    return ResizedAxis(quotient(size * scale.numerator, scale.denominator), factor)


@register_shapes("Resize")
def infer_resize_shapes(op: Op) -> list[Shape]:
    resized = _get_resized_axes(op)
    if op.attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize" and not _has_sizes_input(op):
        return [tuple(UNKNOWN_SIZE if axis in resized else size for axis, size in enumerate(op.shape()))]
    return [tuple(resized[axis].size if axis in resized else size for axis, size in enumerate(op.shape()))]


def _get_sizes_length(op: Op) -> dict[int, int]:
    if not op.has(3):
        return {}
    match op.input(3).shape, op.input().shape:
        case [(int(length),), _]:
            return {3: length}
        case [_, tuple(shape)] if not op.has(2) or op.input(2).shape == (0,):
            return {3: len(op.attributes.get("axes") or shape)}
    return {}


declare_traits("Resize", operand_lengths=_get_sizes_length)


def _get_resize_margin(op: Op) -> int:
    """Return how many neighbors on each side of its source element an output may read."""
    mode, rounding = op.attributes.get("mode", "nearest"), op.attributes.get("nearest_mode")
    if (mode, rounding, op.attributes.get("coordinate_transformation_mode")) == ("nearest", "floor", "asymmetric"):
        return 0
    return 2 if mode == "cubic" else 1


@register_spmd_rule(
    "Resize",
    attributes="antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside extrapolation_value"
    " keep_aspect_ratio_policy mode nearest_mode",
)
def build_resize_rule(op: Op) -> Signature:
    """An upsampled dim is split only if its scale is a power of two, so that local coordinates are exact."""
    transformation = op.attributes.get("coordinate_transformation_mode", "half_pixel")
    factors = {axis: resized.factor for axis, resized in _get_resized_axes(op).items()}
    is_shift_invariant = transformation in _SHIFT_INVARIANT_MODES
    if transformation not in _SUPPORTED_MODES or (_has_sizes_input(op) and op.introduces_symbols):
        return Signature.replicated(op, "its coordinate transformation is not supported, or its sizes are not known")
    has_halo = is_shift_invariant and not op.introduces_symbols and not op.attributes.get("antialias")
    upsampled = {axis: f"s{axis}" for axis, n in factors.items() if has_halo and n and n > 1 and n.bit_count() == 1}
    operand = format_dims(op.rank(), {axis: "_" for axis, n in factors.items() if n != 1} | upsampled)
    text = f"{operand}, *_, *_, {'-' if _has_sizes_input(op) else '*_'} -> {operand}"
    names = " ".join(upsampled.values())
    return signature(op, text, loose=names, exchanges=names, width=2 * _get_resize_margin(op))


@register_dist_op("Resize")
def lower_resize(context: DistOpContext) -> Sequence[ir.Value]:
    op, resized, margin = context.op, _get_resized_axes(context.op), _get_resize_margin(context.op)
    factors = {axis: entry.factor for axis, entry in resized.items() if entry.factor}

    def get_input_range(axis: int, first: Size, end: Size) -> ReceptiveField:
        factor = factors[axis]
        start = maximum(quotient(first, factor) - margin, 0)
        stop = minimum(quotient(end + (factor - 1), factor) + margin, op.shape()[axis])
        return ReceptiveField(start, stop, first - start * factor, stop * factor != end)

    def emit_local(x: ir.Value, fields: Mapping[int, ReceptiveField]) -> ir.Value:
        inputs = [x, *context.inputs[1:]]
        if _has_sizes_input(op):
            upsampled = {axis: (part.stop - part.start) * factors[axis] for axis, part in fields.items()}
            sizes = tuple(upsampled.get(axis, context.result_shape()[axis]) for axis in resized)
            inputs[3] = context.build.sizes.vector(sizes)
        return context.copy(inputs)[0]

    y = write_with_halos(context, get_input_range, emit_local) if context.exchanges else emit_local(context.input(), {})
    return [y]


freeze_operands("Resize", operands=dict.fromkeys((1, 2), ARITHMETIC))


@differentiates("Resize")
def differentiate_resize(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    """Resize is linear and separable, so resizing an identity matrix gives the linear map of each axis."""
    op, x, builder = call.op, call.input(), call.builder
    attributes = {name: value for name, value in op.attributes.items() if name != "axes"}
    keeps_aspect_ratio = attributes.get("keep_aspect_ratio_policy", "stretch") != "stretch"
    if keeps_aspect_ratio or "tf_crop_and_resize" in attributes.values():
        raise Unknown("tf_crop_and_resize and keep_aspect_ratio_policy are not supported")
    for index, (axis, resized) in enumerate(_get_resized_axes(op).items()):
        if resized.factor == 1:
            continue
        entries = builder.range(x.dim(axis))
        identity = entries.unsqueeze(1).equals(entries).cast(ir.DataType.FLOAT)
        if _has_sizes_input(op):
            target = [None, builder.vector([x.dim(axis), dy.dim(axis)])]
        else:
            scale = call.input(2).slice(0, index, index + 1)
            target = [builder.concat([builder.constant([1], scale.dtype), scale], 0)]
        matrix = identity.op("Resize", None, *target, **attributes).reshape(x.dim(axis), dy.dim(axis))
        dy = (dy.swapaxes(axis) @ matrix.swapaxes().cast(dy.dtype)).swapaxes(axis)
    return [dy]


@register_spmd_rule("GridSample", attributes="align_corners mode padding_mode")
def build_grid_sample_rule(op: Op) -> str:
    return "b c *_, b *s _ -> b c *s"


@decomposes("GridSample")
def decompose_grid_sample(call: ForwardCall) -> list[SymbolicTensor]:
    """Sum the weighted values at the corners of each point's cell."""
    x, grid = call.inputs
    if call.attribute("mode") in ("cubic", "bicubic") or call.attribute("padding_mode") == "reflection":
        raise Unknown("cubic interpolation and reflection padding are not supported")
    axes, (batch, channels) = range(2, x.rank), x.dims[:2]
    points = grid.reshape(batch, 1, grid.count_elements(range(1, grid.rank - 1)), len(axes))
    coordinates = [part.squeeze(3) for part in reversed(points.split(3, [1] * len(axes)))]
    planes, terms = x.reshape(batch, channels, x.count_elements(axes)), []
    for corner in itertools.product(*map(partial(_get_neighbors, call), coordinates, map(x.dim, axes))):
        (flat_index, weight), *others = corner
        for axis, (index, axis_weight) in zip(axes[1:], others):
            flat_index, weight = flat_index * x.dim(axis) + index, weight * axis_weight
        terms.append(planes.op("GatherElements", flat_index.expand(batch, channels, points.dim(2)), axis=2) * weight)
    return [call.builder.add_all(terms).reshape(batch, channels, *grid.dims[1:-1])]


def _get_neighbors(call: ForwardCall, coordinate: SymbolicTensor, length: Dim) -> list[tuple[SymbolicTensor, ...]]:
    """Return the indices that GridSample reads along one dim, each with its interpolation weight."""
    last = call.builder.scalar(length - 1, coordinate.dtype)
    unit = (coordinate + 1) / 2
    position = unit * last if call.attribute("align_corners") else unit * (last + 1) - 0.5
    position = position.op("Clip", 0, last) if call.attribute("padding_mode") == "border" else position
    below = position.op("Floor")
    neighbors = [(below, 1 - (position - below)), (below + 1, position - below)]
    if call.attribute("mode") == "nearest":
        neighbors = [(position.op("Round"), position.to_tensor(1))]
    entries = [(index.op("Clip", 0, last), index, weight) for index, weight in neighbors]
    return [(valid.cast(ir.DataType.INT64), weight.where(valid.equals(index))) for valid, index, weight in entries]


@register_shapes("AffineGrid")
def infer_affine_grid_shapes(op: Op) -> list[Shape]:
    batch, _, *spatial = op.contents(1)
    return [(batch, *spatial, len(spatial))]


@register_spmd_rule("AffineGrid", attributes="align_corners")
def build_affine_grid_rule(op: Op) -> str:
    op.contents(1)
    return "b _ _, - -> b *_"


@register_dist_op("AffineGrid")
def lower_affine_grid(context: DistOpContext) -> Sequence[ir.Value]:
    sizes = context.result_shape()[0], *context.op.contents(1)[1:]
    return context.copy([context.input(), context.build.sizes.vector(sizes)])


@register_spmd_rule(
    "RoiAlign", attributes="coordinate_transformation_mode mode output_height output_width sampling_ratio spatial_scale"
)
def build_roi_align_rule(op: Op) -> str:
    """The image batch is not split, because a region may refer to any image."""
    return "_ c _ _, r _, r -> r c _ _"


@register_spmd_rule("MaxRoiPool", attributes="pooled_shape spatial_scale")
def build_max_roi_pool_rule(op: Op) -> str:
    return "_ c _ _, r _ -> r c _ _"


@register_spmd_rule("DeformConv", attributes=f"{CONV_ATTRIBUTES} offset_group")
def build_deform_conv_rule(op: Op) -> Signature:
    """The spatial dims are not split, because offsets may point anywhere in the image."""
    text = "b *_, (g m) *_, b *_, (g m), b *_ -> b (g m) *_"
    return signature(op, text, sizes={"g": op.attributes.get("group", 1)}, whole="g")


@register_shapes("MaxUnpool")
def infer_max_unpool_shapes(op: Op) -> list[Shape]:
    if op.has(2):
        return [op.contents(2)]
    kernel = op.attributes["kernel_shape"]
    strides, pads = op.attributes.get("strides", [1] * len(kernel)), op.attributes.get("pads", ())
    spatial = zip(op.shape()[2:], kernel, strides, strict=True)
    sizes = ((n - 1) * step + taps - sum(pads[dim :: len(kernel)]) for dim, (n, taps, step) in enumerate(spatial))
    return [(*op.shape()[:2], *sizes)]


@register_spmd_rule("MaxUnpool", attributes="kernel_shape pads strides")
def build_max_unpool_rule(op: Op) -> Signature:
    return Signature.replicated(op, "its indices may point anywhere in its output")


@differentiates("MaxUnpool")
def differentiate_max_unpool(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    """Overlapping windows give duplicate indices. Only the last of them is written, and gets the gradient."""
    x, indices, builder = call.input(), call.input(1), call.builder
    count, output_count = x.count_elements(range(x.rank)), dy.count_elements(range(dy.rank))
    order, indices = builder.range(count), indices.reshape(count)
    last_writers = builder.full([output_count], 0, order.dtype).op("ScatterElements", indices, order)
    is_last = last_writers.gather(indices).equals(order)
    return [dy.reshape(output_count).gather(indices).where(is_last).reshape_as(x)]


@register_shapes("Col2Im")
def infer_col2im_shapes(op: Op) -> list[Shape]:
    batch, columns, _ = op.shape()
    return [(batch, quotient(columns, product(op.contents(2))), *op.contents(1))]


@register_spmd_rule("Col2Im", attributes="dilations pads strides")
def build_col2im_rule(op: Op) -> Signature:
    return signature(op, "b (c _) _, *_, *_ -> b c *_", linear=[[0]])


@differentiates("Col2Im")
def differentiate_col2im(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    """The gradient is the im2col of `dy`."""
    block, spatial = call.op.ints(2) or (), dy.rank - 2
    strides, dilations = (call.attribute(name) or [1] * spatial for name in ("strides", "dilations"))
    pads = call.attribute("pads") or [0] * 2 * spatial
    blocks = dy.pad({2 + dim: (pads[dim], pads[dim + spatial]) for dim in range(spatial)})
    for dim in reversed(range(spatial)):
        offsets = np.arange(block[dim])[:, None] * dilations[dim]
        starts = call.builder.range(blocks.dim(2 + dim) - int(offsets.max()), step=strides[dim])
        blocks = blocks.gather(call.builder.constant(offsets) + starts, 2 + dim)
    return [blocks.transpose(0, 1, *range(2, blocks.rank, 2), *range(3, blocks.rank, 2)).reshape_as(call.input())]


def _get_dft_axis(op: Op) -> int:
    (axis,) = op.ints(2, "axis") or (-2 if op.opset >= 20 else 1,)
    return normalize_axis(axis, op.rank())


@register_shapes("DFT")
def infer_dft_shapes(op: Op) -> list[Shape]:
    axis = _get_dft_axis(op)
    if op.attributes.get("onesided") and op.attributes.get("inverse"):
        (length,) = op.contents(1) if op.has(1) else (2 * (op.shape()[axis] - 1),)
        return [with_size((*op.shape()[:-1], 1), axis, length)]
    (length,) = op.contents(1) if op.has(1) else (op.shape()[axis],)
    bins = quotient(length, 2) + 1 if op.attributes.get("onesided") else length
    return [with_size((*op.shape()[:-1], 2), axis, bins)]


@register_spmd_rule("DFT", attributes="axis inverse onesided")
def build_dft_rule(op: Op) -> Signature:
    operand = format_dims(op.rank(), {_get_dft_axis(op): "_", op.rank() - 1: "_"})
    return signature(op, f"{operand}, *_, *_ -> {operand}", linear=[[0]])


@register_shapes("STFT")
def infer_stft_shapes(op: Op) -> list[TensorInfo]:
    """ONNX Runtime also accepts a real signal without the last dim, for which ONNX does not even infer the dtype."""
    batch, samples = op.shape()[:2]
    (step,), (length,) = op.contents(1), op.shape(2) if op.has(2) else op.contents(3)
    bins = quotient(length, 2) + 1 if op.attributes.get("onesided", 1) else length
    return [TensorInfo(op.input().dtype, (batch, quotient(maximum(samples - length, 0), step) + 1, bins, 2))]


@register_spmd_rule("STFT", attributes="onesided")
def build_stft_rule(op: Op) -> Signature:
    return signature(op, "b *_, *_, *_, *_ -> b *_", linear=[[0]])
