"""Plans on a fixed mesh, with a memory limit or a cluster file."""

import re

import pytest

import autoparallel as ap
from autoparallel.errors import InputError
from examples import transformer
from tests.support.clusters import build_mlp, write_cluster_file
from tests.support.graphs import (
    assert_matches_reference,
    count_collectives,
    get_planned_layout,
    get_weight_share,
    partition_and_check,
)

MIB = 2**20


def test_satisfied_limit_does_not_change_plan():
    plain, limited = (ap.partition(build_mlp(2), "2x2", memory_limit=limit) for limit in (None, "1 GB"))
    assert str(plain) == str(limited)
    assert (plain.summary.memory_bytes, limited.summary.memory_bytes) == (None, 10**9)


@pytest.mark.parametrize("mesh", ["dp=2", "x=2"])
def test_batch_axis_shards_weights_under_memory_limit(mesh):
    options = {"mesh": mesh, "dims": {"B": 32}, "feeds": [{"B": 1}, {"B": 5}]}
    assert get_weight_share(partition_and_check(build_mlp(4), **options)) == 1
    parts = partition_and_check(build_mlp(4), memory_limit="3 MiB", **options)
    assert get_weight_share(parts) < 0.7
    assert parts.summary.peak_bytes <= 3 * MIB
    assert "To fit the memory" in str(parts.summary)


def test_activations_are_sharded_under_memory_limit(tmp_path):
    text = "(float[1,1024] a, float[1024,1] b) => (float[1,1] o) { p = Mul(a, b)  q = Exp(p)  o = ReduceSum(q) }"
    slow = write_cluster_file(tmp_path, inside='bandwidth = "1 GB/s"\nlatency = "50 ms"')
    assert not count_collectives(partition_and_check(text, mesh="x=4", cluster=slow))
    parts = partition_and_check(text, mesh="x=4", cluster=slow, memory_limit="6 MiB")
    assert "x" in get_planned_layout(parts, "q")


@pytest.mark.parametrize("target", [{"mesh": "2"}, {"mesh": "dp=2"}, {"mesh": "pp=3"}, {"devices": 2}], ids=str)
def test_suggested_memory_and_device_count_are_sufficient_and_minimal(target):
    model, options = build_mlp(7), {"dims": {"B": 4}, "plan_only": True}
    with pytest.raises(ap.AutoParallelError, match="does not fit") as error:
        ap.partition(model, memory_limit="2 MiB", **target, **options)
    min_memory, min_devices = re.search(r"required is ([\d.]+) MiB.*\n.*--devices (\d+)", str(error.value)).groups()
    assert (
        ap.partition(model, memory_limit=f"{min_memory} MiB", **target, **options).summary.peak_bytes
        <= float(min_memory) * MIB
    )
    assert ap.partition(model, devices=int(min_devices), memory_limit="2 MiB", **options).summary.peak_bytes <= 2 * MIB
    for smaller in ({**target, "memory_limit": f"{0.97 * float(min_memory)} MiB"}, {"devices": int(min_devices) - 1}):
        with pytest.raises(ap.AutoParallelError, match="does not fit"):
            ap.partition(model, **{"memory_limit": "2 MiB", **smaller, **options})


def test_error_reports_that_no_device_count_fits():
    with pytest.raises(ap.AutoParallelError, match="No number of devices that was tried"):
        partition_and_check("(float[1024,1024] a) => (float o) { o = Det(a) }", memory_limit="1 MiB")


def test_propagation_checks_memory_limit():
    with pytest.raises(ap.AutoParallelError, match="follow from the annotations"):
        ap.partition(build_mlp(4), "x=2", shardings={"a": "x,_"}, plan="propagate", memory_limit="3 MiB")


def test_cache_is_counted_at_requested_dims():
    model = transformer.build(layers=1, cache=True)
    short, long = (
        ap.partition(model, "2", dims={"sequence_length": 1, "past_sequence_length": past}, plan_only=True).summary
        for past in (0, 10_000)
    )
    shard = 2 * 10_000 * 64 * 4
    assert 3 * shard < long.peak_bytes - short.peak_bytes < 5 * shard
    assert long.dims["past_sequence_length + sequence_length"] == 10_001


def test_stages_are_proportional_to_device_memory_or_speed(tmp_path):
    cluster = write_cluster_file(tmp_path, 'count = 1\nmemory = "30 MiB"', 'memory = "10 MiB"')
    assert ap.partition(build_mlp(8), "pp=2", cluster=cluster).summary.weight_bytes == [6 * MIB, 2 * MIB]
    cluster = write_cluster_file(tmp_path, "count = 1", "count = 1", speeds=[1, 3])
    parts = partition_and_check(
        build_mlp(8), mesh="pp=2", cluster=cluster, objective="throughput", dims={"B": 64}, feeds=[{"B": 3}]
    )
    assert parts.summary.weight_bytes == [2 * MIB, 6 * MIB]


def test_memory_limit_overrides_time_balance(tmp_path):
    cluster = write_cluster_file(tmp_path, "count = 1", "count = 1", speeds=[1, 3])
    parts = ap.partition(build_mlp(8), "pp=2", cluster=cluster, objective="throughput", memory_limit="5.5 MiB")
    assert parts.summary.weight_bytes == [3 * MIB, 5 * MIB]


def test_tp_across_hosts_is_slower_and_adds_note(tmp_path):
    model, cluster = transformer.build(layers=1), write_cluster_file(tmp_path, per_host=2)
    good, bad = (ap.partition(model, mesh, cluster=cluster) for mesh in ("dp=2,tp=2", "tp=2,dp=2"))
    assert good.summary.step_seconds < bad.summary.step_seconds
    assert (good.summary.notes, "On the mesh dp=2,tp=2 they would not" in bad.summary.notes[0]) == ([], True)
    assert "through host memory" in str(good.summary)
    assert_matches_reference(model, bad, [transformer.build_feeds(model)])


def test_communicating_free_axis_is_inside_a_host(tmp_path):
    cluster = write_cluster_file(tmp_path, per_host=2, between='bandwidth = "4 GB/s"\nlatency = "50 ms"')
    parts = ap.partition(build_mlp(4, width=1024), "x=2,y=2", cluster=cluster, dims={"B": 2})
    assert "y" in get_planned_layout(parts, "w1")
    assert "x" not in get_planned_layout(parts, "w1")
    assert parts.summary.step_seconds < 0.05


def test_cluster_smaller_than_mesh_is_rejected(tmp_path):
    with pytest.raises(InputError, match="the cluster has 2 devices, too few for 4 ranks"):
        ap.partition(build_mlp(1), "4", cluster=write_cluster_file(tmp_path, "count = 2"))
