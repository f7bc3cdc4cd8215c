"""Cuts a sequence into ranges of balanced load at minimum cost, by dynamic programming on plain arrays."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from autoparallel.sharding import Array

# These two values are untuned.
RESOLUTION = 256
"""The approximate number of candidate cut positions. The planning time is quadratic in it."""
POINTS_PER_STAGE = 16
"""The minimum number of candidate cut positions per stage."""
EMPTY_STAGE_SECONDS = 1e3
"""The cost of an empty stage, which exceeds that of any cut."""
_IMBALANCE_COST = 1e-9  # seconds; only breaks ties between cuts of equal cost


@dataclass(frozen=True)
class Capacity:
    """The capacity of a stage's devices. `memory` and `speed` are relative to those of the other stages."""

    memory: float = 1
    speed: float = 1
    weight_limit: float = math.inf  # bytes per rank; exceeded only if no cut satisfies it


class Load(NamedTuple):
    """A weight's bytes or an op's time. It counts once in every range that contains any of its positions."""

    amount: float
    positions: Sequence[int]  # ascending


def select_cut_points(loads: Collection[Load], costs: Array, named_cuts: Collection[int], stage_count: int) -> Array:
    """Return the *points*: the positions before which a cut is tried, including both ends and `named_cuts`.

    The sequence is divided into bands of equal load, and the cheapest position of each band is selected. `costs` has
    the cost of a cut before each position, and one more entry for the end.
    """
    increments = np.zeros(len(costs))
    for amount, positions in loads:
        increments[np.add(positions, 1)] += amount
    load_before = np.cumsum(increments)
    count = max(RESOLUTION, POINTS_PER_STAGE * stage_count)
    if len(costs) <= count or not load_before[-1]:
        bands = np.arange(len(costs)) * count // len(costs)
    else:
        bands = (load_before * (count / load_before[-1])).astype(int)
    by_band_and_cost = np.lexsort((costs[1:-1], bands[1:-1])) + 1
    _, first_indices = np.unique(bands[by_band_and_cost], return_index=True)
    cheapest = by_band_and_cost[first_indices]
    return np.unique([0, len(costs) - 1, *named_cuts, *cheapest[costs[cheapest] < np.inf]])


def compute_range_loads(loads: Collection[Load], points: Array) -> Array:
    """Return a matrix whose entry (i, j) is the load between points i and j."""
    # A mark at (a, b) counts for all ranges that start at or before a, and end at or after b.
    marks = np.zeros((len(points), len(points)))
    for amount, positions in loads:
        if len(positions) == 1:  # fast path for the common case
            cell = points.searchsorted(positions[0], "right") - 1
            marks[cell, cell + 1] += amount
            continue
        cells = np.unique(np.searchsorted(points, positions, "right") - 1)
        # A range that contains k of the cells contains k - 1 adjacent pairs, so the amount is counted once.
        marks[cells, cells + 1] += amount
        marks[cells[:-1], cells[1:] + 1] -= amount
    return marks[::-1].cumsum(0)[::-1].cumsum(1)


def compute_min_peak(loads: Sequence[Array]) -> float:
    """Return the lowest achievable maximum stage load. `loads` has a matrix per stage, infinite for invalid ranges."""
    peaks = loads[0][0]  # indexed by the point at which the previous stages end
    for load in loads[1:]:
        peaks = np.maximum(peaks[:, None], load).min(0)
    return float(peaks[-1])


def find_cheapest_cuts(loads: Sequence[Array], costs: Array, limit: float) -> tuple[float, list[int]]:
    """Return the cost of the cheapest cuts that keep all loads within `limit`, and the end point of each stage."""
    best = np.full(len(costs), np.inf)  # indexed by the point at which the previous stages end
    best[0] = 0
    starts = []
    empty_stage_costs = EMPTY_STAGE_SECONDS * np.eye(len(costs))
    for load in loads:
        imbalance = _IMBALANCE_COST * (load / (limit or 1)) ** 2
        totals = np.where(load <= limit, best[:, None] + empty_stage_costs + imbalance + costs, np.inf)
        starts.append(totals.argmin(0))
        best = totals.min(0)
    ends = [len(costs) - 1]
    for start in reversed(starts[1:]):
        ends.append(int(start[ends[-1]]))
    return float(best[-1]), ends[::-1]
