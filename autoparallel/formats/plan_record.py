"""The file `plan.json` of an output directory: the planned graph, with all that `explain` reports about it.

A table is stored as one list per column, and rows refer to each other by index. Readers ignore unknown keys, so
columns can be added. Sizes and times are predictions for the planned dims. In a training step, sizes are those of
one micro-batch, and times and run counts cover all micro-batches.
"""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from autoparallel.errors import InputError
from autoparallel.formats.json_decoding import decode_json, report_corruption
from autoparallel.formats.manifest import PLAN_FILE, Manifest
from autoparallel.sharding.roles import get_role

type ReportedPhase = Literal["forward", "backward", "update"]
"""A phase of a training step. "update" covers all that runs once, after the last micro-batch."""


class TypeLayoutRow(NamedTuple):
    """A tensor type together with a layout. Many tensors share one."""

    type: str
    layout: str
    bytes: int  # of the largest shard
    factors: list[list[tuple[int, list[str]]]]  # by dim: each factor's size, and the axes that split it
    partial: list[str]


class TensorRow(NamedTuple):
    name: str
    op: int  # the index of its producer in `PlanRecord.ops`
    form: int  # an index into `PlanRecord.forms`


class BlockRow(NamedTuple):
    parent: int  # a block index; the main block has index 0 and is its own parent
    owner_type: str
    owner_name: str
    name: str
    runs: float  # executions per step


class OpRow(NamedTuple):
    """A node of the planned graph: an operator, input, weight, output, annotation or control-flow boundary."""

    role: str  # "input", "weight", "op", "output", "pin" (an annotation) or "tie" (a control-flow boundary)
    type: str
    name: str
    block: int
    stages: list[int]
    reads: list[tuple[int, int]]  # for each operand, its tensor index and the index of its required form
    axes: list[str]  # the mesh axes that split its computation
    nanoseconds: int  # per step, including the reshards of its outputs
    fixed: bool  # whether it depends only on weights
    product: bool  # whether its rule counts flops, as for a MatMul or a Conv
    stored_by_all: bool = False  # for a weight: whether every rank of its stages is known to store it
    phase: ReportedPhase | None = None


class CollectiveRow(NamedTuple):
    """The transfer of one tensor in a collective. Rows that were fused into one collective have the same `call`."""

    kind: str
    axes: list[str]
    stage: int
    call: int
    op: int
    subject: str
    bytes: int  # the size of its result on the stage's first rank, per execution
    runs: float
    nanoseconds: int  # per step
    reason: str
    advice: list[tuple[str, str, str]]  # hints: a value name, a layout for it, and the effect of that layout
    block: int | None = None  # the block in which it runs; if None, only the block of `op` is known
    target: int | None = None  # the destination stage of a Send between stages
    phase: ReportedPhase | None = None  # the phase in which it runs

    @property
    def crosses_stages(self) -> bool:
        return any(get_role(axis).is_pipeline for axis in self.axes)


class ReplicatedRow(NamedTuple):
    """A weight that remains replicated, or an op that must run replicated."""

    op: int
    reason: str
    advice: list[tuple[str, str, str]]


class MemoryRow(NamedTuple):
    """The predicted bytes of one rank. Its peak is the sum of all fields except `limit`, which is 0 if unlimited."""

    weights: int
    program: int  # includes the constants that ONNX Runtime derives at load
    ports: int  # the model's inputs and outputs
    activations: int
    loading: int
    limit: int
    gradients: int = 0
    optimizer_state: int = 0

    @property
    def peak(self) -> int:
        return sum(self) - self.limit


@dataclass(frozen=True)
class PlanRecord:
    """The content of `plan.json`."""

    mesh: list[tuple[str, int]]
    planned_for: list[str]
    step_nanoseconds: int
    micro_batches: int
    notes: list[str]
    memory: list[MemoryRow]  # by rank
    blocks: list[BlockRow]
    forms: list[TypeLayoutRow]
    tensors: list[TensorRow]
    ops: list[OpRow]  # in program order
    collectives: list[CollectiveRow]
    replicated: list[ReplicatedRow]
    other_names: list[str]  # names of model values that are not in `tensors`, but that a glob can match
    backend: str = "mpi"  # plans that lack this key were costed for transfers through host memory
    stage_nanoseconds: list[int] = field(default_factory=list)  # as in the summary
    training: dict[str, list[str]] = field(default_factory=dict)  # the summary's lines about training, by label

    @property
    def lacks_phases(self) -> bool:
        """True for a training step that was stored without phases.

        Its `weights` include the gradients and the optimizer state, and its times are those of one micro-batch.
        """
        return bool(self.training) and not any(op.phase for op in self.ops)

    def to_json(self) -> str:
        return json.dumps(self.to_document(), separators=(",", ":")) + "\n"

    def to_document(self) -> dict[str, Any]:
        """Return the JSON object to store, in which each table is a dict of columns."""
        document = {key: value for key, value in vars(self).items() if key != "training" or value}
        for key, row_type in _TABLES.items():
            document[key] = {name: [getattr(row, name) for row in document[key]] for name in row_type._fields}
        return document

    @classmethod
    def from_json(cls, text: str | bytes) -> PlanRecord:
        with report_corruption():
            document = decode_json(text, dict[str, Any])
            for key in _TABLES.keys() & document.keys():
                document[key] = _decode_rows(document[key], _TABLES[key])
            record = msgspec.convert(document, cls)
            _check_references(record)
        return record

    @classmethod
    def read(cls, directory: str | os.PathLike[str]) -> PlanRecord:
        """Read the plan in `directory`. It needs only the manifest, so a plan can be shared without the weights."""
        manifest, path = Manifest.read(directory, require_files=False, allow_plan_only=True), Path(directory, PLAN_FILE)
        if PLAN_FILE not in manifest.files:
            raise InputError(f"{directory} was written without a {PLAN_FILE}.\nPartition the model again.")
        manifest.check_file(directory, PLAN_FILE, "Copy the whole directory, or partition again.")
        try:
            return cls.from_json(path.read_bytes())
        except InputError as error:
            raise InputError(f"Cannot read {path}: {error}.\nPartition the model again.") from error

    def get_block_path(self, block: int) -> list[int]:
        """Return the indices of the nested blocks down to `block`, outermost first and without the main block."""
        return [*self.get_block_path(self.blocks[block].parent), block] if block else []


_TABLES: dict[str, Any] = {
    "memory": MemoryRow,
    "blocks": BlockRow,
    "forms": TypeLayoutRow,
    "tensors": TensorRow,
    "ops": OpRow,
    "collectives": CollectiveRow,
    "replicated": ReplicatedRow,
}


def _decode_rows(table: object, row_type: Any) -> list[tuple[Any, ...]]:
    """Convert the columns in `table` to rows of `row_type`. A column that has a default may be missing."""
    columns = msgspec.convert(table, dict[str, Any])
    row_count = len(msgspec.convert(columns.get(row_type._fields[0]), list[Any]))
    columns = {name: [default] * row_count for name, default in row_type._field_defaults.items()} | columns
    ordered_columns = msgspec.convert([columns.get(name) for name in row_type._fields], list[list[Any]])
    return list(zip(*ordered_columns, strict=True))


def _check_references(record: PlanRecord) -> None:
    reads = [read for op in record.ops for read in op.reads]
    references: list[tuple[Sequence[object], Iterable[int]]] = [
        (record.ops, (row.op for rows in (record.tensors, record.collectives, record.replicated) for row in rows)),
        (record.forms, (tensor.form for tensor in record.tensors)),
        (record.forms, (form for _, form in reads)),
        (record.tensors, (tensor for tensor, _ in reads)),
        (record.blocks, (op.block for op in record.ops)),
        (record.blocks, (collective.block for collective in record.collectives if collective.block is not None)),
    ]
    are_valid = all(0 <= index < len(table) for table, indices in references for index in indices)
    parents_come_first = all(0 <= block.parent < max(index, 1) for index, block in enumerate(record.blocks))
    if not (record.memory and are_valid and parents_come_first):
        raise ValueError("a row refers to an index that does not exist")
