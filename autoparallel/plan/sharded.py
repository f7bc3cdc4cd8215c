"""A graph with a strategy for each node: the layouts of a plan, without its stages."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from autoparallel.plan.graph import Endpoint, NodeKind, PlanGraph, PlanNode, Tensor
from autoparallel.plan.reshards import Reshard, plan_reshards
from autoparallel.plan.sizes import PlanSizes
from autoparallel.rules import OperatorDistAttr
from autoparallel.sharding import DimLayout, ProcessMesh, TensorDistAttr

type Strategies = Mapping[PlanNode, OperatorDistAttr]


def get_endpoint_layout(endpoint: Endpoint, strategies: Strategies) -> TensorDistAttr:
    return strategies[endpoint.node].attr(endpoint.position)


class ShardSizes:
    """Computes the size of a layout's largest shard, which is that of rank 0."""

    def __init__(self, mesh: ProcessMesh, sizes: PlanSizes) -> None:
        self._mesh, self._sizes = mesh, sizes
        self._elements: dict[TensorDistAttr, int] = {}

    def get_length(self, layout: DimLayout) -> int:
        return math.prod(-(-self._sizes(size) // self._mesh.get_group_size(axes)) for size, axes in layout)

    def count_elements(self, layout: TensorDistAttr) -> int:
        if layout not in self._elements:
            self._elements[layout] = math.prod(map(self.get_length, layout.dims))
        return self._elements[layout]

    def count_bytes(self, strategy: OperatorDistAttr, position: int) -> float:
        """Return the bytes of the op's tensor at `position`, or 0 if it has none there."""
        tensor = strategy.signature.tensors[position]
        return self.count_elements(strategy.attr(position)) * tensor.itemsize if tensor else 0


@dataclass(frozen=True, eq=False)
class ShardedGraph:
    graph: PlanGraph
    mesh: ProcessMesh
    sizes: PlanSizes
    strategies: Strategies
    zero_stage: int = field(default=0, kw_only=True)  # the ZeRO stage that `strategies` implements
    accumulates: bool = field(default=False, kw_only=True)  # the programs sum gradients over micro-batches

    def with_sizes(self, sizes: PlanSizes) -> ShardedGraph:
        return replace(self, sizes=sizes)

    def get_layout(self, endpoint: Endpoint) -> TensorDistAttr:
        return get_endpoint_layout(endpoint, self.strategies)

    def get_produced_layout(self, tensor: Tensor) -> TensorDistAttr:
        return self.get_layout(tensor.source)

    def get_required_layout(self, consumer: Endpoint) -> TensorDistAttr:
        """Return the layout that `consumer` needs. A model input that is also an output has one name, so one layout."""
        if consumer.node.kind is NodeKind.OUTPUT and (tensor := consumer.node.tensors[0]).value.is_graph_input():
            return self.get_produced_layout(tensor)
        return self.get_layout(consumer)

    def count_bytes(self, tensor: Tensor) -> float:
        """Return the bytes of the largest shard of `tensor`, in the layout in which it is produced."""
        return self.shards.count_bytes(self.strategies[tensor.producer], tensor.source.position)

    @cached_property
    def shards(self) -> ShardSizes:
        return ShardSizes(self.mesh, self.sizes)

    @cached_property
    def weights(self) -> Mapping[Tensor, float]:
        """The bytes of each weight's largest shard."""
        return {tensor: self.count_bytes(tensor) for tensor in self.graph.tensors if tensor.producer.is_weight}

    @cached_property
    def reshards(self) -> Mapping[Tensor, tuple[Reshard, ...]]:
        """Every reshard of the plan. The cost model and the partitioner both use this mapping."""
        return plan_reshards(self)


def build_replicated_strategies(graph: PlanGraph, mesh: ProcessMesh) -> dict[PlanNode, OperatorDistAttr]:
    signatures = {node.signature for node in graph.nodes}
    strategies = {signature: OperatorDistAttr.replicated(signature, mesh) for signature in signatures}
    return {node: strategies[node.signature] for node in graph.nodes}
