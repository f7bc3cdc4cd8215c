"""The phases of a training step, and how often each runs.

The programs of a training step run on one micro-batch at a time. So reports give sizes for one micro-batch, and times
and run counts for the whole step. An inference plan is reported for the whole batch, and has no phases.
"""

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from autoparallel.formats.communication import BARRIER, DOMAIN
from autoparallel.formats.plan_record import ReportedPhase
from autoparallel.formats.training import Phase
from autoparallel.ir import Block
from autoparallel.ir.schemas import communicates
from autoparallel.ir.training_step import get_phase
from autoparallel.partitioner import RankProgram
from autoparallel.plan import NodeKind, Plan, PlanNode, ShardedGraph
from autoparallel.plan.prediction import Timing
from autoparallel.planner.cost.training import compute_step_timing, runs_once_per_step

_REPORTED_PHASES: dict[Phase, ReportedPhase] = {
    Phase.FORWARD: "forward",
    Phase.BACKWARD: "backward",
    Phase.REDUCE: "update",
    Phase.UPDATE: "update",
}


class CollectiveCall(NamedTuple):
    """A communication node of a rank's program."""

    node: ir.Node
    block: Block
    phase: ReportedPhase | None
    pass_count: int  # how often a step runs its phase


def get_pass_count(plan: Plan) -> int:
    """Return how often a step runs the forward and backward passes: 1 for inference."""
    return plan.prediction.micro_batches if plan.program.training_step else 1


def get_node_pass_count(plan: Plan, node: PlanNode) -> int:
    """Return how often a step runs the phase to which `node` and the Sends of its results belong."""
    return 1 if runs_once_per_step(node, plan.graph) else get_pass_count(plan)


def get_reported_graph(plan: Plan) -> ShardedGraph:
    """Return the plan's layouts at the sizes of one pass."""
    count, request = get_pass_count(plan), plan.request
    return plan.sharded.with_sizes(request.get_batch_sizes(-(-request.rows // count))) if count > 1 else plan.sharded


def get_step_timing(plan: Plan) -> Timing:
    """Return the time that each stage and node takes in all passes of a step."""
    if not plan.program.training_step:
        return plan.prediction.timing
    cluster, count = plan.request.cluster, get_pass_count(plan)
    return compute_step_timing(plan.prediction.timing, count, plan.sharded, cluster, plan.stages)


def get_node_phase(plan: Plan, node: PlanNode) -> ReportedPhase | None:
    """Return the phase of `node`. An input or a weight has that of its first consumer, an output its producer's."""
    return _REPORTED_PHASES[_find_phase(node)] if plan.program.training_step else None


def _find_phase(node: PlanNode) -> Phase:
    if owners := [block.owner for block in node.block.scope_chain if block.owner]:
        return get_phase(owners[-1])
    if node.op or node.owner:
        return node.phase
    if node.kind in (NodeKind.INPUT, NodeKind.INITIALIZER):
        consumers = (consumer.node for consumer in node.tensors[0].consumers if consumer.node.op or consumer.node.owner)
        return min(map(_find_phase, consumers), key=list(Phase).index, default=Phase.FORWARD)
    return next((_find_phase(tensor.producer) for tensor in node.operands.values()), Phase.FORWARD)


def iter_nodes_with_phases(main: Block) -> Iterator[tuple[Phase, ir.Node]]:
    """Yield each node of a rank program's `main` block, with the phase that the preceding barrier began."""
    phase = Phase.FORWARD
    for node in main:
        if (node.domain, node.op_type) == (DOMAIN, BARRIER):
            phase = Phase(node.attributes.get_string("section") or phase)
        yield phase, node


def find_collective_calls(plan: Plan, program: RankProgram) -> Iterator[CollectiveCall]:
    """Yield the communication nodes of `program` in program order, those of the startup block first."""
    startup, main = program.startup_block, program.main_block
    for node in startup:
        yield from _find_calls(node, startup, None, 1)
    if not plan.program.training_step:
        for node in main:
            yield from _find_calls(node, main, None, 1)
        return
    for phase, node in iter_nodes_with_phases(main):
        pass_count = get_pass_count(plan) if phase in (Phase.FORWARD, Phase.BACKWARD) else 1
        yield from _find_calls(node, main, _REPORTED_PHASES[phase], pass_count)


def _find_calls(node: ir.Node, block: Block, phase: ReportedPhase | None, pass_count: int) -> Iterator[CollectiveCall]:
    if node.domain == DOMAIN and communicates(node):
        yield CollectiveCall(node, block, phase, pass_count)
    for body in block.get_bodies(node).values():
        for inner_node in body:
            yield from _find_calls(inner_node, body, phase, pass_count)
