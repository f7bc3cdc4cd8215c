"""The rule that splits a step into micro-batches. It is stored in the metadata of every rank program."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

from autoparallel.errors import InputError
from autoparallel.formats.json_decoding import decode_json
from autoparallel.sharding import ProcessMesh, parse_size
from autoparallel.sharding.sizes import evaluate, get_symbols

METADATA_KEY = "ai.autoparallel.micro_batches"

type RowAxes = Mapping[str, tuple[int, tuple[str, ...]]]  # name -> (batch axis, mesh axes that split it)


@dataclass(frozen=True)
class Batching:
    """The programs are valid for all sizes, so a rank runs its program once for each micro-batch."""

    batch: str  # the symbol of the batch size
    shards: int  # the size of the mesh axis that splits the batch, or 1
    inputs: Mapping[str, tuple[int, bool]]  # name -> (batch axis, whether it is sharded), for batched inputs
    outputs: Mapping[str, tuple[int, bool]]
    fixed_count: int | None
    work: str  # a size expression that is roughly proportional to the step time
    grain: float  # the overhead of one micro-batch, in units of `work`
    size_inputs: Mapping[str, str] = field(default_factory=dict)  # maps each of `symbols` to its program input

    @classmethod
    def from_row_axes(cls, mesh: ProcessMesh, batch: str, inputs: RowAxes, outputs: RowAxes) -> Batching | str:
        """Return a batching with one micro-batch for `inputs` and `outputs`, or the reason why none is possible."""
        axis_groups = {axes for _, axes in (*inputs.values(), *outputs.values())}
        splitting_axes = [axis for axes in axis_groups for axis in axes]
        if len(splitting_axes) > 1:
            return "more than one mesh axis splits the batch of the inputs and outputs"
        return cls(
            batch=batch,
            shards=mesh.get_group_size(splitting_axes),
            inputs={name: (dim, bool(axes)) for name, (dim, axes) in inputs.items()},
            outputs={name: (dim, bool(axes)) for name, (dim, axes) in outputs.items()},
            fixed_count=1,
            work=batch,
            grain=1,
        )

    @property
    def symbols(self) -> frozenset[str]:
        return get_symbols(parse_size(self.work)) | {self.batch}

    def count_micro_batches(self, sizes: Mapping[str, int]) -> int:
        """Return the number of micro-batches for the global `sizes` of the input symbols.

        With n micro-batches, stages idle for work / n and pay grain * n. The sum is minimal at n = sqrt(work / grain).
        """
        if not (requested_count := self.fixed_count):
            requested_count = round(math.sqrt(max(evaluate(parse_size(self.work), sizes), 0) / self.grain))
        return max(min(requested_count, sizes[self.batch] // self.shards), 1)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Batching:
        try:
            return decode_json(text, cls)
        except (ValueError, RecursionError) as error:
            raise InputError(f"a program's {METADATA_KEY} is damaged: {error}.\nPartition the model again.") from error
