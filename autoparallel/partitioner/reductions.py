"""Reductions over split dims: transform each element, combine on each rank, combine across ranks, and finalize."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from autoparallel.ir import TensorInfo
from autoparallel.partitioner.builder import Builder
from autoparallel.partitioner.context import DistOpContext
from autoparallel.sharding import DimLayout, Shape
from autoparallel.sharding.factors import get_dim_axes, get_dim_size, get_dim_span
from autoparallel.sharding.sizes import maximum, product, with_size

type ElementwiseFunction = Callable[[DimReducer, ir.Value], ir.Value]


class Reduction(NamedTuple):
    """The parts of a reduction. `combine` is "sum", "max", "min" or "prod"."""

    transform: ElementwiseFunction
    combine: str
    finalize: ElementwiseFunction


def get_accumulator_type(dtype: ir.DataType) -> ir.DataType:
    """Return the type that ONNX Runtime sums `dtype` in: float32 for floats of up to 32 bits, and else float64."""
    return ir.DataType.FLOAT if dtype.is_floating_point() and dtype.bitwidth <= 32 else ir.DataType.DOUBLE


@dataclass(frozen=True)
class DimReducer:
    """Writes reductions and gathers along `dims` of tensors whose dims have these `layouts`.

    It computes in the element type `dtype`. A reduced dim stays in the result, with size 1.
    """

    builder: Builder
    layouts: tuple[DimLayout, ...]
    dims: tuple[int, ...]
    dtype: ir.DataType

    @classmethod
    def from_context(cls, context: DistOpContext, dims: Iterable[int]) -> DimReducer:
        """Return a reducer along `dims` of the op's first input."""
        return cls(context.build, context.dist_attr.attr(0).dims, tuple(dims), get_accumulator_type(context.dtype()))

    @property
    def axes(self) -> tuple[str, ...]:
        """The mesh axes that split `dims`."""
        return tuple(axis for dim in self.dims for axis in get_dim_axes(self.layouts[dim]))

    @property
    def shape(self) -> Shape:
        """The local shape of the input."""
        return tuple(get_dim_span(layout, self.builder.mesh, self.builder.rank)[1] for layout in self.layouts)

    @property
    def reduced_info(self) -> TensorInfo:
        """The type and the local shape of a reduction's result."""
        return TensorInfo(self.dtype, tuple(1 if dim in self.dims else size for dim, size in enumerate(self.shape)))

    def reduce_locally(self, write: Callable[[], ir.Value], result: TensorInfo, combine: str = "sum") -> ir.Value:
        """Return the result of `write`, or the identity element of `combine` if this rank's shard is empty."""
        lengths = self.builder.get_guard_lengths(self.layouts)
        return self.builder.unless_empty(lengths, lambda: [write()], [result], combine)[0]

    def reduce(self, reduction: Reduction, x: ir.Value) -> ir.Value:
        """Apply `reduction` to `x` on this rank and then across ranks."""
        transform, combine, finalize = reduction

        def write() -> ir.Value:
            if transform is _square:  # avoids an intermediate tensor of squares
                return self.builder.reduce("ReduceSumSquare", x, self.dims)
            return self.builder.reduce(f"Reduce{combine.title()}", transform(self, x), self.dims)

        partial = self.reduce_locally(write, self.reduced_info, combine)
        return finalize(self, self.builder.all_reduce(partial, self.reduced_info, self.axes, combine))

    def make_constant(self, value: float) -> ir.Value:
        return self.builder.constant(value, self.dtype)

    def upcast(self, x: ir.Value, dtype: ir.DataType) -> ir.Value:
        """Cast `x` from `dtype` to the accumulator type."""
        return x if dtype == self.dtype else self.builder.cast(x, self.dtype)

    def downcast(self, x: ir.Value, dtype: ir.DataType) -> ir.Value:
        """Cast `x` from the accumulator type to `dtype`. Integers saturate, as in ONNX Runtime's reductions."""
        builder = self.builder
        if dtype == self.dtype:
            return x
        if not dtype.is_integer():
            return builder.cast(x, dtype)
        limits = np.iinfo(dtype.numpy())
        result = builder.cast(builder.emit("Max", x, self.make_constant(limits.min)), dtype)
        fits = builder.emit("Less", x, self.make_constant(limits.max))
        return builder.where(fits, result, builder.constant(limits.max, dtype), dtype)

    def gather(self, x: ir.Value, dim: int, info: TensorInfo, lengths: Shape) -> ir.Value:
        """Concatenate the shards of all ranks, which have these `lengths` along `dim`. `info` describes `x`."""
        result = info._replace(shape=with_size(info.shape or (), dim, sum(lengths)))
        sizes = self.builder.sizes.vector(lengths)
        return self.builder.emit_collective("AllGather", self.axes, result, x, sizes, axis=dim)


def _keep_unchanged(reducer: DimReducer, x: ir.Value) -> ir.Value:
    return x


def _make_unary(op_type: str) -> ElementwiseFunction:
    return lambda reducer, x: reducer.builder.emit(op_type, x)


def _square(reducer: DimReducer, x: ir.Value) -> ir.Value:
    return reducer.builder.emit("Mul", x, x)


def _divide_by_count(reducer: DimReducer, x: ir.Value) -> ir.Value:
    """Divide `x` by the global element count, or by 1 if that is 0: in ONNX Runtime, an empty tensor's mean is 0."""
    count = maximum(product(get_dim_size(reducer.layouts[dim]) for dim in reducer.dims), 1)
    builder, dtype = reducer.builder, reducer.dtype
    divisor = builder.constant(count, dtype) if isinstance(count, int) else builder.sizes.scalar(count)
    return builder.emit("Div", x, builder.cast(divisor, dtype))


REDUCTIONS = {
    "Sum": Reduction(_keep_unchanged, "sum", _keep_unchanged),
    "Max": Reduction(_keep_unchanged, "max", _keep_unchanged),
    "Min": Reduction(_keep_unchanged, "min", _keep_unchanged),
    "Prod": Reduction(_keep_unchanged, "prod", _keep_unchanged),
    "Mean": Reduction(_keep_unchanged, "sum", _divide_by_count),
    "L1": Reduction(_make_unary("Abs"), "sum", _keep_unchanged),
    "L2": Reduction(_square, "sum", _make_unary("Sqrt")),
    "SumSquare": Reduction(_square, "sum", _keep_unchanged),
    "MeanSquare": Reduction(_square, "sum", _divide_by_count),
    "LogSum": Reduction(_keep_unchanged, "sum", _make_unary("Log")),
    "LogSumExp": Reduction(_make_unary("Exp"), "sum", _make_unary("Log")),  # subtract the maximum first
}


def make_p_norm(p: int) -> Reduction:
    return Reduction(
        lambda reducer, x: reducer.builder.emit("Pow", reducer.builder.emit("Abs", x), reducer.make_constant(p)),
        "sum",
        lambda reducer, x: reducer.builder.emit("Pow", x, reducer.make_constant(1 / p)),
    )
