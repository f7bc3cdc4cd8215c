"""`--plan-only` gives the same summary as a full partition, with one program per stage and no weights."""

import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import autoparallel as ap
from autoparallel.cli import command
from tests.support.graphs import parse_test_model

MLP = """(float[B,64] x, float[64,250] w1, float[250,64] w2, int64[3] wshape) => (float[B,8,8] y) {
    h = MatMul(x, w1)
    a = Relu(h)
    z = MatMul(a, w2)
    y = Reshape(z, wshape)
}"""


def build_mlp():
    return parse_test_model(MLP, wshape=np.array([-1, 8, 8]))


def run_partition(path, *options):
    result = CliRunner().invoke(command, ["partition", str(path), "--mesh", "2x2", "--json", *options])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize(("mesh", "program_count"), [("4", 1), ("2x3", 1), ("2x2x3", 2), ("tp=3,pp=2", 2)])
def test_summary_equals_that_of_full_partition(mesh, program_count):
    planned = ap.partition(build_mlp(), mesh, plan_only=True)
    assert len(planned) == program_count
    assert planned.summary == ap.partition(build_mlp(), mesh).summary


def test_a_plan_cannot_be_saved(tmp_path):
    with pytest.raises(ap.AutoParallelError, match="only a plan"):
        ap.partition(build_mlp(), "2", plan_only=True).save(tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("threshold", [0, 1024])
def test_plan_only_needs_no_data_file_and_writes_nothing(tmp_path, monkeypatch, threshold):
    monkeypatch.chdir(tmp_path)
    onnx.save(build_mlp(), "m.onnx", save_as_external_data=True, location="m.data", size_threshold=threshold)
    present = run_partition("m.onnx", "--plan-only")
    (tmp_path / "m.data").unlink()
    absent = run_partition("m.onnx", "--plan-only")
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]
    assert absent["weight_bytes"] == present["weight_bytes"] == [64 * 250 * 4] * 4
    assert absent == present if threshold else "'wshape'" in absent["notes"][0]


def test_a_plan_can_be_explained_but_not_run_and_replaces_no_programs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(build_mlp(), "m.onnx")
    run_partition("m.onnx", "--plan-only", "-o", "plan")
    run_partition("m.onnx", "-o", "whole")
    with pytest.warns(UserWarning, match="holds rank programs"):
        run_partition("m.onnx", "--plan-only", "-o", "whole")
    results = [
        CliRunner().invoke(command, ["explain", name, "--html", "p.html", "--json"]) for name in ("plan", "whole")
    ]
    assert results[0].output == results[1].output and "w1" in results[0].output
    assert (tmp_path / "whole/rank3.onnx").exists()
    with pytest.raises(ap.AutoParallelError, match="holds only a plan"):
        ap.Session("plan")
