"""Converts memory into a time cost, so that the search trades time for memory."""

from typing import NamedTuple

from autoparallel.plan import NodeKind, PlanNode, Tensor
from autoparallel.plan.sharded import ShardSizes, Strategies, get_endpoint_layout
from autoparallel.planner.cost.model import Cost
from autoparallel.planner.search.merging import MergedGraph
from autoparallel.rules import OperatorDistAttr
from autoparallel.sharding import TensorDistAttr


class MemoryPenalty(NamedTuple):
    seconds_per_byte: float = 0  # of a rank's peak
    activation_bytes: float = 0  # the peak activation bytes of the plan without a penalty
    frees_batch_axes: bool = False  # the batch axes need not split the batch, and may split weights


class MemoryCosts:
    """The cost that a `MemoryPenalty` adds to each node and reshard.

    Weights, inputs and outputs count in full. Few activations are live at once, so each is charged a fraction of their
    peak, proportional to its size under the `current` strategies times its size under the new strategy.
    """

    def __init__(
        self, penalty: MemoryPenalty, merged: MergedGraph, current: Strategies, shards: ShardSizes, stages: int
    ) -> None:
        self._byte_cost, self._counts, self._stage_count = penalty.seconds_per_byte, merged.nodes, stages
        self._current, self._shards = current, shards
        sizes = [self._count_result_bytes(node, current[node]) for node in merged.nodes] if self._byte_cost else []
        self._quadratic_cost = self._byte_cost * penalty.activation_bytes / max(sum(size**2 for size in sizes), 1)

    def estimate_node(self, node: PlanNode, strategy: OperatorDistAttr) -> Cost:
        if not self._byte_cost:
            return Cost()
        if node.kind in (NodeKind.INITIALIZER, NodeKind.INPUT, NodeKind.OUTPUT):
            byte_count = self._shards.count_bytes(strategy, 0)
            return Cost(self._byte_cost * byte_count * self._counts[node] / self._stage_count)
        current_size = self._count_result_bytes(node, self._current[node])
        new_size = self._count_result_bytes(node, strategy)
        return Cost(self._quadratic_cost * current_size * new_size)

    def estimate_reshard(self, tensor: Tensor, layout: TensorDistAttr) -> Cost:
        """Return the cost of the copy that resharding `tensor` to `layout` allocates."""
        if not self._byte_cost:
            return Cost()
        current_size = self._shards.count_elements(get_endpoint_layout(tensor.source, self._current))
        return Cost(self._quadratic_cost * current_size * self._shards.count_elements(layout) * tensor.itemsize**2)

    def _count_result_bytes(self, node: PlanNode, strategy: OperatorDistAttr) -> float:
        allocates = (node.kind is NodeKind.OP or node.kind.is_forwarding) and not node.is_view
        activations = (position for position, tensor in node.results.items() if not tensor.is_constant)
        return sum(self._shards.count_bytes(strategy, position) for position in activations) if allocates else 0
