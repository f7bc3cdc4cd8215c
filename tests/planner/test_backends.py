"""The effect of the collective backend on costs and plans."""

import pytest

import autoparallel as ap
from autoparallel.errors import InputError
from tests.support.clusters import build_mlp, write_cluster_file
from tests.support.graphs import assert_matches_reference, make_random_feeds
from tests.support.plans import get_record

ROW_BYTES = 4 * 512
ALL_REDUCE_OPTIONS = {"shardings": {"a": "_,tp", "w0": "tp,_", "p0": "_,_"}, "plan": "propagate"}


@pytest.fixture
def cluster(tmp_path):
    """A cluster file with two devices per host, slow transfers through host memory, and fast device links."""
    slow = 'bandwidth = "1 GB/s"\nlatency = "1 ms"'
    path = write_cluster_file(tmp_path, 'host_bandwidth = "2 GB/s"', per_host=2, inside=slow, between=slow)
    links = """
        [device_links]
        inside = { bandwidth = "100 GB/s", latency = "1 us" }
        between = { bandwidth = "10 GB/s", latency = "4 us" }"""
    path.write_text(path.read_text().replace("format_version = 1", "format_version = 2") + links)
    return path


def get_only_collective(parts):
    (collective,) = get_record(parts).collectives
    return collective.kind, collective.nanoseconds / 1e9


@pytest.mark.parametrize(
    ("backend", "ranks", "seconds"),
    [
        ("mpi", 2, 1e-3 + 64 * ROW_BYTES * (1 / 1e9 + 2 / 2e9)),
        ("gloo", 2, 1e-3 + 64 * ROW_BYTES * (1 / 1e9 + 2 / 2e9)),
        ("nccl", 2, 1e-6 + 64 * ROW_BYTES / 100e9),
        ("nccl", 4, 1.5 * 4e-6 + 1.5 * 64 * ROW_BYTES / 10e9),
    ],
)
def test_all_reduce_cost(cluster, backend, ranks, seconds):
    parts = ap.partition(build_mlp(1), ranks, cluster=cluster, backend=backend, dims={"B": 64}, **ALL_REDUCE_OPTIONS)
    assert get_only_collective(parts) == ("AllReduce", pytest.approx(seconds, abs=1e-9))
    assert ("through host memory" in str(parts.summary)) == (backend != "nccl")
    assert not any("device_links" in note for note in parts.summary.notes)


def test_stage_transfer_uses_device_link(cluster):
    mpi, nccl = (ap.partition(build_mlp(2), "pp=2", cluster=cluster, backend=backend) for backend in ("mpi", "nccl"))
    through_host, direct = 1e-3 + ROW_BYTES * (1 / 1e9 + 2 / 2e9), 1e-6 + ROW_BYTES / 100e9
    assert get_only_collective(nccl) == ("Send", pytest.approx(direct, abs=1e-9))
    assert mpi.summary.step_seconds - nccl.summary.step_seconds == pytest.approx(through_host - direct)


def test_fast_links_give_more_micro_batches(cluster):
    options = {"cluster": cluster, "objective": "throughput", "dims": {"B": 256}}
    mpi, nccl = (get_record(ap.partition(build_mlp(4), "pp=2", backend=name, **options)) for name in ("mpi", "nccl"))
    assert nccl.micro_batches > mpi.micro_batches


def test_inputs_and_outputs_go_through_host_on_every_backend(cluster):
    mpi, nccl = (ap.partition(build_mlp(1), "dp=2", cluster=cluster, backend=name).summary for name in ("mpi", "nccl"))
    assert not nccl.collectives
    assert nccl.step_seconds == mpi.step_seconds


def test_mesh_search_chooses_tp_only_with_fast_links(cluster):
    model = build_mlp(8)
    mpi, nccl = (ap.partition(model, devices=2, cluster=cluster, backend=name) for name in ("mpi", "nccl"))
    assert (mpi.summary.mesh, nccl.summary.mesh) == ("dp=2", "tp=2")
    assert_matches_reference(model, nccl, [make_random_feeds(model, B=3)])


def test_nccl_without_device_links_adds_note():
    parts = ap.partition(build_mlp(1), 2, backend="nccl", dims={"B": 64}, **ALL_REDUCE_OPTIONS)
    assert get_only_collective(parts) == ("AllReduce", pytest.approx(100e-6 + 64 * ROW_BYTES / 5e9, abs=1e-9))
    (note,) = parts.summary.notes
    assert "lacks device_links.inside, so nccl is priced on links.inside" in note


@pytest.mark.parametrize("backend", ["ucx", None, ["mpi"]])
def test_unknown_backend_is_rejected(backend):
    with pytest.raises(InputError, match=r"backend must be one of mpi, gloo, nccl, got "):
        ap.partition(build_mlp(1), 2, backend=backend)
