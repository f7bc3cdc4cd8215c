import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from autoparallel.cli import command
from tests.support.graphs import assert_same, make_random_feeds, parse_test_model, run_reference_model

MLP = parse_test_model("""(float[B,32] a, float[32,64] w1, float[64,32] w2) => (float[B,32] o) {
    h = MatMul(a, w1)  g = Relu(h)  o = MatMul(g, w2) }""")


@pytest.fixture(autouse=True)
def directory_with_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MLP, "mlp.onnx")


def run_command(line):
    return CliRunner().invoke(command, line.split(), catch_exceptions=False)


def test_partition_then_verify_then_run_without_the_model():
    summary = run_command("partition mlp.onnx --mesh 2x2").stdout
    for line in (
        "B=2",
        "8.0 KiB, at most 0.50",
        "1 ReduceScatter, 64 B",
        "Predicted step",
        "4 rank programs to mlp.2x2",
    ):
        assert line in summary
    assert run_command("verify mlp.onnx mlp.2x2 --threads 1").exit_code == 0
    Path("mlp.onnx").unlink()
    np.savez("in.npz", **(feeds := make_random_feeds(MLP, B=3)))
    assert run_command("run mlp.2x2 --input in.npz --output out.npz").exit_code == 0
    assert_same(np.load("out.npz")["o"], run_reference_model(MLP, feeds)["o"])


def test_shard_flag_and_shardings_files_give_same_output():
    Path("s.json").write_text('{"w1": "_,x"}')
    Path("s.toml").write_text('w1 = "_, x"')
    outputs = []
    for index, option in enumerate(["--shard w1=_,x", "--shardings s.json", "--shardings s.toml"]):
        summary = json.loads(
            run_command(f"partition mlp.onnx --mesh x=2 --plan propagate {option} -o {index} --json").stdout
        )
        assert summary["weight_bytes"] == [8192, 8192]
        outputs.append({path.name: path.read_bytes() for path in Path(str(index)).iterdir()})
    assert outputs[0] == outputs[1] == outputs[2]


@pytest.mark.parametrize(("flag", "backend"), [("", "mpi"), ("--backend gloo", "gloo"), ("--backend NCCL", "nccl")])
def test_output_records_backend(flag, backend):
    assert f"the backend {backend}" in run_command(f"partition mlp.onnx --mesh 2 -o out {flag}").stdout
    assert json.loads(Path("out/manifest.json").read_text())["plan"]["backend"] == backend
    assert f"the backend {backend}" in run_command("explain out").stdout
    assert json.loads(run_command("explain out --json").stdout)["backend"] == backend


def test_summary_warns_when_nothing_is_sharded():
    assert "Nothing was split" in run_command("partition mlp.onnx --mesh 2 --plan propagate").stdout


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("nothing.onnx --mesh 2", "cannot read the model nothing.onnx"),
        ("mlp.onnx --mesh two", "cannot read the mesh 'two'"),
        ("mlp.onnx --mesh 2 --shard w1", "is not NAME=LAYOUT"),
        ("mlp.onnx --mesh 2 --shard w=_,tp", "no value is named 'w'. Did you mean 'w"),
        ("mlp.onnx --mesh 2 --shard w1=_,dp", "has no axis 'dp'"),
        ("mlp.onnx --mesh 2 --dim batch=3", "no dynamic dim 'batch'; they have: B"),
        ("mlp.onnx --mesh 2 --pass nothing", "there is no pass 'nothing'"),
        ("mlp.onnx --mesh 2 --backend ucx", "'ucx' is not one of 'mpi', 'gloo', 'nccl'"),
        ("mlp.onnx --mesh 2 -o mlp.onnx", "a file has that name"),
    ],
)
def test_invalid_arguments_exit_with_2_and_write_nothing(line, cause):
    result = run_command(f"partition {line}")
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr
    assert [path.name for path in Path().iterdir()] == ["mlp.onnx"]


def test_cli_import_loads_no_large_library():
    code = "import sys, autoparallel.cli; print(sorted({'numpy', 'onnx', 'rich'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"
