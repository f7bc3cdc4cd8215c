"""A 0-1 integer program, solved by HiGHS. Each variable has a time, a collective count and a weight size in bytes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import highspy
import numpy as np

from autoparallel.planner.cost.model import Cost
from autoparallel.planner.search.highs import build_solver_error, minimize
from autoparallel.sharding import Array

TOLERANCE = 0.05
"""Among plans within this fraction of the cheapest, the least communication wins. The cost model's error is larger."""
UNEVEN_SHARD_FACTOR = 1.9
"""The factor by which uneven shards alone can make two splits of a weight differ, as with 5 heads on 4 ranks.

It is below 2, the factor by which replication on two ranks increases the bytes. The value is untuned.
"""
MAX_PENALTY_ROUNDS = 6
"""The maximum number of communication penalties that are tried to choose among near ties. Untuned."""
NEGLIGIBLE_WEIGHT = 1e-3
"""A weight below this fraction of a rank's, such as a norm's scale, may be replicated to save a collective. Untuned."""

_MIN_IMPROVEMENT = 1e-5  # a smaller relative improvement is rounding error

type _Bound = tuple[Array, float]
"""A coefficient for each variable, and the upper bound of their sum."""


class _Row(NamedTuple):
    coefficients: Mapping[int, float]
    lower: float
    upper: float


class Problem:
    def __init__(self, exact: bool, prefers_few_collectives: bool) -> None:
        self._exact, self._prefers_few_collectives = exact, prefers_few_collectives
        self._costs: list[Cost] = []
        self._bytes: list[float] = []
        self._choices: list[list[int]] = []
        self._excluded: list[int] = []
        self._last_resorts: list[int] = []
        self._rows: list[_Row] = []
        self._last_gap = 0.0
        self.gap = 0.0
        """The relative optimality gap of the solution's time. It is nonzero only if the solver hit its work limit."""

    def add_variable(self, cost: Cost, weight_bytes: float = 0, is_last_resort: bool = False) -> int:
        """Add a variable and return its index. A last resort may be 1 only if the problem is otherwise infeasible."""
        if is_last_resort:
            self._last_resorts.append(len(self._costs))
        self._costs.append(cost)
        self._bytes.append(weight_bytes)
        return len(self._costs) - 1

    def require_one_of(self, variables: Sequence[int]) -> None:
        self._choices.append(list(variables))
        self._rows.append(_Row(dict.fromkeys(variables, 1), 1, 1))

    def require_equal_sums(self, left: Sequence[int], right: Sequence[int]) -> None:
        self._rows.append(_Row(dict.fromkeys(left, 1) | dict.fromkeys(right, -1), 0, 0))

    def require_at_most(self, left: Sequence[int], right: Sequence[int]) -> None:
        self._rows.append(_Row(dict.fromkeys(right, 1) | dict.fromkeys(left, -1), 0, np.inf))

    def solve(self, limit: float, slack: float, start: Array | None = None) -> Array:
        """Return a mask of the variables that are 1 in the cheapest solution with at most `limit` weight bytes.

        If there is none, the limit is raised to the minimum weight bytes of any solution plus `slack`.
        """
        seconds, counts, traffic = np.array(self._costs).T
        collectives = counts + traffic
        weight_bytes = np.array(self._bytes)
        bounds = [(weight_bytes, limit)] if limit < np.inf else []
        best = self._minimize(seconds, bounds, start)
        self.gap = self._last_gap
        if best is None:
            smallest = self._minimize(weight_bytes, [])
            if smallest is None and self._last_resorts:
                self._allow_last_resorts()
                return self.solve(limit, slack)
            if smallest is None:
                raise build_solver_error("it found no plan, although replicating every value is feasible")
            return self.solve(weight_bytes @ smallest * (1 + 1e-6) + slack, slack, smallest)
        if not (self._prefers_few_collectives and collectives @ best) or self.gap > TOLERANCE:
            return best
        return self._minimize_collectives(best, seconds, collectives, bounds)

    def _allow_last_resorts(self) -> None:
        """Enable the smallest set of last-resort variables that makes the problem feasible."""
        resorts, self._last_resorts = self._last_resorts, []
        fewest = self._minimize(np.isin(range(len(self._costs)), resorts).astype(float), [])
        self._excluded += [] if fewest is None else [variable for variable in resorts if not fewest[variable]]

    def _minimize_collectives(self, best: Array, seconds: Array, collectives: Array, bounds: list[_Bound]) -> Array:
        """Return the solution with the least communication whose time is within `TOLERANCE` of that of `best`."""
        budget, min_collective = seconds @ best * (1 + TOLERANCE), collectives[collectives > 0].min()
        if self._exact:
            objective = collectives / min_collective + seconds / budget
            candidate = self._minimize(objective, [*bounds, (seconds, budget)], best)
            return best if candidate is None else candidate
        # A bound on the time gives a knapsack problem, which can take minutes. So collectives get a penalty instead:
        # first the highest that can matter, then the one at which the plans on both sides of the budget tie.
        if bounds:
            self._keep_weights_split(best, NEGLIGIBLE_WEIGHT * bounds[0][1])
        penalty, too_slow = (budget - seconds @ best) / min_collective, None
        for _ in range(MAX_PENALTY_ROUNDS):
            objective = seconds + penalty * collectives
            candidate = self._minimize(objective, bounds, best)
            if candidate is None or objective @ candidate >= objective @ best * (1 - _MIN_IMPROVEMENT):
                return best
            if seconds @ candidate <= budget:
                best = candidate
            else:
                too_slow = candidate
            if too_slow is None:
                return best
            penalty = (seconds @ too_slow - seconds @ best) / (collectives @ best - collectives @ too_slow)
        return best

    def _keep_weights_split(self, solution: Array, negligible: float) -> None:
        """Forbid replicating a weight that `solution` splits. Choosing which to replicate is a knapsack problem."""
        weight_bytes = np.array(self._bytes)
        for variables in self._choices:
            current_bytes = weight_bytes[variables] @ solution[variables]
            limit = UNEVEN_SHARD_FACTOR * current_bytes + negligible
            self._excluded += [variable for variable in variables if weight_bytes[variable] > limit]

    def _minimize(self, objective: Array, bounds: list[_Bound], start: Array | None = None) -> Array | None:
        """Return the solution that minimizes `objective`, or None if the problem is infeasible."""
        program = self._build_relaxation(objective, bounds)
        solution, self._last_gap = minimize(program, self._choices, start, self._exact)
        return solution

    def _build_relaxation(self, objective: Array, bounds: list[_Bound]) -> highspy.HighsLp:
        """Return the linear program with variables in [0, 1]. Each of `bounds` is scaled so that its limit is 1."""
        scaled = (coefficients / limit for coefficients, limit in bounds if limit)
        rows = self._rows + [_Row({int(col): row[col] for col in np.flatnonzero(row)}, -np.inf, 1) for row in scaled]
        count = len(objective)
        program = highspy.HighsLp()
        program.num_col_, program.num_row_ = count, len(rows)
        # The solver's tolerances are absolute, and plans can differ in cost by only nanoseconds.
        program.col_cost_ = (objective * (1e6 / max(objective.max(), 1e-12))).tolist()
        program.col_lower_ = np.zeros(count)
        program.col_upper_ = np.isin(range(count), self._excluded + self._last_resorts, invert=True).astype(np.float64)
        program.row_lower_, program.row_upper_ = [row.lower for row in rows], [row.upper for row in rows]
        matrix = program.a_matrix_
        matrix.format_ = highspy.MatrixFormat.kRowwise
        matrix.start_ = np.cumsum([0, *(len(row.coefficients) for row in rows)]).tolist()
        matrix.index_ = [index for row in rows for index in row.coefficients]
        matrix.value_ = [value for row in rows for value in row.coefficients.values()]
        return program
