"""The compiler driver: loads a model, plans it, partitions it and runs the passes."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from autoparallel import interchange, planner
from autoparallel.cluster import Cluster
from autoparallel.compiler.batch_dims import share_batch_names
from autoparallel.compiler.hub import download_repository, is_repository_id
from autoparallel.compiler.loadability import check_loadable
from autoparallel.compiler.multi_model import partition_together
from autoparallel.compiler.options import CompileOptions, to_list, to_pairs
from autoparallel.compiler.output_files import ProgressCallback
from autoparallel.compiler.parts import Parts
from autoparallel.compiler.pass_manager import Pass, PassManager, load_entry_points
from autoparallel.compiler.pass_selection import select_passes
from autoparallel.compiler.saved_plan import PlanNotRestoredError, restore_saved_plan
from autoparallel.compiler.scalars import find_widenable_scalars
from autoparallel.compiler.source_directory import find_source_directory
from autoparallel.compiler.training import RANK_PASSES, build_training_step, issue_warnings
from autoparallel.compiler.training_step import SliceCoverageError, SourceModel, prepare_model
from autoparallel.compiler.training_step.options import parse_training_options
from autoparallel.compiler.training_summary import CompiledStep
from autoparallel.completion import DistContext
from autoparallel.errors import AutoParallelError, InputError
from autoparallel.gc_tuning import reduce_gc_frequency
from autoparallel.ir import Program, load
from autoparallel.ir.external import find_missing_constants
from autoparallel.ir.files import find_model_file
from autoparallel.ir.limits import MAX_RANK_NODES
from autoparallel.partitioner import Partitioner
from autoparallel.plan import Plan
from autoparallel.plan.sizes import parse_workloads
from autoparallel.planner.memory_fitting import may_recompute
from autoparallel.report import list_replicated_ops
from autoparallel.report.hints import Invocation
from autoparallel.sharding import ProcessMesh
from autoparallel.sharding.roles import get_batch_axes, get_pipeline_group

type _Model = str | os.PathLike[str] | onnx.ModelProto | Program


@reduce_gc_frequency()
def partition(
    model: str | os.PathLike[str] | onnx.ModelProto | Program,
    mesh: str | int | ProcessMesh | None = None,
    *,
    devices: int | None = None,
    memory_limit: int | str | None = None,
    cluster: str | os.PathLike[str] | None = None,
    backend: str = "mpi",
    shardings: Mapping[str, str] | Iterable[tuple[str, str]] = (),
    roles: Mapping[str, str] | Iterable[tuple[str, str]] = (),
    ties: Mapping[str, str] | Iterable[tuple[str, str]] = (),
    plan: str = "auto",
    dims: Mapping[str, int] | None = None,
    workloads: Iterable[tuple[float, Mapping[str, int]]] = (),
    free_dims: Iterable[str] = (),
    objective: str | None = None,
    cuts: Iterable[str] = (),
    micro_batches: int | None = None,
    passes: Iterable[str | Pass] = (),
    no_passes: Iterable[str] = (),
    strict: bool = False,
    ignore_annotations: bool = False,
    plan_only: bool = False,
    files: Iterable[str] = (),
    train: str | None = None,
    optimizer: str = "adamw",
    momentum: float = 0,
    trainable: Iterable[str] = (),
    freeze: Iterable[str] = (),
    parameters: Iterable[str] = (),
    untie: Iterable[str] = (),
    lora: int | None = None,
    lora_alpha: float | None = None,
    zero: int | None = None,
    recompute: bool | None = None,
    progress: ProgressCallback = lambda step: None,
) -> Parts:
    """Partition `model` over a mesh of devices. The model itself is not modified.

    Args:
        model: An ONNX file, a `ModelProto`, a `Program`, or a directory with a config, as Optimum and
            onnxruntime-genai write it. A directory's config and tokenizer are saved with its models. The id of a
            Hugging Face repository is downloaded.
        mesh: The mesh, such as 4, "2x2" or "dp=2,tp=2". Give either this or `devices`.
        devices: The number of devices. The planner searches for the best mesh for the `objective`.
        memory_limit: The maximum peak memory of a rank, in bytes or as text such as "8 GiB".
        cluster: A cluster file, or the name of a preset.
        backend: The backend to plan for: "mpi", "gloo" or "nccl". It selects the default passes, and with "nccl"
            the planner uses the cluster's device links. The programs run on any backend.
        shardings: Layouts, by value name or glob.
        roles: "batch", "weight" or "state", by input name or glob. The planner infers the other inputs' roles.
        ties: The outputs that feed inputs of the next step, as for `Session.tie`. Caches are recognized without it.
        plan: "auto" searches for the cheapest plan within `shardings`. "propagate" only propagates them.
        dims: The sizes of dynamic dims to plan for.
        workloads: A relative weight and the `dims` of each kind of step. The plan minimizes their mean time.
        free_dims: Names of input dims that may differ within a step. Other dims with the same name must be equal.
        objective: "latency" balances pipeline stages by weight bytes, and "throughput" by time. The default is
            "latency" for inference and "throughput" for training.
        cuts: The names of values that each end a pipeline stage.
        micro_batches: The number of micro-batches per step, where the rows of the batch are independent.
        passes: Passes to run after the default passes.
        no_passes: The names of default passes to skip.
        strict: Whether an op without an SPMD rule is an error. Otherwise it runs replicated.
        ignore_annotations: Whether to ignore the model's multi-device annotations (IR 11).
        plan_only: Whether to skip most rank programs. The model's external data may then be absent. The result has
            a `summary`, and cannot be saved.
        files: Globs that select models of a directory. The default is all models.
        train: The loss, such as "cross-entropy:logits". The result is then a training step, for `Trainer`.
        optimizer: "adamw" or "sgd".
        momentum: The momentum of "sgd".
        trainable: Globs of the only weights to train.
        freeze: Globs of weights not to train.
        parameters: Globs of weights to train as one parameter each.
        untie: Globs of weights to train as a separate parameter for each consumer.
        lora: The rank of LoRA adapters.
        lora_alpha: Scales the adapters by `lora_alpha / lora`. The default scale is 1.
        zero: The ZeRO stage, from 0 to 3. The default is the lowest stage that fits in memory.
        recompute: Whether to recompute activations in the backward pass. By default, only if they do not fit.
        progress: Called with a description of each compilation step.

    Returns:
        The rank programs. A training step's notes and warnings are also issued as `PartitionWarning`.

    Raises:
        InputError: If the model or an argument is invalid.
        AutoParallelError: If no plan fits in memory, or `strict` is set and an op can only run replicated.
    """
    training = parse_training_options(
        train,
        optimizer,
        momentum,
        trainable=to_list(trainable),
        freeze=to_list(freeze),
        lora=lora,
        lora_alpha=lora_alpha,
        zero=zero,
        recompute=recompute,
        parameters=to_list(parameters),
        untie=to_list(untie),
    )
    options = CompileOptions(
        mesh=mesh,
        devices=devices,
        memory_limit=memory_limit,
        cluster=cluster,
        backend=backend,
        shardings=to_pairs(shardings),
        roles=to_pairs(roles),
        ties=to_pairs(ties),
        plan=plan,
        dims=dims,
        workloads=parse_workloads(workloads),
        free_dims=to_list(free_dims),
        objective=objective,
        cuts=to_list(cuts),
        micro_batches=None if training else micro_batches,  # in training, `Trainer` cuts the batch, not the ranks
        passes=to_list(passes),
        no_passes=to_list(no_passes),
        strict=strict,
        ignore_annotations=ignore_annotations,
        plan_only=plan_only,
        training=training and replace(training, micro_batches=micro_batches, has_memory_limit=memory_limit is not None),
        progress=progress,
    )
    progress("Loading the model")
    _load_installed_rules()
    if isinstance(model, str | os.PathLike) and is_repository_id(model):
        model = download_repository(Path(model).as_posix(), to_list(files))
    if source := find_source_directory(model, to_list(files)):
        return partition_together(source, _compile_model, options)
    return _compile_model(model, options)


def annotate(model: Path, mesh: str, output: Path, **arguments: Any) -> None:
    """Write `model` to `output` with its plan as multi-device annotations. `arguments` are `CompileOptions` fields."""
    if output.exists() and output.samefile(find_model_file(model)):
        raise InputError(f"{output} is the model itself.\nGive another name with -o.")
    options = CompileOptions(mesh=mesh, **arguments)
    cluster = options.hardware
    source_passes, _ = select_passes(options.backend)
    _load_installed_rules()
    program = load(model)
    if _is_batch_sharded(options.initial_mesh):
        share_batch_names(program)
    program.free_dims(options.free_dims)
    context = _create_context(program, cluster, options)
    if not options.ignore_annotations:
        interchange.apply_annotations(context)
    original = context.program.copy()
    source_passes.apply(context.program)
    interchange.write_annotated(original, planner.get_plan(_run_planner(context, options)), output)


def _compile_model(model: _Model, options: CompileOptions) -> Parts:
    result: Parts | CompileOptions = options
    while isinstance(result, CompileOptions):
        result = _try_compile(model, result)
    return result


def _try_compile(model: _Model, options: CompileOptions) -> Parts | CompileOptions:
    """Return the rank programs, or else the options to retry with. Only a training step retries, at most twice."""
    training, no_passes = options.training, options.no_passes
    training_passes = RANK_PASSES if training else ()
    source_passes, rank_passes = select_passes(options.backend, options.passes, no_passes, training_passes)
    rank_count, cluster = options.initial_mesh.size, options.hardware  # these may raise, so before the slow load
    program = model.copy() if isinstance(model, Program) else load(model, need_weights=not options.plan_only)
    annotated_mesh = None if options.ignore_annotations else interchange.find_annotated_mesh(program, rank_count)
    if annotated_mesh and (options.mesh is None or annotated_mesh.as_requested == options.initial_mesh):
        options = replace(options, mesh=annotated_mesh, devices=None)
    if options.mesh is None or _is_batch_sharded(options.initial_mesh) or training:
        share_batch_names(program)
    program.free_dims(options.free_dims)
    program.unsqueezed_outputs = find_widenable_scalars(program)
    prepared = prepare_model(program, SourceModel.from_model(model), training) if training else None
    context = _create_context(program, cluster, options)
    name_counts = Counter(value.name or "" for value in program.values())
    invocation = Invocation(options.plan == "auto", name_counts, options.initial_mesh.axes)

    options.progress("Planning")
    if prepared is None:
        return _build_parts(_plan_inference(context, source_passes, options), invocation, None, rank_passes, options)
    # A plan saved in the model is for inference, so training uses only the standard annotations.
    notes, warnings = ([], []) if options.ignore_annotations else interchange.apply_annotations(context)
    source_passes.apply(context.program)
    try:
        step = build_training_step(context, prepared, no_passes)
    except SliceCoverageError:
        if "split_projections" in no_passes:
            raise
        return replace(options, no_passes=[*no_passes, "split_projections"])
    context = _run_planner(context, options)
    plan = planner.get_plan(context)
    if may_recompute(plan.request) and not plan.prediction.fits:
        return replace(options, training=replace(prepared.options, recompute=True))
    warnings += step.warnings
    if prepared.options.zero and not plan.zero:
        warnings.append("ZeRO saves nothing on this mesh: it shards across the replicas of dp, and there is only one.")
    _add_messages(context, [*notes, *step.notes], warnings)
    parts = _build_parts(context, invocation, step, rank_passes, options)
    issue_warnings(parts.summary)
    return parts


def _load_installed_rules() -> None:
    for entry in load_entry_points().select(group="autoparallel.rules"):
        entry.load()


def _is_batch_sharded(mesh: ProcessMesh) -> bool:
    return mesh.get_group_size(get_batch_axes(mesh)) > 1


def _create_context(program: Program, cluster: Cluster, options: CompileOptions) -> DistContext:
    context = DistContext(
        program,
        options.initial_mesh,
        options.dims,
        objective=options.objective or ("throughput" if options.training else "latency"),
        micro_batches=options.micro_batches,
        cluster=cluster,
        workloads=options.workloads,
    )
    for name, layout in options.shardings:
        context.shard(name, layout)
    for name, role in options.roles:
        context.declare(name, role)
    for output_name, input_name in options.ties:
        context.tie(output_name, input_name)
    for name in options.cuts:
        context.cut(name)
    return context


def _run_planner(context: DistContext, options: CompileOptions) -> DistContext:
    """Return a context with a plan: `context` itself, or a copy if the mesh search chose another mesh."""
    if options.mesh is None:
        plan = planner.plan_mesh(context.build_request(), progress=options.progress)
    else:
        plan = (planner.search_plan if options.plan == "auto" else planner.propagate)(context.build_request())
    planned = context if plan.mesh == context.mesh else context.with_mesh(plan.mesh)
    planned.plan = plan
    return planned


def _plan_inference(context: DistContext, source_passes: PassManager, options: CompileOptions) -> DistContext:
    """Restore the plan saved in the model, or else create one that follows the model's annotations."""
    notes, warnings = list[str](), list[str]()
    if not options.ignore_annotations:
        try:
            if restored := restore_saved_plan(context, source_passes):
                return restored
        except PlanNotRestoredError as error:
            warnings.append(str(error))
        notes, annotation_warnings = interchange.apply_annotations(context)
        warnings += annotation_warnings
    source_passes.apply(context.program)
    context = _run_planner(context, options)
    _add_messages(context, notes, warnings)
    return context


def _add_messages(context: DistContext, notes: Iterable[str], warnings: Iterable[str]) -> None:
    plan = planner.get_plan(context)
    context.plan = replace(plan, warnings=(*warnings, *plan.warnings)).with_notes(*notes)


def _build_parts(
    context: DistContext,
    invocation: Invocation,
    step: CompiledStep | None,
    rank_passes: PassManager,
    options: CompileOptions,
) -> Parts:
    """Partition the planned `context`, run `rank_passes`, and check that ONNX Runtime loads the result."""
    if absent := find_missing_constants(context.program.model):
        note = f"The plan may differ once the external data is there: it holds small constants, such as '{absent[0]}'."
        _add_messages(context, [note], [])
    plan = planner.get_plan(context)
    if options.strict and (replicated_ops := list_replicated_ops(plan)):
        lines = "".join(f"\n  {fallback}" for fallback in replicated_ops)
        raise AutoParallelError(f"these ops can only run replicated, which --strict forbids:{lines}")
    partitioner = Partitioner(context)
    parts = Parts(context, [], list(context.program.applied_passes), invocation, _training=step)
    for rank in _select_ranks(plan, options.plan_only):
        options.progress(f"Partitioning for rank {rank} of {plan.mesh.size}")
        parts.programs.append(partitioner.partition(rank))
    parts.check()

    options.progress("Running the passes")
    rank_passes.apply(parts)
    if not options.plan_only:
        options.progress("Checking that the programs load")
        plan = planner.get_plan(context)
        if warnings := check_loadable(plan, parts.programs):
            context.plan = replace(plan, warnings=(*plan.warnings, *warnings))
    return parts


def _select_ranks(plan: Plan, plan_only: bool) -> Sequence[int]:
    """Return the ranks that get a program: all of them, or with `plan_only` the first rank of each stage."""
    mesh = plan.mesh
    first_ranks = get_pipeline_group(mesh, 0)
    if not plan_only and len(plan.ops) * mesh.size // len(first_ranks) > MAX_RANK_NODES:
        raise InputError(
            f"the {mesh.size} rank programs would have more than {MAX_RANK_NODES:,} nodes in all, which is the limit.\n"
            "Use fewer ranks or more pipeline stages, or --plan-only."
        )
    return first_ranks if plan_only else range(mesh.size)
