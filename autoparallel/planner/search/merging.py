"""Merges the nodes of repeated layers into equivalence classes, so that the search is independent of model depth."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from autoparallel.plan import Endpoint, PlanGraph, PlanNode, Tensor
from autoparallel.plan.attention import Attention, find_attention
from autoparallel.plan.frozen_dict import FrozenDict
from autoparallel.plan.sharded import Strategies
from autoparallel.rules import OperatorDistAttr

RADIUS = 6
"""Nodes whose neighborhoods are equivalent up to this distance get the same strategy. Untuned."""


@dataclass(frozen=True)
class MergedGraph:
    """One node per class and one tensor per distinct connection of classes, each with the count that it represents."""

    nodes: Mapping[PlanNode, int]
    tensors: Mapping[Tensor, int]
    representatives: Mapping[PlanNode, PlanNode]  # for every node of the graph
    attention: Attention
    states: Sequence[tuple[PlanNode, PlanNode]]


def merge_equivalent_nodes(graph: PlanGraph, strategies: Strategies, heuristics: bool) -> MergedGraph:
    """Return the merged `graph`. Without `heuristics`, every node is a class of its own."""
    classes = _compute_classes(graph, strategies) if heuristics else range(len(graph.nodes))
    first_members: dict[int, PlanNode] = {}
    representatives = {node: first_members.setdefault(class_id, node) for node, class_id in zip(graph.nodes, classes)}

    def get_representative(endpoint: Endpoint) -> Endpoint:
        return Endpoint(representatives[endpoint.node], endpoint.position)

    distinct: dict[Hashable, Tensor] = {}
    tensors: Counter[Tensor] = Counter()
    for tensor in graph.tensors:
        source = get_representative(tensor.source)
        consumers = {get_representative(consumer): runs for consumer, runs in tensor.consumers.items()}
        key = source, tuple(consumers.items()), tensor.is_constant, tensor.routed_dim
        if key not in distinct:
            distinct[key] = replace(tensor, source=source, consumers=FrozenDict(consumers))
        tensors[distinct[key]] += 1
    states = tuple(dict.fromkeys((representatives[old], representatives[new]) for old, new in graph.states))
    return MergedGraph(Counter(representatives.values()), tensors, representatives, find_attention(graph), states)


def _compute_classes(graph: PlanGraph, strategies: Strategies) -> list[int]:
    """Return the class of each node by color refinement: each round combines a node's color with its neighbors'."""
    indices = {node: index for index, node in enumerate(graph.nodes)}
    edges = [
        [
            (position, indices[other.node], other.position)
            for position, tensor in node.tensors.items()
            for other in (tensor.consumers if position in node.results else [tensor.source])
        ]
        for node in graph.nodes
    ]
    distinct = list(dict.fromkeys(strategies.values()))
    strategy_ids = dict(zip(distinct, _assign_ids(list(map(_get_strategy_key, distinct)))))
    colors = _assign_ids([(*_get_node_key(node), strategy_ids[strategies[node]]) for node in graph.nodes])
    for _ in range(RADIUS):
        neighborhoods = (frozenset([(port, colors[peer], peer_port) for port, peer, peer_port in row]) for row in edges)
        colors = _assign_ids(list(zip(colors, neighborhoods)))
    return colors


def _get_strategy_key(strategy: OperatorDistAttr) -> Hashable:
    """Return a key that compares strategies by content. Signatures themselves compare by identity."""
    signature = strategy.signature
    return signature.factors, signature.tensors, signature.linear, signature.moves, strategy.layouts


def _get_node_key(node: PlanNode) -> tuple[Hashable, ...]:
    kind = None if node.kind.is_forwarding else node.kind
    return kind, node.role, node.op and node.op.op_type, node.repeats, node.annotation


def _assign_ids(keys: list[Hashable]) -> list[int]:
    """Return an integer for each of `keys`. Equal keys get equal integers."""
    ids: dict[Hashable, int] = {}
    return [ids.setdefault(key, len(ids)) for key in keys]
