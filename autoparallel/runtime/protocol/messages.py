"""The commands that an executor sends to its workers, and their responses. Tensors travel beside them, as `Values`.

A worker sends one response to each command. Increment `PROTOCOL_VERSION` after any change here or in `Channel`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from autoparallel.formats.buffer_layout import ShardRegion
from autoparallel.formats.values import Value

PROTOCOL_VERSION = 2

type Values = Mapping[str, Value]
# A span's kind (compute, communication or control) and name, and its start and end in nanoseconds since the epoch.
type Event = tuple[str, str, int, int]


class Command(msgspec.Struct, tag=True, kw_only=True):
    freed_keys: Sequence[int] = ()  # the keys of stored tensors that the worker frees first


class Response(msgspec.Struct, tag=True, kw_only=True):
    """The response to a command that returns only values, or nothing."""

    unmatched_count: int = 0  # the command's sends minus its receives; their sum over all ranks is 0 unless one failed
    has_open_collectives: bool = False
    log_records: Sequence[tuple[int, str]] = ()  # the level and message of each


class Failure(Response):
    message: str
    error_type: str
    is_secondary: bool  # it was caused by the loss of another rank


class Hello(Response):
    """A worker's first message."""

    rank: int
    world_size: int
    pid: int


class ShutdownReport(Response):
    """Sent when the client closes the connection. A message with the worker's stored tensors follows."""

    is_waiting: bool  # for another rank


class StartRendezvousStore(Command):
    """Start the server through which the ranks of `backend` on several hosts find each other, if it needs one."""

    backend: str


class RendezvousAddress(Response):
    address: str | None


class Initialize(Command):
    """Join the process group. Only `StartRendezvousStore` may come before it."""

    settings: Mapping[str, Any]
    rendezvous_address: str | None
    log_level: int


class LoadModel(Command):
    directory: str
    fingerprint: str  # of the client's manifest; it identifies the model in later commands
    scratch_directory: str | None = None  # if None, the worker creates its own


class ModelLoaded(Response):
    warnings: Sequence[str]
    providers: Mapping[str, Mapping[str, str]]  # the execution providers in use, with their options


class MapBuffer(Command):
    """Map the shared buffer whose file descriptor follows on the channel."""

    index: int


class RunStep(Command):
    """Run a model on the command's values and on stored tensors, and return the local shards of `fetches`."""

    fingerprint: str
    fetches: Sequence[str]
    last_position: Sequence[str] = ()  # the fetches of which only [..., -1:, :] is returned
    is_traced: bool = False
    has_concurrent_steps: bool = False  # other steps fill the pipeline
    row_parts: str | None = None  # a `Batching` as JSON, which splits `row_count` rows to fit the memory limit
    row_count: int = 0
    buffer_index: int | None = None  # the shared buffer that receives the outputs in `regions`
    regions: Mapping[str, ShardRegion] = {}
    # Keys change with each step and names do not, so they are separate fields: a channel sends only changed fields.
    state_keys: Sequence[int] = ()
    state_names: Sequence[Sequence[str]] = ()  # for each of `state_keys`, the stored tensors to feed
    next_state_key: int | None = None  # the key under which the outputs in `ties` are stored
    ties: Mapping[str, str] = {}  # from input to output
    measured_outputs: Sequence[str] = ()  # the outputs whose shapes the response lists


class StateShapes(Response):
    """The response to a step with a state. The layers of a cache have equal shapes, so each shape is listed once."""

    shapes: Sequence[tuple[int, ...]]
    shape_indices: Sequence[int]  # for each of `measured_outputs`


class StoreTensors(Command):
    key: int


class RestoreTensors(Command):
    """Replace all stored tensors by those that followed the `ShutdownReport` of this rank's previous worker."""


class ReadTensors(Command):
    keys: Sequence[int]
    names: Sequence[Sequence[str]]  # for each key


class ShardSlice(NamedTuple):
    """A range of the shards that a worker stores under `key`."""

    rank: int  # the source of a slice that is received, or the destination of one that is sent
    key: int
    start: int | None  # None stands for zeros
    length: int


class ReshardOp(NamedTuple):
    """One worker's part in rebuilding a group of tensors that have the same layout."""

    names: Sequence[str]
    axis: int
    sends: list[ShardSlice]
    receives: list[ShardSlice]  # concatenated into the new shards; empty if the worker gets no shards


class ReshardTensors(Command):
    key: int
    ops: Sequence[ReshardOp]  # in the same order on all ranks


class AllocateWeights(Command):
    key: int
    tensors: Mapping[str, tuple[Sequence[int], str]]  # the shape and type of each; they are filled with zeros


class WriteWeights(Command):
    """Copy the command's values into the flattened tensors of the same names, from index `start`."""

    key: int
    start: int


class ReadWeights(Command):
    key: int
    name: str
    start: int  # an index into the flattened tensor
    stop: int


class ComputeGradients(Command):
    """Run the micro-batches in the command's values, and return the loss and the squared gradient norm."""

    key: int  # of the weights
    gradients_key: int
    step_index: int


class EvaluateLoss(Command):
    key: int


class UpdateWeights(Command):
    """Apply the optimizer in place, with the coefficients in the command's values, and free the gradients."""

    key: int
    gradients_key: int


class CreateDecoder(Command):
    """Allocate an empty cache for generation, in place of any with the same `key`. The values are constant inputs."""

    key: int
    fingerprint: str
    slot_count: int
    max_length: int


class SamplingRule(msgspec.Struct, frozen=True, omit_defaults=True):
    """How to choose one token. The token is the one at `quantile` of the distribution, sorted by probability."""

    temperature: float = 0
    top_p: float = 1
    top_k: int = 0
    quantile: float = 0
    biased_tokens: list[int] = []
    biases: list[float] = []
    allowed_tokens: bytes | None = None  # one bit per token, in little-endian order
    top_logprob_count: int | None = None  # None if no log probability is requested


class DecoderRow(NamedTuple):
    """The new tokens of one slot. All rows of a step have equally many, except for idle rows, which have none."""

    slot: int
    past_length: int
    token_ids: Sequence[int]
    rules: Sequence[SamplingRule]  # for the last positions


class SlotCopy(NamedTuple):
    source: int
    destination: int
    length: int


class RunDecoder(Command):
    """Make `copies`, and then run one step on the cache `key`."""

    key: int
    rows: Sequence[DecoderRow]
    copies: Sequence[SlotCopy]


class SampledToken(msgspec.Struct, frozen=True, omit_defaults=True):
    token_id: int
    logprob: float | None = None
    top_logprobs: list[tuple[int, float]] = []


class SampledTokens(Response):
    tokens: Sequence[SampledToken | None]  # for each rule, on the ranks that have logits; None if those are not finite


class GetStatus(Command):
    """Request a `WorkerStatus`."""


class WorkerStatus(Response):
    memory: int  # in bytes
    idle_memory: int  # before any model was loaded
    threads: int
    executor: str
    device_tensor_count: int  # of stored tensors


class CollectTimelines(Command):
    """Request and clear the timelines of traced steps. Returning them with each step would distort its timing."""


class Timelines(Response):
    steps: Sequence[Sequence[Event]]


class Ping(Command):
    """Request an empty response."""


class Stop(Command):
    """Leave the process group and exit. It has no response."""


class UnknownCommand(Command):
    """The decoded form of a message whose tag is not defined here."""

    name: str


_TYPES: list[type] = [Response, *Command.__subclasses__(), *Response.__subclasses__()]
_TYPES_BY_TAG = {cls.__name__: cls for cls in _TYPES}


def decode_message(fields: Mapping[str, Any]) -> Any:
    """Return the command or response that `msgspec.to_builtins` converted to `fields`."""
    message_type = _TYPES_BY_TAG.get(fields["type"])
    return UnknownCommand(fields["type"]) if message_type is None else msgspec.convert(fields, message_type)
