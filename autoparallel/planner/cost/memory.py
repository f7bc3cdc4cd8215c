"""The memory model: predicts the highest peak memory among the ranks of each stage."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import onnx_ir as ir

from autoparallel.cluster import Cluster
from autoparallel.formats.memory import count_in_flight
from autoparallel.formats.training import Phase
from autoparallel.plan import Endpoint, NodeKind, PlanGraph, PlanNode, ShardedGraph, Tensor
from autoparallel.plan.prediction import Footprint
from autoparallel.plan.roles import ValueRole
from autoparallel.plan.sharded import ShardSizes
from autoparallel.plan.stages import Stages
from autoparallel.planner.cost.model import get_runtime_itemsize
from autoparallel.rules.traits import CostClass, QuantizationRole
from autoparallel.sharding import TensorDistAttr

# These are round values, chosen on the models in the section `fitted` of the planning benchmark.
ARENA_FACTOR = 2
"""The ratio of the bytes that ONNX Runtime's allocator reserves to the peak live bytes."""
TRAINING_ARENA_FACTOR = 1.25
"""That ratio in a training step, where most live tensors are long-lived and cause little fragmentation."""
GRADIENT_SLACK = (0, 1, 1, 2)
"""By ZeRO stage, the number of free blocks of the largest gradient's size that the allocator retains.

One block stored a gradient until it was scattered. In stage 3, a second one stored a gathered weight.
With gradient accumulation there is at least one block in every stage.
"""
NODE_BYTES = 8 * 1024
"""The host memory of one loaded node."""
HEAP_SLACK = 0.04
"""The heap fragmentation that loading weights causes on a CPU, as a fraction of the weight bytes."""


def compute_footprints(
    sharded: ShardedGraph, cluster: Cluster, stages: Stages | None = None, micro_batches: int = 1
) -> tuple[Footprint, ...]:
    """Return the footprint of each stage, in the workload that has the highest peak on that stage."""
    if sharded.sizes.workloads:
        variants = (sharded.with_sizes(sizes) for _, sizes in sharded.sizes.workloads)
        by_stage = zip(*(compute_footprints(variant, cluster, stages, micro_batches) for variant in variants))
        return tuple(max(stage, key=lambda footprint: footprint.peak) for stage in by_stage)
    usages = count_memory_usage(sharded, cluster, stages)
    if not sharded.graph.loss_and_gradient_ops:
        return tuple(usage.compute_footprint(sharded.shards, micro_batches) for usage in usages)
    update_start = find_update_start(sharded.graph)
    return tuple(
        usage.compute_training_footprint(sharded.shards, micro_batches, in_flight_count, update_start)
        for usage, in_flight_count in zip(usages, count_in_flight(len(usages), micro_batches))
    )


def count_memory_usage(sharded: ShardedGraph, cluster: Cluster, stages: Stages | None) -> list[MemoryUsage]:
    """Return the usage of each stage. Without `stages` there is one."""
    counter = _MemoryCounter(sharded, cluster, stages)
    for tensor in sharded.graph.tensors:
        if tensor.is_constant:
            counter.add_constant(tensor)
        else:
            counter.add_activation(tensor)
    for node in sharded.graph.nodes:
        counter.add_program(node)
        if node.op in sharded.graph.loss_and_gradient_ops:
            counter.add_gradient_slack(node)
    return counter.totals


def find_update_start(graph: PlanGraph) -> int:
    """Return the position from which the nodes of a training step run once, and not for each micro-batch."""
    return next(position for position, node in enumerate(graph.nodes) if node.phase is Phase.REDUCE)


class Buffer(NamedTuple):
    """The largest shard of `layout`. Its size depends on the input dims."""

    layout: TensorDistAttr
    element_bytes: float  # negative where it is freed


@dataclass
class MemoryUsage:
    """The allocations of the rank of a stage that uses the most memory, for any input dims."""

    weights: float = 0
    program: float = 0
    loading: float = 0
    arena_slack: float = 0  # in addition to the slack that is proportional to the live activations
    inputs_and_outputs: list[Buffer] = field(default_factory=list)
    changes: dict[int, list[Buffer]] = field(default_factory=lambda: defaultdict(list))
    """By position in program order, the activations that are allocated or freed there."""

    def compute_footprint(self, shards: ShardSizes, micro_batch_count: int) -> Footprint:
        """Return the footprint of an inference step, where `shards` has the sizes of the whole step."""
        activations = ARENA_FACTOR * max(self._compute_live_bytes(shards).values(), default=0) / micro_batch_count
        io_bytes = _sum_bytes(self.inputs_and_outputs, shards)
        return Footprint(self.weights, io_bytes, activations, self.program, self.loading)

    def compute_training_footprint(
        self, shards: ShardSizes, micro_batch_count: int, in_flight_count: int, update_start: int
    ) -> Footprint:
        """Return the footprint of a training step, where `shards` has the sizes of one micro-batch."""
        live_bytes = self._compute_live_bytes(shards).items()
        sizes = (size * (in_flight_count if position < update_start else 1) for position, size in live_bytes)
        peak = max(sizes, default=0)
        io_bytes = _sum_bytes(self.inputs_and_outputs, shards) * micro_batch_count
        activations = TRAINING_ARENA_FACTOR * peak + self.arena_slack
        return Footprint(self.weights, io_bytes, activations, self.program, self.loading)

    def _compute_live_bytes(self, shards: ShardSizes) -> dict[int, float]:
        positions = sorted(self.changes)
        return dict(zip(positions, accumulate(_sum_bytes(self.changes[position], shards) for position in positions)))


def _sum_bytes(buffers: Iterable[Buffer], shards: ShardSizes) -> float:
    return sum(shards.count_elements(layout) * element_bytes for layout, element_bytes in buffers)


class _MemoryCounter:
    def __init__(self, sharded: ShardedGraph, cluster: Cluster, stages: Stages | None) -> None:
        self.totals = [MemoryUsage() for _ in range(len(stages.weight_bytes) if stages else 1)]
        self._sharded, self._stages, self._liveness = sharded, stages, _Liveness(sharded.graph)
        self._is_cpu, self._is_training = cluster.is_cpu(sharded.mesh), bool(sharded.graph.loss_and_gradient_ops)
        self._upcasts_float16 = cluster.upcasts_float16(sharded.mesh)

    def add_program(self, node: PlanNode) -> None:
        if node.op and self._is_cpu:
            for stage in self._get_stages(node):
                self.totals[stage].program += NODE_BYTES

    def add_gradient_slack(self, gradient_copy: PlanNode) -> None:
        block_count = max(GRADIENT_SLACK[self._sharded.zero_stage], int(self._sharded.accumulates))
        slack = block_count * self._sharded.count_bytes(gradient_copy.tensors[0])
        for stage in self._get_stages(gradient_copy):
            self.totals[stage].arena_slack = max(self.totals[stage].arena_slack, slack)

    def add_constant(self, tensor: Tensor) -> None:
        """Count a constant. ONNX Runtime prepacks the weight of a product, so a tied embedding table counts twice."""
        copies = {
            (stage, self._sharded.get_layout(consumer), consumer.node.is_product, consumer.node.traits.cost_class)
            for consumer in _iter_runtime_consumers(tensor)
            for stage in self._get_stages(consumer.node)
        }
        is_lookup_table = all(consumer.node.signature.moves for consumer in tensor.consumers)
        for stage, layout, is_product, cost_class in copies:
            stored = self._count_stored_bytes(tensor, layout)
            keeps_type = is_lookup_table or (len(copies) > 1 and not is_product)
            itemsize = tensor.itemsize if keeps_type else get_runtime_itemsize(tensor.itemsize, self._upcasts_float16)
            size = self._sharded.shards.count_elements(layout) * itemsize
            mapped_bytes = stored if size > stored else 0  # the original pages of an upcast weight stay mapped
            self.totals[stage].weights += size + mapped_bytes
            self.totals[stage].program += HEAP_SLACK * size if self._is_cpu else 0
            if self._is_cpu and cost_class is CostClass.CONVOLUTION:
                self.totals[stage].loading += size
        # A weight that is stored in a larger layout than its readers need is loaded in that layout, and then sliced.
        produced = self._sharded.get_produced_layout(tensor)
        produced_bytes = self._count_stored_bytes(tensor, produced) if tensor.from_weights else 0
        for stage in {stage for stage, *_ in copies}:
            layouts = (layout for copy_stage, layout, *_ in copies if copy_stage == stage)
            read_bytes = sum(self._count_stored_bytes(tensor, layout) for layout in layouts)
            self.totals[stage].weights += max(produced_bytes - read_bytes, 0)

    def add_activation(self, tensor: Tensor) -> None:
        """Count `tensor` in its produced layout, plus a copy for each other layout or stage in which it is read."""
        copies: dict[tuple[int, TensorDistAttr], list[Endpoint]] = defaultdict(list)
        for consumer in tensor.consumers:
            for stage in self._get_stages(consumer.node):
                copies[stage, self._sharded.get_layout(consumer)].append(consumer)
        for stage in self._get_stages(tensor.producer):
            copies[stage, self._sharded.get_produced_layout(tensor)] = list(tensor.consumers)
        for (stage, layout), consumers in copies.items():
            self._add_copy(stage, tensor, layout, consumers)

    def _add_copy(self, stage: int, tensor: Tensor, layout: TensorDistAttr, consumers: Sequence[Endpoint]) -> None:
        totals = self.totals[stage]
        is_original = layout == self._sharded.get_produced_layout(tensor) and stage in self._get_stages(tensor.producer)
        positions = self._liveness.positions
        outputs = (consumer for consumer in consumers if consumer.node.kind is NodeKind.OUTPUT)
        is_trained = tensor.producer.is_weight and tensor.producer.is_resident
        is_gradient = tensor.producer.op in self._sharded.graph.loss_and_gradient_ops
        if is_original and (is_trained or is_gradient):
            totals.weights += self._count_stored_bytes(tensor, layout)
        elif self._is_training and any(consumer.node.is_resident for consumer in consumers):
            return  # the new value overwrites the old one in place
        elif is_original and tensor.producer.kind is NodeKind.INPUT:
            totals.inputs_and_outputs.append(Buffer(layout, tensor.itemsize))
        elif any(self._sharded.get_layout(consumer) == layout for consumer in outputs):
            is_resident = any(consumer.node.role is ValueRole.STATE for consumer in consumers)
            is_copied = self._is_cpu and not is_resident
            totals.inputs_and_outputs.append(Buffer(layout, tensor.itemsize * (2 if is_copied else 1)))
        elif not (is_original and tensor.producer.is_view):
            first = positions[tensor.producer] if is_original else min(positions[node] for node, _ in consumers)
            last = max(self._liveness.iter_last_uses(tensor, consumers), default=first)
            element_bytes = get_runtime_itemsize(tensor.itemsize, self._upcasts_float16)
            totals.changes[first].append(Buffer(layout, element_bytes))
            totals.changes[last + 1].append(Buffer(layout, -element_bytes))

    def _count_stored_bytes(self, tensor: Tensor, layout: TensorDistAttr) -> float:
        return self._sharded.shards.count_elements(layout) * tensor.itemsize

    def _get_stages(self, node: PlanNode) -> Sequence[int]:
        return self._stages.nodes.get(node, ()) if self._stages else (0,)


def _iter_runtime_consumers(constant: Tensor) -> Iterator[Endpoint]:
    """Yield the consumers that keep `constant` in memory: all except those that ONNX Runtime constant-folds.

    It does not fold a dequantization, so the quantized weight is counted and the dequantized one is not.
    """
    if constant.producer.traits.quantization_role is QuantizationRole.DEQUANTIZE:
        return
    for consumer in constant.consumers:
        if consumer.node.traits.quantization_role is QuantizationRole.DEQUANTIZE or not consumer.node.is_folded:
            yield consumer


class _Liveness:
    """The lifetimes of tensors, as node positions in program order."""

    def __init__(self, graph: PlanGraph) -> None:
        self.positions = {node: position for position, node in enumerate(graph.nodes)}
        self._gradient_ops = graph.loss_and_gradient_ops  # the loss and the gradients are counted with the weights
        self._block_ends: dict[ir.Graph, int] = {}
        last_nodes = {node.block: position for node, position in self.positions.items()}
        for block, position in last_nodes.items():
            for outer in block.scope_chain:
                self._block_ends[outer.graph] = max(self._block_ends.get(outer.graph, 0), position)

    def iter_last_uses(self, tensor: Tensor, consumers: Sequence[Endpoint]) -> Iterator[int]:
        """Yield, for each of `consumers`, the position up to which it keeps `tensor` live.

        A view keeps its operand live. A value that a body captures or returns is live until the body ends.
        """
        for node, position in consumers:
            block = node.get_operand_block(position)
            bodies = (body for body in block.scope_chain if body.parent and body.parent.graph is tensor.defining_graph)
            capturing_body = next(bodies, None)
            is_body_output = block is not node.block
            if capturing_body or is_body_output:
                yield self._block_ends.get((capturing_body or block).graph, self.positions[node])
            else:
                yield self.positions[node]
            if position == 0 and node.is_view and node.op not in self._gradient_ops:
                for view in node.results.values():
                    yield from self.iter_last_uses(view, list(view.consumers))
