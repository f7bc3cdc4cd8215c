from itertools import combinations_with_replacement, pairwise

import numpy as np
import pytest

from autoparallel.planner.pipeline.balance import (
    Load,
    compute_min_peak,
    compute_range_loads,
    find_cheapest_cuts,
    select_cut_points,
)


@pytest.mark.parametrize("seed", range(20))
def test_cuts_match_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    length, stages = 9, int(rng.integers(2, 5))
    uses = [sorted(set(rng.integers(0, length, rng.integers(1, 4)).tolist())) for _ in range(12)]
    loads = [Load(float(rng.integers(1, 20)), positions) for positions in uses]
    costs = np.append(rng.integers(1, 50, length) / 1e3, 0)

    def compute_peak(ends):
        spans = pairwise([0, *ends])
        return max(sum(size for size, positions in loads if any(a <= p < b for p in positions)) for a, b in spans)

    points = select_cut_points(loads, costs, (), stages)
    matrix = np.where(points[:, None] > points, np.inf, compute_range_loads(loads, points))
    all_cuts = [(*cuts, length) for cuts in combinations_with_replacement(range(length + 1), stages - 1)]
    min_peak = min(map(compute_peak, all_cuts))
    assert compute_min_peak([matrix] * stages) == min_peak

    _, ends = find_cheapest_cuts([matrix] * stages, costs[points], min_peak + 10)
    allowed = [
        option for option in all_cuts if compute_peak(option) <= min_peak + 10 and len({0, *option}) == stages + 1
    ]
    assert compute_peak(ends) <= min_peak + 10
    assert costs[ends].sum() == pytest.approx(min(costs[list(option)].sum() for option in allowed))


def test_long_sequence_keeps_cheapest_point_between_loads():
    loads = [Load(1, [position]) for position in range(0, 5000, 100)]
    costs = np.ones(5001)
    costs[37::100] = 0.5
    assert select_cut_points(loads, costs, [2222], 4).tolist() == sorted([0, 2222, 5000, *range(37, 5000, 100)])
