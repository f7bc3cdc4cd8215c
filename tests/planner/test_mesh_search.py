"""The search for a mesh."""

import json

import onnx
import pytest
from click.testing import CliRunner

import autoparallel as ap
from autoparallel.cli import command
from autoparallel.errors import InputError
from autoparallel.planner.mesh_search import MeshSearch
from examples import transformer
from tests.support.clusters import build_mlp, write_cluster_file
from tests.support.graphs import (
    assert_matches_reference,
    count_collectives,
    get_planned_layout,
    get_weight_share,
    make_random_feeds,
    parse_test_model,
)


def search_mesh(model, devices, **options):
    return ap.partition(model, devices=devices, plan_only=True, **options).summary.mesh


def test_latency_chooses_tp_for_large_model_and_throughput_chooses_dp():
    assert search_mesh(build_mlp(2, width=2048), 4) == "tp=4"
    assert search_mesh(build_mlp(2, width=2048), 4, objective="throughput", dims={"B": 2048}) == "dp=4"
    assert search_mesh(build_mlp(2, width=16), 4) == "dp=4"
    assert search_mesh(build_mlp(2), 1) == "tp=1"


def test_oversized_model_on_slow_links_is_pipelined(tmp_path):
    model, cluster = build_mlp(8), write_cluster_file(tmp_path, per_host=1)
    parts = ap.partition(model, devices=4, memory_limit="4.5 MiB", cluster=cluster)
    assert (parts.summary.mesh, get_weight_share(parts)) == ("pp=2,dp=2", 0.5)
    assert all(candidate.peak_bytes <= 4.5 * 2**20 for candidate in parts.summary.meshes)
    assert_matches_reference(model, parts, [make_random_feeds(model, B=3)])


def test_tp_and_pipeline_stay_inside_a_host(tmp_path):
    cluster = write_cluster_file(tmp_path, per_host=2)
    assert search_mesh(build_mlp(2, width=2048), 4, cluster=cluster) == "dp=2,tp=2"
    model = build_mlp(4)
    parts = ap.partition(model, devices=4, cluster=cluster, cuts=["h1"], dims={"B": 8})
    assert parts.summary.mesh == "dp=2,pp=2"
    assert_matches_reference(model, parts, [make_random_feeds(model, B=rows) for rows in (1, 5)])


@pytest.mark.parametrize(
    ("objective", "dims", "limit"),
    [("latency", {}, None), ("throughput", {"B": 64}, "9 MiB"), ("latency", {"B": 2}, "20 MiB")],
    ids=str,
)
def test_bounds_do_not_prune_best_mesh(objective, dims, limit, tmp_path, monkeypatch):
    options = {"devices": 12, "cluster": write_cluster_file(tmp_path, per_host=4), "memory_limit": limit, "dims": dims}
    program = ap.load(build_mlp(6, width=1024))
    pruned = ap.partition(program, objective=objective, plan_only=True, **options).summary.meshes
    monkeypatch.setattr(MeshSearch, "_compute_bound", lambda self, mesh: 0)
    exhaustive = ap.partition(program, objective=objective, plan_only=True, **options).summary.meshes
    assert pruned[0] == exhaustive[0]
    assert 3 <= len(pruned) <= len(exhaustive) - 3 * (not limit)


def test_free_axis_is_candidate_for_image_model():
    text = """(float[1,16,256,256] a, float[16,16,3,3] w1, float[16,16,3,3] w2) => (float[1,16,256,256] o) {
        h = Conv<pads = [1,1,1,1]>(a, w1)  o = Conv<pads = [1,1,1,1]>(h, w2) }"""
    assert "x=2" in [candidate.mesh for candidate in ap.partition(parse_test_model(text), devices=2).summary.meshes]


def test_annotations_and_cuts_restrict_meshes():
    parts = ap.partition(build_mlp(2, width=16), devices=4, shardings={"w0": "_,tp"}, cuts=["h0"])
    assert (parts.summary.mesh, get_planned_layout(parts, "w0")) == ("pp=2,tp=2", "_,tp")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either a mesh"),
        ({"mesh": "2", "devices": 2}, "either a mesh"),
        ({"devices": 0}, "from 1 to"),
        ({"devices": 2, "plan": "propagate"}, "needs --mesh"),
        ({"devices": 2, "memory_limit": "8"}, "the memory limit, '8', needs a unit"),
        ({"devices": 2, "shardings": {"w0": "_,x"}}, "has no axis 'x'"),
    ],
    ids=str,
)
def test_invalid_arguments_report_their_cause(options, message):
    with pytest.raises(InputError, match=message):
        ap.partition(build_mlp(1, width=4), **options)


def test_cli_names_directory_after_mesh_and_lists_alternatives(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(build_mlp(4), "model.onnx")
    arguments = ["partition", "model.onnx", "--devices", "2", "--cluster", "dgx-a100", "--memory-limit"]
    report = json.loads(CliRunner().invoke(command, [*arguments, "8g", "--json"]).stdout)
    assert (report["folder"], report["memory_bytes"]) == ("model.dp=2", 2**33)
    assert [candidate["mesh"] for candidate in report["meshes"]] == ["dp=2", "pp=2", "tp=2"]
    failure = CliRunner().invoke(command, [*arguments, "1.5MB"])
    assert (failure.exit_code, "--devices 3" in failure.stderr) == (1, True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.dp=2", "model.onnx"]


def test_transformer_on_64_ranks_matches_reference():
    model = transformer.build(width=32, vocabulary=61, positions=16, cache=True, layers=4)
    parts = ap.partition(model, "4x4x4")
    assert get_weight_share(parts) < 0.12
    assert count_collectives(parts)["AllReduce"] >= 2
    assert_matches_reference(model, parts, [transformer.build_feeds(model, batch=5, length=3, past=2)])
