"""Tests `verify` on output directories that are written without the compiler, so that they have known errors."""

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from autoparallel.cli.verify import verify as command
from autoparallel.errors import AutoParallelError, InputError
from autoparallel.formats.manifest import IOSpec, Manifest, StoredFile, get_main_file_name, get_startup_file_name
from autoparallel.sharding import ProcessMesh
from autoparallel.verification import verify
from tests.verification.models import parse_model

SOFTMAX = "y = Softmax <axis = 1> (x)"
ACROSS_ROWS = "y = Softmax <axis = 0> (x)"  # wrong once rows are split
NOISY = "r = RandomNormalLike(x)  n = Mul(r, x)  y = Add(x, n)"


def build_model(nodes):
    return parse_model(f"(float[b, 4] x) => (float[b, 4] y) {{ {nodes} }}")


def write_row_sharded_output(model, directory):
    """Write an output directory in which each of two ranks runs `model` on its rows."""
    startup = onnx.helper.make_model(onnx.helper.make_graph([], "startup", [], []), ir_version=10)
    for rank in range(2):
        onnx.save(model, directory / get_main_file_name(rank))
        onnx.save(startup, directory / get_startup_file_name(rank))
    inputs, outputs = (
        tuple(IOSpec(value.name, "float32", ("b", 4), "dp,_", (0, 1)) for value in values)
        for values in (model.graph.input, model.graph.output)
    )
    files = {path.name: StoredFile.from_path(path, (0, 1)) for path in directory.glob("rank*")}
    (directory / "manifest.json").write_text(Manifest(ProcessMesh("dp=2"), inputs, outputs, {}, files, {}).to_json())
    return directory


def test_correct_partition_passes_at_several_batch_sizes(tmp_path):
    report = verify(build_model(SOFTMAX), write_row_sharded_output(build_model(SOFTMAX), tmp_path))
    assert report.ok and report.errors["y"] < 1e-6
    assert {"b=1", "b=3"} <= set(report.cases)


def test_amplified_rounding_is_distinguished_from_wrong_partition(tmp_path):
    def run_verify(last_op):
        model = build_model(
            f"s = Softmax <axis = 0> (x)  k = Constant <value_float = 1e8> ()  m = Mul(s, k)  y = {last_op}(m)"
        )
        return verify(model, write_row_sharded_output(model, tmp_path), dims={"b": 4})

    unstable, wrong = run_verify("Sin"), run_verify("Neg")
    assert not unstable.ok and "in their last bit" in str(unstable)
    assert not wrong.ok and "in their last bit" not in str(wrong)


def test_the_command_exits_with_1_and_names_the_output_and_case_that_differ(tmp_path):
    onnx.save(build_model(ACROSS_ROWS), tmp_path / "model.onnx")
    arguments = [str(tmp_path / "model.onnx"), str(write_row_sharded_output(build_model(ACROSS_ROWS), tmp_path))]
    result = CliRunner().invoke(command, arguments)
    assert result.exit_code == 1
    assert "DIFFERS in case" in result.output and "FAILED" in result.output
    assert CliRunner().invoke(command, [*arguments, "--dim", "b=1"]).exit_code == 0


def test_expected_outputs_replace_model(tmp_path):
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    np.savez(tmp_path / "in.npz", x=x)
    np.savez(tmp_path / "out.npz", y=-x * np.float32(1.001))
    directory = write_row_sharded_output(build_model("y = Neg(x)"), tmp_path)
    arguments = [str(directory), "--input", str(tmp_path / "in.npz"), "--expected", str(tmp_path / "out.npz")]
    assert CliRunner().invoke(command, arguments).exit_code == 1
    result = CliRunner().invoke(command, [*arguments, "--tolerance", "0.01"])
    assert result.exit_code == 0 and "1.0e-03" in result.output


def test_random_output_is_compared_only_when_noise_is_disabled(tmp_path):
    directory = write_row_sharded_output(build_model(NOISY), tmp_path)
    report = verify(build_model(NOISY), directory)
    assert not report.ok and not report.errors
    assert "random: values not compared" in str(report) and "NOT VERIFIED" in str(report)
    assert verify(build_model(NOISY), directory, inputs={"x": np.zeros((3, 4), np.float32)}).errors == {"y": 0.0}


def test_a_failure_of_the_ranks_names_the_case(tmp_path):
    needs_a_row = build_model("zero = Constant <value_int = 0> ()  row = Gather(x, zero)  y = Max(x, row)")
    with pytest.raises(AutoParallelError, match="at b=1"):
        verify(needs_a_row, write_row_sharded_output(needs_a_row, tmp_path))


def test_invalid_input_is_rejected_before_workers_start(tmp_path):
    directory = write_row_sharded_output(build_model(SOFTMAX), tmp_path)
    (tmp_path / "text.onnx").write_text("no model")
    (tmp_path / "empty.onnx").touch()
    for model, options, message in [
        (tmp_path / "missing.onnx", {}, "missing.onnx"),
        (tmp_path / "text.onnx", {}, "text.onnx"),
        (tmp_path / "empty.onnx", {}, "empty.onnx"),
        (parse_model("(float[b, 4] x) => (float[b, 4] z) { z = Neg(x) }"), {}, "the output 'y'"),
        (build_model(SOFTMAX), {"inputs": {"x": np.zeros((2, 5), np.float32)}}, "rejects the inputs"),
        (build_model(SOFTMAX), {"tolerance": float("nan")}, "tolerance"),
        (None, {"inputs": {}}, "expected outputs"),
    ]:
        with pytest.raises(InputError, match=message):
            verify(model, directory, **options)


@pytest.mark.parametrize(
    "arguments", ["out", "out --expected y.npz", "a b c", "model out --dim b", "model out --dim b=-1"]
)
def test_invalid_arguments_exit_with_2(arguments):
    assert CliRunner().invoke(command, arguments).exit_code == 2
