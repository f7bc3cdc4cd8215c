"""The tensors that a worker stores between commands, in groups whose keys the client assigns."""

import copy
from collections.abc import Iterable, Sequence

import numpy as np
from onnxruntime import OrtValue

from autoparallel.formats.values import Array, Value
from autoparallel.runtime.collectives.group import ProcessGroup
from autoparallel.runtime.protocol.messages import ReshardOp, ShardSlice, Values
from autoparallel.runtime.worker.io_binding import to_host


class TensorStore:
    """Only training modifies stored tensors, so several states can share a group."""

    def __init__(self, world: ProcessGroup) -> None:
        self._world = world
        self.groups: dict[int, dict[str, Value]] = {}

    @property
    def device_tensor_count(self) -> int:
        return sum(isinstance(value, OrtValue) for group in self.groups.values() for value in group.values())

    def get_tensors(self, keys: Iterable[int], names_by_key: Iterable[Sequence[str]]) -> dict[str, Value]:
        """Return the named tensors of each key, omitting those that are not on this rank."""
        groups = [self.groups.get(key, {}) for key in keys]
        return {name: group[name] for group, names in zip(groups, names_by_key) for name in names if name in group}

    def reshard(self, key: int, ops: Iterable[ReshardOp]) -> None:
        """Store under `key` the tensors that `ops` concatenate from local and remote slices."""
        results: dict[str, Value] = {}
        for op in ops:
            for shard_slice in op.sends:
                self._world.send(self._slice_tensors(op, shard_slice), shard_slice.rank)
            parts = [self._fetch_slices(op, shard_slice) for shard_slice in op.receives]
            results |= {name: np.concatenate(arrays, op.axis) for name, arrays in zip(op.names, zip(*parts))}
        self._world.communicator.flush()
        if results:
            self.groups[key] = results

    def export(self) -> Values:
        """Return all groups in host memory, for `restore`. Another thread may be running a step."""
        groups = list(self.groups.items())
        return {str(key): {name: to_host(value) for name, value in group.items()} for key, group in groups}

    def restore(self, exported: Values) -> None:
        self.groups = {int(key): copy.deepcopy(group) for key, group in exported.items()}

    def _fetch_slices(self, op: ReshardOp, shard_slice: ShardSlice) -> Sequence[Array]:
        if shard_slice.rank == self._world.rank:
            return self._slice_tensors(op, shard_slice)
        received: list[Array] = self._world.receive(shard_slice.rank).wait()
        return received

    def _slice_tensors(self, op: ReshardOp, shard_slice: ShardSlice) -> list[Array]:
        _, key, start, length = shard_slice
        arrays = (to_host(self.groups[key][name]) for name in op.names)
        if start is None:
            return [np.zeros((*a.shape[: op.axis], length, *a.shape[op.axis + 1 :]), a.dtype) for a in arrays]
        return [array[*[slice(None)] * op.axis, start : start + length] for array in arrays]
