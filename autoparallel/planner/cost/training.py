"""The time of a training step, whose forward and backward passes run once for each micro-batch."""

from autoparallel.cluster import Cluster
from autoparallel.formats.training import Phase
from autoparallel.plan import PlanGraph, PlanNode, ShardedGraph
from autoparallel.plan.prediction import Timing
from autoparallel.plan.stages import Stages


def runs_once_per_step(node: PlanNode, graph: PlanGraph) -> bool:
    """Return True if the cost of `node` is incurred after the last micro-batch, and not for each one.

    A reshard or a Send is attributed to its tensor's producer, so the final reduction belongs to a gradient term.
    """
    return node.phase in (Phase.REDUCE, Phase.UPDATE) or node.op in graph.loss_and_gradient_ops


def compute_step_timing(
    single: Timing, micro_batch_count: int, sharded: ShardedGraph, cluster: Cluster, stages: Stages | None
) -> Timing:
    """Return the timing of a step of `micro_batch_count` micro-batches, given the timing `single` of one.

    All stages run the part that follows the last micro-batch concurrently.
    """
    graph, update_seconds = sharded.graph, [0.0] * len(single.stages)
    update_nodes = {node: seconds for node, seconds in single.nodes.items() if runs_once_per_step(node, graph)}
    first_latency = single.latency - sum(update_nodes.values())
    for node, seconds in update_nodes.items():
        for stage in stages.nodes.get(node, ()) if stages else (0,):
            update_seconds[stage] += seconds
    for transfer in stages.transfers if stages else ():
        if graph.produced[transfer.value].producer in update_nodes:
            seconds = cluster.get_stage_route(sharded.mesh).estimate_seconds(transfer.bytes) * transfer.repeats
            first_latency -= seconds
            update_seconds[transfer.source] += seconds / 2
            update_seconds[transfer.target] += seconds / 2
    pass_seconds = [busy - update for busy, update in zip(single.stages, update_seconds)]
    latency = first_latency + (micro_batch_count - 1) * max(pass_seconds) + max(update_seconds)
    stage_seconds = tuple(micro_batch_count * passes + update for passes, update in zip(pass_seconds, update_seconds))
    node_seconds = {node: update_nodes.get(node, micro_batch_count * seconds) for node, seconds in single.nodes.items()}
    return Timing(latency=latency, period=latency, stages=stage_seconds, nodes=node_seconds)
