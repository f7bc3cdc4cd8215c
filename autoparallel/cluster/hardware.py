"""The hardware model: devices in rank order, and the links between them."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from autoparallel.cluster.units import format_latency, format_rate
from autoparallel.sharding import ProcessMesh
from autoparallel.sharding.roles import PIPELINE, get_intra_stage_axes, get_pipeline_group

DEVICE_BACKENDS = ("nccl",)
"""The backends that use device-to-device links. All others transfer through host memory."""


class Device(NamedTuple):
    """The performance of one device. Rates are per second, sizes in bytes, and latencies in seconds."""

    flops: float = 100e9
    flops_16bit: float = 100e9
    flops_conv: float = 100e9
    memory_bandwidth: float = 20e9  # for weights
    cache_bandwidth: float = 20e9  # for activations
    host_bandwidth: float = math.inf  # to and from host memory; infinite for a CPU
    memory: float = math.inf
    op_latency: float = 0
    step_latency: float = 0  # the round-trip time of an empty step

    def __str__(self) -> str:
        return f"{format_rate(self.flops, 'FLOP')} and {format_rate(self.memory_bandwidth, 'B')}"


class Link(NamedTuple):
    bandwidth: float = 5e9
    latency: float = 100e-6  # the time of a small two-rank collective, including the wait for the slower rank

    def __str__(self) -> str:
        return f"{format_rate(self.bandwidth, 'B')} and {format_latency(self.latency)}"


class Route(NamedTuple):
    """The path between two devices: a link, and a copy through host memory at each end."""

    link: Link
    host_bandwidth: float = math.inf  # infinite if no copy to or from host memory is needed

    @property
    def latency(self) -> float:
        return self.link.latency

    @property
    def bandwidth(self) -> float:
        return 1 / (1 / self.link.bandwidth + 2 / self.host_bandwidth)

    def estimate_seconds(self, byte_count: float) -> float:
        return self.latency + byte_count / self.bandwidth


@dataclass(frozen=True)
class Cluster:
    """Devices and their links. The defaults are constants, so that a plan does not depend on the planning machine."""

    devices: tuple[tuple[Device, float], ...] = ((Device(), math.inf),)  # (device type, count)
    devices_per_host: float = math.inf
    inside: Link = Link()  # noqa: RUF009
    between: Link = Link()  # noqa: RUF009
    device_inside: Link | None = None  # a direct link between device memories, such as NVLink
    device_between: Link | None = None
    backend: str = "mpi"  # selects the links that the ranks use; not stored in a cluster file

    @property
    def bypasses_hosts(self) -> bool:
        """Whether ranks exchange tensors without copying them to host memory."""
        return self.backend in DEVICE_BACKENDS

    @property
    def size(self) -> float:
        return sum(count for _, count in self.devices)

    def get_device(self, rank: int) -> Device:
        """Return the device of `rank`. Ranks beyond the cluster get the last type, to estimate larger meshes."""
        for device, count in self.devices:  # noqa: B007
            if (rank := rank - int(min(count, rank + 1))) < 0:
                break
        return device

    def get_weakest_device(self, ranks: Iterable[int]) -> Device:
        """Return a device with the worst value of each field among `ranks`, whose shards are even."""
        devices = {self.get_device(rank) for rank in ranks} if self.devices[1:] else {self.get_device(0)}
        latencies = {name: max(getattr(device, name) for device in devices) for name in ("op_latency", "step_latency")}
        return Device(*map(min, zip(*devices)))._replace(**latencies)

    def is_cpu(self, mesh: ProcessMesh) -> bool:
        return self.get_weakest_device(range(mesh.size)).host_bandwidth == math.inf

    def upcasts_float16(self, mesh: ProcessMesh) -> bool:
        """Return True if the ranks compute and communicate float16 as float32, as they do on the CPU."""
        return self.is_cpu(mesh) and not self.bypasses_hosts

    def get_stage_devices(self, mesh: ProcessMesh) -> list[Device]:
        """Return the weakest device of each pipeline stage."""
        groups = (mesh.get_group(first_rank, get_intra_stage_axes(mesh)) for first_rank in get_pipeline_group(mesh, 0))
        return list(map(self.get_weakest_device, groups))

    def crosses_hosts(self, mesh: ProcessMesh, axes: Collection[str]) -> bool:
        """Return True if any group of ranks along `axes` spans several hosts."""
        spans = (math.prod(mesh.shape[mesh.axes.index(axis) :]) for axis in axes if mesh.sizes.get(axis, 1) > 1)
        return mesh.size > self.devices_per_host and bool(self.devices_per_host % max(spans, default=1))

    def get_route(self, mesh: ProcessMesh, axes: Collection[str]) -> Route:
        """Return the route that the backend uses within a group of ranks along `axes`."""
        if self.bypasses_hosts:
            return Route(self._get_slowest_link(mesh, axes, *self._get_device_links(mesh)))
        return self.get_host_route(mesh, axes)

    def get_stage_route(self, mesh: ProcessMesh) -> Route:
        """Return the route between consecutive pipeline stages."""
        return self.get_route(mesh, [PIPELINE.name])

    def get_host_route(self, mesh: ProcessMesh, axes: Collection[str]) -> Route:
        """Return the route through host memory, which the model's inputs and outputs take on every backend."""
        link = self._get_slowest_link(mesh, axes, self.inside, self.between)
        return Route(link, self.get_weakest_device(range(mesh.size)).host_bandwidth)

    def _get_slowest_link(self, mesh: ProcessMesh, axes: Collection[str], inside: Link, between: Link) -> Link:
        if not self.crosses_hosts(mesh, axes):
            return inside
        return Link(min(inside.bandwidth, between.bandwidth), max(inside.latency, between.latency))

    def _get_device_links(self, mesh: ProcessMesh) -> tuple[Link, Link]:
        """Return the device links inside a host and between hosts. A missing one defaults to the host link."""
        bus_bandwidth = self.get_weakest_device(range(mesh.size)).host_bandwidth

        def limit_to_bus(link: Link) -> Link:
            return Link(min(link.bandwidth, bus_bandwidth), link.latency)

        return self.device_inside or limit_to_bus(self.inside), self.device_between or limit_to_bus(self.between)

    def find_missing_device_links(self, mesh: ProcessMesh) -> list[str]:
        """Return which of the device links "inside" and "between" the backend needs on `mesh`, but are unspecified."""
        is_missing = {
            "inside": mesh.size > 1 and self.device_inside is None,
            "between": mesh.size > self.devices_per_host and self.device_between is None,
        }
        return [name for name in is_missing if is_missing[name] and self.bypasses_hosts]

    def with_device(self, device: Device) -> Cluster:
        """Return a copy with an unlimited number of `device` and no other type."""
        return replace(self, devices=((device, math.inf),))

    def with_memory_limit(self, memory: float) -> Cluster:
        """Return a copy in which no device has more than `memory` bytes."""
        devices = ((device._replace(memory=min(device.memory, memory)), count) for device, count in self.devices)
        return replace(self, devices=tuple(devices))

    def describe(self, mesh: ProcessMesh) -> str:
        """Return the summary's text for the devices and links that `mesh` uses."""
        devices = "; ".join(dict.fromkeys(str(self.get_device(rank)) for rank in range(mesh.size)))
        inside, between = self._get_device_links(mesh) if self.bypasses_hosts else (self.inside, self.between)
        links = f"{inside} inside a host, {between} between hosts" if mesh.size > self.devices_per_host else inside
        return f"devices of {devices}, {'device links' if self.bypasses_hosts else 'links'} of {links}"
