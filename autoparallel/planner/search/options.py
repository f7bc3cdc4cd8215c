"""Lists the candidate strategies of each node for one additional mesh axis."""

from collections.abc import Iterable, Iterator

from autoparallel.completion.propagation import Region
from autoparallel.plan import PlanNode, Tensor
from autoparallel.plan.sharded import Strategies
from autoparallel.planner.search.merging import MergedGraph
from autoparallel.rules import FactorKind, OperatorDistAttr
from autoparallel.sharding.factors import get_dim_axes

type Options = dict[PlanNode, list[OperatorDistAttr]]


def list_options(
    merged: MergedGraph, current: Strategies, regions: Iterable[Region], axis: str, heuristics: bool
) -> Options:
    """Return each node's candidates: its `current` strategy, alone, with a region's split, or with partial operands."""
    options = {node: [current[node]] for node in merged.nodes}

    def add_option(node: PlanNode, strategy: OperatorDistAttr | None) -> bool:
        is_annotated = node.annotation is not None and axis in node.annotation.axes
        if strategy is None or strategy in options[node] or is_annotated or _communicates_weights(node, strategy, axis):
            return False
        options[node].append(strategy)
        return True

    for region in regions:
        for node, split in region.splits:
            add_option(node, current[node].overlay(split))
    # Reducing once is cheaper than propagating a partial value through several consumers.
    propagating = [tensor for tensor in merged.tensors if len(tensor.consumers) == 1 or not heuristics]
    visited: set[tuple[PlanNode, int, str]] = set()
    changed = True
    while changed:
        changed = False
        for tensor in propagating:
            for node, group, reduction in _iter_partial_consumers(tensor, options, axis):
                if (node, group, reduction) not in visited:
                    visited.add((node, group, reduction))
                    changed |= add_option(node, current[node].with_partial(axis, group, reduction))
    return options


def _iter_partial_consumers(tensor: Tensor, options: Options, axis: str) -> Iterator[tuple[PlanNode, int, str]]:
    """If `tensor` can be partial along `axis`, yield (node, linear group, reduction) for each linear consumer."""
    layouts = (strategy.attr(tensor.source.position) for strategy in options[tensor.producer])
    reductions = sorted({layout.reduction for layout in layouts if axis in layout.partial})
    for node, position in tensor.consumers:
        for group, inputs in enumerate(node.signature.linear):
            if position in inputs:
                yield from ((node, group, reduction) for reduction in reductions)


def _communicates_weights(node: PlanNode, strategy: OperatorDistAttr, axis: str) -> bool:
    """Return True if the dist op of `node` would pass a weight through one of its own collectives.

    In a halo exchange, whose factor is `loose`, ranks send parts of an operand. In any other, they send results.
    """
    factors = (factor for factor, layout in strategy.split_factors if axis in get_dim_axes(layout))
    exchanged = [factor for factor in factors if factor.kind == FactorKind.EXCHANGED]
    if any(factor.loose for factor in exchanged):
        weights = (position for position, tensor in node.operands.items() if tensor.from_weights)
        return any(axis in strategy.attr(position).split_axes for position in weights)
    return bool(exchanged) and all(tensor.from_weights for tensor in node.results.values())
