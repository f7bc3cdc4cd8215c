"""Defers reductions after the splits are chosen: values stay partial wherever that saves a collective."""

from autoparallel.completion.propagation import estimate_global_bytes
from autoparallel.plan import NodeKind, PlanGraph, PlanNode
from autoparallel.plan.graph import Carry
from autoparallel.plan.sharded import Strategies, get_endpoint_layout
from autoparallel.plan.sizes import PlanSizes
from autoparallel.rules import OperatorDistAttr


def defer_reductions(graph: PlanGraph, initial: Strategies, sizes: PlanSizes) -> dict[PlanNode, OperatorDistAttr]:
    """Return the strategies `initial`, with reductions moved past linear ops and out of loops where that is cheaper."""
    strategies = dict(initial)
    for node in graph.nodes:
        strategies[node] = _propagate_partials(node, strategies, sizes)
    for node in graph.nodes:
        if node.kind is NodeKind.LOOP_CARRY and Carry.FINAL in node.tensors:
            strategies |= _keep_accumulator_partial(node, strategies)
    return strategies


def _propagate_partials(node: PlanNode, strategies: Strategies, sizes: PlanSizes) -> OperatorDistAttr:
    """Return the strategy of `node`, changed to accept partial inputs that only it reads, if its output is no larger.

    The reduction then happens later, where it may merge with another.
    """
    strategy = strategies[node]
    single_use = {position: tensor for position, tensor in node.operands.items() if len(tensor.consumers) == 1}
    layouts = {position: get_endpoint_layout(tensor.source, strategies) for position, tensor in single_use.items()}
    partials = {position: layout for position, layout in layouts.items() if layout.partial}
    if not partials or len(node.results) != 1:
        return strategy
    (result,) = node.results.values()
    partial_bytes = sum(estimate_global_bytes(node.operands[position], sizes) for position in partials)
    if estimate_global_bytes(result, sizes) > partial_bytes:
        return strategy
    if node.kind is NodeKind.OP and len(partials) > 1:
        # One reduce-scatter of a sum is cheaper than one for each term.
        shared = set.intersection(*(set(layout.partial) for layout in partials.values()))
        merging = strategy.restrict(strategy.axes - shared).with_input_partials(partials)
        if shared <= merging.axes:
            return merging
    return strategy.with_input_partials(partials)


def _keep_accumulator_partial(carry: PlanNode, strategies: Strategies) -> Strategies:
    """Return strategies that keep `carry` partial if the loop only adds to it, so that it is reduced after the loop."""
    cycle = _find_linear_cycle(carry)
    changed = {node: strategies[node] for node in cycle}
    terms = [node.tensors[position] for node, group in cycle.items() for position in node.signature.linear[group]]
    layouts = (get_endpoint_layout(term.source, strategies) for term in terms)
    summed_axes = dict.fromkeys(axis for layout in layouts if layout.reduction == "sum" for axis in layout.partial)
    for axis in summed_axes:
        candidates = {node: changed[node].with_partial(axis, group, "sum") for node, group in cycle.items()}
        if all(candidates.values()):  # every node of the cycle must keep it partial
            changed = {node: strategy for node, strategy in candidates.items() if strategy}
    return changed


def _find_linear_cycle(carry: PlanNode) -> dict[PlanNode, int]:
    """Return the nodes that `carry` passes through in one iteration, each with an index into its `signature.linear`.

    The result is empty unless every node is linear in the carried value and is its only consumer.
    """
    cycle: dict[PlanNode, int] = {}
    tensor = carry.tensors[Carry.CURRENT]
    while carry not in cycle:
        if len(tensor.consumers) != 1:
            return {}
        ((node, position),) = tensor.consumers
        group = next((index for index, inputs in enumerate(node.signature.linear) if position in inputs), None)
        if group is None or (len(node.results) != 1 and node is not carry):
            return {}
        cycle[node] = group
        tensor = next(iter(node.results.values()))
    return cycle
