"""Chooses a strategy for every node, one mesh axis at a time."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import replace

from autoparallel.completion.propagation import NodeSplit, SplitFactory, find_regions
from autoparallel.plan import NodeKind, PlanNode, Request, ShardedGraph
from autoparallel.planner.cost.model import Cost, CostModel
from autoparallel.planner.policies import AxisSearch, Constraints, get_policy, sort_planning_axes
from autoparallel.planner.search.cache import SearchCache
from autoparallel.planner.search.memory_penalty import MemoryCosts, MemoryPenalty
from autoparallel.planner.search.options import list_options
from autoparallel.planner.search.reshards import ReshardVariables
from autoparallel.planner.search.solver import TOLERANCE, Problem
from autoparallel.planner.search.weight_bound import WEIGHT_SLACK, count_weight_bytes
from autoparallel.rules import FactorKind, OperatorDistAttr
from autoparallel.sharding.roles import get_stage_count


def search_layouts(request: Request, penalty: MemoryPenalty, cache: SearchCache) -> tuple[ShardedGraph, list[str]]:
    """Return the cheapest layouts that satisfy the annotations and the axis policies, and notes for the summary."""
    graph, merged, initial, canonicalizer = cache.get_input(request)
    annotated = {node: canonicalizer.canonicalize(initial[node]) for node in merged.nodes}
    mesh, costs = request.mesh, CostModel(request.mesh, request.sizes, request.cluster)
    annotated_nodes = [node for node in merged.nodes if node.annotation]
    current = {node: annotated[node].restrict(()) if node.annotation else annotated[node] for node in merged.nodes}
    axes = sort_planning_axes(request)
    notes: list[str] = []
    for axis_count, axis in enumerate(axes, 1):
        for node in annotated_nodes:
            current[node] = _with_annotated_dims(current[node], annotated[node].restrict(axes[:axis_count]))
        annotated_on_axis = (node for node in annotated_nodes if node.annotation and axis in node.annotation.axes)
        seeds = [NodeSplit(node, current[node].restrict([axis])) for node in annotated_on_axis]
        factory = SplitFactory(mesh, (axis,), lambda node: annotated[node].signature)
        regions = list(find_regions(merged.nodes, merged.tensors, factory, seeds))
        search = AxisSearch(request, axis, merged, current, regions, costs, penalty, cache.heuristics)
        constraints = get_policy(axis).constrain(search)
        from_annotations = [region for region in regions if region.splits[0] in seeds]
        current, gap = _solve(search, replace(constraints, regions=[*from_annotations, *constraints.regions]))
        notes += constraints.notes
        if gap > TOLERANCE:
            gap_text = f", and one that takes up to {gap:.0%} less time may exist" if gap < 1 else ""
            notes.append(f"The search along {axis} reached its work limit. This is the best plan so far{gap_text}.")
    restore = functools.cache(canonicalizer.restore)
    strategies = {node: restore(current[merged.representatives[node]], node.signature) for node in graph.nodes}
    return ShardedGraph(graph, mesh, request.sizes, strategies), notes


def _with_annotated_dims(current: OperatorDistAttr, annotated: OperatorDistAttr) -> OperatorDistAttr:
    """Return `current` with the layouts of `annotated` on the dims that the annotation fixes."""
    choices = zip(current.signature.factors, current.layouts, annotated.layouts)
    layouts = (new if factor.kind == FactorKind.REPLICATED else old for factor, old, new in choices)
    return replace(current, layouts=tuple(layouts))


def _solve(search: AxisSearch, constraints: Constraints) -> tuple[dict[PlanNode, OperatorDistAttr], float]:
    """Return the cheapest strategy of each node after splitting along `search.axis`, and the optimality gap."""
    request, merged, current, costs = search.request, search.merged, search.current, search.costs
    options = list_options(merged, current, dict.fromkeys(constraints.regions), search.axis, search.heuristics)
    memory = MemoryCosts(search.penalty, merged, current, costs.shards, get_stage_count(request.mesh))
    # With a penalty the cost includes memory, so a slightly costlier plan with fewer collectives might not fit.
    problem = Problem(exact=not search.heuristics, prefers_few_collectives=not search.penalty.seconds_per_byte)

    def add_variable(node: PlanNode, strategy: OperatorDistAttr) -> int:
        count = merged.nodes[node]
        is_free = constraints.outputs_are_free and node.kind is NodeKind.OUTPUT
        time = Cost() if is_free else costs.estimate_node(node, strategy).scale(count * node.repeats)
        cost = time.add(memory.estimate_node(node, strategy)).add(constraints.extra_cost(node, strategy))
        return problem.add_variable(cost, count * costs.shards.count_bytes(strategy, 0) if node.is_model_weight else 0)

    choices = {}
    for node, strategies in options.items():
        allowed = constraints.filter_options(node, strategies)
        choices[node] = {strategy: add_variable(node, strategy) for strategy in allowed}
        problem.require_one_of(list(choices[node].values()))
    for old, new in merged.states:
        _require_same_layout(problem, choices[old], choices[new])
    has_annotations, pinned = bool(request.annotations), merged.attention.scores | merged.attention.caches
    reshards = ReshardVariables(problem, choices, current, costs, memory, search.heuristics, has_annotations, pinned)
    for tensor, count in merged.tensors.items():
        reshards.add(tensor, count)
    slack = WEIGHT_SLACK * sum(count_weight_bytes(merged, current, costs.shards).values())
    solution = problem.solve(constraints.weight_limit, slack)
    selected = {node: option for node in choices for option, index in choices[node].items() if solution[index]}
    return selected, problem.gap


def _require_same_layout(problem: Problem, *sides: Mapping[OperatorDistAttr, int]) -> None:
    """Constrain a state's input and output (`sides`) to the same layout. Only annotations can force a mismatch."""
    by_layout: dict[Hashable, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for side, choices in enumerate(sides):
        for strategy, variable in choices.items():
            by_layout[strategy.attr(0).placement_key][side].append(variable)
    for old, new in by_layout.values():
        mismatch = problem.add_variable(Cost(), is_last_resort=True)
        problem.require_at_most(old, [*new, mismatch])
