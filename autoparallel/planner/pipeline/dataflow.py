"""Classifies nodes as *placed* (on exactly one stage) or as *followers* (on every stage that has a consumer of theirs).

The followers are inputs, weights, and ops on weights alone; masks, positions and rotary tables, which are cheaper to
recompute than to send; and the ops that convert a tensor to the format of its quantized consumer.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable

import onnx_ir as ir

from autoparallel.formats.training import Phase
from autoparallel.plan import NodeKind, PlanNode, Request, ShardedGraph, Tensor
from autoparallel.plan.graph import Carry
from autoparallel.planner.cost.time import compute_node_seconds
from autoparallel.rules.traits import Primitive, QuantizationRole, is_random

# These three untuned thresholds distinguish masks and rotary tables from layers.
MAX_RECOMPUTE_TIME = 0.02
"""The fraction of the step time that recomputing a value may take. The send latency applies if it is higher."""
MAX_COPIED_WEIGHTS = 0.01
"""The fraction of the weight bytes that all recomputed values together may read."""
MAX_TABLE_BYTES = 1024
"""A product with more weight bytes is a layer. One with fewer may compute a table, such as rotary angles."""


class Dataflow:
    """The placed nodes and the dependencies of each node. The producer of a value that the user cuts at is placed."""

    def __init__(self, request: Request, sharded: ShardedGraph) -> None:
        self.sharded, self.facts = sharded, request.program.facts
        self.seconds = compute_node_seconds(sharded, request.cluster)
        self.route = request.cluster.get_stage_route(request.mesh)
        self.resident_bytes = _count_resident_bytes(request, sharded)
        """For each weight, the bytes that a stage stores if it reads that weight, including optimizer state."""
        self.operands = _collect_operands(sharded.graph.nodes)
        """The operands of each node, including the captures of its bodies. CONTROL and CAPTURE nodes have no entry."""
        self.controls = _collect_controls(sharded.graph.nodes)
        """The conditions and trip counts that decide whether a node runs."""
        cut_values = {value for values in request.cuts.values() for value in values}
        self.placed = {node for node in self.operands for result in node.results.values() if result.value in cut_values}
        self.placed |= {node for node in self.operands if node.op in sharded.graph.loss_and_gradient_ops}
        self._sources: dict[PlanNode, frozenset[Tensor]] = {}  # of the followers
        while misclassified := self._classify():
            self.placed |= misclassified

    def get_sources(self, tensors: Iterable[Tensor]) -> frozenset[Tensor]:
        """Return the inputs, weights and results of placed nodes from which a stage would compute `tensors`."""
        return frozenset().union(*(self._sources.get(tensor.producer, (tensor,)) for tensor in tensors))

    def _classify(self) -> set[PlanNode]:
        """Classify the nodes in program order, judging a loop carry by its initial value alone.

        Return the carries that were classified as cheap although their next value is not.
        """
        weights = self.sharded.weights
        time_budget = MAX_RECOMPUTE_TIME * sum(self.seconds.values())
        weight_budget = MAX_COPIED_WEIGHTS * sum(weights.values())
        recompute_seconds: dict[PlanNode, float] = {}  # for each cheap node, along the longest path to it
        copied: dict[Tensor, float] = {}  # the weights that cheap nodes read
        is_training = bool(self.sharded.graph.loss_and_gradient_ops)
        self._sources.clear()
        for node, operands in self.operands.items():
            if node in self.placed:
                continue
            if node.kind in (NodeKind.INPUT, NodeKind.INITIALIZER):
                recompute_seconds[node], self._sources[node] = 0, frozenset(node.results.values())
                continue
            if node.kind is NodeKind.LOOP_CARRY:
                operands = [node.tensors[Carry.INITIAL]]
            sources = self.get_sources(operands)
            if node.phase in (Phase.REDUCE, Phase.UPDATE) or (is_training and node.kind is NodeKind.OUTPUT):
                self._sources[node] = sources  # `assign_update_stages` assigns their stages
                continue
            node_weights = {tensor: weights[tensor] for tensor in sources if tensor in weights}
            seconds = max((recompute_seconds.get(tensor.producer, math.inf) for tensor in operands), default=0)
            seconds += 0 if node.kind is NodeKind.OUTPUT else self.seconds[node]
            is_cheap = seconds <= max(time_budget, self.route.latency * node.repeats)
            is_layer = node.is_product and sum(node_weights.values()) > MAX_TABLE_BYTES
            may_follow = is_cheap and not is_layer and self._is_deterministic(node)
            transforms_weight = bool(node.results) and all(result.from_weights for result in node.results.values())
            if node.is_folded or (is_training and transforms_weight):
                recompute_seconds[node] = 0
            elif may_follow and sum((copied | node_weights).values()) <= weight_budget:
                recompute_seconds[node] = seconds
                copied |= node_weights
            elif not _must_follow_consumer(node):
                self.placed.add(node)
                continue
            self._sources[node] = sources
        carries = (node for node in recompute_seconds if node.kind is NodeKind.LOOP_CARRY)
        return {node for node in carries if node.tensors[Carry.NEXT].producer not in recompute_seconds}

    def _is_deterministic(self, node: PlanNode) -> bool:
        """Return True if two stages that run `node` are guaranteed to get the same result."""
        if node.op is None:
            return True
        op, has_no_rule = self.facts.ops[node.op], bool(node.signature.unsupported_reason)
        return not (has_no_rule or is_random(op) or op.introduces_symbols)


def _count_resident_bytes(request: Request, sharded: ShardedGraph) -> dict[Tensor, float]:
    byte_counts, produced = dict(sharded.weights), sharded.graph.produced
    for parameter in request.program.training_step.parameters if request.program.training_step else ():
        byte_counts[produced[parameter.weight]] = sum(sharded.weights[produced[value]] for value in parameter.states)
    return byte_counts


def _collect_operands(nodes: Collection[PlanNode]) -> dict[PlanNode, list[Tensor]]:
    operands: dict[PlanNode, list[Tensor]] = {}
    captured: list[Tensor] = []  # CAPTURE nodes directly precede the op whose bodies capture their values
    for node in nodes:
        if node.kind is NodeKind.CAPTURE:
            captured.append(node.tensors[0])
        elif node.kind is not NodeKind.CONTROL:
            operands[node], captured = [*node.operands.values(), *captured], []
    return operands


def _collect_controls(nodes: Collection[PlanNode]) -> dict[PlanNode, list[Tensor]]:
    by_owner: dict[ir.Node | None, list[Tensor]] = defaultdict(list)
    for node in nodes:
        if node.kind is NodeKind.CONTROL:
            by_owner[node.owner].append(node.tensors[0])

    owners = {node: [node.owner, *(block.owner for block in node.block.scope_chain)] for node in nodes}
    return {node: [tensor for owner in owners[node] for tensor in by_owner[owner]] for node in nodes}


def _must_follow_consumer(node: PlanNode) -> bool:
    """Return True if `node` is a follower at any cost: it only forwards a value, or converts one for a quantized op."""
    if node.kind.is_forwarding:
        return node.kind in (NodeKind.SCAN_SLICE, NodeKind.PAIR)
    if node.traits.primitive is Primitive.MULTIPLY:  # it may compute the scale of an integer product
        producers = (tensor.producer for tensor in node.operands.values() if not tensor.is_constant)
        return {producer.traits.quantization_role for producer in producers} == {QuantizationRole.DYNAMIC_QUANTIZE}
    return node.traits.quantization_role in (QuantizationRole.DEQUANTIZE, QuantizationRole.DYNAMIC_QUANTIZE)
