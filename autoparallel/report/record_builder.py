"""Converts a finished plan into the record that is stored as `plan.json`."""

import math
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from autoparallel.formats.plan_record import OpRow, PlanRecord, ReplicatedRow, TensorRow, TypeLayoutRow
from autoparallel.ir.printer import format_type
from autoparallel.partitioner import RankProgram
from autoparallel.plan import Endpoint, NodeKind, Plan, PlanNode
from autoparallel.report.blocks import BlockTable
from autoparallel.report.causes import trace_collectives
from autoparallel.report.hints import HintGenerator, Invocation
from autoparallel.report.labels import get_reported_name, get_reported_type, get_stored_role, is_reported_weight
from autoparallel.report.phases import get_node_phase, get_reported_graph, get_step_timing
from autoparallel.report.summary import Summary
from autoparallel.sharding import TensorDistAttr
from autoparallel.sharding.roles import get_stage


def record_plan(plan: Plan, programs: Sequence[RankProgram], summary: Summary, invocation: Invocation) -> PlanRecord:
    """Return the record of `plan`. The collectives are read from `programs`, and `invocation` determines the hints."""
    graph, strategies = plan.graph, plan.sharded.strategies
    indices = _index_items(node for node in graph.nodes if _is_reported(node, plan))
    tensors = _index_items(tensor for tensor in graph.tensors if tensor.producer in indices)
    forms, blocks, hints = _TypeLayoutTable(plan), BlockTable(plan), HintGenerator(plan, invocation)
    stored, timing = _find_common_initializers(plan, programs), get_step_timing(plan)

    def build_op(node: PlanNode) -> OpRow:
        operands = ((tensor, Endpoint(node, position)) for position, tensor in node.operands.items())
        stages = list(plan.stages.nodes.get(node, ())) if plan.stages else [0]
        name = get_reported_name(node)
        return OpRow(
            role=get_stored_role(node),
            type=get_reported_type(node),
            name=name,
            block=blocks.get_index(node.block),
            stages=stages,
            reads=[(tensors[read], forms.get_index(read.value, use)) for read, use in operands if read in tensors],
            axes=[axis for axis in plan.mesh.axes if axis in strategies[node].axes],
            nanoseconds=round(1e9 * timing.nodes[node]),
            fixed=bool(node.results) and all(tensor.from_weights for tensor in node.results.values()),
            product=node.is_product,
            stored_by_all=node.kind is NodeKind.INITIALIZER and any(name in stored.get(stage, ()) for stage in stages),
            phase=get_node_phase(plan, node),
        )

    ops = list(map(build_op, indices))
    rows = [
        TensorRow(tensor.value.name or "", indices[tensor.producer], forms.get_index(tensor.value, tensor.source))
        for tensor in tensors
    ]
    explanations = ((row, hints.explain_replication(node)) for node, row in indices.items())
    return PlanRecord(
        mesh=list(plan.mesh.sizes.items()),
        planned_for=summary.planned_for,
        step_nanoseconds=round(1e9 * summary.step_seconds),
        micro_batches=plan.prediction.micro_batches,
        notes=[*summary.warnings, *summary.notes],
        memory=summary.rank_memory,
        blocks=blocks.rows,
        forms=forms.rows,
        tensors=rows,
        ops=ops,
        collectives=list(trace_collectives(plan, programs, indices, blocks, hints)),
        replicated=[ReplicatedRow(row, *explanation) for row, explanation in explanations if explanation],
        other_names=sorted(invocation.names.keys() - {row.name for row in rows}),
        backend=summary.backend,
        stage_nanoseconds=[round(1e9 * seconds) for seconds in timing.stages],
        training=summary.training.format_rows() if summary.training else {},
    )


def _index_items[Item](items: Iterable[Item]) -> dict[Item, int]:
    return {item: index for index, item in enumerate(items)}


def _find_common_initializers(plan: Plan, programs: Sequence[RankProgram]) -> dict[int, set[str]]:
    """Return, by stage, the initializers that all its ranks store.

    A rank may store a weight that it never uses, because passes can be disabled and they keep annotated values.
    """
    stored: dict[int, set[str]] = {}
    if len(programs) == plan.mesh.size:
        for program in programs:
            stage, names = get_stage(plan.mesh, program.rank_id), set(program.main.graph.initializers)
            stored[stage] = stored.get(stage, names) & names
    return stored


def _is_reported(node: PlanNode, plan: Plan) -> bool:
    is_split = bool(plan.sharded.strategies[node].axes)
    return node.kind is not NodeKind.INITIALIZER or is_reported_weight(node) or is_split


class _TypeLayoutTable:
    def __init__(self, plan: Plan) -> None:
        self._infos, self._sharded = plan.program.facts.infos, get_reported_graph(plan)
        self._indices: dict[tuple[ir.DataType | None, bool, TensorDistAttr], int] = {}
        self.rows: list[TypeLayoutRow] = []

    def get_index(self, value: ir.Value, endpoint: Endpoint) -> int:
        info, layout = self._infos[value], self._sharded.get_layout(endpoint)
        if (key := (info.dtype, info.shape is None, layout)) not in self._indices:
            self._indices[key] = len(self.rows)
            type_text = format_type(info.dtype, None if info.shape is None else layout.shape)
            byte_count = math.ceil(self._sharded.shards.count_elements(layout) * info.itemsize)
            factors = [[(self._sharded.sizes(size), list(axes)) for size, axes in dim] for dim in layout.dims]
            self.rows.append(TypeLayoutRow(type_text, str(layout), byte_count, factors, list(layout.partial)))
        return self._indices[key]
