"""The trained weights and optimizer moments that the workers store. Global tensors are transferred one at a time."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from autoparallel.errors import AutoParallelError
from autoparallel.formats.manifest import Manifest, get_io_layout
from autoparallel.formats.training import LOSS, SQUARED_NORM, Coefficient, WeightSpec
from autoparallel.formats.values import Array, Value
from autoparallel.runtime import ControlJob, Executor, JobContext, TensorHandle, messages
from autoparallel.sharding.attr import assemble_shards

CHUNK_SIZE = 1 << 21
"""The elements in one message. A channel keeps a buffer as large as its largest message, in a worker's memory."""

type MicroBatches = Sequence[Sequence[Mapping[str, Value]]]
"""For each micro-batch, the feed of each rank."""


class Gradient(NamedTuple):
    handle: TensorHandle
    loss: float
    squared_norm: float


class RemoteWeights:
    """Each weight has numbered slots: 0 is the weight itself, and the optimizer's moments follow."""

    def __init__(self, executor: Executor, manifest: Manifest) -> None:
        assert manifest.training is not None
        self._executor, self._ranks = executor, range(manifest.mesh.size)
        self._specs = {spec.name: spec for spec in manifest.inputs if spec.name in manifest.training.next_values}
        self._layouts = {name: get_io_layout(spec, manifest.mesh) for name, spec in self._specs.items()}
        self._handle: TensorHandle | None = None

    def reset(self, tensors: Iterable[tuple[WeightSpec, int, Array]]) -> None:
        """Store each (weight, slot, value) of `tensors`, and zeros in all other slots. Dead workers restart."""
        self._handle = None

        def build_commands(context: JobContext) -> dict[int, Any]:
            self._handle = handle = context.create_handle(self._ranks)  # only now: a restart invalidates earlier ones
            local_types = enumerate(map(self._get_local_types, self._ranks))
            return {rank: (messages.AllocateWeights(handle.key, types), {}) for rank, types in local_types}

        with self._invalidate_on_error():
            self._executor.run(ControlJob(self._ranks, build_commands))
            for weight, slot, value in tensors:
                self._write_tensor(weight, slot, value)

    def compute_gradient(self, batches: MicroBatches, step_index: int) -> Gradient:
        """Compute the gradient, which stays on the workers. `step_index` selects the random numbers of seeded ops."""
        handle = self._executor.create_handle(self._ranks)
        command = partial(messages.ComputeGradients, gradients_key=handle.key, step_index=step_index)
        scalars = self._run_command(command, self._group_by_rank(batches))
        return Gradient(handle, float(scalars[LOSS]), float(scalars[SQUARED_NORM]))

    def evaluate(self, batches: MicroBatches) -> float:
        """Return the loss of a forward pass in inference mode."""
        return float(self._run_command(messages.EvaluateLoss, self._group_by_rank(batches))[LOSS])

    def update(self, gradient: Gradient, coefficients: Mapping[Coefficient, float]) -> None:
        values = {name.value: np.array(number, np.float32) for name, number in coefficients.items()}
        command = partial(messages.UpdateWeights, gradients_key=gradient.handle.key)
        with self._invalidate_on_error():
            self._run_command(command, dict.fromkeys(self._ranks, values))

    def read_tensor(self, weight: WeightSpec, slot: int) -> Array:
        """Return the global tensor in `slot` of `weight`."""
        parts = [self._read_input(piece.inputs[slot]) for piece in sorted(weight.pieces, key=lambda piece: piece.start)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, weight.pieces[0].axis)

    @contextmanager
    def _invalidate_on_error(self) -> Iterator[None]:
        """An interrupted write leaves the tensors partly updated, so they must never be used again."""
        try:
            yield
        except BaseException:
            self._handle = None
            raise

    def _run_command(
        self, build_command: Callable[[int], messages.Command], values_by_rank: Mapping[int, messages.Values]
    ) -> dict[str, Array]:
        """Run `build_command(key of the weights)` on each rank of `values_by_rank`, and return all resulting arrays."""

        def build_commands(context: JobContext) -> dict[int, Any]:
            if self._handle is None or not self._handle.is_valid:
                hint = "Load the last checkpoint to resume."
                raise AutoParallelError(f"The ranks that held the weights have exited.\n{hint}")
            return {rank: (build_command(self._handle.key), values) for rank, values in values_by_rank.items()}

        def copy_arrays(responses: Mapping[int, Any]) -> dict[str, Array]:
            return {name: array.copy() for _, values in responses.values() for name, array in values.items()}

        arrays: dict[str, Array] = self._executor.run(ControlJob(values_by_rank, build_commands, copy_arrays))
        return arrays

    def _group_by_rank(self, batches: MicroBatches) -> dict[int, dict[str, Value]]:
        return {rank: {str(index): batch[rank] for index, batch in enumerate(batches)} for rank in self._ranks}

    def _get_local_types(self, rank: int) -> dict[str, Any]:
        specs = (spec for spec in self._specs.values() if rank in spec.ranks)
        return {spec.name: (self._layouts[spec.name].get_local_shape(rank), spec.dtype) for spec in specs}

    def _write_tensor(self, weight: WeightSpec, slot: int, value: Array) -> None:
        for piece in weight.pieces:
            name = piece.inputs[slot]
            part = value if piece.stop is None else value[*[slice(None)] * piece.axis, piece.start : piece.stop]
            for rank in self._specs[name].ranks:
                shard = self._layouts[name].get_shard(part, rank).reshape(-1)
                for start in range(0, shard.size, CHUNK_SIZE):
                    chunk = np.asarray(shard[start : start + CHUNK_SIZE], weight.dtype)
                    self._run_command(partial(messages.WriteWeights, start=start), {rank: {name: chunk}})

    def _read_input(self, name: str) -> Array:
        layout, first_rank = self._layouts[name], min(self._specs[name].ranks)
        shards = {owner: self._read_shard(name, first_rank + owner) for owner in layout.owner_ranks}
        return assemble_shards(layout, shards, {})

    def _read_shard(self, name: str, rank: int) -> Array:
        shape = [size for size in self._layouts[name].get_local_shape(rank) if isinstance(size, int)]
        flat = np.empty(math.prod(shape), self._specs[name].dtype)
        for start in range(0, flat.size, CHUNK_SIZE):
            command = partial(messages.ReadWeights, name=name, start=start, stop=start + CHUNK_SIZE)
            flat[start : start + CHUNK_SIZE] = self._run_command(command, {rank: {}})[name]
        return flat.reshape(shape)
