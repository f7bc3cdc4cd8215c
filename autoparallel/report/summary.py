"""The summary table that `partition` prints. Its counts are taken from the rank programs, not from the plan."""

import math
import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import onnx_ir as ir

from autoparallel.cluster import DEVICE_BACKENDS, Cluster
from autoparallel.formats.plan_record import MemoryRow
from autoparallel.ir import TensorInfo
from autoparallel.ir.block import get_node_name
from autoparallel.partitioner import RankProgram
from autoparallel.partitioner.meta import LAYOUT, PLANNED_SHAPE
from autoparallel.plan import NodeKind, Plan
from autoparallel.plan.graph_builder import BRANCH_PROBABILITY, DEFAULT_TRIP_COUNT
from autoparallel.plan.sizes import PlanSizes
from autoparallel.report.labels import MIN_WEIGHT_ELEMENTS, is_weight_initializer
from autoparallel.report.memory import compute_rank_memory, format_memory_parts
from autoparallel.report.meshes import MeshCandidate, format_ranking, get_memory_limit
from autoparallel.report.phases import find_collective_calls, get_reported_graph
from autoparallel.report.pipeline import PipelineSummary, summarize_pipeline
from autoparallel.report.text import format_bytes, format_seconds, format_table
from autoparallel.report.training import TrainingSummary
from autoparallel.sharding import ProcessMesh, TensorDistAttr, parse_size
from autoparallel.sharding.roles import get_intra_stage_axes, get_stage
from autoparallel.sharding.sizes import symbol

MAX_LISTED_ESTIMATES = 2


@dataclass(frozen=True)
class CollectiveTotals:
    """The collectives of one kind in one rank's program, and the bytes of their results in all micro-batches."""

    kind: str
    count: int
    bytes: int

    def __str__(self) -> str:
        return f"{self.count} {self.kind}, {format_bytes(self.bytes)}"


@dataclass(frozen=True)
class ReplicatedOps:
    """Ops of one type that run replicated for the same reason."""

    op_type: str
    count: int
    reason: str
    example: str

    def __str__(self) -> str:
        example = f"such as '{self.example}'" if self.count > 1 else f"'{self.example}'"
        return f"{self.count} {self.op_type} ({example}): {self.reason}"


@dataclass(frozen=True)
class Summary:
    """The result of partitioning in figures. `str()` gives the table that `autoparallel partition` prints.

    Attributes:
        mesh: The mesh, as `--mesh` accepts it.
        dims: The planned size of each dynamic input dim.
        backend: The collective backend that was planned for.
        cluster: A description of the hardware that was planned for.
        assumptions: The other assumptions behind the predictions, such as trip counts.
        model_weight_bytes: The weight bytes of the unsplit model.
        weight_bytes: The weight bytes of each rank.
        collectives: The collectives, by kind, of the rank that has the most.
        step_seconds: The predicted time of one step.
        peak_bytes: The highest predicted peak memory of any rank.
        memory_bytes: The memory limit of that rank, or None if it is unlimited.
        meshes: The candidates of a mesh search, best first.
        pipeline: The stages and micro-batches, or None without a pipeline.
        replicated: The ops that run replicated because no rule covers them.
        notes: Remarks on the planner's decisions.
        warnings: Likely problems with the plan.
        rank_memory: The predicted memory of each rank, by part.
        training: The training configuration, or None for inference.
    """

    mesh: str
    dims: dict[str, int]
    backend: str
    cluster: str
    assumptions: list[str]
    model_weight_bytes: int
    weight_bytes: list[int]
    collectives: list[CollectiveTotals]
    step_seconds: float
    peak_bytes: int
    memory_bytes: int | None
    meshes: list[MeshCandidate]
    pipeline: PipelineSummary | None
    replicated: list[ReplicatedOps]
    notes: list[str]
    warnings: list[str]
    rank_memory: list[MemoryRow]
    training: TrainingSummary | None = None

    def to_json(self) -> dict[str, Any]:
        """Return the summary as the dict that `--json` prints."""
        document = {key: value for key, value in asdict(self).items() if key not in ("rank_memory", "training")}
        if self.training:
            document |= {"training": asdict(self.training), "peak_parts": self.peak_parts}
        return document

    @property
    def peak_parts(self) -> dict[str, int]:
        """The parts of the highest peak memory, in bytes by name."""
        largest = max(self.rank_memory, key=lambda memory: memory.peak)
        return {part: size for part, size in largest._asdict().items() if part != "limit"}

    @property
    def planned_for(self) -> list[str]:
        sizes = [", ".join(f"{name}={size}" for name, size in self.dims.items())] if self.dims else []
        return [*sizes, self.cluster, f"the backend {self.backend}", *self.assumptions]

    def __str__(self) -> str:
        min_bytes, max_bytes, total = min(self.weight_bytes), max(self.weight_bytes), self.model_weight_bytes
        weight_range = " to ".join(dict.fromkeys(map(format_bytes, (min_bytes, max_bytes))))
        fraction = f", at most {max_bytes / total:.2f} of the model's {format_bytes(total)}" if total else ""
        limit = f", of {format_bytes(self.memory_bytes)}" if self.memory_bytes else ""
        route = "from device to device" if self.backend in DEVICE_BACKENDS else "through host memory"
        path = f", with collectives passing {route}" if self.collectives else ""
        peak_parts = format_memory_parts(self.peak_parts) if self.training else []
        rows = {
            "Mesh": [self.mesh],
            "Planned for": self.planned_for,
            "Weights per rank": [weight_range + fraction],
            **(self.pipeline.format_rows() if self.pipeline else {}),
            **(self.training.format_rows() if self.training else {}),
            "Collectives": list(map(str, self.collectives)) or ["none"],
            "Predicted step": [format_seconds(self.step_seconds) + path],
            "Predicted peak": [f"{format_bytes(self.peak_bytes)} on a rank{limit}", *peak_parts],
            "Meshes tried": format_ranking(self.meshes),
            "Left replicated": list(map(str, self.replicated)),
            "Note": self.notes,
            "Warning": self.warnings,
        }
        return format_table(rows.items())


def summarize(plan: Plan, programs: Sequence[RankProgram], training: TrainingSummary | None = None) -> Summary:
    """Return the summary of `plan` and its rank `programs`. `training` describes a training step."""
    cluster, sizes, prediction = plan.request.cluster, plan.sharded.sizes, plan.prediction
    initializers = (node.tensors[0].value for node in plan.graph.nodes if node.kind is NodeKind.INITIALIZER)
    parameters = plan.program.training_step.parameters if plan.program.training_step else []
    trained = [parameter.weight for parameter in parameters]
    gradients = [term.outputs[0] for parameter in parameters for term in parameter.gradient_terms]
    optimizer_state = [state for parameter in parameters for state in parameter.states if state is not parameter.weight]
    stored_bytes = _count_stored_bytes(plan.mesh, programs)
    weight_bytes = list(map(operator.add, stored_bytes, _count_trained_bytes(plan, trained)))
    gradient_bytes, optimizer_bytes = _count_trained_bytes(plan, gradients), _count_trained_bytes(plan, optimizer_state)
    traffic = (_count_traffic(plan, program) for program in programs)
    return Summary(
        mesh=str(plan.mesh.as_requested),
        dims=dict(sizes.inputs),
        backend=cluster.backend,
        cluster=cluster.describe(plan.mesh),
        assumptions=list(_iter_assumptions(plan)),
        model_weight_bytes=_sum_weight_bytes(initializers) + sum(count_local_bytes(value, sizes) for value in trained),
        weight_bytes=weight_bytes,
        collectives=max(traffic, key=lambda kinds: sum(kind.count for kind in kinds)),
        step_seconds=prediction.step_seconds,
        peak_bytes=math.ceil(prediction.max_peak_bytes),
        memory_bytes=get_memory_limit(prediction),
        meshes=list(map(MeshCandidate.from_prediction, plan.ranking)),
        pipeline=summarize_pipeline(plan, weight_bytes),
        replicated=list_replicated_ops(plan),
        notes=[*plan.notes, *_get_link_notes(cluster, plan.mesh)],
        warnings=list(_iter_warnings(plan)),
        rank_memory=compute_rank_memory(plan, weight_bytes, gradient_bytes, optimizer_bytes),
        training=training,
    )


def list_replicated_ops(plan: Plan) -> list[ReplicatedOps]:
    """Return the ops of `plan` that no rule covers, grouped by type and reason."""
    nodes: dict[tuple[str, str], list[ir.Node]] = defaultdict(list)
    for node, attr in plan.ops.items():
        if attr.signature.unsupported_reason:
            nodes[f"{node.domain}.{node.op_type}".lstrip("."), attr.signature.unsupported_reason].append(node)
    return [ReplicatedOps(op_type, len(ops), reason, get_node_name(ops[0])) for (op_type, reason), ops in nodes.items()]


def _get_link_notes(cluster: Cluster, mesh: ProcessMesh) -> list[str]:
    if not (missing := cluster.find_missing_device_links(mesh)):
        return []
    absent, fallback = (" and ".join(f"{key}.{name}" for name in missing) for key in ("device_links", "links"))
    return [
        f"The cluster lacks {absent}, so {cluster.backend} is priced on {fallback}, without copies to the host. "
        "Give --cluster a file that has device links, or a preset such as dgx-h100."
    ]


def _iter_warnings(plan: Plan) -> Iterator[str]:
    yield from plan.warnings
    sharded = plan.sharded
    is_split = plan.stages is not None or any(strategy.axes for strategy in sharded.strategies.values())
    if plan.mesh.size > 1 and not is_split:
        yield "Nothing was split: every rank runs the whole model."
    if not sharded.sizes.inputs or not all(sharded.sizes.inputs.values()):
        return
    for tensor in plan.graph.tensors:  # the default size of 128 is too short for a waveform, for example
        if any(size != 0 and not sharded.sizes(size) for size in sharded.get_produced_layout(tensor).shape):
            yield f"At the sizes planned for, '{tensor.value.name}' is empty. Give realistic ones with --dim."
            return


def _iter_assumptions(plan: Plan) -> Iterator[str]:
    op_types = {node.op_type for node in plan.graph.live_ops}
    if "If" in op_types:
        yield f"each branch taken in {BRANCH_PROBABILITY:.0%} of the steps"
    if "Loop" in op_types:
        yield f"{DEFAULT_TRIP_COUNT} trips of a loop whose count is not known"
    if pairs := [f"'{new.name}' tied to '{old.name}'" for old, new in plan.request.states.items()]:
        yield pairs[0] + (f", and {len(pairs) - 1} more such states" if pairs[1:] else "")
    for (fraction, _), (_, dims) in zip(plan.sharded.sizes.workloads, plan.request.workloads):
        yield f"{100 * fraction:.3g}% of the steps with {', '.join(f'{name}={size}' for name, size in dims.items())}"
    yield from _describe_estimates(plan)


def _describe_estimates(plan: Plan) -> Iterator[str]:
    """Describe the estimates of the data-dependent sizes, largest first."""
    facts, sizes = plan.program.facts, plan.sharded.sizes
    estimates = [
        (sizes(symbol(name)), f"dim {dim} of '{value.name}'")
        for name, (value, dim) in facts.symbol_origins.items()
        if name not in facts.declared_names and name not in facts.bounded_symbols and facts.is_symbol_current(name)
    ]
    estimates.sort(key=lambda estimate: -estimate[0])
    listed = [f"{size} for {label}" for size, label in estimates[:MAX_LISTED_ESTIMATES]]
    others = [f"sizes for {len(estimates) - len(listed)} more dims"] if estimates[len(listed) :] else []
    if listed:
        yield f"a guess of {', '.join(listed + others)}"


def _sum_weight_bytes(values: Iterable[ir.Value]) -> int:
    tensors = (value.const_value for value in values if is_weight_initializer(value))
    return sum(tensor.nbytes for tensor in tensors if tensor is not None and tensor.dtype != ir.DataType.STRING)


def _count_stored_bytes(mesh: ProcessMesh, programs: Sequence[RankProgram]) -> list[int]:
    """Return the initializer bytes of each rank, including the ranks whose programs `plan_only` omitted."""
    weights = {program.rank_id: program.main.graph.initializers.values() for program in programs}
    byte_counts = {rank: _sum_weight_bytes(values) for rank, values in weights.items()}
    if len(programs) < mesh.size:  # all ranks of a stage have the same weights, in different shards
        for first_rank, values in weights.items():
            split = [value for value in values if LAYOUT in value.meta]
            replicated = byte_counts[first_rank] - _sum_weight_bytes(split)
            counts = Counter((value.meta[LAYOUT], TensorInfo(value.dtype).itemsize) for value in split)
            for rank in mesh.get_group(first_rank, get_intra_stage_axes(mesh)):
                shard_bytes = (count * _count_shard_bytes(*kind, rank) for kind, count in counts.items())
                byte_counts[rank] = replicated + sum(shard_bytes)
    return [byte_counts[rank] for rank in range(mesh.size)]


def _count_trained_bytes(plan: Plan, values: Iterable[ir.Value]) -> list[int]:
    """Return the bytes of `values` on each rank. They are trained weights, gradients or optimizer state."""
    infos = plan.program.facts.infos
    kinds = Counter((plan.produced[value], infos[value].itemsize, plan.get_stages(value)) for value in values)
    byte_counts = [0] * plan.mesh.size
    for (layout, itemsize, stages), count in kinds.items():
        for rank in range(plan.mesh.size):
            if not stages or get_stage(plan.mesh, rank) in stages:
                byte_counts[rank] += count * _count_shard_bytes(layout, itemsize, rank)
    return byte_counts


def _count_shard_bytes(layout: TensorDistAttr, itemsize: float, rank: int) -> int:
    """Return the bytes of the shard of `rank`, or 0 if it has fewer than `MIN_WEIGHT_ELEMENTS` elements."""
    count = math.prod(size for size in layout.get_local_shape(rank) if isinstance(size, int))
    return math.ceil(count * itemsize) if count >= MIN_WEIGHT_ELEMENTS else 0


def count_local_bytes(value: ir.Value | None, sizes: PlanSizes) -> int:
    """Return the bytes of `value`, a value of a rank program, at the planned `sizes`."""
    if value is None:
        return 0
    declared = tuple(parse_size(str(dim)) if str(dim) != "None" else 1 for dim in value.shape or ())
    shape = value.meta.get(PLANNED_SHAPE, declared)
    return int(sizes.count_elements(shape) * TensorInfo(value.dtype).itemsize)


def _count_traffic(plan: Plan, program: RankProgram) -> list[CollectiveTotals]:
    sizes, call_bytes = get_reported_graph(plan).sizes, defaultdict[str, list[int]](list)
    for node, _, _, pass_count in find_collective_calls(plan, program):
        values = node.inputs if node.op_type == "Send" else node.outputs
        call_bytes[node.op_type].append(pass_count * sum(count_local_bytes(value, sizes) for value in values))
    return [CollectiveTotals(kind, len(calls), sum(calls)) for kind, calls in sorted(call_bytes.items())]
