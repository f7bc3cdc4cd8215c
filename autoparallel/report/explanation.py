"""The result of `explain`, by layer. The fields of these dataclasses are the keys of its `--json` output."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

from autoparallel.formats.plan_record import CollectiveRow, PlanRecord, ReplicatedRow, ReportedPhase, TensorRow
from autoparallel.report.flags import format_shard_flag
from autoparallel.report.layers import Layer
from autoparallel.sharding.roles import get_role


@dataclass(frozen=True)
class FlagHint:
    """A `--shard` flag that would change the plan, and its effect."""

    flag: str
    effect: str
    every_copy: bool  # if False, the flag applies only to the layer's first copy


@dataclass(frozen=True)
class LayoutReport:
    """The layout of an input, a weight, an output, or the result of a product."""

    role: str
    name: str
    type: str
    layout: str
    bytes: int  # of the largest shard


@dataclass(frozen=True)
class CollectiveReport:
    kind: str
    axes: list[str]
    subject: str
    block: str
    bytes: int
    runs: float  # per step, for each copy of its layer
    fused: bool  # it shares one call with other tensors
    reason: str
    change: FlagHint | None
    phase: ReportedPhase | None
    call_tensors: int  # the number of tensors in its call


@dataclass(frozen=True)
class ReplicatedReport:
    type: str  # "weight", "optimiser state", or an op type
    name: str
    bytes: int  # of a weight
    reason: str
    change: FlagHint | None


@dataclass(frozen=True)
class LayerReport:
    """A repeated layer. Names are those of its first copy, and sizes and times are for one copy."""

    title: str
    block: str
    copies: int
    stages: list[int]
    ops: int
    seconds: float
    ops_whole_along: dict[str, int]
    layouts: list[LayoutReport]
    collectives: list[CollectiveReport]
    replicated: list[ReplicatedReport]
    phase: ReportedPhase | None


@dataclass(frozen=True)
class Explanation:
    mesh: str
    backend: str
    planned_for: list[str]
    step_seconds: float
    micro_batches: int
    memory: list[dict[str, int]]  # by rank
    notes: list[str]
    layers: list[LayerReport]
    between_stages: list[CollectiveReport]
    training: dict[str, list[str]]  # the summary's training rows, by label
    collective_calls: int  # of all stages
    collective_tensors: int  # a fused call has several


def explain(record: PlanRecord, layers: Sequence[Layer]) -> Explanation:
    """Return the explanation of `record`, whose ops `find_layers` has grouped into `layers`."""
    reporter = _Reporter(record)
    return Explanation(
        mesh=",".join(f"{axis}={size}" for axis, size in record.mesh),
        backend=record.backend,
        planned_for=record.planned_for,
        step_seconds=record.step_nanoseconds / 1e9,
        micro_batches=record.micro_batches,
        memory=[{**rank._asdict(), "peak": rank.peak} for rank in record.memory],
        notes=record.notes,
        layers=list(map(reporter.report_layer, layers)),
        between_stages=[reporter.report_collective([send]) for send in record.collectives if send.crosses_stages],
        training=record.training,
        collective_calls=len({collective.call for collective in record.collectives}),
        collective_tensors=len(record.collectives),
    )


def collect_value_names(record: PlanRecord) -> set[str]:
    return {*record.other_names, *(tensor.name for tensor in record.tensors)}


def group_collective_copies(record: PlanRecord, layer: Layer) -> Iterator[tuple[int, ...]]:
    """Yield, for each intra-stage collective of `layer`, its row index in every copy of the layer."""
    copies = ([entry.collective for entry in copy] for copy in layer.collectives)
    return zip(*([row for row in rows if not record.collectives[row].crosses_stages] for rows in copies))


def group_replicated_copies(record: PlanRecord, layer: Layer) -> Iterator[tuple[int, ...]]:
    """Yield, for each replicated op or weight of `layer`, its row index in every copy of the layer."""
    rows = {entry.op: row for row, entry in enumerate(record.replicated)}
    return zip(*([rows[op] for op, _ in copy if op in rows] for copy in layer.copies))


def build_flag_hint(copies: Sequence[CollectiveRow | ReplicatedRow], names: set[str]) -> FlagHint | None:
    """Return one flag for all `copies` if a glob matches just them among `names`, and else one for the first copy."""
    if not copies[0].advice:
        return None
    hints = [hint for copy in copies for hint in copy.advice]
    name, layout, effect = hints[0]
    are_equal = len(hints) == len(copies) and all(hint[1:] == (layout, effect) for hint in hints)
    if are_equal and (flag := format_shard_flag([hint[0] for hint in hints], layout, names)):
        return FlagHint(flag, effect, True)
    return FlagHint(flag, effect, False) if (flag := format_shard_flag([name], layout, names)) else None


class _Reporter:
    def __init__(self, record: PlanRecord) -> None:
        self._record, self._names = record, collect_value_names(record)
        self._results: dict[int, list[TensorRow]] = defaultdict(list)
        for tensor in record.tensors:
            self._results[tensor.op].append(tensor)
        self._call_sizes = Counter(collective.call for collective in record.collectives)

    def report_layer(self, layer: Layer) -> LayerReport:
        record, copies = self._record, [[op for op, _ in copy] for copy in layer.copies]
        ops = [record.ops[op] for op in min(copies, key=len)]  # the first copy often also computes shared masks
        compute_ops = [op for op in ops if op.role == "op"]
        axes = [axis for axis, size in record.mesh if size > 1 and not get_role(axis).is_pipeline]
        collectives = ([record.collectives[row] for row in rows] for rows in group_collective_copies(record, layer))
        replicated = ([record.replicated[row] for row in rows] for rows in group_replicated_copies(record, layer))
        return LayerReport(
            title=" to ".join(dict.fromkeys(filter(None, map(self._find_name_prefix, (copies[0], copies[-1]))))),
            block=self._format_block_path(layer.block),
            copies=len(copies),
            stages=sorted({stage for copy in copies for op in copy for stage in record.ops[op].stages[:1]}),
            ops=len(compute_ops),
            seconds=sum(op.nanoseconds for op in ops) / 1e9,
            ops_whole_along={axis: sum(axis not in op.axes for op in compute_ops) for axis in axes},
            layouts=[entry for op in copies[0] for entry in self._report_layouts(op)],
            collectives=list(map(self.report_collective, collectives)),
            replicated=list(map(self._report_replicated, replicated)),
            phase=layer.phase,
        )

    def report_collective(self, copies: Sequence[CollectiveRow]) -> CollectiveReport:
        first = copies[0]
        return CollectiveReport(
            kind=first.kind,
            axes=first.axes,
            subject=first.subject,
            block=self._format_block_path(self._record.ops[first.op].block if first.block is None else first.block),
            bytes=first.bytes,
            runs=first.runs,
            fused=self._call_sizes[first.call] > 1,
            reason=first.reason,
            change=build_flag_hint(copies, self._names),
            phase=first.phase,
            call_tensors=self._call_sizes[first.call],
        )

    def _format_block_path(self, block: int) -> str:
        blocks = (self._record.blocks[index] for index in self._record.get_block_path(block))
        return " > ".join(f"{row.owner_type} '{row.owner_name}' > {row.name}" for row in blocks) or "main"

    def _report_replicated(self, copies: Sequence[ReplicatedRow]) -> ReplicatedReport:
        op = self._record.ops[index := copies[0].op]
        weights = self._results.get(index, ()) if op.role == "weight" else ()
        byte_count = sum(self._record.forms[weight.form].bytes for weight in weights)
        return ReplicatedReport(op.type, op.name, byte_count, copies[0].reason, build_flag_hint(copies, self._names))

    def _report_layouts(self, index: int) -> Iterator[LayoutReport]:
        op = self._record.ops[index]
        is_reported = op.product or op.role not in ("op", "tie")
        if op.role == "output":
            tensors = [(op.name, form) for _, form in op.reads]
        else:
            tensors = [(tensor.name, tensor.form) for tensor in self._results.get(index, ()) if is_reported]
        for name, form_index in tensors:
            form = self._record.forms[form_index]
            yield LayoutReport(op.type, name, form.type, form.layout, form.bytes)

    def _find_name_prefix(self, copy: Sequence[int]) -> str:
        """Return the common name prefix of the products in `copy`, or else of its weights. It may be empty."""
        ops = [self._record.ops[op] for op in copy]
        for names in ([op.name for op in ops if op.product], [op.name for op in ops if op.role == "weight"]):
            levels = zip(*(re.split(r"(?=[./])", name)[:-1] for name in names))
            common = takewhile(lambda level: len(set(level)) == 1, levels)
            if scope := "".join(level[0] for level in common):
                return scope
        return ""
