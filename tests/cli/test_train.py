import json
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from autoparallel.cli import command
from tests.support.graphs import parse_test_model
from tests.support.training import build_training_task, get_weights, start_thread_trainer, train_in_pytorch

MODEL_TEXT = "(float[B,8] x, float[8,32] w0, float[32,4] w1) => (float[B,4] y) { h = MatMul(x, w0)  y = MatMul(h, w1) }"
TASK = build_training_task(
    MODEL_TEXT, lambda torch, values: values.x @ values.w0 @ values.w1, "cross-entropy:y", [{"B": 5}]
)
TRAIN = "train step --data data.npz --learning-rate 0.1"


def invoke(arguments):
    return CliRunner().invoke(command, arguments.split(), catch_exceptions=False)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("autoparallel.training.Trainer", start_thread_trainer)
    onnx.save(TASK.model, "model.onnx")
    np.savez("data.npz", **TASK.batches[0])
    result = invoke("partition model.onnx --mesh 1 --train cross-entropy:y --optimizer sgd --momentum 0.9 -o step")
    assert "cross-entropy:y, sgd with momentum 0.9" in result.stdout


def read_step_count():
    return json.loads(str(np.load("saved/checkpoint.npz")["header"]))["steps"]


def test_batch_order_continues_after_resume():
    arguments = f"{TRAIN} --batch-size 2 --weight-decay 0.1 --clip-norm 1 --checkpoint saved"
    first, second = invoke(f"{arguments} --steps 2"), invoke(f"{arguments} --steps 4 --export tuned.onnx")
    assert "Resuming from step 2" in second.stdout
    data = TASK.batches[0]
    batches = [{name: data[name][rows] for name in data} for rows in ([0, 1], [2, 3], [4, 0], [1, 2])]
    expected = train_in_pytorch(replace(TASK, batches=batches), [0.1] * 4, momentum=0.9, weight_decay=0.1, clip_norm=1)
    lines = [line for line in (first.stdout + second.stdout).splitlines() if line.startswith("step")]
    np.testing.assert_allclose([float(line.split()[5].strip(",")) for line in lines], expected.losses, rtol=1e-4)
    for name, weight in get_weights(onnx.load("tuned.onnx")).items():
        np.testing.assert_allclose(weight, expected.weights[name], atol=1e-6)
    assert "--steps includes the 4 steps of saved, but is 3" in invoke(f"{arguments} --steps 3").stderr


def test_non_finite_loss_ends_run_with_checkpoint():
    data = TASK.batches[0]
    np.savez("data.npz", **data | {"x": data["x"] * np.float32([[1], [1], [1], [np.inf], [1]])})
    result = invoke(f"{TRAIN} --steps 9 --batch-size 2 --checkpoint saved")
    assert (result.exit_code, read_step_count()) == (1, 1)
    assert "The loss of step 2 is nan" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ("--batch-size 6", "has only 5 rows"),
        ("--batch-size 1 --data invalid.npz", "The batch of step 2, from row 1 on, is invalid:\nThe label 9"),
        ("--checkpoint-every 5", "needs --checkpoint"),
        ("--checkpoint data.npz/saved", "not a writable directory"),
        ("--export absent/tuned.onnx", "does not exist"),
        ("--export data.npz", "not an ONNX model"),
        ("--data model.onnx", "as an .npz file"),
        ("--learning-rate nan", "--learning-rate must be"),
    ],
)
def test_invalid_arguments_are_rejected_before_workers_start(monkeypatch, arguments, error):
    monkeypatch.setattr("autoparallel.training.Trainer", None)
    np.savez("invalid.npz", **TASK.batches[0] | {"labels": [0, 9, 1, 2, 3]})
    result = invoke(f"{TRAIN} --steps 3 {arguments}")
    assert result.exit_code == 2
    assert error in result.stderr


def test_batch_size_reports_inputs_without_batch_dim():
    text = """(float[B,8] x, float[C,8] z, float[8,4] w) => (float[D,4] y, float loss) {
        s = Add(x, z)  y = MatMul(s, w)  loss = ReduceMean<keepdims=0>(y) }"""
    onnx.save(parse_test_model(text), "model.onnx")
    data = dict.fromkeys("xz", np.ones((3, 8), np.float32))
    invoke("partition model.onnx --mesh 1 --train loss -o step")
    np.savez("data.npz", **data)
    with pytest.warns(UserWarning, match="'z' with the batch, so every step takes all its rows"):
        invoke(f"{TRAIN} --steps 1 --batch-size 1")
    invoke("partition model.onnx --mesh 1 --train cross-entropy:y -o step")
    np.savez("data.npz", **data, labels=[0, 1, 2])
    assert "No dim of 'labels' is the batch" in invoke(f"{TRAIN} --steps 1 --batch-size 1").stderr


def test_sigterm_ends_the_step_and_writes_the_checkpoint(tmp_path):
    arguments = f"{TRAIN} --steps 1000000 --checkpoint saved --checkpoint-every 1000000 --export tuned.onnx".split()
    main = [sys.executable, "-c", "from autoparallel.cli import main; main()"]
    with subprocess.Popen([*main, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline().startswith("step 1 of")
        process.terminate()
        errors = process.communicate(timeout=60)[1]
    assert process.returncode == 128 + signal.SIGTERM
    assert f"Stopped after step {read_step_count()}. Run the same command" in errors
    assert not (tmp_path / "tuned.onnx").exists()


def test_other_commands_reject_training_step():
    for arguments in (
        "run step --input data.npz --output out.npz",
        "verify model.onnx step",
        "bench step",
        "export step -o out",
        "serve step",
    ):
        result = invoke(arguments)
        assert result.exit_code == 2, arguments
        assert "step holds a training step.\nUse `autoparallel train`" in result.stderr, arguments


def test_explain_shows_a_training_step(tmp_path):
    invoke("partition model.onnx --mesh dp=2 --train cross-entropy:y --zero 1 --freeze w1")
    output = invoke("explain model.train.dp=2").stdout
    for text in ("cross-entropy:y, adamw, ZeRO-1", "frozen by --freeze: 'w1'", "ReduceScatter", "weight 'w0'"):
        assert text in output
    assert json.loads(invoke("explain model.train.dp=2 --json").stdout)["training"]["Trained"] == ["'w0', 256 numbers"]
