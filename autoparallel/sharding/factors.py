"""The layout of one dim: a product of factors, major first, each split over zero or more mesh axes."""

from collections.abc import Container, Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from autoparallel.sharding.mesh import ProcessMesh
from autoparallel.sharding.sizes import CACHE_SIZE, Shape, Size, exact_quotient, minimum, product, quotient


class Factor(NamedTuple):
    """A factor of a dim, with `size` entries.

    It is split over the first of `axes` as by `numpy.array_split`, then each chunk over the second, and so on.
    """

    size: Size
    axes: tuple[str, ...] = ()

    def get_span(self, mesh: ProcessMesh, coordinates: Mapping[str, int]) -> tuple[Size, Size]:
        """Return the offset and the length of the shard on the rank that has these `coordinates`."""
        offset: Size = 0
        length = self.size
        for axis in self.axes:
            start, length = _get_chunk_span(length, mesh.sizes[axis], coordinates[axis])
            offset = offset + start
        return offset, length

    def __str__(self) -> str:
        size = str(self.size) if str(self.size).replace("_", "").isalnum() else f"({self.size})"
        return f"{size}:{'+'.join(self.axes)}" if self.axes else size


type DimLayout = tuple[Factor, ...]


@lru_cache(CACHE_SIZE)
def _get_chunk_span(size: Size, chunk_count: int, index: int) -> tuple[Size, Size]:
    """Return the offset and the length of chunk `index` when `size` entries are split as by `numpy.array_split`."""
    min_length = quotient(size, chunk_count)
    if exact_quotient(size, chunk_count) is not None:
        return min_length * index, min_length
    offset = min_length * index + minimum(index, size - min_length * chunk_count) if index else 0
    return offset, quotient(size + (chunk_count - 1 - index), chunk_count)


def get_dim_axes(layout: DimLayout) -> tuple[str, ...]:
    """Return the mesh axes that split a dim, major first."""
    return tuple(axis for factor in layout for axis in factor.axes)


def get_dim_size(layout: DimLayout) -> Size:
    """Return the global size of a dim."""
    return product(factor.size for factor in layout)


def format_dim(layout: DimLayout) -> str:
    """Return a dim's entry in the layout syntax, such as `_`, `x+y` or `3*12:tp*64`."""
    return "*".join(map(str, layout)) if len(layout) > 1 else "+".join(layout[0].axes) or "_"


def is_contiguous(layout: DimLayout) -> bool:
    """Return True if every rank holds one contiguous range of the dim."""
    return not get_dim_axes(layout[1:])


@lru_cache(CACHE_SIZE)
def get_dim_span(layout: DimLayout, mesh: ProcessMesh, rank: int) -> tuple[Size, Size]:
    """Return the global index of the first entry that `rank` holds, and the number of entries that it holds."""
    coordinates = mesh.get_coordinates(rank)
    offset: Size = 0
    length: Size = 1
    for factor in layout:
        start, count = factor.get_span(mesh, coordinates)
        offset, length = offset * factor.size + start, length * count
    return offset, length


@lru_cache(CACHE_SIZE)
def canonicalize_dim(layout: DimLayout, mesh: ProcessMesh) -> DimLayout:
    """Return the canonical form of `layout`: adjacent factors are merged wherever that changes no shard."""
    factors: list[Factor] = []
    for size, axes in layout:
        factor = Factor(size, tuple(axis for axis in axes if mesh.sizes[axis] > 1))
        while factors and (merged := _merge_factors(factors[-1], factor, mesh)):
            factor = merged
            factors.pop()
        if factor != Factor(1):
            factors.append(factor)
    size = get_dim_size(layout)
    return tuple(factors) if factors and size != 0 else (Factor(size),)


def _merge_factors(major: Factor, minor: Factor, mesh: ProcessMesh) -> Factor | None:
    """Return one factor that gives the same shards as `major` times `minor`, or None if there is none."""
    local_size = exact_quotient(major.size, mesh.get_group_size(major.axes))
    if local_size == 1 or minor == Factor(1) or (local_size is not None and not minor.axes):
        return Factor(major.size * minor.size, major.axes + minor.axes)
    return None


def restrict_dim(layout: DimLayout, axes: Container[str], mesh: ProcessMesh) -> DimLayout:
    """Return `layout` without the splits over mesh axes that are not in `axes`."""
    factors = (Factor(size, tuple(axis for axis in old_axes if axis in axes)) for size, old_axes in layout)
    return canonicalize_dim(tuple(factors), mesh)


def join_dims(layouts: Iterable[DimLayout], mesh: ProcessMesh) -> DimLayout:
    """Return the layout of the dim that results from flattening dims that have these `layouts`."""
    return canonicalize_dim(tuple(factor for layout in layouts for factor in layout), mesh)


@lru_cache(CACHE_SIZE)
def divide_dim(layout: DimLayout, sizes: Shape, mesh: ProcessMesh) -> tuple[DimLayout, ...] | None:
    """Return the layouts of the dims that result from reshaping a dim to `sizes`. This inverts `join_dims`.

    Return None if the shards cannot be described by one layout per new dim.
    """
    remaining = list(layout)
    parts: list[DimLayout] = []
    for size in sizes[:-1]:
        part: list[Factor] = []
        while size != 1:
            if not remaining:
                return None
            factor = remaining.pop(0)
            if (cofactor := exact_quotient(size, factor.size)) is not None:
                part.append(factor)
                size = cofactor
            elif halves := _divide_factor(factor, size, mesh):
                part.append(halves[0])
                remaining.insert(0, halves[1])
                break
            else:
                return None
        parts.append(canonicalize_dim(tuple(part), mesh))
    return (*parts, canonicalize_dim(tuple(remaining), mesh))


def _divide_factor(factor: Factor, major_size: Size, mesh: ProcessMesh) -> tuple[Factor, Factor] | None:
    """Return a major factor of `major_size` and a minor factor that give the same shards as `factor`, or None."""
    minor_size = exact_quotient(factor.size, major_size)
    if minor_size is not None:
        for count in range(len(factor.axes) + 1):
            halves = Factor(major_size, factor.axes[:count]), Factor(minor_size, factor.axes[count:])
            if _merge_factors(*halves, mesh):
                return halves
    return None


@lru_cache(CACHE_SIZE)
def overlay_dims(outer: DimLayout, inner: DimLayout, mesh: ProcessMesh) -> DimLayout | None:
    """Return a layout that has the splits of both `outer` and `inner`, or None if their factors are incompatible.

    Where both split the same factor, the axes of `outer` come first.
    """
    if not get_dim_axes(outer) or not get_dim_axes(inner):
        return outer if get_dim_axes(outer) else inner
    if len(outer) == len(inner) == 1:
        return (Factor(outer[0].size, outer[0].axes + inner[0].axes),)
    for template in (outer, inner):
        sizes = tuple(factor.size for factor in template)
        outer_parts, inner_parts = divide_dim(outer, sizes, mesh), divide_dim(inner, sizes, mesh)
        if len(template) > 1 and outer_parts and inner_parts:
            parts = [overlay_dims(a, b, mesh) for a, b in zip(outer_parts, inner_parts)]
            if all(parts):
                return join_dims(filter(None, parts), mesh)
    return None
