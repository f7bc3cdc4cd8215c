"""`TensorDistAttr`, the layout of a tensor on a mesh, and conversions between global arrays and shards."""

from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from autoparallel.errors import InputError
from autoparallel.sharding.annotation import Annotation
from autoparallel.sharding.factors import (
    DimLayout,
    Factor,
    canonicalize_dim,
    format_dim,
    get_dim_axes,
    get_dim_size,
    get_dim_span,
    restrict_dim,
)
from autoparallel.sharding.mesh import ProcessMesh
from autoparallel.sharding.sizes import Shape, Size, evaluate, substitute

type Array = NDArray[Any]
REDUCTIONS = ("sum", "max", "min", "prod")


@dataclass(frozen=True)
class TensorDistAttr:
    """The layout of one tensor on a mesh.

    Instances are canonical: two layouts compare equal if they put every element on the same ranks.

    Attributes:
        mesh: The mesh that the tensor is distributed over.
        dims: The layout of each dim. Empty if the tensor's number of dims is unknown.
        partial: The mesh axes along which ranks hold partial values that `reduction` must still combine.
        reduction: "sum", "max", "min" or "prod".
        stage: The pipeline stage that produces the tensor.
    """

    mesh: ProcessMesh
    dims: tuple[DimLayout, ...]
    partial: tuple[str, ...] = ()
    reduction: str = "sum"
    stage: int = 0

    def __post_init__(self) -> None:
        mesh = self.mesh
        partial = tuple(axis for axis in mesh.axes if axis in self.partial and mesh.sizes[axis] > 1)
        object.__setattr__(self, "dims", tuple(canonicalize_dim(dim, mesh) for dim in self.dims))
        object.__setattr__(self, "partial", partial)
        object.__setattr__(self, "reduction", self.reduction if partial else "sum")

    @classmethod
    def replicated(cls, mesh: ProcessMesh, shape: Shape | None) -> TensorDistAttr:
        """Return the layout in which every rank holds the complete tensor.

        Args:
            mesh: The mesh of the layout.
            shape: The global shape, or None if the number of dims is unknown.
        """
        return cls(mesh, tuple((Factor(size),) for size in shape or ()))

    @classmethod
    def parse(cls, text: str, mesh: ProcessMesh, shape: Shape | None) -> TensorDistAttr:
        """Parse a layout such as `dp,3*12:tp*64` or `_,_ sum(tp)`.

        Args:
            text: One entry per dim, optionally followed by a pending reduction.
            mesh: The mesh whose axes `text` names.
            shape: The global shape of the tensor.

        Raises:
            InputError: If `text` is malformed, does not fit `shape` or `mesh`, or contains `?`.
        """
        annotation = Annotation.parse(text, mesh, shape or ())
        if None in annotation.dims:
            raise InputError(f"the layout {text!r} leaves a dim open; replace each ? with _ or a mesh axis")
        return cls(mesh, tuple(filter(None, annotation.dims)), annotation.partial, annotation.reduction)

    def __str__(self) -> str:
        suffix = f" {self.reduction}({'+'.join(self.partial)})" if self.partial else ""
        return (",".join(map(format_dim, self.dims)) + suffix).strip()

    def __repr__(self) -> str:
        return f"TensorDistAttr({str(self)!r})"

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.dims, self.partial, self.reduction))

    @cached_property
    def shape(self) -> Shape:
        """The global shape."""
        return tuple(map(get_dim_size, self.dims))

    @cached_property
    def split_axes(self) -> tuple[str, ...]:
        """The mesh axes that split some dim, in the order of the dims."""
        return tuple(axis for dim in self.dims for axis in get_dim_axes(dim))

    @cached_property
    def axes(self) -> frozenset[str]:
        """The mesh axes along which ranks hold different data: the split axes and the partial axes."""
        return frozenset(self.split_axes + self.partial)

    @property
    def placement_key(self) -> Hashable:
        """A key for how elements are assigned to ranks. It ignores the size of each dim that has a single factor."""
        return tuple(dim if len(dim) > 1 else dim[0].axes for dim in self.dims)

    @property
    def dims_mapping(self) -> list[int]:
        """For each dim, the index of the first mesh axis that splits it, or -1 if it is replicated."""
        return [self.mesh.axes.index(axes[0]) if (axes := get_dim_axes(dim)) else -1 for dim in self.dims]

    @cached_property
    def owner_ranks(self) -> tuple[int, ...]:
        """The lowest rank that holds each distinct shard."""
        return self.mesh.get_group(0, tuple(axis for axis in self.mesh.axes if axis in self.axes))

    def with_dim(self, index: int, layout: DimLayout) -> TensorDistAttr:
        """Return a copy in which the dim at `index` has the given `layout`."""
        return replace(self, dims=(*self.dims[:index], layout, *self.dims[index + 1 :]))

    def with_partial(self, axes: tuple[str, ...], reduction: str | None = None) -> TensorDistAttr:
        """Return a copy that is partial along exactly `axes`. If `reduction` is None, keep the current one."""
        return replace(self, partial=axes, reduction=reduction or self.reduction)

    def restrict(self, axes: Container[str]) -> TensorDistAttr:
        """Return a copy that is replicated along every mesh axis that is not in `axes`."""
        dims = tuple(restrict_dim(dim, axes, self.mesh) for dim in self.dims)
        return replace(self, dims=dims, partial=tuple(axis for axis in self.partial if axis in axes))

    def bind(self, sizes: Mapping[str, Size]) -> TensorDistAttr:
        """Return a copy in which each symbol that is a key of `sizes` is replaced by its size."""
        dims = tuple(tuple(Factor(substitute(size, sizes), axes) for size, axes in dim) for dim in self.dims)
        return replace(self, dims=dims)

    def get_local_shape(self, rank: int) -> Shape:
        """Return the shape of the shard that `rank` holds."""
        return tuple(get_dim_span(dim, self.mesh, rank)[1] for dim in self.dims)

    def get_shard(self, array: Array, rank: int) -> Array:
        """Return the shard of a global array that one rank holds.

        Args:
            array: The global tensor. All sizes of this layout must be integers; see `bind`.
            rank: The rank that holds the shard.

        Returns:
            A view of `array` if the shard is contiguous in each dim. Otherwise it may be a copy.
        """
        if not self.split_axes:
            return array
        factored_shape, slices, local_shape = get_shard_slices(self, rank)
        return array.reshape(factored_shape)[slices].reshape(local_shape)

    def get_shard_view(self, array: Array, rank: int) -> Array:
        """Return the elements of `get_shard(array, rank)` with one dim per factor, so that the result is a view."""
        factored_shape, slices, _ = get_shard_slices(self, rank)
        return array.reshape(factored_shape)[slices] if slices else array


@lru_cache(1024)
def get_shard_slices(attr: TensorDistAttr, rank: int) -> tuple[tuple[int, ...], tuple[slice, ...], tuple[int, ...]]:
    """Return the global shape with one dim per factor, the slice of each factor on `rank`, and the local shape."""
    coordinates = attr.mesh.get_coordinates(rank)
    factors = [factor for dim in attr.dims for factor in dim]
    spans = [factor.get_span(attr.mesh, coordinates) for factor in factors]
    factored_shape = tuple(evaluate(factor.size, {}) for factor in factors)
    local_shape = tuple(evaluate(size, {}) for size in attr.get_local_shape(rank))
    return factored_shape, tuple(slice(start, start + length) for start, length in spans), local_shape


def assemble_shards(attr: TensorDistAttr, shards: Mapping[int, Array], sizes: Mapping[str, int]) -> Array:
    """Return the global array that consists of `shards`.

    Args:
        attr: The layout of the shards.
        shards: The shard of each rank in `attr.owner_ranks`.
        sizes: The size of each symbol. Needed only for dims that have several factors.
    """
    if not attr.split_axes:
        return shards[0]
    symbol_sizes = tuple(sizes.items()) if any(len(dim) > 1 for dim in attr.dims) else ()
    bound_attr, shape = _bind_to_shards(attr, tuple(shards[rank].shape for rank in attr.owner_ranks), symbol_sizes)
    result = np.empty(shape, shards[0].dtype)
    for rank in attr.owner_ranks if result.size else ():
        factored_shape, slices, _ = get_shard_slices(bound_attr, rank)
        target = result.reshape(factored_shape)[slices]
        target[...] = shards[rank].reshape(target.shape)
    return result


@lru_cache(256)
def _bind_to_shards(
    attr: TensorDistAttr, shapes: tuple[tuple[int, ...], ...], sizes: tuple[tuple[str, int], ...]
) -> tuple[TensorDistAttr, tuple[int, ...]]:
    """Return `attr` with integer sizes, and the global shape, given the `shapes` of the owner ranks' shards."""
    local_shapes = dict(zip(attr.owner_ranks, shapes))
    dims = []
    for index, dim in enumerate(attr.dims):
        if len(dim) == 1:
            group = attr.mesh.get_group(0, dim[0].axes)
            dim = (Factor(sum(local_shapes[rank][index] for rank in group), dim[0].axes),)
        dims.append(dim)
    bound_attr = replace(attr, dims=tuple(dims)).bind(dict(sizes))
    return bound_attr, tuple(evaluate(size, {}) for size in bound_attr.shape)


def get_identity_element(reduction: str, dtype: DTypeLike) -> Array:
    """Return the identity element of `reduction` as a scalar of `dtype`."""
    dtype = np.dtype(dtype)
    if reduction in ("sum", "prod"):
        return np.array(reduction == "prod").astype(dtype)
    if dtype.kind in "iu":
        return np.array(np.iinfo(dtype.name).min if reduction == "max" else np.iinfo(dtype.name).max, dtype)
    if dtype.kind == "b":
        return np.array(reduction == "min")
    return np.array(-np.inf if reduction == "max" else np.inf).astype(dtype)
