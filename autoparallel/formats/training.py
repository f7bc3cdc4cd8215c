"""The manifest's record of a training step: the phases of its programs, its loss, optimizer and trained weights."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from autoparallel.formats.json_decoding import Natural

SOURCE_FILE, SOURCE_DATA = "source.onnx", "source.data"
"""The unmodified source model. It has the initial values of the trained weights, and the graph to export."""
ACCUMULATORS_KEY = "autoparallel.sums"
"""The rank program metadata key of a JSON object that maps each accumulator input to the output that adds one
micro-batch to it."""
IGNORED_LABEL = -100


class Phase(StrEnum):
    """The sections of a step, in execution order. The first two run once for each micro-batch."""

    FORWARD = "forward"
    BACKWARD = "backward"
    REDUCE = "reduce"
    UPDATE = "update"


class Coefficient(StrEnum):
    """The names of the float32 scalar inputs that the trainer computes for each step."""

    LOSS_WEIGHT = "step/share"  # the weight of one label or element in the mean loss
    WEIGHT_SCALE = "step/kept"  # the factor by which decoupled weight decay scales a weight
    RATE = "step/rate"
    EPSILON = "step/epsilon"
    DECAY = "step/decay"  # the factor with which a weight is added to its momentum
    OLD_MEAN = "step/old_mean"  # this and the next three weight the old moments and the (squared) gradient
    NEW_MEAN = "step/new_mean"
    OLD_SQUARE = "step/old_square"
    NEW_SQUARE = "step/new_square"


LOSS, SQUARED_NORM = "step/loss", "step/squared_norm"
"""The outputs that the trainer checks before the ranks update their weights."""


@dataclass(frozen=True)
class Statistic:
    """A sum over the data that a model's own loss needs for the whole batch, such as the number of labels."""

    input: str  # the scalar input that takes the total
    is_mean: bool  # whether each micro-batch's value is weighted by its fraction of the rows


@dataclass(frozen=True)
class PartialLoss:
    """The inputs with which a model's own loss gives one micro-batch's term of the whole batch's loss."""

    fraction_input: str  # takes the micro-batch's fraction of the rows
    statistics: tuple[Statistic, ...]
    graph: str | None  # an ONNX model in base64, whose outputs are the statistics of one micro-batch
    is_normalized: bool  # every term is divided by a statistic, so the loss is undefined if all of these are 0

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.fraction_input, *(statistic.input for statistic in self.statistics)


@dataclass(frozen=True)
class LossSpec:
    kind: Literal["cross-entropy", "causal-lm", "mse", "output"]
    output: str
    classes: int | None = None  # the class count of a cross-entropy loss, if it is static
    decoder_input: str | None = None  # the input whose token ids a decoder reads causally
    partial: PartialLoss | None = None
    inseparable_reason: str | None = None  # why a model's own loss is not known to be a sum over micro-batches

    @property
    def has_labels(self) -> bool:
        return self.kind in ("cross-entropy", "causal-lm")

    @property
    def added_input(self) -> str | None:
        return "labels" if self.has_labels else "target" if self.kind == "mse" else None

    def __str__(self) -> str:
        return self.output if self.kind == "output" else f"{self.kind}:{self.output}"


@dataclass(frozen=True)
class OptimizerSpec:
    name: Literal["adamw", "sgd"]
    momentum: float = 0

    @property
    def moments(self) -> tuple[str, ...]:
        """The names of the state tensors that the optimizer keeps for each weight."""
        return ("mean", "square") if self.name == "adamw" else ("momentum",) if self.momentum else ()

    def __str__(self) -> str:
        return f"{self.name} with momentum {self.momentum:g}" if self.momentum else self.name


@dataclass(frozen=True)
class WeightSlice:
    """The part of a weight that is one program input: the whole weight, or a range along `axis`."""

    inputs: tuple[str, ...]  # the input names of the slice and of its moments
    outputs: tuple[str, ...]  # the output names of their updated values
    axis: Natural = 0
    start: Natural = 0
    stop: Natural | None = None


@dataclass(frozen=True)
class WeightSpec:
    """A trained weight."""

    name: str
    shape: tuple[Natural, ...]
    dtype: Literal["float32", "float64"]  # of its master copy
    pieces: tuple[WeightSlice, ...]
    is_statistic: bool = False  # a running statistic, which has no gradient and no moments


@dataclass(frozen=True)
class SeparatedWeight:
    """A weight that the exporter merged with the equal weight `source`. The export stores it as an initializer."""

    name: str
    source: str
    consumers: tuple[tuple[str, Natural], ...]  # (first output, input index); none if it replaces the Identity `name`


@dataclass(frozen=True)
class TiedWeight:
    """A stored copy of the weight `source`. The export fills it from that weight."""

    name: str
    source: str
    is_transposed: bool


@dataclass(frozen=True)
class AdapterSpec:
    """A LoRA adapter, which adds `operand @ down @ up * scale` to `result`."""

    operand: str
    result: str
    down: str
    up: str
    element_type: int  # the ONNX element type of `result`
    merges_into: str | None = None  # the float weight into which an export merges the adapter
    is_transposed: bool = False  # whether that weight is stored as [outputs, inputs]
    scale: float = 1.0  # alpha divided by the LoRA rank


@dataclass(frozen=True)
class TrainingSpec:
    loss: LossSpec
    optimizer: OptimizerSpec
    weights: tuple[WeightSpec, ...]
    adapters: tuple[AdapterSpec, ...]
    rows: dict[str, Natural]  # the batch axis of each batched input
    scored_shape: tuple[str | None, ...]  # the symbols of the labels' or target's dims that other inputs determine
    empty_caches: dict[str, tuple[Natural, ...]]  # the one-row shapes of the cache inputs, which may be omitted
    fixed_rows: int | None  # the row count of a micro-batch, if the model's batch size is static
    micro_batches: int | None  # the maximum number of micro-batches in a step
    replicas: int  # the number of data-parallel replicas that share a micro-batch
    interleaves: bool  # whether a stage may start a micro-batch before it finishes the previous one
    separated: tuple[SeparatedWeight, ...] = ()  # in the order of the edits
    tied: tuple[TiedWeight, ...] = ()
    untracked_batch_norms: tuple[str, ...] = ()  # first outputs of BatchNormalizations exported in training mode

    @property
    def next_values(self) -> dict[str, str]:
        """Map each input that is resident on the ranks to the output with its updated value."""
        pieces = (piece for weight in self.weights for piece in weight.pieces)
        return dict(pair for piece in pieces for pair in zip(piece.inputs, piece.outputs))
