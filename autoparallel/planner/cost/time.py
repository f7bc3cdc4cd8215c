"""The time of a complete step, given its layouts."""

import math

from autoparallel.cluster import Cluster
from autoparallel.plan import PlanNode, ShardedGraph
from autoparallel.plan.prediction import Timing
from autoparallel.plan.stages import Stages
from autoparallel.planner.cost.model import CostModel


def compute_timing(sharded: ShardedGraph, cluster: Cluster, stages: Stages | None = None) -> Timing:
    """Return the timing of one step without micro-batches. `stages` is None without a pipeline."""
    seconds = compute_node_seconds(sharded, cluster)
    if stages is None:
        total = sum(seconds.values())
        return Timing(total, total, (total,), seconds)
    speeds = compute_stage_speeds(sharded, cluster)
    busy, latency = [0.0] * len(speeds), 0.0
    for node, node_stages in stages.nodes.items():
        for stage in node_stages:
            busy[stage] += seconds[node] / speeds[stage]
        seconds[node] /= speeds[node_stages[0]]
        latency += seconds[node]  # later stages recompute it while they wait
    route = cluster.get_stage_route(sharded.mesh)
    for transfer in stages.transfers:
        transfer_seconds = route.estimate_seconds(transfer.bytes) * transfer.repeats
        latency += transfer_seconds
        busy[transfer.source] += transfer_seconds / 2
        busy[transfer.target] += transfer_seconds / 2
    return Timing(latency, latency if stages.sends_backward else max(busy), tuple(busy), seconds)


def compute_stage_speeds(sharded: ShardedGraph, cluster: Cluster) -> list[float]:
    """Return the speed of each stage's devices on the complete model, relative to the slowest device."""
    devices = [device._replace(memory=math.inf) for device in cluster.get_stage_devices(sharded.mesh)]
    if len(set(devices)) == 1:
        return [1] * len(devices)
    slowest_seconds = sum(compute_node_seconds(sharded, cluster).values())
    clusters = {device: cluster.with_device(device) for device in set(devices)}
    device_seconds = {device: sum(compute_node_seconds(sharded, clusters[device]).values()) for device in clusters}
    return [slowest_seconds / device_seconds[device] if slowest_seconds else 1 for device in devices]


def compute_node_seconds(sharded: ShardedGraph, cluster: Cluster) -> dict[PlanNode, float]:
    """Return the time per step of each node on the slowest device, including the reshards of its results."""
    costs, graph = CostModel(sharded.mesh, sharded.sizes, cluster), sharded.graph
    seconds = {node: costs.estimate_node(node, sharded.strategies[node]).seconds * node.repeats for node in graph.nodes}
    for tensor, reshards in sharded.reshards.items():
        for reshard in reshards:
            cost = costs.estimate_steps(reshard.steps, tensor.itemsize)
            is_done_at_load = tensor.is_constant and not cost.collectives
            if not is_done_at_load:
                seconds[tensor.producer] += cost.seconds * graph.repeats[reshard.block.graph]
    return seconds
