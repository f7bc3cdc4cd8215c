"""`Builder`: adds symbolic sizes, empty-shard guards and collectives to `NodeWriter`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce
from itertools import takewhile
from typing import Any

import onnx_ir as ir

from autoparallel.formats.communication import DOMAIN
from autoparallel.ir import TensorInfo
from autoparallel.partitioner.builder.empty_shards import EmptyShardGuards, FillValue
from autoparallel.partitioner.builder.nodes import NodeWriter, declare_type
from autoparallel.partitioner.builder.sizes import SizeWriter
from autoparallel.sharding import DimLayout, ProcessMesh, Shape, Size, get_identity_element
from autoparallel.sharding.factors import get_dim_span
from autoparallel.sharding.roles import get_sharding_axes
from autoparallel.sharding.sizes import is_at_most

_COPY_DIM, _INFER_DIM = 0, -1  # special entries of a Reshape's target


class Builder(NodeWriter):
    """Writes the nodes of one rank's program. A dist op gets it as `context.build`.

    All shapes that its methods take are local, also those in a `TensorInfo`.

    Attributes:
        mesh: The mesh of all ranks.
        rank: The rank whose program is being written.
        coordinates: The index of `rank` along each mesh axis.
        sizes: Converts symbolic sizes to tensors.
        guards: The empty-shard guards to insert when the program is finished.
        group_axes: The mesh axes of each communication group that the program uses.
    """

    def __init__(self, opset: int, mesh: ProcessMesh, rank: int, input_symbols: Iterable[str]) -> None:
        super().__init__(opset)
        self.mesh, self.rank = mesh, rank
        self.coordinates = mesh.get_coordinates(rank)
        self.sizes = SizeWriter(self, input_symbols)
        self.guards = EmptyShardGuards()
        self.group_axes: set[tuple[str, ...]] = set()

    def fill(self, info: TensorInfo, element: float) -> ir.Value:
        """Return a tensor with the type and the shape of `info` that is filled with `element`."""
        assert info.dtype and info.shape is not None
        return declare_type(self.constant_of_shape(self.sizes.vector(info.shape), element, info.dtype), info)

    def fill_with_identity(self, info: TensorInfo, reduction: str = "sum") -> ir.Value:
        """Return a tensor with the type and the shape of `info` that is filled with the identity of `reduction`."""
        return self.fill(info, _get_identity(reduction, info))

    def reshape(self, x: ir.Value, source: Shape, target: Shape, inferred_dim: int | None = None) -> ir.Value:
        """Return `x` reshaped. The target is written as a constant if the entries 0 and -1 can express it.

        Args:
            x: The input.
            source: The local shape of `x`.
            target: The local shape of the result.
            inferred_dim: A dim of `target` that may be written as -1 even if other dims are dynamic too.
        """
        if source == target:
            return x
        entries: list[Size] = [_get_reshape_entry(source, dim, size) for dim, size in enumerate(target)]
        dynamic_dims = [dim for dim, size in enumerate(target) if not isinstance(size, int)]
        is_empty = 0 in target
        if len(dynamic_dims) == 1 and not is_empty and entries[dynamic_dims[0]] != _COPY_DIM:
            inferred_dim = dynamic_dims[0]
        elif self.opset >= 14 and (is_empty or not all(isinstance(entry, int) for entry in entries)):
            return self.emit("Reshape", x, self.sizes.vector(target), allowzero=1)
        elif is_empty and x.dtype:  # without `allowzero`, a size of 0 cannot be written
            return self.fill(TensorInfo(x.dtype, target), 0)
        if inferred_dim is not None and not isinstance(entries[inferred_dim], int):
            entries[inferred_dim] = _INFER_DIM
        return self.emit("Reshape", x, self.sizes.vector(tuple(entries)))

    def slice(self, x: ir.Value, windows: Mapping[int, tuple[Size, Size]], steps: Sequence[int] = ()) -> ir.Value:
        """Return a slice of `x`.

        Args:
            x: The input.
            windows: The (start, stop) of each sliced dim, by its index. Both may be symbolic.
            steps: The step for each entry of `windows`. The default is 1.
        """
        if not windows:
            return x
        starts, stops = map(self.sizes.vector, zip(*windows.values()))
        strides = [self.constant(steps)] if set(steps) - {1} else []
        return self.emit("Slice", x, starts, stops, self.constant(list(windows)), *strides)

    def range(self, start: Size, stop: Size) -> ir.Value:
        """Return the int64 vector `start`, `start + 1`, ..., `stop - 1`."""
        return self.emit("Range", *map(self.sizes.scalar, (start, stop, 1)))

    def get_guard_lengths(self, layouts: Iterable[DimLayout]) -> list[Size]:
        """Return the `lengths` for `unless_empty`: the local sizes that may be 0 even if the global size is not.

        The first rank along a factor's axes has the largest shard, so it needs no guard for that factor.
        """
        factors = (factor for layout in layouts for factor in layout if not self.is_first_along(factor.axes))
        lengths = (get_dim_span((factor,), self.mesh, self.rank)[1] for factor in factors)
        return [length for length in lengths if not is_at_most(1, length)]

    def is_first_along(self, axes: Iterable[str]) -> bool:
        """Return True if this rank's coordinate is 0 along each of the mesh `axes`."""
        return not any(map(self.coordinates.get, axes))

    def unless_empty(
        self,
        lengths: Sequence[Size],
        write: Callable[[], Sequence[ir.Value]],
        results: Sequence[TensorInfo | None],
        reduction: str = "sum",
    ) -> Sequence[ir.Value]:
        """Write nodes that run only if this rank's shard is not empty.

        Args:
            lengths: Local sizes. The nodes are skipped if any of them is 0 at run time.
            write: Writes the nodes and returns their outputs. It must not communicate.
            results: The element type and the local shape of each output.
            reduction: If the nodes are skipped, the outputs are filled with the identity element of this reduction.

        Returns:
            One value per entry of `results`.
        """
        if not lengths:
            return write()
        if 0 in lengths:
            return [self.fill_with_identity(info, reduction) if info else ir.Value(name="") for info in results]
        sizes = tuple(sorted(set(lengths), key=str))
        condition = self.memoize(("occupied", sizes), "occupied", partial(self._write_all_positive, sizes))
        # The nodes are only marked here. `EmptyShardGuards.apply` wraps them once the program is complete.
        graph = self.block.graph
        previous_node = graph[-1] if len(graph) else None
        values = write()
        added = takewhile(lambda node: node is not previous_node, reversed(graph))
        written = [node for node in added if node not in self.shared_nodes]
        self.guards.conditions.update(dict.fromkeys(written, condition))
        for value, info in zip(values, results):
            if info and info.dtype and info.shape is not None and value.producer() in written:
                fill = FillValue(self.sizes.vector(info.shape), _get_identity(reduction, info), info.dtype)
                self.guards.fills[declare_type(value, info)] = fill
        return values

    def _write_all_positive(self, lengths: Shape) -> ir.Value:
        min_length = reduce(self.minimum, (self.sizes.vector((length,)) for length in lengths))
        return self.emit("Greater", min_length, self.constant([0]))

    def get_group(self, axes: Sequence[str]) -> tuple[int, ...]:
        """Return the ranks that differ from this one only along the mesh `axes`."""
        return self.mesh.get_group(self.rank, tuple(axes))

    def emit_collective(
        self, op_type: str, axes: Sequence[str], result: TensorInfo, /, *inputs: ir.Value, **attributes: Any
    ) -> ir.Value:
        """Append a collective, which every rank must also write, and return its output.

        Args:
            op_type: An op of the domain `ai.autoparallel`, such as "AllGather".
            axes: The mesh axes that the group spans.
            result: The element type and the local shape of the output.
            *inputs: The op's inputs.
            **attributes: The op's attributes other than `group`.
        """
        self.group_axes.add(tuple(axes))
        (output,) = self.emit_node(op_type, inputs, 1, DOMAIN, group=self.get_group(axes), **attributes)
        return declare_type(output, result)

    def all_reduce(self, x: ir.Value, info: TensorInfo, axes: Sequence[str], reduction: str = "sum") -> ir.Value:
        """Return the reduction of `x` across ranks. Every rank must write it.

        Args:
            x: This rank's contribution.
            info: The element type and the local shape of the result.
            axes: The mesh axes to reduce along. If there are none, `x` is returned.
            reduction: "sum", "max", "min" or "prod".
        """
        return self.emit_collective("AllReduce", axes, info, x, op=reduction) if axes else x

    def broadcast(self, x: ir.Value, info: TensorInfo, axes: Iterable[str]) -> ir.Value:
        """Return the `x` of the first rank along `axes`, ignoring the pipeline axis. `info` describes `x`."""
        axes = [axis for axis in axes if axis in get_sharding_axes(self.mesh)]
        return self.emit_collective("Broadcast", axes, info, x, root=self.get_group(axes)[0]) if axes else x


def _get_reshape_entry(source: Shape, dim: int, size: Size) -> Size:
    is_unchanged = dim < len(source) and source[dim] == size
    return _COPY_DIM if is_unchanged and not isinstance(size, int) else size


def _get_identity(reduction: str, info: TensorInfo) -> float:
    assert info.dtype
    element: float = get_identity_element(reduction, info.dtype.numpy()).item()
    return element
