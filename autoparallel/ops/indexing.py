"""Ops that read or write elements by index. Indices always refer to the global tensor.

The indexed dim, `row`, may be split too. A gather then returns zeros for the rows of other ranks, which gives a
partial sum. A scatter writes only the local rows.
"""

from collections.abc import Mapping, Sequence
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from autoparallel.autodiff import ForwardCall, Gradients, SymbolicTensor, decomposes, differentiates
from autoparallel.autodiff.registry import ARITHMETIC, freeze_operands
from autoparallel.ir import Op, TensorInfo, Unknown
from autoparallel.ir.inference import UNKNOWN_SIZE, get_contents_array, register_contents, register_shapes
from autoparallel.partitioner import DistOpContext, register_dist_op
from autoparallel.partitioner.builder.nodes import declare_type
from autoparallel.partitioner.context import require_split
from autoparallel.rules import Signature, register_spmd_rule, signature
from autoparallel.rules.notation import format_dims
from autoparallel.rules.traits import Primitive, declare_traits
from autoparallel.sharding import Array, Shape
from autoparallel.sharding.factors import get_dim_size
from autoparallel.sharding.sizes import with_size


def _get_indexed_factors(op: Op) -> dict[int, str]:
    """Return the factor name of each dim that the index tuples of GatherND or ScatterND address."""
    first, depth = op.attributes.get("batch_dims", 0), op.shape(1)[-1]
    if not isinstance(depth, int):
        raise Unknown("the length of its index tuples is not known")
    return {axis: f"row{axis}" for axis in range(first, first + depth)}


def _format_nd_operands(op: Op) -> tuple[str, str, str, str]:
    """Return the notation for the data, the indices and the addressed slices, and the indexed factors."""
    rows, first = _get_indexed_factors(op), op.attributes.get("batch_dims", 0)
    slices = f"{format_dims(first)} *i {format_dims(op.rank(), dict.fromkeys(range(first + len(rows)), ''))}"
    return format_dims(op.rank(), rows), f"{format_dims(first)} *i _", slices, " ".join(rows.values())


def _format_element_operands(op: Op) -> tuple[str, str]:
    """Return the notation for the data and the indices. A dim in which their sizes differ is not split."""
    unequal = {axis: "_" for axis, (a, b) in enumerate(zip(op.shape(0), op.shape(1))) if a != b}
    return format_dims(op.rank(), unequal | {op.axis(): "row"}), format_dims(op.rank(), unequal | {op.axis(): "i"})


def _build_gather_signature(op: Op, text: str, rows: str) -> Signature:
    return signature(op, text, reduces=rows, contiguous=rows, moves=True)


def _build_scatter_signature(op: Op, text: str, rows: str) -> Signature:
    """With reduction="add" the updates may be split too. Otherwise every rank needs all updates."""
    reduction = op.attributes.get("reduction", "none")
    if reduction == "add":
        return signature(op, text, contiguous=rows, reduces="i *i", takes_empty="i *i", linear=[[2]], addends=[0])
    return signature(op, text, contiguous=rows, linear=[[0, 2]] if reduction == "none" else [])


def localize_indices(context: DistOpContext, indices: ir.Value, factor: str) -> tuple[ir.Value, ir.Value]:
    """Convert global `indices` into a split `factor` to local ones. Also return a mask of those that are local.

    Indices of other ranks become 0. The conversion uses lookup tables, so a negative index counts from the end,
    and an index out of range fails as it does in the unsplit model.
    """
    build, (start, length), size = context.build, context.span(factor), get_dim_size(context.get_layout(factor))

    def get_offsets() -> ir.Value:
        return build.memoize(("offsets", size, start), "rows", lambda: build.range(-start, size - start))

    def build_mask() -> ir.Value:
        is_nonnegative = build.emit("Greater", get_offsets(), build.constant(-1))
        is_inside = build.emit("And", is_nonnegative, build.emit("Less", get_offsets(), build.sizes.scalar(length)))
        return declare_type(is_inside, TensorInfo(ir.DataType.BOOL, (size,)))

    def build_table() -> ir.Value:
        local_indices = build.emit("Where", mask, get_offsets(), build.constant(0))
        return declare_type(local_indices, TensorInfo(ir.DataType.INT64, (size,)))

    with build.within(context.startup_block if isinstance(size, int) else context.work_block):
        mask = build.memoize(("is_local", size, start, length), "rows", build_mask)
        table = build.memoize(("positions", size, start, length), "rows", build_table)
    return build.emit("Gather", table, indices), build.emit("Gather", mask, indices)


def _zero_remote_rows(context: DistOpContext, is_local: ir.Value, rows: ir.Value, trailing: range) -> list[ir.Value]:
    """Zero `rows` where `is_local` is false. `trailing` are the last dims of `rows`, which the mask lacks."""
    build, dtype = context.build, context.dtype()
    return [build.where(build.unsqueeze(is_local, trailing), rows, build.constant(0, dtype), dtype)]


def _split_index_tuples(context: DistOpContext) -> dict[int, ir.Value]:
    """Return the components of the index tuples, keyed by the dim that each addresses."""
    rows = _get_indexed_factors(context.op)
    parts = context.build.split(context.input(1), -1, [1] * len(rows)) if len(rows) > 1 else [context.input(1)]
    return dict(zip(rows, parts))


def _join_index_tuples(context: DistOpContext, components: Mapping[int, ir.Value]) -> ir.Value:
    parts = list(components.values())
    return context.build.emit("Concat", *parts, axis=-1) if len(parts) > 1 else parts[0]


def _get_split_indexed_factors(context: DistOpContext) -> dict[int, str]:
    return {axis: factor for axis, factor in _get_indexed_factors(context.op).items() if context.axes(factor)}


def _get_axis(op: Op) -> tuple[int, ...]:
    return (op.axis(),)


def _get_indexed_dims(op: Op) -> tuple[int, ...]:
    return tuple(_get_indexed_factors(op))


declare_traits(
    "Gather",
    primitive=Primitive.LOOKUP,
    lookup_axis_attribute="axis",
    addressed_dims=_get_axis,
    tables={1: 0},
    moved_operands=[0],
)

declare_traits("GatherElements", addressed_dims=_get_axis, tables={1: 0}, moved_operands=[0])

declare_traits("GatherND", primitive=Primitive.TUPLE_LOOKUP, addressed_dims=_get_indexed_dims, moved_operands=[0])

declare_traits("ScatterElements", addressed_dims=_get_axis)

declare_traits("ScatterND", addressed_dims=_get_indexed_dims)

declare_traits("TensorScatter", states={0: 0})

declare_traits("NonZero", primitive=Primitive.NONZERO)


@register_contents("Gather")
def compute_gather_contents(op: Op) -> Array:
    indices = np.array(op.ints(1), int).reshape(get_contents_array(op, 1).shape)
    return np.asarray(np.take(get_contents_array(op), indices, op.axis()))


@register_spmd_rule("Gather", attributes="axis")
def build_gather_rule(op: Op) -> Signature:
    axis = op.axis()
    text = f"{format_dims(op.rank(), {axis: 'row'})}, *i -> {format_dims(op.rank(), {axis: '*i'})}"
    return _build_gather_signature(op, text, "row")


@register_spmd_rule("GatherElements", attributes="axis")
def build_gather_elements_rule(op: Op) -> Signature:
    data, indices = _format_element_operands(op)
    return _build_gather_signature(op, f"{data}, {indices} -> {indices}", "row")


@register_dist_op("Gather", "GatherElements")
@require_split("row")
def lower_gather(context: DistOpContext) -> Sequence[ir.Value]:
    op = context.op
    indices, is_local = localize_indices(context, context.input(1), "row")
    (gathered,) = context.copy([context.input(), indices])
    trailing = op.rank() - op.axis() - 1 if op.type == "Gather" else 0
    return _zero_remote_rows(context, is_local, gathered, range(op.rank(1), op.rank(1) + trailing))


@differentiates("Gather")
def differentiate_gather(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    (x, indices), axis = call.inputs, call.op.axis()
    if indices.rank == 0:
        length, index = x.dim(axis), indices.cast(ir.DataType.INT64)
        is_selected = call.builder.range(length).equals(index.op("Mod", call.builder.scalar(length)))
        return [dy.unsqueeze(axis).where(is_selected.unsqueeze(*range(1, x.rank - axis)))]
    count = indices.count_elements(range(indices.rank))
    slices = dy.reshape(*x.dims[:axis], count, *x.dims[axis + 1 :])
    return [slices.scatter_add(indices.reshape(count), axis, x.dim(axis))]


@differentiates("GatherElements")
def differentiate_gather_elements(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    return [call.input().full_like(0).op("ScatterElements", call.input(1), dy, axis=call.op.axis(), reduction="add")]


@register_spmd_rule("GatherND", attributes="batch_dims")
def build_gather_nd_rule(op: Op) -> Signature:
    data, indices, slices, rows = _format_nd_operands(op)
    return _build_gather_signature(op, f"{data}, {indices} -> {slices}", rows)


@register_dist_op("GatherND")
def lower_gather_nd(context: DistOpContext) -> Sequence[ir.Value]:
    if not (rows := _get_split_indexed_factors(context)):
        return context.copy()
    build, components, masks = context.build, _split_index_tuples(context), []
    for axis, factor in rows.items():
        components[axis], mask = localize_indices(context, components[axis], factor)
        masks.append(mask)
    (gathered,) = context.copy([context.input(), _join_index_tuples(context, components)])
    last = context.op.rank(1) - 1
    is_local = build.squeeze(reduce(partial(build.emit, "And"), masks), [last])
    return _zero_remote_rows(context, is_local, gathered, range(last, len(context.result_shape())))


@differentiates("GatherND")
def differentiate_gather_nd(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    """ScatterND has no batch dims, so the batch indices are prepended to each index tuple."""
    x, tuples = call.inputs
    column = [*tuples.dims[:-1], 1]
    positions = [
        call.builder.range(x.dim(axis)).unsqueeze(*range(1, tuples.rank - axis)).expand(*column)
        for axis in range(call.attribute("batch_dims", 0))
    ]
    return [x.full_like(0).op("ScatterND", call.builder.concat([*positions, tuples], -1), dy, reduction="add")]


def _localize_or_discard(context: DistOpContext, indices: ir.Value, factor: str) -> ir.Value:
    """Return local indices. Those of other ranks point to the scratch row that follows the last local row."""
    local, is_local = localize_indices(context, indices, factor)
    return context.build.emit("Where", is_local, local, context.build.sizes.scalar(context.span(factor)[1]))


def _append_scratch_rows(context: DistOpContext, axes: Sequence[int]) -> ir.Value:
    """Return the data with a scratch row appended along each of `axes`, to absorb the updates of other ranks."""
    build, data, shape = context.build, context.input(), context.shape()
    for axis in axes:
        scratch = build.fill_with_identity(TensorInfo(context.op.input().dtype, with_size(shape, axis, 1)))
        data, shape = build.emit("Concat", data, scratch, axis=axis), with_size(shape, axis, shape[axis] + 1)
    return data


def _drop_scratch_rows(context: DistOpContext, data: ir.Value, axes: Sequence[int]) -> list[ir.Value]:
    return [context.build.slice(data, dict.fromkeys(axes, (0, -1)))]


@register_spmd_rule("ScatterElements", attributes="axis reduction")
def build_scatter_elements_rule(op: Op) -> Signature:
    data, indices = _format_element_operands(op)
    return _build_scatter_signature(op, f"{data}, {indices}, {indices} -> {data}", "row")


@register_dist_op("ScatterElements")
@require_split("row")
def lower_scatter_elements(context: DistOpContext) -> Sequence[ir.Value]:
    axes, indices = [context.op.axis()], _localize_or_discard(context, context.input(1), "row")
    (scattered,) = context.copy([_append_scratch_rows(context, axes), indices, context.input(2)])
    return _drop_scratch_rows(context, scattered, axes)


@register_spmd_rule("ScatterND", attributes="reduction")
def build_scatter_nd_rule(op: Op) -> Signature:
    data, indices, slices, rows = _format_nd_operands(op)
    return _build_scatter_signature(op, f"{data}, {indices}, {slices} -> {data}", rows)


@register_dist_op("ScatterND")
def lower_scatter_nd(context: DistOpContext) -> Sequence[ir.Value]:
    if not (rows := _get_split_indexed_factors(context)):
        return context.copy()
    components = _split_index_tuples(context)
    components |= {axis: _localize_or_discard(context, components[axis], factor) for axis, factor in rows.items()}
    data = _append_scratch_rows(context, list(rows))
    (scattered,) = context.copy([data, _join_index_tuples(context, components), context.input(2)])
    return _drop_scratch_rows(context, scattered, list(rows))


@differentiates("ScatterElements", "ScatterND")
def differentiate_scatter(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    """ONNX allows duplicate indices only with a reduction."""
    _, indices, updates = call.inputs
    reduction, axis = call.attribute("reduction", "none"), call.attribute("axis")
    if reduction not in ("none", "add"):
        raise Unknown(f"the reduction {reduction} is not supported")
    d_data = dy if reduction == "add" else dy.op(call.op.type, indices, updates.full_like(0), axis=axis)
    return d_data, None, dy.op(call.op.type.replace("Scatter", "Gather"), indices, axis=axis)


@register_spmd_rule("TensorScatter", attributes="axis mode")
def build_tensor_scatter_rule(op: Op) -> Signature:
    cache, update = (format_dims(op.rank(), {op.axis(-2): name}) for name in ("row", "_"))
    return signature(op, f"{cache}, {update}, d0 -> {cache}", contiguous="row", linear=[[0, 1]])


@register_dist_op("TensorScatter")
@require_split("row")
def lower_tensor_scatter(context: DistOpContext) -> Sequence[ir.Value]:
    build, op = context.build, context.op
    axis, others = op.axis(-2), range(1, op.rank())
    capacity = build.sizes.scalar(op.shape()[axis])
    rows = build.unsqueeze(build.range(0, op.shape(1)[axis]), range(1, op.rank() - axis))
    if op.has(2):
        starts = build.unsqueeze(context.input(2), others)
        rows = build.emit("Add", starts, rows)
        if op.attributes.get("mode") == "circular":
            rows = build.emit("Mod", rows, capacity)
        # TensorScatter rejects negative indices, so map them out of range.
        rows = build.emit("Where", build.emit("Less", starts, build.constant(0)), capacity, rows)
    indices = build.emit("Expand", _localize_or_discard(context, rows, "row"), build.sizes.vector(context.shape(1)))
    data = _append_scratch_rows(context, [axis])
    scattered = build.emit("ScatterElements", data, indices, context.input(1), axis=axis)
    return _drop_scratch_rows(context, scattered, [axis])


@register_shapes("OneHot")
def infer_one_hot_shapes(op: Op) -> list[Shape]:
    (depth,), axis = op.contents(1), op.axis(-1, op.rank() + 1)
    return [(*op.shape()[:axis], depth, *op.shape()[axis:])]


freeze_operands("OneHot", operands=dict.fromkeys((1, 2), ARITHMETIC))


@register_spmd_rule("OneHot", attributes="axis")
def build_one_hot_rule(op: Op) -> Signature:
    """The class dim is split only for integer indices, because kernels disagree on the class of an index like 1.5."""
    rank, dtype = op.rank() + 1, op.input().dtype
    indices, result = (format_dims(rank, {op.axis(-1, rank): name}) for name in ("", "class"))
    creates = "class" if dtype and dtype.is_integer() and not op.introduces_symbols else ""
    return signature(op, f"{indices}, *_, _ -> {result}", creates=creates, contiguous="class")


@register_dist_op("OneHot")
@require_split("class")
def lower_one_hot(context: DistOpContext) -> Sequence[ir.Value]:
    build, op = context.build, context.op
    (start, length), axis, dtype = context.span("class"), op.axis(-1, op.rank() + 1), context.dtype(2)
    indices = build.unsqueeze(build.cast(context.input(), ir.DataType.INT64), [axis])
    wrapped = build.emit("Add", indices, build.sizes.scalar(op.result_shape()[axis]))
    indices = build.emit("Where", build.emit("Less", indices, build.constant(0)), wrapped, indices)
    classes = build.unsqueeze(build.range(start, start + length), range(1, op.rank() + 1 - axis))
    off, on = build.split(context.input(2), 0, [1, 1])
    return [build.where(build.emit("Equal", indices, classes), on, off, dtype)]


@register_shapes("Compress")
def infer_compress_shapes(op: Op) -> list[Shape]:
    return [with_size(op.shape(), op.axis(), UNKNOWN_SIZE) if "axis" in op.attributes else (UNKNOWN_SIZE,)]


@register_spmd_rule("Compress", attributes="axis")
def build_compress_rule(op: Op) -> Signature:
    if "axis" not in op.attributes:
        raise Unknown("without an axis, the position of each output depends on all preceding elements")
    operand = format_dims(op.rank(), {op.axis(): "_"})
    return signature(op, f"{operand}, _ -> {operand}", moves=True)


@decomposes("Compress")
def decompose_compress(call: ForwardCall) -> list[SymbolicTensor]:
    x, condition = call.inputs
    x = x if "axis" in call.op.attributes else x.reshape(x.count_elements(range(x.rank)))
    return [x.gather(condition.op("NonZero").squeeze(0), call.attribute("axis", 0))]


@differentiates("ReverseSequence")
def differentiate_reverse_sequence(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    return [dy.op("ReverseSequence", call.input(1), **call.op.attributes)]


@register_spmd_rule("ReverseSequence", attributes="batch_axis time_axis")
def build_reverse_sequence_rule(op: Op) -> Signature:
    operand = format_dims(op.rank(), {op.attributes.get("batch_axis", 1): "b", op.attributes.get("time_axis", 0): "_"})
    return signature(op, f"{operand}, b -> {operand}", moves=True)


_NGRAM_ATTRIBUTES = "max_gram_length max_skip_count min_gram_length mode ngram_counts ngram_indexes pool_int64s weights"


@register_spmd_rule("TfIdfVectorizer", attributes=_NGRAM_ATTRIBUTES)
def build_tfidf_vectorizer_rule(op: Op) -> str:
    return "*b _ -> *b _"
