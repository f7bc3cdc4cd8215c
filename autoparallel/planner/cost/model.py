"""The time of one op or one reshard. Rank 0 has the largest shard of every split, so it determines the step time."""

import math
from collections.abc import Collection, Iterable, Sequence
from functools import reduce
from typing import NamedTuple

from autoparallel.cluster import Cluster
from autoparallel.plan import NodeKind, PlanNode
from autoparallel.plan.sharded import ShardSizes
from autoparallel.plan.sizes import PlanSizes
from autoparallel.rules import FactorKind, OperatorDistAttr
from autoparallel.rules.traits import CostClass
from autoparallel.sharding import ProcessMesh, ReshardOp, TensorDistAttr, find_reshard_path
from autoparallel.sharding.roles import get_intra_stage_axes

_MIN_LATENCY = 1e-7  # a cluster file may give a latency of 0


class Cost(NamedTuple):
    seconds: float = 0
    collectives: float = 0
    traffic: float = 0  # the transfer time of those collectives, in units of their latency

    def add(self, other: Cost) -> Cost:
        return Cost(self.seconds + other.seconds, self.collectives + other.collectives, self.traffic + other.traffic)

    def scale(self, count: float) -> Cost:
        return Cost(self.seconds * count, self.collectives * count, self.traffic * count)


class _OpKey(NamedTuple):
    """The cache key of an op's cost."""

    strategy: OperatorDistAttr
    is_view: bool
    cost_class: CostClass
    constants: tuple[int, ...]  # the positions of its constant tensors


class CostModel:
    """With several workloads, every cost is the weighted mean over them."""

    def __init__(self, mesh: ProcessMesh, sizes: PlanSizes, cluster: Cluster) -> None:
        self.shards = ShardSizes(mesh, sizes)
        self._mesh, self._sizes, self._cluster = mesh, sizes, cluster
        self._device = cluster.get_weakest_device(range(mesh.size))
        self._workloads = [(weight, CostModel(mesh, variant, cluster)) for weight, variant in sizes.workloads]
        self._upcasts_float16 = cluster.upcasts_float16(mesh)
        self._op_costs: dict[_OpKey, Cost] = {}
        self._reshard_costs: dict[tuple[TensorDistAttr, TensorDistAttr, float], Cost] = {}

    def estimate_node(self, node: PlanNode, strategy: OperatorDistAttr) -> Cost:
        """Return the cost of running `node` once with `strategy`."""
        if self._workloads:
            return _sum_costs(model.estimate_node(node, strategy).scale(weight) for weight, model in self._workloads)
        if node.kind in (NodeKind.INPUT, NodeKind.OUTPUT):
            return Cost() if node.is_resident else self._estimate_io(node, strategy)
        if node.kind is not NodeKind.OP:
            return Cost()
        constants = tuple(position for position, tensor in node.tensors.items() if tensor.is_constant)
        op = _OpKey(strategy, node.is_view, node.traits.cost_class, constants)
        if op not in self._op_costs:
            cost = self._estimate_kernel(op).add(self._estimate_exchange(strategy))
            self._op_costs[op] = cost.add(self._estimate_dispatch(strategy))
        cost = self._op_costs[op]
        is_computed_at_load = any(position in node.results for position in constants) and not cost.collectives
        return Cost() if is_computed_at_load else cost

    def estimate_reshard(self, source: TensorDistAttr, target: TensorDistAttr, itemsize: float) -> Cost:
        key = source, target, itemsize
        if key not in self._reshard_costs:
            self._reshard_costs[key] = self.estimate_steps(find_reshard_path(source, target), itemsize)
        return self._reshard_costs[key]

    def estimate_steps(self, steps: Sequence[ReshardOp], itemsize: float) -> Cost:
        if self._workloads:
            return _sum_costs(model.estimate_steps(steps, itemsize).scale(weight) for weight, model in self._workloads)
        total, element_bytes = Cost(), get_runtime_itemsize(itemsize, self._upcasts_float16)
        for step in steps:
            source, target = (self.shards.count_elements(side) * element_bytes for side in (step.source, step.target))
            if step.is_collective:
                total = total.add(self._estimate_collective(step.axes, step.relative_traffic * source, source + target))
            else:
                total = total.add(Cost(target / self._device.cache_bandwidth))
        return total

    def _count_bytes(self, strategy: OperatorDistAttr, position: int) -> float:
        tensor = strategy.signature.tensors[position]
        if tensor is None:
            return 0
        element_bytes = get_runtime_itemsize(tensor.itemsize, self._upcasts_float16)
        return self.shards.count_elements(strategy.attr(position)) * element_bytes

    def _estimate_io(self, node: PlanNode, strategy: OperatorDistAttr) -> Cost:
        """Return the cost of sending an input from the caller to the ranks, or an output back.

        Each distinct shard is sent once. The replicas of an input add the bytes of an all-gather, so that splitting an
        input only to gather it is never cheaper.
        """
        mesh = self._mesh
        axes = strategy.axes if node.kind is NodeKind.OUTPUT else get_intra_stage_axes(mesh)
        shard_bytes, link = self.shards.count_bytes(strategy, 0), self._cluster.get_host_route(mesh, axes).link
        shard_count = mesh.get_group_size(strategy.axes)
        sent = (shard_count + 1 - shard_count / mesh.get_group_size(axes)) * shard_bytes  # replicas add the fraction
        return Cost(sent / link.bandwidth + shard_bytes / self._device.host_bandwidth)

    def _estimate_kernel(self, op: _OpKey) -> Cost:
        """Add compute time and memory time: in measurements on CPUs, a product does not overlap reading its weight."""
        launch = 0 if op.is_view else self._device.op_latency
        return Cost(launch + self._estimate_compute(op) + self._estimate_memory_access(op))

    def _estimate_compute(self, op: _OpKey) -> float:
        signature, device = op.strategy.signature, self._device
        split = op.strategy.split_factors
        fractions = (self.shards.get_length(layout) / max(self._sizes(factor.size), 1) for factor, layout in split)
        first = signature.inputs[0] if signature.inputs else None
        if first is not None and first.itemsize <= 2:
            rate = device.flops_16bit
        else:
            rate = device.flops_conv if op.cost_class is CostClass.CONVOLUTION else device.flops
        dispatch_size = self._mesh.get_group_size(op.strategy.dispatch_axes)  # such an axis is in two of `fractions`
        return self._sizes(signature.flops) * math.prod(fractions) * dispatch_size / rate

    def _estimate_memory_access(self, op: _OpKey) -> float:
        signature, device = op.strategy.signature, self._device
        byte_counts = [self._count_bytes(op.strategy, position) for position in range(len(signature.tensors))]
        if signature.moves:  # it reads only what it writes
            return 0 if op.is_view else 2 * sum(byte_counts[len(signature.inputs) :]) / device.cache_bandwidth
        weights = sum(byte_counts[position] for position in op.constants)
        read = weights * self._estimate_active_experts(op.strategy) if op.cost_class is CostClass.EXPERTS else weights
        return read / device.memory_bandwidth + (sum(byte_counts) - weights) / device.cache_bandwidth

    def _estimate_active_experts(self, strategy: OperatorDistAttr) -> float:
        """Return the fraction of the experts that receive a token, assuming uniform routing."""
        signature = strategy.signature
        experts = next(self._sizes(factor.size) for factor in signature.factors if factor.dispatched)
        local_tokens = math.prod(map(self.shards.get_length, strategy.attr(0).dims[:-1]))
        tokens = local_tokens * self._mesh.get_group_size(strategy.dispatch_axes)
        return 1 - max(1 - self._sizes(signature.width) / experts, 0) ** tokens

    def _estimate_dispatch(self, strategy: OperatorDistAttr) -> Cost:
        """Return the cost of a small all-reduce, and of an all-to-all of `width` copies of operand 0 each way."""
        if not (axes := strategy.dispatch_axes):
            return Cost()
        copies = self._count_bytes(strategy, 0) * self._sizes(strategy.signature.width)
        sent = copies * (1 - 1 / self._mesh.get_group_size(axes))
        return self._estimate_collective(axes, sent, 2 * copies).scale(2).add(self._estimate_collective(axes, 0, 0))

    def _estimate_exchange(self, strategy: OperatorDistAttr) -> Cost:
        """Return the cost of a dist op's collectives. Each sends `width` slices of operand 0 (EXCHANGED factors)."""
        layouts = (layout for factor, layout in strategy.split_factors if factor.kind == FactorKind.EXCHANGED)
        lengths = list(map(self.shards.get_length, layouts))
        if not lengths:
            return Cost()
        signature, axes = strategy.signature, strategy.get_axes(FactorKind.EXCHANGED)
        sent = self._count_bytes(strategy, 0) / max(math.prod(lengths), 1) * self._sizes(signature.width)
        return self._estimate_collective(axes, sent, 2 * sent).scale(signature.rounds)

    def _estimate_collective(self, axes: Collection[str], sent: float, copied: float) -> Cost:
        """Return the cost of a collective over `axes` that sends `sent` bytes in log2(ranks) rounds.

        Half of the link latency is paid once, and half in each round. On a route through the host, `copied` bytes
        are copied between device and host.
        """
        link, host_bandwidth = self._cluster.get_route(self._mesh, axes)
        latency = link.latency * (1 + math.log2(self._mesh.get_group_size(axes))) / 2
        transfer = sent / link.bandwidth + copied / host_bandwidth
        return Cost(latency + transfer, 1, transfer / max(latency, _MIN_LATENCY))


def get_runtime_itemsize(stored: float, upcasts_float16: bool) -> float:
    """Return the bytes per element at run time. All 16-bit types count as float16: the others have few CPU kernels."""
    return 4 if upcasts_float16 and stored == 2 else stored


def _sum_costs(costs: Iterable[Cost]) -> Cost:
    return reduce(Cost.add, costs, Cost())
