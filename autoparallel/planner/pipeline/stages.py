"""Assigns every node to its pipeline stages, after the layouts are planned."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from autoparallel.errors import InputError
from autoparallel.ir.training_step import TrainingStepInfo
from autoparallel.plan import NodeKind, PlanNode, Request, ShardedGraph, Tensor
from autoparallel.plan.stages import Stages, Transfer
from autoparallel.planner.pipeline.balance import Capacity
from autoparallel.planner.pipeline.cuts import choose_cuts
from autoparallel.planner.pipeline.dataflow import Dataflow
from autoparallel.planner.pipeline.order import OpOrder
from autoparallel.planner.pipeline.updates import assign_update_stages
from autoparallel.planner.search.weight_bound import WEIGHT_SLACK
from autoparallel.sharding import Array, TensorDistAttr


def cut_stages(request: Request, sharded: ShardedGraph, capacities: Sequence[Capacity]) -> Stages:
    """Assign every node to stages. `capacities` has one entry for each stage."""
    dataflow = Dataflow(request, sharded)
    order = OpOrder(dataflow)
    named_cuts = {_find_cut_position(name, values, order): name for name, values in request.cuts.items()}
    position_stages = choose_cuts(order, capacities, request.objective == "throughput", named_cuts)
    _apply_annotated_stages(position_stages, order, request.node_stages)
    placed = {node: int(position_stages[position]) for node, position in order.positions.items()}
    nodes = _assign_followers(dataflow, placed, request.program.training_step, last_stage=int(position_stages[-1]))
    weight_bytes = [0.0] * len(capacities)
    for weight, size in sharded.weights.items():
        for stage in nodes[weight.producer]:
            weight_bytes[stage] += size
    return Stages(nodes, tuple(_iter_transfers(dataflow, nodes)), tuple(weight_bytes))


def list_notes(request: Request, sharded: ShardedGraph, stages: Stages, capacities: Sequence[Capacity]) -> list[str]:
    """Return a note if a stage is empty, or has much more than an equal fraction of the weights."""
    count = len(capacities)
    busy = {node_stages[0] for node, node_stages in stages.nodes.items() if node.op and len(node_stages) == 1}
    if len(busy) < count:
        idle = count - len(busy)
        return [f"{idle} of the {count} stages have no op: the model has too few ops, or cuts cost too much."]
    has_user_cuts = bool(request.cuts or request.node_stages)
    should_be_even = request.objective == "latency" and not has_user_cuts and len(set(capacities)) == 1
    is_uneven = max(stages.weight_bytes) > sum(sharded.weights.values()) * (1 / count + 2 * WEIGHT_SLACK)
    return [_format_imbalance_note(stages, sharded.weights)] if should_be_even and is_uneven else []


def _find_cut_position(name: str, values: Sequence[ir.Value], order: OpOrder) -> int:
    """Return the position of the cut that follows `values`. A cut after a loop's result follows the entire loop."""
    tensors = [tensor for tensor in order.dataflow.sharded.graph.tensors if tensor.value in values]
    if not tensors or any(tensor.is_constant or tensor.producer.kind is NodeKind.INPUT for tensor in tensors):
        raise InputError(f"no stage can end with '{name}': no rank computes it in a step.\nName an activation.")
    preceding = [tensor.producer for tensor in tensors]
    for tensor in tensors:
        carry = tensor.producer
        if carry.kind is NodeKind.LOOP_CARRY and tensor.defining_graph is carry.block.graph:  # a loop's result
            preceding += (node for node in order.positions if _is_inside(node, carry.owner))
    position = max(order.positions[node] for node in preceding) + 1
    if position == order.length:
        raise InputError(f"no stage can end with '{name}': nothing would be left for the next.\nName an earlier value.")
    return position


def _is_inside(node: PlanNode, owner: ir.Node | None) -> bool:
    return any(block.owner is owner for block in node.block.scope_chain)


def _apply_annotated_stages(position_stages: Array, order: OpOrder, annotated: Mapping[ir.Node, int]) -> None:
    """Overwrite `position_stages` with the `annotated` stages. Any other node gets that of the preceding one."""
    positions = {node.op: position for node, position in order.positions.items()}
    marks = sorted((positions[op], stage) for op, stage in annotated.items() if op in positions)
    if marks:
        _, first_stage = marks[0]
        position_stages[:] = first_stage
    for position, stage in marks:
        position_stages[position:] = stage


def _assign_followers(
    dataflow: Dataflow, placed: dict[PlanNode, int], step: TrainingStepInfo | None, last_stage: int
) -> dict[PlanNode, tuple[int, ...]]:
    """Return the stages of all nodes: a placed node keeps its stage, and a follower gets those of its consumers."""
    node_stages: dict[PlanNode, set[int]] = defaultdict(set)

    def assign_stage(first: PlanNode, stage: int) -> None:
        pending = [first]
        for node in pending:
            if stage not in node_stages[node]:
                node_stages[node].add(stage)
                producers = (tensor.producer for tensor in (*dataflow.operands[node], *dataflow.controls[node]))
                pending += (producer for producer in producers if producer not in placed)

    for node, stage in placed.items():
        assign_stage(node, stage)
    if step:
        assign_update_stages(step, dataflow.sharded.graph, node_stages, assign_stage, placed)
    # A node without a placed consumer runs on the stages of its sources. So an output that is computed from an input,
    # such as a mask that grows in each step, is on every stage that reads that input.
    for node in reversed(dataflow.operands):
        if not node_stages[node]:
            operands = dataflow.operands[node]
            has_placed_operands = all(tensor.producer in placed for tensor in operands)
            tensors = operands if has_placed_operands else dataflow.get_sources(operands)
            sources = (tensor.producer for tensor in tensors)
            stages = {stage for source in sources if not source.is_weight for stage in node_stages[source]}
            for stage in stages or {last_stage}:
                assign_stage(node, stage)
    return {node: tuple(sorted(node_stages[node])) for node in dataflow.operands}


def _iter_transfers(dataflow: Dataflow, nodes: Mapping[PlanNode, tuple[int, ...]]) -> Iterator[Transfer]:
    sharded = dataflow.sharded
    required: dict[tuple[Tensor, TensorDistAttr, int], None] = {}
    for node, stages in nodes.items():
        reads = [(tensor, sharded.strategies[node].attr(position)) for position, tensor in node.operands.items()]
        reads += ((tensor, sharded.get_produced_layout(tensor).restrict(())) for tensor in dataflow.controls[node])
        for tensor, layout in reads:
            required.update(((tensor, layout, stage), None) for stage in stages if stage not in nodes[tensor.producer])
    for tensor, layout, stage in required:
        size = sharded.shards.count_elements(layout) * tensor.itemsize
        repeats = sharded.graph.repeats[tensor.defining_graph]
        yield Transfer(tensor.value, nodes[tensor.producer][0], stage, size, repeats)


def _format_imbalance_note(stages: Stages, weights: Mapping[Tensor, float]) -> str:
    total, max_bytes = sum(weights.values()), max(stages.weight_bytes)
    stage = stages.weight_bytes.index(max_bytes)
    largest = max((weight for weight in weights if stage in stages.nodes[weight.producer]), key=weights.__getitem__)
    shared = ", which another stage needs too" if len(stages.nodes[largest.producer]) > 1 else ""
    return (
        f"Stage {stage} has {max_bytes / total:.2f} of the weights, because a cut cannot split a weight: "
        f"its largest, '{largest.value.name}'{shared}, is {weights[largest] / total:.2f} of them."
    )
