"""Layout propagation.

`complete_layouts` derives the layouts that follow from the annotations. `find_regions` finds how far one split
propagates without a reshard. For example, the layout `3*12:tp*64` of a fused QKV weight is a candidate only because a
later Reshape has a factor of 12.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import NamedTuple

from autoparallel.plan import Endpoint, PlanGraph, PlanNode, Tensor
from autoparallel.plan.sharded import Strategies, get_endpoint_layout
from autoparallel.plan.sizes import PlanSizes
from autoparallel.rules import FactorKind, OperatorDistAttr, Signature
from autoparallel.rules.inference import extend_strategy, infer_strategy, matches_layouts
from autoparallel.sharding import Factor, ProcessMesh, Size, TensorDistAttr


def complete_layouts(graph: PlanGraph, annotated: Strategies, sizes: PlanSizes) -> dict[PlanNode, OperatorDistAttr]:
    """Propagate `annotated` forward and backward to a fixed point. Strategies only gain splits, so this terminates."""
    strategies = dict(annotated)
    # Nodes that only move data are visited first, because their layouts are fully determined.
    order = sorted(graph.nodes, key=lambda node: not node.signature.moves)
    priorities = {node: index for index, node in enumerate(order)}
    queued = {other for node in graph.nodes if strategies[node].axes for other in node.neighbors}
    heap = sorted(priorities[node] for node in queued)
    while heap:
        node = order[heapq.heappop(heap)]
        queued.remove(node)
        before, strategies[node] = strategies[node], _merge_neighbor_splits(node, strategies, sizes)
        for neighbor in set(node.neighbors) - queued if strategies[node] != before else ():
            queued.add(neighbor)
            heapq.heappush(heap, priorities[neighbor])
    return {**strategies, **_drop_conflicting_routed_splits(graph, strategies)}


def _drop_conflicting_routed_splits(graph: PlanGraph, strategies: Strategies) -> Strategies:
    """Return strategies that replicate routed rows wherever their nodes split them differently.

    Routed rows cannot be resharded, so all nodes that share them must use the same layout.
    """
    nodes: dict[Size, set[PlanNode]] = defaultdict(set)
    splits: dict[Size, set[tuple[str, ...]]] = defaultdict(set)
    for tensor in graph.tensors:
        for endpoint in tensor.endpoints if tensor.routed_dim is not None else ():
            (rows,) = get_endpoint_layout(endpoint, strategies).dims[tensor.routed_dim or 0]
            nodes[rows.size].add(endpoint.node)
            splits[rows.size].add(rows.axes)
    changed = {}
    for size, axis_choices in splits.items():
        for node in nodes[size] if len(axis_choices) > 1 else ():
            changed[node] = strategies[node].restrict(strategies[node].axes.difference(*axis_choices))
    return changed


def estimate_global_bytes(tensor: Tensor, sizes: PlanSizes) -> float:
    operand = tensor.producer.signature.tensors[tensor.source.position]
    return sizes.count_elements(operand.shape) * operand.itemsize if operand else 0


def _merge_neighbor_splits(node: PlanNode, strategies: Strategies, sizes: PlanSizes) -> OperatorDistAttr:
    """Return the strategy of `node` with the splits of its producers and consumers added.

    In a conflict the largest tensor keeps its layout, so that a smaller one is resharded.
    """
    strategy = strategies[node]
    for position, tensor in sorted(node.tensors.items(), key=lambda item: -estimate_global_bytes(item[1], sizes)):
        if position in node.operands:
            strategy = extend_strategy(strategy, {position: get_endpoint_layout(tensor.source, strategies)})
            continue
        for consumer in tensor.consumers:
            required = {position: get_endpoint_layout(consumer, strategies)}
            candidate = extend_strategy(strategy, required, (FactorKind.PASS_THROUGH,))
            before, after = strategy.attr(position), candidate.attr(position)
            # A split that one consumer requires must not force another to gather.
            if candidate != strategy and all(_can_accept(use, before, after, strategies) for use in tensor.consumers):
                strategy = candidate
    return strategy


def _can_accept(consumer: Endpoint, before: TensorDistAttr, after: TensorDistAttr, strategies: Strategies) -> bool:
    """Return True if `consumer` can accept the splits that the layout `after` adds to `before`."""
    added = after.axes - before.axes
    accepted = extend_strategy(strategies[consumer.node], {consumer.position: after}).attr(consumer.position)
    return accepted.restrict(added).dims == after.restrict(added).dims


class NodeSplit(NamedTuple):
    """A node, with a strategy that splits exactly one of its factors."""

    node: PlanNode
    strategy: OperatorDistAttr


@dataclass(frozen=True, eq=False)
class Region:
    """A connected set of splits that need no reshard between them.

    Attributes:
        splits: The splits. The first is the seed that the region grew from.
        blocked: The consumers whose rules do not allow the split on their input.
    """

    splits: tuple[NodeSplit, ...]
    blocked: tuple[Endpoint, ...]


def find_regions(
    nodes: Iterable[PlanNode], tensors: Iterable[Tensor], factory: SplitFactory, seeds: Iterable[NodeSplit] = ()
) -> Iterator[Region]:
    """Return the regions that grow from `seeds`, and then from each factor of each node. Regions are disjoint."""
    node_tensors: dict[PlanNode, list[tuple[int, Tensor]]] = defaultdict(list)
    for tensor in tensors:
        for node, position in tensor.endpoints:
            node_tensors[node].append((position, tensor))
    seen: set[NodeSplit] = set()
    visited_layouts: set[tuple[Tensor, TensorDistAttr]] = set()

    def grow_region(seed: NodeSplit) -> Region:
        splits, blocked = [seed], []
        seen.add(seed)
        for split in splits:  # the loop appends to this worklist
            for position, tensor in node_tensors[split.node]:
                layout = split.strategy.attr(position)
                if not layout.split_axes or (tensor, layout) in visited_layouts:
                    continue
                visited_layouts.add((tensor, layout))
                for endpoint in tensor.endpoints:
                    reached = factory.infer_split(endpoint, layout)
                    if reached is None and endpoint != tensor.source:
                        blocked.append(endpoint)
                    elif reached is not None and reached not in seen:
                        seen.add(reached)
                        splits.append(reached)
        return Region(tuple(splits), tuple(blocked))

    candidates = chain(seeds, (split for node in nodes for split in factory.list_contiguous_splits(node)))
    return (grow_region(seed) for seed in candidates if seed not in seen)


class SplitFactory:
    """Creates splits over the mesh `axes`. Equal strategies are interned, to share their cached properties."""

    def __init__(
        self, mesh: ProcessMesh, axes: tuple[str, ...], get_signature: Callable[[PlanNode], Signature]
    ) -> None:
        self._mesh, self._axes, self._get_signature = mesh, axes, get_signature
        self._contiguous: dict[Signature, list[OperatorDistAttr]] = {}
        self._inferred: dict[Hashable, OperatorDistAttr | None] = {}
        self._intern: Callable[[OperatorDistAttr], OperatorDistAttr] = cache(lambda strategy: strategy)

    def list_contiguous_splits(self, node: PlanNode) -> list[NodeSplit]:
        """Return one split into contiguous shards for each factor of `node` that can be split."""
        signature = self._get_signature(node)
        if signature not in self._contiguous:
            replicated = OperatorDistAttr.replicated(signature, self._mesh)
            strategies = (
                replicated.with_layout(index, (Factor(factor.size, self._axes),))
                for index, factor in enumerate(signature.factors)
                if factor.size != 1 and factor.kind != FactorKind.REPLICATED
            )
            self._contiguous[signature] = list(map(self._intern, filter(None, strategies)))
        return [NodeSplit(node, strategy) for strategy in self._contiguous[signature]]

    def infer_split(self, endpoint: Endpoint, layout: TensorDistAttr) -> NodeSplit | None:
        """Return the split that has `layout` at `endpoint`, or None if the node's rule does not allow it."""
        signature = self._get_signature(endpoint.node)
        key = signature, _get_operand_key(signature, endpoint.position), layout
        if key not in self._inferred:
            known = {endpoint.position: layout}
            inferred = infer_strategy(signature, self._mesh, known)
            self._inferred[key] = self._intern(inferred) if matches_layouts(inferred, known) else None
        strategy = self._inferred[key]
        return None if strategy is None else NodeSplit(endpoint.node, strategy)


def _get_operand_key(signature: Signature, position: int) -> Hashable:
    """Return a cache key for the operand at `position`. Operands with equal keys accept the same splits.

    The key has the index of each factor that can be split, and only the size of any other.
    """
    operand, factors = signature.tensors[position], signature.factors
    dims = operand.dims if operand else ()
    return tuple(
        tuple((factors[i].size,) if factors[i].kind == FactorKind.REPLICATED else i for i in dim) for dim in dims
    )
