"""Search for the cheapest sequence of operations that converts one layout of a tensor to another."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations, count
from typing import NamedTuple

from autoparallel.sharding.attr import TensorDistAttr
from autoparallel.sharding.factors import DimLayout, Factor, canonicalize_dim
from autoparallel.sharding.mesh import ProcessMesh
from autoparallel.sharding.sizes import CACHE_SIZE

LATENCY = 0.5
"""The fixed cost of a collective, in units of the global tensor's size, so that paths do not depend on sizes."""


type _Axes = tuple[str, ...]


class FactorIndex(NamedTuple):
    """The index of a dim in a layout, and the index of a factor in that dim."""

    dim: int
    factor: int


@dataclass(frozen=True)
class ReshardOp:
    """One step of a reshard path, which converts the layout `source` to `target`.

    Attributes:
        kind: The name of a collective, or one of the local operations "Slice" and "ToPartial".
        axes: The mesh axes along which the step acts.
        gathered: The factor of `source` that `axes` no longer split after the step, if any.
        scattered: The factor of `target` that `axes` newly split, if any.
    """

    kind: str
    axes: tuple[str, ...]
    source: TensorDistAttr
    target: TensorDistAttr
    gathered: FactorIndex | None = None
    scattered: FactorIndex | None = None

    @property
    def is_collective(self) -> bool:
        return self.kind not in ("Slice", "ToPartial")

    @property
    def relative_traffic(self) -> float:
        """The amount that a rank sends, as a multiple of the size of its shard of `source`."""
        group_size = self.source.mesh.get_group_size(self.axes)
        copies = {"AllGather": group_size, "AllReduce": 2, "ReduceScatter": 1, "AllToAll": 1}.get(self.kind, 0)
        return copies * (group_size - 1) / group_size

    @property
    def cost(self) -> float:
        if not self.is_collective:
            return 1e-3
        return LATENCY + self.relative_traffic / self.source.mesh.get_group_size(self.source.split_axes)


@lru_cache(CACHE_SIZE)
def find_reshard_path(source: TensorDistAttr, target: TensorDistAttr) -> tuple[ReshardOp, ...]:
    """Return the cheapest path, by Dijkstra's algorithm. A path always exists, through the replicated layout."""
    tie_breaker = count()
    frontier: list[tuple[float, int, TensorDistAttr, tuple[ReshardOp, ...]]] = [(0, next(tie_breaker), source, ())]
    seen = set()
    while True:
        cost, _, attr, path = heapq.heappop(frontier)
        if attr == target:
            return path
        if attr not in seen:
            seen.add(attr)
            for step in _iter_steps(attr, target):
                heapq.heappush(frontier, (cost + step.cost, next(tie_breaker), step.target, (*path, step)))


def get_reshard_cost(source: TensorDistAttr, target: TensorDistAttr) -> float:
    """Return the cost of the cheapest path from `source` to `target`, in units of the global tensor's size."""
    return sum(step.cost for step in find_reshard_path(source, target))


def _iter_steps(attr: TensorDistAttr, goal: TensorDistAttr) -> Iterator[ReshardOp]:
    """Yield every step that gathers or reduces `attr`, and the steps that split it or make it partial toward `goal`."""
    for size in range(1, len(attr.partial) + 1):
        for axes in combinations(attr.partial, size):
            yield ReshardOp("AllReduce", axes, attr, attr.with_partial(_remove_axes(attr.partial, axes)))
    for dim, layout in enumerate(attr.dims):
        for factor, axes, coarser in _list_coarser_layouts(layout, attr.mesh):
            gathered = attr.with_dim(dim, coarser)
            yield ReshardOp("AllGather", axes, attr, gathered, FactorIndex(dim, factor))
            for index, new_axes, finer in _iter_finer_layouts(gathered, goal):
                if new_axes == axes and index.dim != dim:
                    exchanged = gathered.with_dim(index.dim, finer)
                    yield ReshardOp("AllToAll", axes, attr, exchanged, FactorIndex(dim, factor), index)
    for index, axes, finer in _iter_finer_layouts(attr, goal):
        if attr.axes.isdisjoint(axes):
            yield ReshardOp("Slice", axes, attr, attr.with_dim(index.dim, finer), scattered=index)
        elif set(axes) <= set(attr.partial):
            scattered = attr.with_dim(index.dim, finer).with_partial(_remove_axes(attr.partial, axes))
            yield ReshardOp("ReduceScatter", axes, attr, scattered, scattered=index)
    missing_axes = _remove_axes(goal.partial, attr.partial)
    if missing_axes and attr.axes.isdisjoint(missing_axes) and (not attr.partial or attr.reduction == goal.reduction):
        yield ReshardOp("ToPartial", missing_axes, attr, attr.with_partial(attr.partial + missing_axes, goal.reduction))


def _remove_axes(axes: _Axes, removed: _Axes) -> _Axes:
    return tuple(axis for axis in axes if axis not in removed)


@lru_cache(CACHE_SIZE)
def _list_coarser_layouts(layout: DimLayout, mesh: ProcessMesh) -> tuple[tuple[int, _Axes, DimLayout], ...]:
    """Return (factor index, removed axes, resulting layout) for each way to undo the innermost splits of one factor."""
    results = []
    for index, (size, axes) in enumerate(layout):
        for axis_count in range(len(axes)):
            coarser = (*layout[:index], Factor(size, axes[:axis_count]), *layout[index + 1 :])
            results.append((index, axes[axis_count:], canonicalize_dim(coarser, mesh)))
    return tuple(results)


def _iter_finer_layouts(attr: TensorDistAttr, goal: TensorDistAttr) -> Iterator[tuple[FactorIndex, _Axes, DimLayout]]:
    """Yield (factor index, added axes, resulting dim layout) for each split that brings `attr` closer to `goal`."""
    for dim, layout in enumerate(goal.dims):
        pending = [layout]
        for finer in pending:
            for factor, axes, coarser in _list_coarser_layouts(finer, attr.mesh):
                if coarser == attr.dims[dim]:
                    yield FactorIndex(dim, factor), axes, finer
                elif coarser not in pending:
                    pending.append(coarser)
