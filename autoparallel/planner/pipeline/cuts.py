"""Chooses where to cut the op order: among the nearly optimally balanced cuts, those with the cheapest transfers."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from autoparallel.errors import InputError
from autoparallel.plan import Tensor
from autoparallel.planner.pipeline import balance
from autoparallel.planner.pipeline.balance import Capacity, Load, compute_min_peak, compute_range_loads
from autoparallel.planner.pipeline.order import OpOrder
from autoparallel.planner.search.weight_bound import WEIGHT_SLACK
from autoparallel.sharding import Array

# These three values were not tuned on measurements.
TIME_SLACK = 0.02
"""The fraction by which the time of the slowest stage may exceed that of the best balance."""
WEIGHT_COPY_COST = 0.01
"""The cost of storing a weight on both sides of a cut, as a fraction of the time to send it."""
CONTAINER_SECONDS = 1.0
"""The cost of sending a sequence or an optional, whose size is unknown."""


@dataclass(frozen=True)
class _CutProblem:
    """The positions before `end` are cut into stages. Any later positions run on the first stage again."""

    costs: Array  # for each position and for the end: the seconds to send all tensors that cross a cut before it
    weights: Sequence[Load]
    op_times: Sequence[Load]  # seconds; empty if the stages are balanced by weight bytes
    named_cuts: Collection[int]

    @property
    def end(self) -> int:
        return len(self.costs) - 1

    def compute_loads(self, capacities: Sequence[Capacity]) -> tuple[Array, list[Array]]:
        """Return the candidate points and, for each stage, the load of each range between two points."""
        clipped = (Load(amount, [use for use in uses if use < self.end]) for amount, uses in self.weights)
        weights = [load for load in clipped if load.positions]
        points = balance.select_cut_points(self.op_times or weights, self.costs, self.named_cuts, len(capacities))
        weight_loads = [compute_range_loads(weights, points)] * len(capacities)
        if returning := sum(load.amount for load in self.weights if load.positions[-1] >= self.end):
            others = [load for load in self.weights if load.positions[-1] < self.end]
            weight_loads[0] = returning + compute_range_loads(others, points)
        if self.op_times:
            crossing = self.costs[points] / 2  # each side of a cut pays half
            seconds = compute_range_loads(self.op_times, points)
            loads = [seconds / capacity.speed + crossing + crossing[:, None] for capacity in capacities]
        else:
            max_memory = max(capacity.memory for capacity in capacities)
            loads = [load * (max_memory / capacity.memory) for load, capacity in zip(weight_loads, capacities)]
        invalid = self._mask_invalid_ranges(points)
        over_limit = (weight_load > capacity.weight_limit for weight_load, capacity in zip(weight_loads, capacities))
        return points, [np.where(invalid | exceeds, np.inf, load) for load, exceeds in zip(loads, over_limit)]

    def compute_min_excess(self, capacities: Sequence[Capacity]) -> float:
        """Return the minimum number of bytes by which some stage must exceed its weight limit."""
        _, weight_loads = replace(self, op_times=()).compute_loads([Capacity()] * len(capacities))
        return compute_min_peak([load - capacity.weight_limit for load, capacity in zip(weight_loads, capacities)])

    def _mask_invalid_ranges(self, points: Array) -> Array:
        """Return a mask of the ranges that end before they start, or that contain one of `named_cuts`."""
        starts, stops = points[:, None], points
        invalid: Array = starts > stops
        for position in self.named_cuts:
            invalid |= (starts < position) & (position < stops)
        return invalid


def choose_cuts(order: OpOrder, capacities: Sequence[Capacity], by_time: bool, named_cuts: Mapping[int, str]) -> Array:
    """Return the stage of each position of `order`.

    Args:
        order: The ordered nodes.
        capacities: One entry for each stage.
        by_time: Balance the time of the stages if True, and else their weight bytes.
        named_cuts: The positions at which the user requires a stage to start, each with the value name that was given.
    """
    problems = _build_problems(order, by_time, named_cuts)
    options = [problem.compute_loads(capacities) for problem in problems]
    peak = min(compute_min_peak(loads) for _, loads in options)
    if peak == np.inf:  # no cut satisfies the limits, so raise all of them by the minimum that admits one
        excess = min(problem.compute_min_excess(capacities) for problem in problems)
        relaxed = [replace(capacity, weight_limit=capacity.weight_limit + excess + 1) for capacity in capacities]
        return choose_cuts(order, relaxed, False, named_cuts)
    total_bytes = sum(load.amount for load in problems[0].weights)
    limit = peak * (1 + TIME_SLACK) if by_time else peak + WEIGHT_SLACK * total_bytes
    solutions = []
    for problem, (points, loads) in zip(problems, options):
        cost, ends = balance.find_cheapest_cuts(loads, problem.costs[points], limit)
        solutions.append((cost, points[ends].tolist()))
    _, stage_ends = min(solutions)
    return np.searchsorted(stage_ends, np.arange(order.length), "right") % len(capacities)


def _build_problems(order: OpOrder, by_time: bool, named_cuts: Mapping[int, str]) -> list[_CutProblem]:
    """Return the linear problem and, if a weight is shared, one whose last ops run on the first stage again."""
    dataflow = order.dataflow
    uses: dict[Tensor, set[int]] = defaultdict(set)
    for node, tensors in order.sources.items():
        for tensor in tensors | dataflow.get_sources(dataflow.controls[node]):
            uses[tensor].add(order.positions[node])
    weights = [Load(size, sorted(uses[tensor])) for tensor, size in dataflow.resident_bytes.items() if tensor in uses]
    op_times = [Load(dataflow.seconds[node], [index]) for node, index in order.positions.items()] if by_time else []
    costs = _compute_cut_costs(order, uses)
    for position, name in named_cuts.items():
        if costs[position] == np.inf:
            raise InputError(
                f"no stage can end with '{name}': a value whose type is not known would have to be sent.\n"
                "Declare the types of custom ops' results in the model, or cut elsewhere."
            )
    linear = _CutProblem(np.append(costs, 0), weights, op_times, named_cuts)
    # Returning to the first stage reduces throughput: while it waits for the last, it cannot start a micro-batch.
    is_training = bool(dataflow.sharded.graph.loss_and_gradient_ops)
    end = None if by_time or named_cuts or is_training else _find_return_position(weights, costs)
    return [linear, replace(linear, costs=costs[: end + 1])] if end and costs[end] < np.inf else [linear]


def _compute_cut_costs(order: OpOrder, uses: Mapping[Tensor, set[int]]) -> Array:
    """Return the cost of a cut before each position. It is infinite if a value of unknown type would cross the cut."""
    dataflow, sharded = order.dataflow, order.dataflow.sharded
    changes = np.zeros(order.length + 1, np.int64)  # integer nanoseconds, so that equal cuts have equal costs
    is_forbidden = np.zeros(order.length, bool)
    for tensor, use_positions in uses.items():
        producer_position = order.positions.get(tensor.producer)
        positions = use_positions if producer_position is None else use_positions | {producer_position}
        first, stop = min(positions) + 1, max(positions) + 1
        if producer_position is None:  # a second copy of a weight costs no time, only memory, so its cost is small
            seconds = sharded.weights.get(tensor, 0) / dataflow.route.bandwidth * WEIGHT_COPY_COST
        else:
            info, route = dataflow.facts.infos[tensor.value], dataflow.route
            send_seconds = CONTAINER_SECONDS if info.container else route.estimate_seconds(sharded.count_bytes(tensor))
            seconds = send_seconds * sharded.graph.repeats[tensor.defining_graph]
            is_forbidden[first:stop] |= info.dtype is None and info.container is None
        changes[first] += round(seconds * 1e9)
        changes[stop] -= round(seconds * 1e9)
    return np.where(is_forbidden, np.inf, changes.cumsum()[:-1] / 1e9)


def _find_return_position(weights: Sequence[Load], costs: Array) -> int | None:
    """Return the position from which to use the first stage again, so that the largest shared weight is stored once.

    That weight is typically an embedding table that is tied to the output projection.
    """
    shared = max((load for load in weights if len(load.positions) > 1), default=None)
    if shared is None:
        return None
    # The late uses are all those after the widest gap: each branch of an If has one, and all must return.
    latest = shared.positions[int(np.diff(shared.positions).argmax()) + 1]
    # Take the cheapest position after the last use of another large weight. On a tie, take the latest.
    large = (load for load in weights if load.amount > WEIGHT_SLACK / 2 * shared.amount)
    earliest = max(position for load in large for position in load.positions if position < latest) + 1
    return latest - int(costs[earliest : latest + 1][::-1].argmin())
