"""Plans how the workers slice and concatenate stored tensors along one dim, whichever mesh axes split that dim.

Selecting rows, truncating, padding and joining are all one operation: the new dim is a list of ranges of the old ones.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from autoparallel.errors import InputError
from autoparallel.formats.manifest import IOSpec, get_io_layout
from autoparallel.runtime.executor.jobs import Commands, ControlJob
from autoparallel.runtime.protocol.messages import ReshardOp, ReshardTensors, ShardSlice
from autoparallel.runtime.session.model import Model, Placement
from autoparallel.runtime.session.remote_state import RemoteState, build_store_job
from autoparallel.sharding import Factor
from autoparallel.sharding.sizes import evaluate


class SourceRange(NamedTuple):
    source: int  # an index into the source states
    start: int | None  # None stands for zeros
    length: int


def build_reshard_job(
    model: Model, sources: Sequence[RemoteState], symbol: str, ranges: Sequence[SourceRange], placement: Placement
) -> ControlJob:
    """Return a job that concatenates `ranges` along the dim `symbol`, into a state of the tensors with that dim."""
    size = sum(part.length for part in ranges)
    spec_groups: dict[Hashable, list[IOSpec]] = defaultdict(list)
    shapes = {}
    for spec in model.manifest.inputs:
        if (shape := sources[0].shapes.get(spec.name)) and (axis := spec.find_axis(symbol)) is not None:
            if spec.shape and spec.shape.count(symbol) > 1:
                raise InputError(f"State input '{spec.name}' has the dim '{symbol}' twice, so it cannot be rearranged.")
            shapes[spec.name] = (*shape[:axis], size, *shape[axis + 1 :])
            spec_groups[axis, spec.layout, spec.ranks, *(state.handles[spec.name] for state in sources)].append(spec)

    ranks = sorted({*placement.ranks, *(rank for state in sources for rank in state.placement.ranks)})
    op_groups = []
    for specs in spec_groups.values():
        dim = _ShardedDim(model, specs[0], symbol)
        op_groups.append(ops := {rank: ReshardOp([spec.name for spec in specs], dim.axis, [], []) for rank in ranks})
        for rank, shard in dim.get_shards(placement, size).items():
            for shard_slice in dim.find_slices(rank, sources, _clip_ranges(ranges, shard)):
                ops[rank].receives.append(shard_slice)
                if shard_slice.rank != rank:
                    ops[shard_slice.rank].sends.append(shard_slice._replace(rank=rank))

    def build_commands(key: int) -> Commands:
        for state in sources:
            state.group_by_key(shapes)  # raises if the state is lost
        return {rank: (ReshardTensors(key, [ops[rank] for ops in op_groups]), {}) for rank in ranks}

    return build_store_job(ranks, build_commands, placement, shapes)


def _clip_ranges(ranges: Sequence[SourceRange], shard: range) -> list[SourceRange]:
    """Return the parts of `ranges` that lie in `shard` of the new dim.

    An empty shard gets one empty range, from which the worker takes the extents of the other dims.
    """
    parts, offset = [], 0
    for source, start, length in ranges:
        first, stop = max(shard.start - offset, 0), min(shard.stop - offset, length)
        if first < stop:
            parts.append(SourceRange(source, None if start is None else start + first, stop - first))
        offset += length
    return parts or [SourceRange(0, 0, 0)]


class _ShardedDim:
    """The distribution of one dim of an input over the ranks."""

    def __init__(self, model: Model, spec: IOSpec, symbol: str) -> None:
        self._model, self._spec, self._mesh = model, spec, model.manifest.mesh
        layout, self.axis = get_io_layout(spec, self._mesh), spec.find_axis(symbol) or 0
        if len(layout.dims[self.axis]) > 1:
            raise InputError(f"State input '{spec.name}' has the layout {layout}, which cannot be rearranged.")
        self._axes = layout.dims[self.axis][0].axes
        self._replica_axes = model.manifest.concurrency.replica_axes
        varying_axes = {*self._axes, *(axis for axis in self._replica_axes if axis not in layout.split_axes)}
        self._fixed_axes = [axis for axis in self._mesh.axes if axis not in varying_axes]

    def get_shards(self, placement: Placement, size: int) -> dict[int, range]:
        """Return each rank's range of a dim of `size`. The replica axes apply only to the placement on all ranks."""
        ignored_axes = () if placement is self._model.full_placement else self._replica_axes
        factor = Factor(size, tuple(axis for axis in self._axes if axis not in ignored_axes))
        shards = {}
        for rank in filter(self._spec.ranks.__contains__, placement.ranks):
            start, length = (evaluate(n, {}) for n in factor.get_span(self._mesh, self._mesh.get_coordinates(rank)))
            shards[rank] = range(start, start + length)
        return shards

    def find_slices(
        self, rank: int, sources: Sequence[RemoteState], ranges: Sequence[SourceRange]
    ) -> Iterator[ShardSlice]:
        """Yield the stored slices from which `rank` reads `ranges`."""
        peer_shards = [self._get_peer_shards(rank, state) for state in sources]
        for source, start, length in ranges:
            key = sources[source].handles[self._spec.name].key
            if start is None:
                yield ShardSlice(rank, key, None, length)
            elif not length:
                yield ShardSlice(next(iter(peer_shards[source])), key, 0, 0)
            else:
                yield from _cover_range(range(start, start + length), peer_shards[source], key)

    def _get_peer_shards(self, rank: int, state: RemoteState) -> dict[int, range]:
        """Return the shards of the ranks that have the same part of all other dims as `rank`, its own first."""
        shape, get_coordinates = state.shapes[self._spec.name], self._mesh.get_coordinates
        assert shape is not None
        shards, local = self.get_shards(state.placement, shape[self.axis]), get_coordinates(rank)
        peers = [peer for peer in shards if all(get_coordinates(peer)[a] == local[a] for a in self._fixed_axes)]
        return {peer: shards[peer] for peer in sorted(peers, key=lambda peer: peer != rank)}


def _cover_range(indices: range, shards: Mapping[int, range], key: int) -> Iterator[ShardSlice]:
    position = indices.start
    while position < indices.stop:
        rank, shard = next((rank, shard) for rank, shard in shards.items() if position in shard)
        stop = min(indices.stop, shard.stop)
        yield ShardSlice(rank, key, position - shard.start, stop - position)
        position = stop
