from dataclasses import replace
from itertools import combinations

import pytest

from autoparallel.cluster import Cluster, Device, Link
from autoparallel.sharding import ProcessMesh


@pytest.mark.parametrize("text", ["2x2x2", "3x2", "2x3x4", "4x1", "2x6"])
@pytest.mark.parametrize("per_host", [1, 2, 3, 4, 6, 8])
def test_axes_cross_hosts_if_any_of_their_groups_does(text, per_host):
    mesh, cluster = ProcessMesh(text), Cluster(devices_per_host=per_host)
    for axes in (*combinations(mesh.axes, 1), *combinations(mesh.axes, 2)):
        hosts = ({member // per_host for member in mesh.get_group(rank, axes)} for rank in range(mesh.size))
        assert cluster.crosses_hosts(mesh, axes) == any(len(group_hosts) > 1 for group_hosts in hosts), axes


def test_route_uses_the_slowest_link_and_two_host_copies():
    cluster = Cluster(((Device(host_bandwidth=4e9), 4),), 2, Link(2e9, 1e-4), Link(1e9, 1e-3))
    mesh = ProcessMesh("2x2")
    assert cluster.get_route(mesh, ["tp"]).estimate_seconds(1e9) == pytest.approx(1e-4 + 0.5 + 0.5)
    assert cluster.get_route(mesh, ["dp"]).estimate_seconds(1e9) == pytest.approx(1e-3 + 1 + 0.5)


def test_only_nccl_uses_device_links_and_skips_host_copies():
    hosts = Cluster(((Device(host_bandwidth=4e9), 4),), 2, Link(2e9, 1e-4), Link(1e9, 1e-3))
    linked, mesh = replace(hosts, device_inside=Link(100e9, 1e-6), device_between=Link(10e9, 1e-5)), ProcessMesh("2x2")
    nccl = replace(linked, backend="nccl")
    assert nccl.get_route(mesh, ["tp"]).estimate_seconds(1e9) == pytest.approx(1e-6 + 0.01)
    assert nccl.get_route(mesh, ["dp"]).estimate_seconds(1e9) == pytest.approx(1e-5 + 0.1)
    for axes in (["tp"], ["dp"]):
        assert linked.get_route(mesh, axes) == nccl.get_host_route(mesh, axes) == hosts.get_route(mesh, axes)


def test_nccl_defaults_to_host_links_limited_by_bus_bandwidth():
    cluster = Cluster(((Device(host_bandwidth=4e9), 4),), 2, Link(8e9, 1e-4), Link(1e9, 1e-3), backend="nccl")
    mesh = ProcessMesh("2x2")
    assert cluster.get_route(mesh, ["tp"]).estimate_seconds(1e9) == pytest.approx(1e-4 + 0.25)
    assert cluster.get_route(mesh, ["dp"]).estimate_seconds(1e9) == pytest.approx(1e-3 + 1)
    missing = [cluster.find_missing_device_links(ProcessMesh(size)) for size in (1, 2, 4)]
    assert missing == [[], ["inside"], ["inside", "between"]]


def test_stage_device_has_the_worst_value_of_each_field():
    cluster = Cluster(((Device(flops=4, memory=1), 3), (Device(flops=2, memory=8), 1)))
    values = [(device.flops, device.memory) for device in cluster.get_stage_devices(ProcessMesh("pp=2,tp=2"))]
    assert values == [(4, 1), (2, 1)]
