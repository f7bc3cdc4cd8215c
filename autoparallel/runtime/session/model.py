"""The client's view of a loaded model, and the sets of ranks that can run a request: all ranks, or one replica."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path

import numpy as np

from autoparallel.cluster.memory_limit import MemoryLimit
from autoparallel.formats.directory_snapshot import compute_fingerprint
from autoparallel.formats.manifest import IOSpec, Manifest, get_io_layout
from autoparallel.formats.model_io import ModelIO, Request, Shapes
from autoparallel.formats.values import Value
from autoparallel.runtime.executor.jobs import RankGroup, group_by_stage, list_replicas
from autoparallel.sharding import ProcessMesh
from autoparallel.sharding.roles import get_stage_count


@dataclass(frozen=True, eq=False)
class Placement(RankGroup):
    io: ModelIO  # it numbers `ranks` from 0
    batch_shard_count: int = 1  # the ranks run a request as one shard of a batch with this many times its rows


class Model:
    def __init__(self, directory: Path, manifest: Manifest) -> None:
        self.directory, self.manifest, self.fingerprint = directory.absolute(), manifest, compute_fingerprint(manifest)
        mesh = manifest.mesh
        all_ranks = group_by_stage(mesh, range(mesh.size))
        self.full_placement = Placement(all_ranks.ranks, all_ranks.stages, ModelIO(manifest))
        self.replicas = [self.full_placement]
        self.batch_shard_count = 1  # the number of parts into which the replicas split a request that runs on all ranks
        if manifest.concurrency.replica_axes:
            groups = list_replicas(manifest)
            io = _ReplicaIO(manifest, groups[0].ranks)
            self.replicas = [Placement(group.ranks, group.stages, io, io.batch_shard_count) for group in groups]
            self.batch_shard_count = io.batch_shard_count
        self.replica_cycle = cycle(self.replicas)  # assigns replicas to new states
        self.overlapping_stages = get_stage_count(mesh) if manifest.concurrency.stages_overlap else 1
        self.batch_symbol = manifest.concurrency.batch  # the batch symbol, if there is one
        self.input_batch_axes = _get_axes(manifest.inputs, self.batch_symbol)
        self.output_batch_axes = _get_axes(manifest.outputs, self.batch_symbol)
        self.memory_limit = MemoryLimit(manifest.memory, [str(self.batch_symbol)]) if manifest.memory else None

    def count_rows(self, request: Request) -> int:
        return request.io_plan.sizes.get(self.batch_symbol or "", 1)

    def predict_peaks(self, request: Request, placement: Placement) -> list[float]:
        """Return each stage's peak bytes if `placement` runs `request` in one step. Needs a `memory_limit`."""
        assert self.memory_limit is not None
        row_count = self.count_rows(request) * placement.batch_shard_count
        return self.memory_limit.predict_peaks(request.io_plan.sizes, row_count)

    def fits_memory(self, request: Request, placement: Placement) -> bool:
        """Return True if `placement` can run `request` in one step within the memory limit, or there is none."""
        return self.memory_limit is None or self.memory_limit.allows(self.predict_peaks(request, placement))

    def check_state_size(self, sizes: Mapping[str, int], placement: Placement) -> None:
        """Raise MemoryLimitError if `placement` cannot hold a state whose dims have `sizes`, and its next value."""
        if (limit := self.memory_limit) is not None:
            all_sizes = {**dict.fromkeys(limit.profile.input_symbols, 0), **sizes}
            row_count = sizes.get(self.batch_symbol or "", 1) * placement.batch_shard_count
            io_bytes = limit.profile.predict_io_bytes(limit.replace_rows(all_sizes, row_count))
            peaks = [stage.resident_bytes + size for stage, size in zip(limit.profile.stages, io_bytes)]
            if not limit.allows(peaks):
                raise limit.build_error(sizes, peaks, "the ranks hold the state of all rows")

    def choose_placements(self, request: Request) -> list[Placement]:
        """Return the replicas if one of them can run `request`, and else all ranks."""
        row_count = self.count_rows(request)
        if self.memory_limit is None or self.batch_shard_count == 1:
            fits = self.fits_one_replica(row_count)
        else:
            peaks = self.predict_peaks(request, self.replicas[0])
            is_indivisible = row_count == 1 and self.memory_limit.allows(peaks)
            fits = is_indivisible or (row_count > 0 and self.memory_limit.leaves_headroom(peaks))
        return self.replicas if fits else [self.full_placement]

    def fits_one_replica(self, rows: int) -> bool:
        """Return True if one replica can run a request of `rows` rows, judged by the manifest's row limit."""
        max_rows = self.manifest.concurrency.most_rows
        return self.batch_shard_count == 1 or (rows > 0 and (max_rows is None or rows <= max_rows))


class _ReplicaIO(ModelIO):
    """Feeds a request to one replica, as its shard of a batch in which every replica has the same rows."""

    def __init__(self, manifest: Manifest, ranks: Sequence[int]) -> None:
        """`ranks` are those of the first replica."""
        mesh, axes, batch = manifest.mesh, manifest.concurrency.replica_axes, manifest.concurrency.batch
        all_specs = (*manifest.inputs, *manifest.outputs)
        split_axes = {spec: set(axes) & get_io_layout(spec, mesh).axes for spec in all_specs}
        self.batch_shard_count = mesh.get_group_size(set[str]().union(*split_axes.values()))
        self._tiled_input_axes = _get_axes([spec for spec in manifest.inputs if not split_axes[spec]], batch)
        self._batch_size_input = manifest.size_inputs.get(batch or "")

        def renumber_ranks(specs: Sequence[IOSpec]) -> tuple[IOSpec, ...]:
            return tuple(replace(s, ranks=tuple(n for n, rank in enumerate(ranks) if rank in s.ranks)) for s in specs)

        local_mesh = ProcessMesh({**mesh.sizes, **dict.fromkeys(axes, 1)})
        inputs, outputs = renumber_ranks(manifest.inputs), renumber_ranks(manifest.outputs)
        super().__init__(replace(manifest, mesh=local_mesh, inputs=inputs, outputs=outputs))

    def split(
        self,
        feeds: Mapping[str, Value],
        outputs: Sequence[str] | None,
        resident_shapes: Shapes | None = None,
        default: Sequence[str] | None = None,
        last: Collection[str] = (),
    ) -> Request:
        request = super().split(feeds, outputs, resident_shapes, default, last)
        for local_feeds in request.feeds if self.batch_shard_count > 1 else ():
            if self._batch_size_input:
                local_feeds[self._batch_size_input] = local_feeds[self._batch_size_input] * self.batch_shard_count
            for name in self._tiled_input_axes.keys() & local_feeds.keys():
                copies = [local_feeds[name]] * self.batch_shard_count
                local_feeds[name] = np.concatenate(copies, self._tiled_input_axes[name])
        return request


def _get_axes(specs: Sequence[IOSpec], symbol: str | None) -> dict[str, int]:
    return {spec.name: axis for spec in specs if (axis := spec.find_axis(symbol)) is not None}
