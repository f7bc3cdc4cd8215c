"""Assigns stages to the update of a training step. Every stage that reads a weight updates its own copy."""

from collections.abc import Callable, Mapping

from autoparallel.ir.training_step import TrainingStepInfo
from autoparallel.plan import NodeKind, PlanGraph, PlanNode


def assign_update_stages(
    step: TrainingStepInfo,
    graph: PlanGraph,
    stages: Mapping[PlanNode, set[int]],
    assign_stage: Callable[[PlanNode, int], None],
    placed: dict[PlanNode, int],
) -> None:
    """Assign stages to the update and gradient-norm nodes. Each weight contributes to the norm on only one stage.

    `assign_stage` adds a stage to the entries in `stages` of a node and of the followers that it reads.
    """
    nodes = {node.op: node for node in graph.nodes if node.op}
    outputs = {node.tensors[0].value: node for node in graph.nodes if node.kind is NodeKind.OUTPUT}

    def pin_node(node: PlanNode, stage: int) -> None:
        placed[node] = stage
        assign_stage(node, stage)

    for parameter in step.parameters:
        weight_stages = sorted(stages[graph.produced[parameter.weight].producer]) or [0]
        for stage in weight_stages:
            for new_value in parameter.states.values():
                assign_stage(outputs[new_value], stage)
        for op in parameter.norm_nodes:
            pin_node(nodes[op], weight_stages[0])
    for node in map(nodes.__getitem__, step.norm_nodes):
        *_, latest = node.operands.values()
        pin_node(node, placed[latest.producer])
