"""Converts one step of a reshard path to nodes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product

import onnx_ir as ir

from autoparallel.ir import TensorInfo
from autoparallel.partitioner.builder import Builder
from autoparallel.partitioner.builder.nodes import declare_type
from autoparallel.sharding import DimLayout, Factor, ReshardOp, Shape, Size, TensorDistAttr
from autoparallel.sharding.factors import get_dim_span
from autoparallel.sharding.reshard import FactorIndex
from autoparallel.sharding.sizes import is_at_most


def lower_reshard_op(builder: Builder, x: ir.Value, dtype: ir.DataType, step: ReshardOp) -> ir.Value:
    """Write `step` for the local value `x` of type `dtype`, and return the local value in the layout `step.target`."""
    if (wide_type := get_sliceable_type(dtype)) != dtype:
        wide_info = TensorInfo(wide_type, step.source.get_local_shape(builder.rank))
        widened = declare_type(builder.emit("Cast", x, to=wide_type), wide_info)
        return cast_from_sliceable_type(builder, lower_reshard_op(builder, widened, wide_type, step), dtype)
    result = TensorInfo(dtype, step.target.get_local_shape(builder.rank))
    if step.kind == "AllReduce":
        return builder.all_reduce(x, result, step.axes, step.source.reduction)
    if step.kind == "ToPartial":
        return x if builder.is_first_along(step.axes) else builder.fill_with_identity(result, step.target.reduction)
    writer = _ReshardWriter(builder, dtype, step)
    return writer.write_slice(x) if step.kind == "Slice" else writer.write_collective(x)


def get_sliceable_type(dtype: ir.DataType) -> ir.DataType:
    """Return `dtype`, or a wider type for packed integers and floats below 16 bits, which Slice and Reshape reject."""
    if dtype.is_integer():
        return ir.DataType.INT8 if dtype.bitwidth < 8 else dtype
    return ir.DataType.FLOAT if dtype.bitwidth < 16 and dtype != ir.DataType.BOOL else dtype


def cast_from_sliceable_type(builder: Builder, x: ir.Value, dtype: ir.DataType) -> ir.Value:
    """Cast `x` from `get_sliceable_type(dtype)` back to `dtype`, without changing any element."""
    keep_infinity = {"saturate": 0} if dtype == ir.DataType.FLOAT8E5M2 else {}
    return builder.emit("Cast", x, to=dtype, **keep_infinity)


@dataclass(frozen=True)
class _ReshardedDim:
    """A dim that a step scatters or gathers, viewed as a matrix. Each member of the group has a chunk of every row.

    For the layout `3*8:tp*2`, `row_count` is 3, `entry_count` is 8 and `stride` is 2.

    Attributes:
        dim: The index of the dim.
        row_count: The local size of the factors before the split factor.
        factors: The split factor and those after it, in the scattered layout.
        entry_count: The number of entries of the split factor that the group holds together.
        stride: The local size of the factors after the split factor.
        start: The offset of this rank's chunk in a row, in elements.
        length: The length of that chunk, in elements.
    """

    dim: int
    row_count: Size
    factors: DimLayout
    entry_count: Size
    stride: Size
    start: Size
    length: Size

    @classmethod
    def from_layout(
        cls, builder: Builder, layout: TensorDistAttr, index: FactorIndex, axes: tuple[str, ...]
    ) -> _ReshardedDim:
        mesh, rank = builder.mesh, builder.rank
        outer, factors = layout.dims[index.dim][: index.factor], layout.dims[index.dim][index.factor :]
        start, length = factors[0].get_span(mesh, builder.coordinates)
        gathered = Factor(factors[0].size, factors[0].axes[: -len(axes)])  # `axes` are the factor's innermost axes
        group_start, entries = gathered.get_span(mesh, builder.coordinates)
        rows, stride = get_dim_span(outer, mesh, rank)[1], get_dim_span(factors[1:], mesh, rank)[1]
        return cls(index.dim, rows, factors, entries, stride, (start - group_start) * stride, length * stride)

    @property
    def row_length(self) -> Size:
        return self.entry_count * self.stride


class _ReshardWriter:
    """Writes a step that scatters a dim, gathers a dim, or does both.

    Slice and the collectives take one contiguous range of a dim, so a dim of several rows is reshaped into two dims.
    The local shape is, in order: `_source`, `_before` (after that reshape), `_after` (after the step) and `_target`.
    """

    def __init__(self, builder: Builder, dtype: ir.DataType, step: ReshardOp) -> None:
        self._builder, self._dtype, self._step = builder, dtype, step
        self._source = step.source.get_local_shape(builder.rank)
        self._target = step.target.get_local_shape(builder.rank)
        self._dims: list[_ReshardedDim] = []
        before: dict[int, Shape] = {}
        after: dict[int, Shape] = {}
        if step.scattered is not None:
            self._dims.append(resharded := _ReshardedDim.from_layout(builder, step.target, step.scattered, step.axes))
            if resharded.row_count != 1:
                before[resharded.dim] = resharded.row_count, resharded.row_length
                after[resharded.dim] = resharded.row_count, resharded.length
        if step.gathered is not None:
            self._dims.append(resharded := _ReshardedDim.from_layout(builder, step.source, step.gathered, step.axes))
            if resharded.row_count != 1:
                before[resharded.dim] = resharded.row_count, resharded.length
                after[resharded.dim] = resharded.row_count, resharded.row_length
        self._before, self._after = _replace_dims(self._source, before), _replace_dims(self._target, after)
        self._node_axes = [_get_unflattened_index(resharded.dim, before) for resharded in self._dims]

    def write_slice(self, x: ir.Value) -> ir.Value:
        builder, (resharded,), (dim,) = self._builder, self._dims, self._node_axes

        def write() -> list[ir.Value]:
            rows = builder.reshape(x, self._source, self._before)
            chunk = builder.slice(rows, {dim: (resharded.start, resharded.start + resharded.length)})
            return [builder.reshape(chunk, self._after, self._target)]

        lengths = [
            *builder.get_guard_lengths(self._step.target.dims),
            *self._get_guarded_sizes(self._source, self._before),
            *self._get_guarded_sizes(self._after, self._target),
        ]
        result = TensorInfo(self._dtype, self._target)
        return declare_type(builder.unless_empty(lengths, write, [result])[0], result)

    def write_collective(self, x: ir.Value) -> ir.Value:
        builder, step = self._builder, self._step
        names = ["axis"] if len(self._dims) == 1 else ["split_axis", "concat_axis"]
        attributes: dict[str, int | str] = dict(zip(names, self._node_axes))
        if step.kind == "ReduceScatter":
            attributes["op"] = step.source.reduction
        x = self._reshape(x, self._source, self._before, step.source.dims)
        lengths = map(self._write_chunk_lengths, self._dims)
        result = TensorInfo(self._dtype, self._after)
        x = builder.emit_collective(step.kind, step.axes, result, x, *lengths, **attributes)
        return self._reshape(x, self._after, self._target, step.target.dims)

    def _write_chunk_lengths(self, resharded: _ReshardedDim) -> ir.Value:
        """Return a vector with the length of each member's chunk of a row."""
        builder, mesh, axes = self._builder, self._builder.mesh, self._step.axes
        members = builder.get_group(axes)
        if isinstance(resharded.entry_count, int) or len(members) <= 2:
            return builder.sizes.vector(tuple(get_dim_span(resharded.factors, mesh, member)[1] for member in members))
        # For many members and a symbolic size, one vector operation is cheaper than a formula for each.
        coordinates = [dict(zip(axes, indices)) for indices in product(*(range(mesh.sizes[axis]) for axis in axes))]
        ordered_axes = resharded.factors[0].axes[-len(axes) :]
        splits = [(mesh.sizes[axis], tuple(member[axis] for member in coordinates)) for axis in ordered_axes]
        return builder.sizes.write_chunk_lengths(resharded.entry_count, splits, resharded.stride)

    def _reshape(self, x: ir.Value, source: Shape, target: Shape, layouts: Sequence[DimLayout]) -> ir.Value:
        if source == target:
            return x
        builder, info = self._builder, TensorInfo(self._dtype, target)
        lengths = builder.get_guard_lengths(layouts) + self._get_guarded_sizes(source, target)
        (reshaped,) = builder.unless_empty(lengths, lambda: [builder.reshape(x, source, target)], [info])
        return declare_type(reshaped, info)

    def _get_guarded_sizes(self, source: Shape, target: Shape) -> list[Size]:
        """Return the sizes that must not be 0 for a Reshape to run: below opset 14, a 0 means "copy the input's size".

        A single dynamic dim needs no guard, because it is written as -1.
        """
        if self._builder.opset >= 14 or sum(not isinstance(size, int) for size in target) <= 1:
            return []
        return [size for dim, size in enumerate(target) if source[dim : dim + 1] != (size,) and not is_at_most(1, size)]


def _get_unflattened_index(dim: int, unflattened: Iterable[int]) -> int:
    """Return the index of `dim` after each dim in `unflattened` has become two. For those dims, it is the second."""
    return dim + sum(other <= dim for other in unflattened)


def _replace_dims(shape: Shape, replacements: dict[int, Shape]) -> Shape:
    return tuple(part for dim, size in enumerate(shape) for part in replacements.get(dim, (size,)))
