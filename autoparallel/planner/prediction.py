"""Turns layouts into a plan: chooses its stages and micro-batches, and predicts its time and memory."""

from collections.abc import Sequence

from autoparallel.formats.batching import Batching
from autoparallel.plan import NodeKind, Plan, Request, ShardedGraph
from autoparallel.plan.plan import NO_PIPELINE
from autoparallel.plan.prediction import Prediction
from autoparallel.plan.stages import Stages
from autoparallel.planner.cost.memory import compute_footprints
from autoparallel.planner.cost.model import CostModel
from autoparallel.planner.cost.time import compute_timing
from autoparallel.planner.cost.training import compute_step_timing
from autoparallel.planner.pipeline import Capacity, MicroBatcher, cut_stages, list_notes
from autoparallel.sharding import ProcessMesh
from autoparallel.sharding.sizes import Expr

BATCHED_BY_TRAINER = "the trainer cuts them"


def finish_plan(request: Request, sharded: ShardedGraph, capacities: Sequence[Capacity]) -> Plan:
    """Return the plan with the layouts of `sharded`. `capacities` has one entry for each stage."""
    if request.program.training_step:
        return _finish_training(request, sharded, capacities)
    if len(capacities) == 1:
        return Plan(request, sharded, None, NO_PIPELINE, _predict(request, sharded, None, NO_PIPELINE))
    stages = cut_stages(request, sharded, capacities)
    batching = MicroBatcher(request, sharded, stages).plan_batching()
    notes = tuple(list_notes(request, sharded, stages, capacities))
    return Plan(request, sharded, stages, batching, _predict(request, sharded, stages, batching), notes)


def _finish_training(request: Request, sharded: ShardedGraph, capacities: Sequence[Capacity]) -> Plan:
    """Return the plan of a training step. The trainer splits the micro-batches, so the plan has no `Batching`."""
    cluster, mesh = request.cluster, request.mesh
    count = request.max_micro_batches or 1
    if isinstance(request.batch, Expr):
        count = max(min(count, request.rows // mesh.get_group_size(request.batch_axes)), 1)
    micro_batch = sharded.with_sizes(request.get_batch_sizes(-(-request.rows // count))) if count > 1 else sharded
    stages = cut_stages(request, micro_batch, capacities) if len(capacities) > 1 else None
    pass_timing = compute_timing(micro_batch, cluster, stages)
    seconds = compute_step_timing(pass_timing, count, micro_batch, cluster, stages).latency
    seconds += cluster.get_weakest_device(range(mesh.size)).step_latency
    limits = tuple(device.memory for device in cluster.get_stage_devices(mesh))
    stage_footprints = compute_footprints(micro_batch, cluster, stages, count)
    prediction = Prediction(mesh, pass_timing, count, seconds, request.rows, seconds, stage_footprints, limits)
    notes = tuple(list_notes(request, sharded, stages, capacities)) if stages else ()
    return Plan(request, sharded, stages, BATCHED_BY_TRAINER, prediction, notes)


def _predict(request: Request, sharded: ShardedGraph, stages: Stages | None, batching: Batching | str) -> Prediction:
    cluster, mesh = request.cluster, request.mesh
    step_timing = compute_timing(sharded, cluster, stages)
    micro_batches, seconds = 1, step_timing.latency
    if stages is not None and isinstance(batching, Batching):
        micro_batches, seconds = MicroBatcher(request, sharded, stages).predict(batching, step_timing)
    seconds += cluster.get_weakest_device(range(mesh.size)).step_latency
    request_rows = request.with_mesh(ProcessMesh(1)).rows
    other_rows_fraction = 1 - request_rows / request.rows
    latency = seconds - _compute_io_seconds(request, sharded) * other_rows_fraction
    footprints = compute_footprints(sharded, cluster, stages, micro_batches)
    limits = tuple(device.memory for device in cluster.get_stage_devices(mesh))
    return Prediction(mesh, step_timing, micro_batches, seconds, request.rows, latency, footprints, limits)


def _compute_io_seconds(request: Request, sharded: ShardedGraph) -> float:
    """Return the time to send the inputs from the caller to the ranks, and the outputs back."""
    costs = CostModel(request.mesh, sharded.sizes, request.cluster)
    io_nodes = (node for node in sharded.graph.nodes if node.kind in (NodeKind.INPUT, NodeKind.OUTPUT))
    return sum(costs.estimate_node(node, sharded.strategies[node]).seconds for node in io_nodes)
