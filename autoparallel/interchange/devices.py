"""Maps a model's devices and stages onto a mesh. Annotations may number both in any order, and may omit devices."""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import islice, permutations
from typing import NamedTuple

from autoparallel.sharding import ProcessMesh
from autoparallel.sharding.roles import PIPELINE, TENSOR, get_sharding_axes, get_stage, get_stage_count

type Axes = tuple[tuple[str, ...], ...]
"""The mesh axes for each shard count of a `DevicePlacement`."""

_AXIS_NAMES = "xyzw"


@dataclass(frozen=True)
class DevicePlacement:
    shard_counts: tuple[int, ...]  # the shard count of each sharded dim, or factor of a dim
    shard_devices: tuple[frozenset[int], ...]  # the devices of each shard, row-major

    @property
    def devices(self) -> frozenset[int]:
        return frozenset().union(*self.shard_devices)

    def __str__(self) -> str:
        return str([sorted(devices) for devices in self.shard_devices])


class DeviceUsage(NamedTuple):
    placements: Mapping[DevicePlacement, int]  # the number of specs with each placement
    stages: Mapping[int, Set[int]]  # the devices of each stage's results, by the model's stage number


class LayoutMatch(NamedTuple):
    """The layout that is nearest to a `DevicePlacement`."""

    axes: Axes
    stages: tuple[int, ...]
    is_exact: bool
    keeps_counts: bool


@dataclass(frozen=True)
class DeviceMapping:
    devices: tuple[int, ...]  # by rank
    stages: Mapping[int, int]  # the model's stage number -> the index along the pipeline axis
    matches: Mapping[DevicePlacement, LayoutMatch]
    mismatch_counts: tuple[int, int]  # the number of specs that get other shard counts, and that get other devices


def get_shard_ranks(mesh: ProcessMesh, axes: tuple[str, ...], stages: Sequence[int]) -> list[tuple[int, ...]]:
    """Return the ranks that hold each shard along `axes`, restricted to `stages` unless that is empty."""
    other_axes = tuple(axis for axis in mesh.axes if axis not in axes)
    replica_groups = (mesh.get_group(first, other_axes) for first in mesh.get_group(0, axes))
    return [tuple(rank for rank in ranks if not stages or get_stage(mesh, rank) in stages) for ranks in replica_groups]


def infer_mesh(usage: DeviceUsage, device_count: int) -> ProcessMesh:
    """Return the mesh that matches `usage` best. Ties go to the mesh with the fewest axes."""
    stage_count = _infer_stage_count(usage, device_count)
    pipeline = {PIPELINE.name: stage_count} if stage_count > 1 else {}
    mismatches = {}
    for sizes in _enumerate_mesh_shapes(device_count // stage_count):
        names = _AXIS_NAMES if len(sizes) > 1 else [TENSOR.name]
        mesh = ProcessMesh(pipeline | dict(zip(names, sizes)))
        mismatches[mesh] = map_devices(usage, mesh).mismatch_counts
        if not any(mismatches[mesh]):
            break
    return min(mismatches, key=mismatches.__getitem__)


def _infer_stage_count(usage: DeviceUsage, device_count: int) -> int:
    if not usage.stages:  # disjoint device groups of equal size are treated as stages
        groups = {placement.devices for placement in usage.placements}
        all_devices = sorted(device for group in groups for device in group)
        are_stages = all_devices == list(range(device_count)) and len(set(map(len, groups))) == 1
        return len(groups) if are_stages else 1
    if min(usage.stages) == 0 and device_count % (max(usage.stages) + 1) == 0:
        return max(usage.stages) + 1
    return next((count for count in range(len(usage.stages), device_count) if device_count % count == 0), device_count)


def _enumerate_mesh_shapes(rank_count: int) -> Iterator[tuple[int, ...]]:
    """Yield the ordered factorizations of `rank_count`, those with the fewest axes first."""
    shapes: list[tuple[int, ...]] = [(rank_count,)]
    for _ in _AXIS_NAMES:
        yield from shapes
        shapes = [(*major, n, last // n) for *major, last in shapes for n in range(2, last) if last % n == 0]


def map_devices(usage: DeviceUsage, mesh: ProcessMesh) -> DeviceMapping:
    """Map device n to rank n, unless another order of the devices matches more specs exactly."""
    numbers = sorted(usage.stages)
    are_indices = all(0 <= number < get_stage_count(mesh) for number in numbers)
    stages = {number: number if are_indices else index for index, number in enumerate(numbers)}

    def build_mapping(devices: Sequence[int]) -> DeviceMapping:
        ranks = {device: rank for rank, device in enumerate(devices)}
        matches = {placement: _match_layout(placement, ranks, mesh) for placement in usage.placements}
        wrong_counts = sum(count for key, count in usage.placements.items() if not matches[key].keeps_counts)
        wrong_devices = sum(count for placement, count in usage.placements.items() if not matches[placement].is_exact)
        wrong_stages = sum(
            get_stage(mesh, ranks[device]) != stages[number]
            for number, stage_devices in usage.stages.items()
            for device in stage_devices
        )
        return DeviceMapping(tuple(devices), stages, matches, (wrong_counts, wrong_devices + wrong_stages))

    identity = build_mapping(range(mesh.size))
    if not any(identity.mismatch_counts):
        return identity
    return min(identity, build_mapping(_sort_devices(usage, mesh.size)), key=lambda mapping: mapping.mismatch_counts)


def _sort_devices(usage: DeviceUsage, device_count: int) -> list[int]:
    """Return the devices in mesh order: by stage, and then by which shard of each tensor they hold."""
    finest_first = sorted(usage.placements, key=lambda key: (-len(key.shard_devices), -usage.placements[key]))
    partitions = [[usage.stages[number] for number in sorted(usage.stages)]]
    partitions += [[placement.devices] for placement in finest_first]
    partitions += [list(placement.shard_devices) for placement in finest_first]

    def get_sort_key(device: int) -> list[int]:
        return [next((n for n, part in enumerate(parts) if device in part), len(parts)) for parts in partitions]

    return sorted(range(device_count), key=get_sort_key)


def _match_layout(placement: DevicePlacement, ranks: Mapping[int, int], mesh: ProcessMesh) -> LayoutMatch:
    expected = [{ranks[device] for device in devices} for devices in placement.shard_devices]
    stages = tuple(sorted({get_stage(mesh, rank) for group in expected for rank in group}))

    def count_differences(axes: Axes) -> int:
        actual = get_shard_ranks(mesh, sum(axes, ()), stages)
        return sum(len(group.symmetric_difference(ranks)) for group, ranks in zip(expected, actual))

    nearest = min(_enumerate_axis_assignments(mesh, placement.shard_counts), key=count_differences, default=None)
    if nearest is not None:
        return LayoutMatch(nearest, stages, is_exact=not count_differences(nearest), keeps_counts=True)
    unused = iter(get_sharding_axes(mesh))  # each sharded dim gets the next unused axis, whatever its size
    axes = tuple(tuple(islice(unused, int(count > 1))) for count in placement.shard_counts)
    return LayoutMatch(axes, stages, is_exact=False, keeps_counts=False)


def _enumerate_axis_assignments(mesh: ProcessMesh, counts: Sequence[int]) -> Iterator[Axes]:
    """Yield every assignment of disjoint mesh axes to `counts` in which the axes' extents equal the counts."""
    if not counts:
        yield ()
        return
    for prefix in _enumerate_axis_assignments(mesh, counts[:-1]):
        free = [axis for axis in get_sharding_axes(mesh) if axis not in sum(prefix, ())]
        max_axes = min(len(free), counts[-1].bit_length())  # each axis at least doubles the ranks
        candidates = (axes for length in range(max_axes + 1) for axes in permutations(free, length))
        yield from ((*prefix, axes) for axes in candidates if mesh.get_group_size(axes) == counts[-1])
