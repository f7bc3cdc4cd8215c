"""The Reduce ops, global pooling, and cumulative sums and products."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from autoparallel.autodiff import ForwardCall, Gradients, SymbolicTensor, differentiates
from autoparallel.ir import Op, TensorInfo, Unknown
from autoparallel.ir.inference import register_contents
from autoparallel.ir.op import normalize_axis
from autoparallel.partitioner import DistOpContext, register_dist_op
from autoparallel.partitioner.context import require_split
from autoparallel.partitioner.reductions import REDUCTIONS, DimReducer, make_p_norm
from autoparallel.rules import FactorKind, Signature, register_spmd_rule, signature
from autoparallel.rules.notation import format_dims
from autoparallel.rules.traits import declare_traits
from autoparallel.sharding import Array
from autoparallel.sharding.sizes import product

_REDUCE_KINDS = ("Sum", "Max", "Min", "Prod", "Mean", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")
REDUCE_OPS = {f"Reduce{kind}": kind for kind in _REDUCE_KINDS}

GLOBAL_POOLS = {"GlobalAveragePool": "Mean", "GlobalMaxPool": "Max", "GlobalLpPool": "Lp"}

_WIDE_DTYPES = (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.INT64)
"""In other dtypes, a partial sum may overflow or round where ONNX Runtime's wider accumulator does not."""

declare_traits("ReduceSum", "CumSum", mask_operands=[0])


def format_factors(axes: Iterable[int]) -> str:
    """Return the factor names that `format_dims` gives to `axes`."""
    return " ".join(f"d{axis}" for axis in axes)


def get_reduced_axes(op: Op) -> tuple[int, ...]:
    if op.type in GLOBAL_POOLS:
        return tuple(range(2, op.rank()))
    axes = op.ints(1, "axes")
    if not axes:
        return () if op.attributes.get("noop_with_empty_axes") else tuple(range(op.rank()))
    return tuple(sorted({normalize_axis(axis, op.rank()) for axis in axes}))


def format_reduced_output(op: Op, axes: Iterable[int]) -> str:
    return format_dims(op.rank(), dict.fromkeys(axes, "_" if op.attributes.get("keepdims", 1) else ""))


@register_contents("ReduceProd")
def compute_reduce_product_contents(op: Op) -> Array:
    if op.rank() != 1 or op.attributes.get("noop_with_empty_axes"):
        raise Unknown("only the product of a 1-D shape is evaluated symbolically")
    return np.array(product(op.contents(0)), object)


@register_spmd_rule(*GLOBAL_POOLS, attributes="p")
@register_spmd_rule(*REDUCE_OPS, attributes="axes keepdims noop_with_empty_axes")
def build_reduce_rule(op: Op) -> Signature:
    kind, axes, dtype = (REDUCE_OPS | GLOBAL_POOLS)[op.type], get_reduced_axes(op), op.input().dtype
    text = f"{format_dims(op.rank())}, *_ -> {format_reduced_output(op, axes)}"
    if kind in ("Max", "Min") or (kind in ("Sum", "Prod") and dtype in _WIDE_DTYPES):
        return signature(op, text, reduces=format_factors(axes), reduction=kind.lower(), linear=[[0]])
    is_float = dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE)
    if kind == "SumSquare" and is_float:
        return signature(op, text, reduces=format_factors(axes))
    is_linear = kind == "Mean" and is_float
    rounds = 2 if kind == "LogSumExp" else 1  # one more collective for the maximum
    return signature(op, text, exchanges=format_factors(axes), linear=[[0]] if is_linear else [], rounds=rounds)


@register_dist_op(*REDUCE_OPS, *GLOBAL_POOLS)
@require_split(FactorKind.EXCHANGED)
def lower_reduce(context: DistOpContext) -> Sequence[ir.Value]:
    op, dtype = context.op, context.dtype()
    reducer, kind = DimReducer.from_context(context, get_reduced_axes(op)), (REDUCE_OPS | GLOBAL_POOLS)[op.type]
    x = reducer.upcast(context.input(), dtype)
    if kind == "LogSumExp":
        result = _emit_log_sum_exp(reducer, x, dtype)
    else:
        result = reducer.reduce(make_p_norm(op.attributes.get("p", 2)) if kind == "Lp" else REDUCTIONS[kind], x)
    result = reducer.downcast(result, dtype)
    return [result if op.attributes.get("keepdims", 1) else context.build.squeeze(result, reducer.dims)]


def _emit_log_sum_exp(reducer: DimReducer, x: ir.Value, dtype: ir.DataType) -> ir.Value:
    emit, maximum = reducer.builder.emit, reducer.reduce(REDUCTIONS["Max"], x)
    # Subtracting an infinite maximum from itself would give NaN.
    is_finite = emit("Less", emit("Abs", maximum), reducer.make_constant(np.inf))
    shift = emit("Where", is_finite, maximum, reducer.make_constant(0))
    x = emit("Sub", x, shift)
    if dtype.is_integer():
        # ONNX Runtime rounds each exponential down, and the logarithm too.
        logarithm = emit("Floor", reducer.reduce(REDUCTIONS["LogSum"], emit("Floor", emit("Exp", x))))
    else:
        logarithm = reducer.reduce(REDUCTIONS["LogSumExp"], x)
    return emit("Add", shift, logarithm)


@differentiates(*REDUCE_OPS, *GLOBAL_POOLS)
def differentiate_reduce(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    x, y, axes = call.input(), call.output(), get_reduced_axes(call.op)
    if not call.attribute("keepdims", 1):
        y, dy = y.unsqueeze(*axes), dy.unsqueeze(*axes)
    match (REDUCE_OPS | GLOBAL_POOLS)[call.op.type]:
        case "Sum":
            return [dy]
        case "Mean":
            return [dy / call.builder.scalar(x.count_elements(axes), dy.dtype)]
        case "Max" | "Min":  # tied elements share the gradient equally
            mask = x.equals(y).cast(dy.dtype)
            return [mask * (dy / mask.sum(axes))]
        case "Prod":
            return [dy * _multiply_other_elements(x, axes)]
        case "L1":
            return [dy * x.op("Sign")]
        case "L2":
            return [x * (dy / y).masked_fill(y.equals(0))]
        case "Lp":
            powers = (x.op("Abs") / y).op("Pow", call.attribute("p", 2) - 1)
            return [(dy * powers * x.op("Sign")).masked_fill(y.equals(0))]
        case "SumSquare":
            return [x * (dy * 2)]
        case "LogSum":
            return [dy * (-y).op("Exp")]
    return [dy * (x - y).op("Exp")]


def _multiply_other_elements(x: SymbolicTensor, axes: Sequence[int]) -> SymbolicTensor:
    """Return, for each element, the product of all other elements along `axes`, without dividing by 0."""
    is_zero = x.equals(0)
    zeros, nonzero = is_zero.cast(x.dtype), x.masked_fill(is_zero, 1)
    return (nonzero.reduce("Prod", axes) / nonzero).where(zeros.sum(axes).equals(zeros))


def _get_cumulative_axis(op: Op) -> int:
    (axis,) = op.ints(1) or (0,)
    return normalize_axis(axis, op.rank())


@register_spmd_rule("CumSum", "CumProd", attributes="exclusive reverse")
def build_cumulative_rule(op: Op) -> Signature:
    operand, factor = format_dims(op.rank()), format_factors([_get_cumulative_axis(op)])
    linear = [[0]] if op.type == "CumSum" else []
    return signature(op, f"{operand}, *_ -> {operand}", exchanges=factor, contiguous=factor, linear=linear)


@register_dist_op("CumSum", "CumProd")
@require_split(FactorKind.EXCHANGED)
def lower_cumulative(context: DistOpContext) -> Sequence[ir.Value]:
    """Run the op locally, then run it exclusively over the shard totals to get the prefix of each rank."""
    build, op, dtype, dim = context.build, context.op, context.dtype(), _get_cumulative_axis(context.op)
    reducer = DimReducer.from_context(context, [dim])
    reducer = replace(reducer, dtype=dtype) if dtype.is_integer() else reducer
    reduction, binary_op = ("sum", "Add") if op.type == "CumSum" else ("prod", "Mul")
    reverse, length = op.attributes.get("reverse", 0), reducer.shape[dim]
    end = {dim: (0, 1) if reverse else (length - 1, length)}

    x = reducer.upcast(context.input(), dtype)
    info = TensorInfo(reducer.dtype, reducer.shape)
    local = reducer.reduce_locally(lambda: context.copy([x, context.input(1)])[0], info)

    def emit_total() -> list[ir.Value]:
        last = build.slice(local, end)
        return [build.emit(binary_op, last, build.slice(x, end)) if op.attributes.get("exclusive") else last]

    group = build.get_group(reducer.axes)
    guard_lengths = build.get_guard_lengths(reducer.layouts)
    if not isinstance(length, int):  # with a dynamic length, even the first shard may be empty
        guard_lengths.append(length)
    (local_total,) = build.unless_empty(guard_lengths, emit_total, [reducer.reduced_info], reduction)
    totals = reducer.gather(local_total, dim, reducer.reduced_info, (1,) * len(group))

    def apply_prefix() -> ir.Value:
        index = group.index(context.rank_id)
        prefixes = build.emit(op.type, totals, context.input(1), exclusive=1, reverse=reverse)
        return reducer.downcast(build.emit(binary_op, local, build.slice(prefixes, {dim: (index, index + 1)})), dtype)

    return [reducer.reduce_locally(apply_prefix, TensorInfo(dtype, reducer.shape))]


@differentiates("CumSum")
def differentiate_cumulative_sum(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    reverse = 1 - call.attribute("reverse", 0)
    return [dy.op("CumSum", call.input(1), exclusive=call.attribute("exclusive"), reverse=reverse)]
