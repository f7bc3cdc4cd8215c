"""Lists the collectives of the rank programs, and traces each to the plan node that causes it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from autoparallel.formats.plan_record import CollectiveRow
from autoparallel.ir import Block
from autoparallel.partitioner import RankProgram
from autoparallel.partitioner.meta import CAUSE, SOURCE
from autoparallel.partitioner.values import ReshardCause
from autoparallel.plan import Endpoint, NodeKind, Plan, PlanNode, Tensor
from autoparallel.planner.cost.model import CostModel
from autoparallel.report.blocks import BlockTable
from autoparallel.report.hints import Hint, HintGenerator
from autoparallel.report.labels import format_label, get_reported_name
from autoparallel.report.phases import find_collective_calls, get_reported_graph
from autoparallel.report.summary import count_local_bytes
from autoparallel.sharding.roles import get_pipeline_group, get_stage


class _Cause(NamedTuple):
    node: PlanNode
    subject: str
    reason: str
    hints: Sequence[Hint] = ()
    seconds: float | None = None


def trace_collectives(
    plan: Plan, programs: Sequence[RankProgram], rows: Mapping[PlanNode, int], blocks: BlockTable, hints: HintGenerator
) -> Iterator[CollectiveRow]:
    """Yield the collectives of each stage's first rank, which has the largest shards. A Send also represents its Recv.

    `rows` maps each plan node to its row in `PlanRecord.ops`.
    """
    mesh, tracer, first_ranks = plan.mesh, _CauseTracer(plan, hints), get_pipeline_group(plan.mesh, 0)
    sizes = get_reported_graph(plan).sizes
    by_stage = {get_stage(mesh, program.rank_id): program for program in programs if program.rank_id in first_ranks}
    all_calls = ((stage, call) for stage, program in by_stage.items() for call in find_collective_calls(plan, program))
    calls = ((stage, call) for stage, call in all_calls if call.node.op_type != "Recv")
    for call_index, (stage, (node, rank_block, phase, pass_count)) in enumerate(calls):
        block = blocks.find_source(rank_block)
        group = node.attributes.get_ints("group") or [0]
        first, last = mesh.get_coordinates(group[0]), mesh.get_coordinates(group[-1])
        axes = [axis for axis in mesh.axes if first[axis] != last[axis]]
        target, runs = get_stage(mesh, group[-1]), float(pass_count * plan.graph.repeats[block.graph])
        for result in node.outputs:
            payload = node.inputs[0] if node.op_type == "Send" else result
            if node.op_type == "Send" and payload and target != stage:
                cause = tracer.trace_transfer(payload, stage, target)
            else:
                cause = tracer.trace(result, axes, block)
            size = count_local_bytes(payload, sizes)
            if (seconds := cause.seconds) is None:
                seconds = plan.request.cluster.get_route(mesh, axes).estimate_seconds(size)
            yield CollectiveRow(
                kind=node.op_type,
                axes=axes,
                stage=stage,
                call=call_index,
                op=rows.get(cause.node, 0),
                subject=cause.subject,
                bytes=size,
                runs=runs,
                nanoseconds=round(1e9 * seconds * runs),
                reason=cause.reason,
                advice=list(cause.hints),
                block=blocks.get_index(block),
                target=target if target != stage else None,
                phase=phase,
            )


class _CauseTracer:
    def __init__(self, plan: Plan, hint_generator: HintGenerator) -> None:
        self._plan, self._sharded, self._hint_generator = plan, plan.sharded, hint_generator
        self._costs = CostModel(plan.mesh, get_reported_graph(plan).sizes, plan.request.cluster)
        self._nodes = {node.op: node for node in plan.graph.nodes}
        self._last_node = plan.graph.nodes[-1]  # the cause of a collective that belongs to no node
        self._tensors: dict[ir.Value, list[Tensor]] = defaultdict(list)  # an annotated value has two
        for tensor in plan.graph.tensors:
            self._tensors[tensor.value].append(tensor)

    def trace(self, result: ir.Value, axes: Sequence[str], block: Block) -> _Cause:
        match result.meta.get(CAUSE):
            case ReshardCause() as reshard:
                return self._trace_reshard(reshard, block)
            case ir.Node() as op:
                return self._trace_dist_op(self._nodes[op], axes)
            case ir.Value() as value:
                reason = "it decides control flow, and ranks that rounded it differently would deadlock"
                return self._trace_producer(value, reason)
        return _Cause(self._last_node, result.name or "", "a pass wrote it")

    def trace_transfer(self, sent: ir.Value, source: int, target: int) -> _Cause:
        if SOURCE not in sent.meta and (cast := sent.producer()) and cast.op_type == "Cast":  # it is sent compressed
            sent = cast.inputs[0] or sent
        value = sent.meta.get(SOURCE, sent.meta.get(CAUSE))  # a condition that was broadcast has only a cause
        if not isinstance(value, ir.Value) or self._plan.stages is None:
            return _Cause(self._last_node, sent.name or "", f"stage {source} computes it, and stage {target} needs it")
        graph, stages = self._plan.graph, self._plan.stages.nodes
        consumers = (format_label(node) for node, _ in graph.visible[value].consumers if target in stages.get(node, ()))
        producer, consumer = format_label(graph.produced[value].producer), next(consumers, "control flow")
        reason = f"{producer} makes it on stage {source}; {consumer} reads it on stage {target}"
        return self._trace_producer(value, reason)

    def _trace_producer(self, value: ir.Value, reason: str) -> _Cause:
        return _Cause(self._plan.graph.produced[value].producer, value.name or "", reason)

    def _trace_dist_op(self, node: PlanNode, axes: Sequence[str]) -> _Cause:
        strategy = self._sharded.strategies[node]
        split = (position for position in node.operands if strategy.attr(position).axes.intersection(axes))
        position = next(split, next(iter(node.tensors)))
        tensor, layout = node.tensors[position], self._format_layout(Endpoint(node, position))
        reason = f"{format_label(node)} works across ranks on '{tensor.value.name}' as {layout}"
        hints = self._hint_generator.suggest_for_split(tensor, axes[0]) if axes else []
        return _Cause(node, get_reported_name(node), reason, hints)

    def _trace_reshard(self, reshard: ReshardCause, block: Block) -> _Cause:
        value, step, target = reshard
        reads = [(tensor, consumer) for tensor in self._tensors[value] for consumer in tensor.consumers]
        reads = [(tensor, consumer) for tensor, consumer in reads if _is_inside(consumer, block)] or reads
        resharded = (read for read in reads if self._sharded.get_produced_layout(read[0]) != target)
        matching = ((tensor, use) for tensor, use in resharded if self._sharded.get_layout(use) == target)
        tensor, consumer = next(matching, reads[0])
        node = tensor.producer
        verb = "makes it" if node.kind is NodeKind.OP or node.kind.is_forwarding else "is"
        produced, required = self._format_layout(tensor.source), self._format_layout(consumer)
        reason = f"{format_label(node)} {verb} {produced}; {format_label(consumer.node)} needs {required}"
        hints = self._hint_generator.suggest_for_reshard(tensor, consumer, step.axes[0])
        seconds = self._costs.estimate_steps([step], tensor.itemsize).seconds
        return _Cause(node, value.name or "", reason, hints, seconds)

    def _format_layout(self, endpoint: Endpoint) -> str:
        return str(self._sharded.get_layout(endpoint)) or "whole"


def _is_inside(consumer: Endpoint, block: Block) -> bool:
    enclosing = consumer.node.get_operand_block(consumer.position).scope_chain
    return any(ancestor.graph is block.graph for ancestor in enclosing)
