"""Ops that slice, split, concatenate or pad a dim.

That dim can still be split. If the op cuts it only at multiples of a block size, each block is split, which needs no
communication. Otherwise it is split contiguously, and ranks exchange the elements whose owner changes.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from autoparallel.autodiff import Dim, ForwardCall, Gradients, SymbolicTensor, differentiates
from autoparallel.autodiff.registry import ARITHMETIC, freeze_operands
from autoparallel.ir import UNKNOWN_SIZE, Op, TensorInfo, Unknown
from autoparallel.ir.inference import get_contents_array, make_unknown_shape, register_contents, register_shapes
from autoparallel.ir.inference.assumptions import Assumption, assumes, equal
from autoparallel.ir.op import MAX_TRACKED_FLOATS, normalize_axis
from autoparallel.partitioner import DistOpContext, register_dist_op
from autoparallel.partitioner.context import require_split
from autoparallel.partitioner.halo import ReceptiveField, Stencil, exchange_halo, write_with_halos
from autoparallel.rules import FactorKind, Signature, register_spmd_rule, signature
from autoparallel.rules.notation import format_dims, repeat_notation
from autoparallel.rules.traits import ALL_OPERANDS, Primitive, declare_traits
from autoparallel.sharding import Array, Shape, Size
from autoparallel.sharding.sizes import get_suffix_length, is_at_most, maximum, minimum, quotient, sum_sizes, with_size

_OPEN_BOUND = 2**31 - 1
"""Exporters write a Slice bound of at least this magnitude to mean the end of the dim."""

_SMALL_BLOCK_COUNT = 4
"""A dim with at most this many blocks is split within them, even if they are small. Not tuned."""

declare_traits("Slice", "Pad", moved_operands=[0])

declare_traits("Split", primitive=Primitive.SPLIT, moved_operands=[0])

declare_traits("Concat", primitive=Primitive.CONCATENATE, moved_operands=ALL_OPERANDS)


def _find_block_size(size: Size, *lengths: Size | None) -> int | None:
    """Return the block size if `lengths` divide a dim into a few large blocks, such as the thirds of a fused QKV."""
    static = [length for length in (size, *lengths) if isinstance(length, int)]
    block = math.gcd(*static) if len(static) > len(lengths) else 1
    return block if block > 1 and static[0] <= block * max(block, len(lengths), _SMALL_BLOCK_COUNT) else None


def _build_split_concat_signature(
    op: Op, text: str, size: Size, lengths: list[Size], linear: range, lengths_match: bool = True
) -> Signature:
    """Bind `text`, in which `{0}` is a placeholder for the notation of each part and of the concatenated tensor.

    Unless `lengths_match`, the dim is not split, so that the kernel rejects the same inputs as in the unsplit model.
    """
    block = _find_block_size(size, *lengths)
    text = text.format(format_dims(op.rank(), {op.axis(): "(_ f)" if block else "s"}))
    if block:
        return signature(op, text, sizes={"f": block}, linear=[linear], moves=True)
    factor = "s" if lengths_match and not op.introduces_symbols else ""
    return signature(op, text, loose=factor, exchanges=factor, width=quotient(size, 2), linear=[linear], moves=True)


def make_shift_stencil(offset: Size, size: Size) -> Stencil:
    """Return the stencil in which output i reads input i + `offset`, clamped to an input of `size`."""

    def clamp(index: Size) -> Size:
        return minimum(maximum(index + offset, 0), size)

    return lambda axis, start, stop: ReceptiveField(clamp(start), clamp(stop), 0)


@register_shapes("Split")
def infer_split_shapes(op: Op) -> list[Shape]:
    shape, axis, count = op.shape(), op.axis(), len(op.outputs)
    sizes = op.attributes.get("split") or (op.contents(1) if op.has(1) else None)
    if sizes is None:
        part_size = quotient(shape[axis], count)
        if "num_outputs" in op.attributes and part_size * count != shape[axis]:
            part_size = quotient(shape[axis] + (count - 1), count)
        sizes = (*[part_size] * (count - 1), shape[axis] - part_size * (count - 1))
    return [with_size(shape, axis, size) for size in sizes]


@register_spmd_rule("Split", attributes="axis split num_outputs")
def build_split_rule(op: Op) -> Signature:
    lengths = [op.result_shape(index)[op.axis()] for index in range(len(op.outputs))]
    sizes = "-" if all(isinstance(length, int) for length in lengths) else "*_"
    size, may_differ = op.shape()[op.axis()], op.has(1) or op.attributes.keys() & {"split", "num_outputs"}
    lengths_match = sum(lengths) == size if may_differ else len(set(lengths)) == 1
    text = f"{{0}}, {sizes} -> {repeat_notation(op.outputs, '{0}')}"
    return _build_split_concat_signature(op, text, size, lengths, range(1), lengths_match)


@register_dist_op("Split")
def lower_split(context: DistOpContext) -> Sequence[ir.Value]:
    op, axis, results = context.op, context.op.axis(), range(len(context.op.outputs))
    if context.exchanges:
        starts = accumulate((op.result_shape(index)[axis] for index in results), initial=0)
        stencils = (make_shift_stencil(start, op.shape()[axis]) for start in starts)
        exchange = partial(exchange_halo, context, context.input(), context.shape(), axis)
        return [exchange(stencil, output_index=index)[0] for index, stencil in zip(results, stencils)]
    lengths = [context.result_shape(index)[axis] for index in results]
    static = [length for length in lengths if isinstance(length, int)]
    return context.build.split(context.input(), axis, static) if static == lengths else context.copy()


@differentiates("Split", all_results=True)
def differentiate_split(call: ForwardCall, *cotangents: SymbolicTensor | None) -> Gradients:
    parts = [dy or call.output(index).full_like(0) for index, dy in enumerate(cotangents)]
    return [call.builder.concat(parts, call.op.axis())]


@register_shapes("Concat")
def infer_concat_outputs(op: Op) -> list[Shape | TensorInfo]:
    """Also propagate small float constants, because the scales of a Resize may be concatenated."""
    (shape,) = infer_concat_shapes(op)
    floats = tuple(number for info in op.inputs if info for number in info.floats or ())
    are_all_known = shape == (len(floats),) and 0 < len(floats) <= MAX_TRACKED_FLOATS
    return [TensorInfo(op.input().dtype, shape, floats=floats) if are_all_known else shape]


def infer_concat_shapes(op: Op) -> list[Shape]:
    shapes = list(map(op.shape, range(len(op.inputs))))
    nonempty = [shape for shape in shapes if 0 not in shape] or shapes[:1]  # ONNX Runtime skips an empty operand
    common = tuple(min(column, key=lambda size: not isinstance(size, int)) for column in zip(*nonempty, strict=True))
    return [with_size(common, op.axis(), sum_sizes(shape[op.axis()] for shape in shapes))]


@assumes("Concat")
def get_concat_assumptions(op: Op) -> Iterator[Assumption]:
    text = "that the operands of {op} agree in their other dims, even an empty one"
    for shape in map(op.shape, range(len(op.inputs))):
        for axis, (size, expected) in enumerate(zip(shape, op.result_shape())):
            if axis != op.axis():
                yield from equal(size, expected, text)


@register_contents("Concat")
def compute_concat_contents(op: Op) -> Array:
    return np.concatenate([get_contents_array(op, i) for i in range(len(op.inputs))], op.axis())


@register_spmd_rule("Concat", attributes="axis")
def build_concat_rule(op: Op) -> Signature:
    indices = range(len(op.inputs))
    lengths = [op.shape(index)[op.axis()] for index in indices]
    text = f"{repeat_notation(op.inputs, '{0}')} -> {{0}}"
    return _build_split_concat_signature(op, text, op.result_shape()[op.axis()], lengths, indices)


@register_dist_op("Concat")
@require_split(FactorKind.EXCHANGED)
def lower_concat(context: DistOpContext) -> Sequence[ir.Value]:
    axis, parts = context.op.axis(), []
    start: Size = 0
    for index in range(len(context.inputs)):
        size = context.op.shape(index)[axis]
        x, shape = context.input(index), context.shape(index)
        parts.append(exchange_halo(context, x, shape, axis, make_shift_stencil(-start, size), index)[0])
        start += size
    return context.copy(parts)


@differentiates("Concat")
def differentiate_concat(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    axis = call.op.axis()
    return dy.split(axis, [operand.dim(axis) for operand in call.inputs])


def count_range(start: Size, stop: Size, step: int) -> Size:
    """Return the length of `range(start, stop, step)`."""
    distance = stop - start if step > 0 else start - stop
    return quotient(maximum(distance, 0) + (abs(step) - 1), abs(step))


class SlicedAxis(NamedTuple):
    """The range that Slice selects on one axis. `start` is None if it is not known at compile time."""

    start: Size | None
    length: Size
    step: int


def _get_sliced_axes(op: Op) -> dict[int, SlicedAxis]:
    count = len(make_unknown_shape(op, 1))
    axes = [normalize_axis(axis, op.rank()) for axis in op.ints(3) or range(count)]
    try:
        bounds = list(zip(op.contents(1), op.contents(2), op.ints(4) or [1] * count, strict=True))
    except Unknown:
        return dict.fromkeys(axes, SlicedAxis(None, UNKNOWN_SIZE, 1))
    return {axis: _slice_axis(op.shape()[axis], *bound) for axis, bound in zip(axes, bounds)}


def _slice_axis(size: Size, start: Size, stop: Size, step: int) -> SlicedAxis:
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamp(index: Size, low: Size) -> Size | None:
        if isinstance(index, int) and abs(index) >= _OPEN_BOUND and not isinstance(size, int):
            return high if index > 0 else low
        if index == size or is_at_most(0, index):
            return minimum(index, high)
        return maximum(index + size, low) if is_at_most(index, -1) else None

    first, end = clamp(start, 0), clamp(stop, low)
    if step == 1 and end == size and first != 0 and is_at_most(start, 0):
        return SlicedAxis(size - get_suffix_length(size, -start), get_suffix_length(size, -start), 1)
    # Unlike the standard, ONNX Runtime runs a backward slice with a maximal stop through index 0.
    if first is None or end is None or (step < 0 and (not isinstance(size, int) or is_at_most(_OPEN_BOUND, stop))):
        return SlicedAxis(None, UNKNOWN_SIZE, step)
    return SlicedAxis(first, count_range(first, end, step) if size != 0 else 0, step)


@register_shapes("Slice")
def infer_slice_shapes(op: Op) -> list[Shape]:
    sliced = _get_sliced_axes(op)
    return [tuple(sliced[axis].length if axis in sliced else size for axis, size in enumerate(op.shape()))]


@register_contents("Slice")
def compute_slice_contents(op: Op) -> Array:
    result = get_contents_array(op)
    for axis, (start, length, step) in _get_sliced_axes(op).items():
        if not isinstance(start, int) or not isinstance(length, int):
            raise Unknown("the bounds are not constant")
        result = np.take(result, start + step * np.arange(length), axis)
    return result


@register_spmd_rule("Slice")
def build_slice_rule(op: Op) -> Signature:
    sliced = _get_sliced_axes(op)
    has_known_bounds = all(
        start is not None and (step > 0 or isinstance(start + length, int)) for start, length, step in sliced.values()
    )
    overrides, sizes, widths = dict.fromkeys(sliced, "_"), {}, {}
    for axis, (start, length, step) in sliced.items() if has_known_bounds else ():
        size = op.shape()[axis]
        if length == size and step == 1:
            del overrides[axis]
        elif step == 1 and (block := _find_block_size(size, start, length)):
            overrides[axis], sizes[f"f{axis}"] = f"(_ f{axis})", block
        else:
            overrides[axis] = f"s{axis}"
            widths[f"s{axis}"] = length if step < 0 else minimum(length, maximum(size - length * step, 1))
    operand, loose = format_dims(op.rank(), overrides), " ".join(widths)
    text = f"{operand}, {repeat_notation(range(4), '-' if has_known_bounds else '*_')} -> {operand}"
    width = sum(widths.values())
    return signature(op, text, sizes=sizes, loose=loose, exchanges=loose, width=width, moves=True)


@register_dist_op("Slice")
def lower_slice(context: DistOpContext) -> Sequence[ir.Value]:
    if context.inputs[1] is not None:
        return context.copy()
    sliced = _get_sliced_axes(context.op)

    def get_input_range(axis: int, start: Size, stop: Size) -> ReceptiveField:
        origin, _, step = sliced[axis]
        assert origin is not None
        first, last = (origin + start * step, origin + (stop - 1) * step)[:: 1 if step > 0 else -1]
        return ReceptiveField(first, last + 1, 0, has_trailing_excess=False)

    def emit_local(x: ir.Value, fields: Mapping[int, ReceptiveField]) -> ir.Value:
        windows: dict[int, tuple[Size, Size]] = {}
        for axis, (start, length, step) in sliced.items():
            global_size, local_size = context.op.shape()[axis], context.shape()[axis]
            assert start is not None
            if axis in fields and step != 1:
                windows[axis] = (0, _OPEN_BOUND) if step > 0 else (-1, -_OPEN_BOUND)
            elif axis not in fields and (length != global_size or step != 1):
                # A split dim is sliced at block boundaries, and all blocks shrink by the same ratio.
                start = start if local_size == global_size else quotient(start * local_size, global_size)
                stop = start + context.result_shape()[axis] * step
                windows[axis] = start, -_OPEN_BOUND if isinstance(stop, int) and stop < 0 else stop
        return context.build.slice(x, windows, [sliced[axis].step for axis in windows])

    y = write_with_halos(context, get_input_range, emit_local) if context.exchanges else emit_local(context.input(), {})
    return [y]


@differentiates("Slice")
def differentiate_slice(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    x, builder = call.input(), call.builder
    for index, (axis, (start, length, step)) in enumerate(_get_sliced_axes(call.op).items()):
        if step == 1 and isinstance(start, int):
            after = 0 if start + length == x.shape[axis] else x.dim(axis) - start - dy.dim(axis)
            dy = _concat_zeros(dy, axis, start, after)
        else:
            bounds = map(call.optional_input, (1, 2, 4))
            starts, stops, steps = (vector and vector.slice(0, index, index + 1) for vector in bounds)
            positions = builder.range(x.dim(axis)).op("Slice", starts, stops, None, steps)
            dy = dy.scatter_add(positions, axis, x.dim(axis))
    return [dy]


def _concat_zeros(x: SymbolicTensor, axis: int, before: Dim, after: Dim) -> SymbolicTensor:
    """Pad `x` with zeros using Concat, which unlike Pad can be split within its blocks."""

    def make_zeros(length: Dim) -> list[SymbolicTensor]:
        return [] if length == 0 else [x.builder.full([*x.dims[:axis], length, *x.dims[axis + 1 :]], 0, x.dtype)]

    return x.builder.concat([*make_zeros(before), x, *make_zeros(after)], axis)


def _get_padded_axes(op: Op) -> dict[int, tuple[Size, Size]]:
    """Return the leading and trailing pads of each axis that Pad may change."""
    explicit_axes = op.ints(3)
    axes = [normalize_axis(axis, op.rank()) for axis in (range(op.rank()) if explicit_axes is None else explicit_axes)]
    pads = op.input(1).contents or (UNKNOWN_SIZE,) * (2 * len(axes))
    return {axis: ends for axis, ends in zip(axes, zip(pads, pads[len(axes) :])) if ends != (0, 0)}


@register_shapes("Pad")
def infer_pad_shapes(op: Op) -> list[Shape]:
    padded = _get_padded_axes(op)
    return [tuple(size + sum(padded.get(axis, ())) for axis, size in enumerate(op.shape()))]


@register_spmd_rule("Pad", attributes="mode")
def build_pad_rule(op: Op) -> Signature:
    """A dim that is cropped, or padded with mode="wrap", is not split."""
    padded, mode = _get_padded_axes(op), op.attributes.get("mode", "constant")
    has_halo = mode != "wrap" and not op.introduces_symbols
    names = {axis: f"s{axis}" for axis, ends in padded.items() if has_halo and all(is_at_most(0, end) for end in ends)}
    operand, loose = format_dims(op.rank(), dict.fromkeys(padded, "_") | names), " ".join(names.values())
    pads_with_nonzero = mode == "constant" and op.has(2) and op.input(2).floats != (0,)
    linear = [] if pads_with_nonzero else [[0]]
    width = sum(sum(padded[axis]) for axis in names)
    text = f"{operand}, _, *_, _ -> {operand}"
    return signature(op, text, loose=loose, exchanges=loose, width=width, linear=linear)


@register_dist_op("Pad")
@require_split(FactorKind.EXCHANGED)
def lower_pad(context: DistOpContext) -> Sequence[ir.Value]:
    op = context.op

    def get_input_range(axis: int, start: Size, stop: Size) -> ReceptiveField:
        (before, after), size = _get_padded_axes(op)[axis], op.shape()[axis]
        min_length = 1 + (maximum(before, after) if op.attributes.get("mode") == "reflect" else 0)
        first = maximum(minimum(start - before, size - min_length), 0)
        return ReceptiveField(first, minimum(maximum(stop - before, first + min_length), size), start - first)

    return [write_with_halos(context, get_input_range, lambda x, _: context.copy([x, *context.inputs[1:]])[0])]


freeze_operands("Pad", operands={2: ARITHMETIC})


@differentiates("Pad")
def differentiate_pad(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    x, pads, mode = call.input(), call.input(1), call.attribute("mode", "constant")
    if mode == "constant":
        inner = dy.op("Pad", -pads, *([None, call.input(3)] if call.op.has(3) else []))
        return inner, None, dy.sum() - inner.sum()
    for axis, ends in _get_padded_axes(call.op).items():
        if not all(isinstance(end, int) for end in ends):
            raise Unknown("its pads are not constant")
        positions = call.builder.range(x.dim(axis)).op("Pad", call.builder.constant(ends), mode=mode)
        dy = dy.scatter_add(positions, axis, x.dim(axis))
    return [dy]


def _get_cropped_axes(op: Op) -> list[int]:
    return [normalize_axis(axis, op.rank()) for axis in op.attributes.get("axes", range(op.rank()))]


@register_shapes("CenterCropPad")
def infer_center_crop_pad_shapes(op: Op) -> list[Shape]:
    sizes = dict(zip(_get_cropped_axes(op), op.input(1).contents or make_unknown_shape(op, 1), strict=True))
    return [tuple(sizes.get(axis, size) for axis, size in enumerate(op.shape()))]


@assumes("CenterCropPad")
def get_center_crop_pad_assumptions(op: Op) -> Iterator[Assumption]:
    return (Assumption(0, size, "that no target size of {op} is negative") for size in op.contents(1))


@register_spmd_rule("CenterCropPad", attributes="axes")
def build_center_crop_pad_rule(op: Op) -> Signature:
    operand = format_dims(op.rank(), dict.fromkeys(_get_cropped_axes(op), "_"))
    return signature(op, f"{operand}, _ -> {operand}", linear=[[0]])


@differentiates("CenterCropPad")
def differentiate_center_crop_pad(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    sizes = call.builder.vector(map(call.input().dim, _get_cropped_axes(call.op)))
    return [dy.op("CenterCropPad", sizes, **call.op.attributes)]
