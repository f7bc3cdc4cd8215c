import math

import pytest
from click.testing import CliRunner

import autoparallel as ap
from autoparallel import calibration
from autoparallel.cli import command
from autoparallel.cluster import read_cluster
from tests.support.clusters import build_mlp
from tests.support.graphs import count_collectives


def test_calibrate_writes_a_valid_cluster_file(tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "MATMUL_COUNT", 2)
    monkeypatch.setattr(calibration, "REPEAT_COUNT", 2)
    result = CliRunner().invoke(command, ["calibrate", "-o", str(tmp_path / "here.toml"), "--seconds", "0"])
    assert result.exit_code == 0, result.output
    assert [path.name for path in tmp_path.iterdir()] == ["here.toml"]
    device = read_cluster(tmp_path / "here.toml").get_device(0)
    assert device.host_bandwidth == math.inf
    assert ap.partition(build_mlp(2), "2", cluster=tmp_path / "here.toml").summary.memory_bytes == int(device.memory)


def test_only_the_collective_probe_communicates():
    def count_split_collectives(model, **layouts):
        return count_collectives(ap.partition(model, "x=2", shardings={"a": "x,_", **layouts}, plan="propagate"))

    assert count_split_collectives(calibration._build_reductions(axis=1)) == {}
    assert count_split_collectives(calibration._build_reductions(axis=0), **{"s*": "_,_,_"}) == {
        "AllReduce": calibration.REPEAT_COUNT
    }
    assert count_split_collectives(calibration._build_chain(["MatMul", *calibration._LIGHT_OPS])) == {}
    assert count_split_collectives(calibration._build_convolutions()) == {}


@pytest.mark.parametrize(("name", "cause"), [("absent/c.toml", "directory is missing"), ("c.json", "writes TOML")])
def test_invalid_output_path_is_rejected_before_measuring(tmp_path, name, cause):
    result = CliRunner().invoke(command, ["calibrate", "-o", str(tmp_path / name)])
    assert (result.exit_code, cause in result.stderr) == (2, True)
