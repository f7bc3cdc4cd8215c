"""Ops that select the largest or smallest elements along a dim.

If that dim is split, each rank selects local candidates, which are all-gathered for a final selection. Candidates
are in shard order, so ties resolve as in the unsplit model.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from autoparallel.autodiff import ForwardCall, Gradients, SymbolicTensor, differentiates, register_zero_gradient
from autoparallel.ir import Op, TensorInfo
from autoparallel.ir.inference import UNKNOWN_SIZE, register_shapes
from autoparallel.ops.normalization import get_normalized_axes
from autoparallel.ops.reductions import format_factors, format_reduced_output
from autoparallel.partitioner import DistOpContext, register_dist_op
from autoparallel.partitioner.context import require_split
from autoparallel.partitioner.reductions import DimReducer
from autoparallel.rules import FactorKind, Signature, register_spmd_rule, signature
from autoparallel.rules.notation import format_dims
from autoparallel.sharding import Shape, Size
from autoparallel.sharding.factors import get_dim_span
from autoparallel.sharding.sizes import minimum, with_size

_INDEX_DTYPE = ir.DataType.INT64

type Selector = Callable[[ir.Value, Size], ir.Value]
"""Given values and a count k, returns the indices of the top k values."""


def _select_across_ranks(context: DistOpContext, x: ir.Value, dim: int, k: Size, select: Selector) -> list[ir.Value]:
    """Return the top `k` values and their global indices. One collective sends both, in a lossless common dtype."""
    build, dtype = context.build, context.dtype()
    common_dtype = _INDEX_DTYPE if dtype.is_integer() else ir.DataType.DOUBLE
    reducer = replace(DimReducer.from_context(context, [dim]), dtype=common_dtype)
    layout = reducer.layouts[dim]
    start, length = get_dim_span(layout, build.mesh, context.rank_id)

    def select_local() -> ir.Value:
        top_indices = select(x, minimum(k, length))
        values = build.emit("GatherElements", x, top_indices, axis=dim)
        pair = values, build.emit("Add", top_indices, build.sizes.scalar(start))
        return build.emit("Concat", *(build.unsqueeze(build.cast(part, common_dtype), [0]) for part in pair), axis=0)

    local_info = TensorInfo(reducer.dtype, (2, *with_size(reducer.shape, dim, minimum(k, length))))
    counts = tuple(minimum(k, get_dim_span(layout, build.mesh, member)[1]) for member in build.get_group(reducer.axes))
    candidates = reducer.gather(reducer.reduce_locally(select_local, local_info), dim + 1, local_info, counts)

    def select_global() -> list[ir.Value]:
        values, indices = (build.emit("Gather", candidates, build.constant(row)) for row in (0, 1))
        top_indices = select(values, k)
        pairs = (values, dtype), (indices, _INDEX_DTYPE)
        return [build.cast(build.emit("GatherElements", data, top_indices, axis=dim), target) for data, target in pairs]

    results = [TensorInfo(result_dtype, with_size(reducer.shape, dim, k)) for result_dtype in (dtype, _INDEX_DTYPE)]
    lengths = build.get_guard_lengths(reducer.layouts[:dim] + reducer.layouts[dim + 1 :])
    return list(build.unless_empty(lengths, select_global, results))


def _emit_arg_extreme(context: DistOpContext, op_type: str, dim: int) -> ir.Value:
    build, x, dtype = context.build, context.input(), context.dtype()
    if dtype.is_floating_point() and context.span(f"d{dim}")[0] != 0:
        # ONNX Runtime ignores NaN except at index 0, and this shard does not start at global index 0.
        identity = build.constant(-np.inf if op_type == "ArgMax" else np.inf, dtype)
        x = build.where(build.emit("IsNaN", x), identity, x, dtype)
    ties = {"select_last_index": 1} if context.op.attributes.get("select_last_index") else {}
    return _select_across_ranks(context, x, dim, 1, lambda values, _: build.emit(op_type, values, axis=dim, **ties))[1]


@register_spmd_rule("ArgMax", "ArgMin", attributes="axis keepdims select_last_index")
def build_arg_extreme_rule(op: Op) -> Signature:
    factor = format_factors([op.axis()])
    text = f"{format_dims(op.rank())} -> {format_reduced_output(op, [op.axis()])}"
    return signature(op, text, exchanges=factor, contiguous=factor, width=4)


@register_dist_op("ArgMax", "ArgMin")
@require_split(FactorKind.EXCHANGED)
def lower_arg_extreme(context: DistOpContext) -> Sequence[ir.Value]:
    op = context.op
    top_indices = _emit_arg_extreme(context, op.type, op.axis())
    return [top_indices if op.attributes.get("keepdims", 1) else context.build.squeeze(top_indices, [op.axis()])]


@register_spmd_rule("Hardmax", attributes="axis")
def build_hardmax_rule(op: Op) -> Signature:
    operand, axes = format_dims(op.rank()), get_normalized_axes(op)
    text, factors = f"{operand} -> {operand}", format_factors(axes)
    return signature(op, text, whole=factors * (len(axes) > 1), exchanges=factors, contiguous=factors, width=4)


@register_dist_op("Hardmax")
@require_split(FactorKind.EXCHANGED)
def lower_hardmax(context: DistOpContext) -> Sequence[ir.Value]:
    build, (dim,) = context.build, get_normalized_axes(context.op)
    start, length = context.span(f"d{dim}")
    indices = build.unsqueeze(build.range(start, start + length), range(1, context.op.rank() - dim))
    return [build.cast(build.emit("Equal", indices, _emit_arg_extreme(context, "ArgMax", dim)), context.dtype())]


@register_shapes("TopK")
def infer_top_k_shapes(op: Op) -> list[Shape]:
    (k,) = op.input(1).contents or (UNKNOWN_SIZE,)
    return [with_size(op.shape(), op.axis(-1), k)] * 2


@register_spmd_rule("TopK", attributes="axis largest sorted")
def build_top_k_rule(op: Op) -> Signature:
    result, k = format_dims(op.rank(), {op.axis(-1): "_"}), op.input(1).contents
    text = f"{format_dims(op.rank())}, *_ -> {result}, {result}"
    # With sorted=0, the output order is specific to the unsplit kernel.
    if not k or k == (0,) or not op.attributes.get("sorted", 1):
        return signature(op, text)
    factor = format_factors([op.axis(-1)])
    return signature(op, text, exchanges=factor, contiguous=factor, width=4 * k[0])


@register_dist_op("TopK")
@require_split(FactorKind.EXCHANGED)
def lower_top_k(context: DistOpContext) -> Sequence[ir.Value]:
    build, op = context.build, context.op

    def select(values: ir.Value, count: Size) -> ir.Value:
        return build.emit_node("TopK", [values, build.sizes.vector((count,))], 2, **op.attributes)[1]

    return _select_across_ranks(context, context.input(), op.axis(-1), op.contents(1)[0], select)


register_zero_gradient("ArgMax", "ArgMin", "Hardmax")


@differentiates("TopK")
def differentiate_top_k(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    return [call.input().full_like(0).op("ScatterElements", call.output(1), dy, axis=call.op.axis(-1))]
