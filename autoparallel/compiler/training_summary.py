"""Describes a training step for the summary and the manifest."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from autoparallel.compiler.training_step import PreparedModel
from autoparallel.errors import AutoParallelError
from autoparallel.formats.communication import DOMAIN
from autoparallel.formats.training import Coefficient, LossSpec, Phase, TrainingSpec, WeightSpec
from autoparallel.ir import Program
from autoparallel.partitioner import RankProgram
from autoparallel.partitioner.meta import LAYOUT
from autoparallel.plan import Plan, Request
from autoparallel.plan.roles import ValueRole
from autoparallel.report.phases import iter_nodes_with_phases
from autoparallel.report.training import TrainingSummary, WeightGroup
from autoparallel.sharding.roles import get_stage
from autoparallel.sharding.sizes import Expr, get_symbols

_UNREACHED = "not on the way to the loss"


@dataclass(frozen=True)
class CompiledStep:
    prepared: PreparedModel
    weights: tuple[WeightSpec, ...]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]


def summarize_training(step: CompiledStep, plan: Plan) -> TrainingSummary:
    prepared, trained = step.prepared, {weight.name for weight in step.weights}
    frozen = {**prepared.frozen, **{name: _UNREACHED for name in prepared.trained if name not in trained}}
    names_by_kind = {kind: [name for name in frozen if frozen[name] == kind] for kind in dict.fromkeys(frozen.values())}

    def build_group(names: Sequence[str]) -> WeightGroup:
        return WeightGroup(list(names), sum(prepared.sizes[name] for name in names))

    return TrainingSummary(
        loss=str(prepared.loss),
        optimizer=str(prepared.options.optimizer),
        zero=plan.zero,
        recomputes="recompute" in plan.program.applied_passes,
        micro_batches=plan.request.max_micro_batches,
        trained=build_group([weight.name for weight in step.weights if not weight.is_statistic]),
        frozen={kind: build_group(names) for kind, names in names_by_kind.items()},
    )


def build_training_manifest(step: CompiledStep, plan: Plan, programs: Sequence[RankProgram]) -> TrainingSpec:
    """Return the manifest's `training` section, after checking that each rank's program is complete."""
    request, program = plan.request, plan.program
    rows = find_batched_inputs(request, step.prepared.loss.added_input)
    caches = {name: _get_empty_shape(shape, rows.get(name)) for name, shape in step.prepared.empty_caches.items()}
    training = TrainingSpec(
        loss=step.prepared.loss,
        optimizer=step.prepared.options.optimizer,
        weights=step.weights,
        adapters=step.prepared.adapters,
        separated=step.prepared.separated,
        tied=step.prepared.tied,
        untracked_batch_norms=step.prepared.untracked_batch_norms,
        rows=rows,
        scored_shape=_get_scored_shape(program, step.prepared.loss),
        empty_caches=caches,
        fixed_rows=None if isinstance(request.batch, Expr) else request.batch or 1,
        micro_batches=request.max_micro_batches,
        replicas=plan.mesh.get_group_size(request.batch_axes),
        interleaves=plan.stages is not None and all(_may_interleave(plan, rank_program) for rank_program in programs),
    )
    for rank_program in programs:
        _check_step_is_complete(rank_program, training, plan.sharded.accumulates)
    return training


def _get_empty_shape(shape: Sequence[int | str], batch_dim: int | None) -> tuple[int, ...]:
    """Return `shape` with one row, and with 0 for every other dynamic dim."""
    return tuple(1 if dim == batch_dim else size if isinstance(size, int) else 0 for dim, size in enumerate(shape))


def find_batched_inputs(request: Request, added_input: str | None) -> dict[str, int]:
    """Map each batched input to its batch dim. A dynamic batch is matched by declared name, which branches share."""
    program, batch, rows = request.program, request.batch or 1, {}
    facts, state_inputs = program.facts, program.training_step.next_values if program.training_step else {}
    for value in program.main_block.inputs:
        name, shape = value.name or "", facts.infos[value].shape
        if not shape or value in state_inputs or name in program.defaults or name in tuple(Coefficient):
            continue
        if isinstance(batch, Expr):
            names = [facts.declared_names.get(str(size)) for size in shape]
            if (declared := facts.declared_names[str(batch)]) in names:
                rows[name] = shape.index(batch) if batch in shape else names.index(declared)
            continue
        is_setting = shape == (1,) and name != added_input
        if shape[0] == batch and not is_setting and request.roles.get(value) is not ValueRole.WEIGHT:
            rows[name] = 0
    return rows


def _get_scored_shape(program: Program, loss: LossSpec) -> tuple[str | None, ...]:
    facts, graph = program.facts, program.model.graph
    output = next(value for value in program.values() if value.name == loss.output and value.graph is graph)
    shape = facts.infos[output].shape or ()
    scored = shape[:-1] if loss.has_labels else shape if loss.added_input else ()
    is_known = [isinstance(size, Expr) and get_symbols(size) <= facts.declared_names.keys() for size in scored]
    return tuple(str(size) if known else None for size, known in zip(scored, is_known))


def _may_interleave(plan: Plan, program: RankProgram) -> bool:
    """Return True if a 1F1B schedule cannot deadlock: forward sends only to later stages, backward to earlier ones."""
    main = program.main_block
    for phase, top_level_node in iter_nodes_with_phases(main):
        for node in main.get_nested_nodes(top_level_node):
            if (node.domain, node.op_type) != (DOMAIN, "Send"):
                continue
            sender, receiver = (get_stage(plan.mesh, rank) for rank in node.attributes.get_ints("group", ()))
            if phase is (Phase.BACKWARD if receiver > sender else Phase.FORWARD):
                return False
    return True


def _check_step_is_complete(program: RankProgram, training: TrainingSpec, accumulates: bool) -> None:
    """Raise if a state is never updated or a term never accumulated. Either would silently corrupt training."""
    graph, next_values = program.main.graph, training.next_values
    output_names = {value.name for value in graph.outputs}
    for value in (value for value in graph.inputs if value.name in next_values):
        is_used = any(node.op_type != "Shape" for node in value.consumers())
        if is_used and next_values[value.name or ""] not in output_names:
            raise AutoParallelError(f"rank {program.rank_id} reads '{value.name}', and does not update it")
    main, micro_batch_values = program.main_block, set[ir.Value]()
    for phase, node in iter_nodes_with_phases(main) if accumulates else ():
        if phase in (Phase.FORWARD, Phase.BACKWARD):
            temporaries = (value for value in node.outputs if not value.is_graph_output())
            micro_batch_values.update(value for value in temporaries if LAYOUT in value.meta)
        elif dropped := next((value for value in main.get_used_values(node) if value in micro_batch_values), None):
            raise AutoParallelError(f"rank {program.rank_id} does not add up '{dropped.name}' over the micro-batches")
