"""`train` under divergence, signals, failed writes and changed settings."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from click.testing import CliRunner

import autoparallel as ap
from autoparallel.cli import command
from autoparallel.errors import InputError
from autoparallel.training import Trainer
from tests.support.graphs import parse_test_model
from tests.support.kills import make_rename_trigger, run_and_kill
from tests.support.training import compute_reference_loss, export_model, start_thread_trainer

MODEL = parse_test_model("(float[B,4] x, float[4,4] w) => (float[B,4] y) { y = MatMul(x, w) }")
X = np.random.default_rng(0).standard_normal((10, 4), np.float32)
DATA = {"x": X, "target": X[:, ::-1].copy()}
TRAIN = "train step --data data.npz --learning-rate 0.5"


@pytest.fixture(autouse=True)
def prepare_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("autoparallel.training.Trainer", start_thread_trainer)
    ap.partition(MODEL, 1, train="mse:y", optimizer="sgd").save("step")
    np.savez("data.npz", **DATA)


def train(options):
    return CliRunner().invoke(command, f"{TRAIN} {options}".split(), catch_exceptions=False)


def start_training(options):
    main = [sys.executable, "-c", "from autoparallel.cli import main; main()"]
    arguments = f"{TRAIN} --no-pin {options}".split()
    return subprocess.Popen([*main, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def read_step_count(directory="saved"):
    with np.load(Path(directory, "checkpoint.npz")) as checkpoint:
        return json.loads(str(checkpoint["header"]))["steps"]


def parse_losses(*results):
    return [float(loss) for result in results for loss in re.findall(r"of \d+: loss (\S+),", result.stdout)]


def compute_checkpoint_loss():
    with start_thread_trainer("step", checkpoint="saved") as trainer:
        return trainer.evaluate(DATA)


@pytest.mark.filterwarnings("ignore:--learning-rate is", "ignore:No checkpoint was written")
@pytest.mark.parametrize(
    "options",
    [
        "--learning-rate 50 --steps 200",  # the loss overflows
        "--learning-rate 50 --steps 14 --checkpoint-every 2",  # it is huge and finite
        "--learning-rate 1e6 --steps 11",  # no step has shown it yet
        "--learning-rate 3.3 --steps 60 --checkpoint-every 1",  # it grows slowly
    ],
)
def test_diverged_run_keeps_a_good_checkpoint(options):
    initial_loss = parse_losses(train("--steps 10 --checkpoint saved"))[0]
    good_loss = compute_checkpoint_loss()
    result = train(f"--checkpoint saved --export tuned.onnx {options}")
    assert (result.exit_code, Path("tuned.onnx").exists()) == (1, False)
    assert f"The checkpoint in saved stays at step {read_step_count()}." in result.stderr
    assert compute_checkpoint_loss() <= good_loss + max(good_loss, initial_loss / 10)
    assert train("--steps 70 --checkpoint saved").exit_code == 0


def test_rejected_state_can_be_loaded():
    train("--steps 3 --learning-rate 50 --checkpoint saved")
    assert (read_step_count("saved/checkpoint.diverged"), Path("saved/checkpoint.npz").exists()) == (3, False)


def test_batches_with_higher_loss_are_not_divergence():
    scales = np.float32([1e-3, *[1] * 9])[:, None]
    np.savez("data.npz", **{name: array * scales for name, array in DATA.items()})
    result = train("--steps 25 --batch-size 1 --learning-rate 0.1 --checkpoint saved --checkpoint-every 1")
    assert (result.exit_code, read_step_count(), os.listdir("saved")) == (0, 25, ["checkpoint.npz"])


@pytest.mark.filterwarnings("ignore:Training has diverged")
def test_diverged_run_does_not_replace_an_export():
    train("--steps 3 --export tuned.onnx")
    expected = Path("tuned.onnx").read_bytes()
    assert train("--steps 3 --learning-rate 50 --export tuned.onnx").exit_code == 1
    assert Path("tuned.onnx").read_bytes() == expected != Path("tuned.step3.onnx").read_bytes()


@pytest.mark.filterwarnings("ignore:Training has diverged")
def test_export_whose_loss_is_not_finite_is_an_error():
    result = train("--steps 1 --learning-rate 1e38 --export tuned.onnx")
    assert (result.exit_code, Path("tuned.onnx").exists()) == (1, False)


def test_output_that_is_closed_from_the_start_is_discarded(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", None)
        command.main(f"{TRAIN} --steps 3 --checkpoint saved".split(), standalone_mode=False)
    assert read_step_count() == 3


def interrupt_at_step(patch, step_count):
    step = Trainer.step

    def step_then_interrupt(trainer, *arguments):
        loss = step(trainer, *arguments)
        if trainer.steps == step_count:
            signal.raise_signal(signal.SIGINT)
        return loss

    patch.setattr(Trainer, "step", step_then_interrupt)


def test_resumed_run_has_the_losses_of_an_uninterrupted_run(monkeypatch):
    options = "--steps 9 --batch-size 4 --shuffle --seed 3 --warmup-steps 2 --schedule cosine"
    expected = parse_losses(train(options))
    assert expected != parse_losses(train(options.replace("seed 3", "seed 4")))
    interrupt_at_step(monkeypatch, 4)
    first, second = (train(f"{options} --checkpoint saved") for _ in range(2))
    assert (first.exit_code, second.exit_code, parse_losses(first, second)) == (130, 0, expected)


def test_interrupted_run_without_a_checkpoint_is_exported(monkeypatch):
    train("--steps 4 --export expected.onnx")
    interrupt_at_step(monkeypatch, 4)
    assert train("--steps 9 --export tuned.onnx").exit_code == 130
    assert Path("tuned.step4.onnx").read_bytes() == Path("expected.onnx").read_bytes()
    assert not Path("tuned.onnx").exists()


@pytest.mark.parametrize(
    ("options", "message", "rows"),
    [
        ("--batch-size 3", "--batch-size is 3, but was 2", [4, 5, 6]),
        ("--shuffle", "--shuffle is True, but was False", [4, 5]),
        ("--data other.npz", "--data differs", [9, 8]),
        ("--warmup-steps 1", "--warmup-steps is 1, but was 0", [4, 5]),
        ("--clip-norm 2", "clip_norm is 2.0, but was None", [4, 5]),
    ],
)
def test_resume_warns_about_changes_and_continues_at_expected_row(options, message, rows):
    np.savez("other.npz", **{name: array[::-1] for name, array in DATA.items()})
    common = "--learning-rate 0 --batch-size 2 --checkpoint saved"
    train(f"{common} --steps 2")
    with pytest.warns(UserWarning, match=message):
        result = train(f"{common} --steps 3 {options}")
    expected = compute_reference_loss(MODEL, "mse:y", {name: array[rows] for name, array in DATA.items()})
    assert parse_losses(result) == pytest.approx([expected], rel=1e-4)


def test_resume_without_remaining_steps_exports():
    train("--steps 2 --checkpoint saved")
    result = train("--steps 2 --checkpoint saved --export tuned.onnx")
    assert result.stdout.startswith("Nothing to train: the checkpoint in saved already has 2 steps")
    assert (result.exit_code, Path("tuned.onnx").exists()) == (0, True)


def test_validation_loss_is_that_of_all_rows():
    validation_data = {name: 2 * array[:7] for name, array in DATA.items()}
    np.savez("eval.npz", **validation_data)
    result = train("--steps 3 --batch-size 4 --eval-data eval.npz --eval-every 2 --checkpoint saved")
    losses = dict(re.findall(r"validation loss after step (\d+): (\S+)", result.stdout))
    with start_thread_trainer("step", checkpoint="saved") as trainer:
        expected = compute_reference_loss(export_model(trainer), "mse:y", validation_data)
    assert (list(losses), float(losses["3"])) == (["2", "3"], pytest.approx(expected, rel=1e-4))
    np.savez("eval.npz", x=X)
    assert "--eval-data is invalid:\nNo value is given for 'target'" in train("--steps 3 --eval-data eval.npz").stderr


@pytest.mark.filterwarnings("ignore:No checkpoint was written at step 1")
@pytest.mark.parametrize(("method", "written"), [("save", "tuned.onnx"), ("export", "saved/checkpoint.npz")])
def test_failed_write_does_not_cancel_other_write(monkeypatch, method, written):
    def fail_write(*_):
        raise InputError("No space left on device.")

    monkeypatch.setattr(Trainer, method, fail_write)
    result = train("--steps 2 --checkpoint saved --checkpoint-every 1 --export tuned.onnx")
    assert (result.exit_code, len(parse_losses(result)), Path(written).exists()) == (2, 2, True)
    assert "No space left" in result.stderr


def test_second_trainer_is_rejected_before_workers_start(monkeypatch):
    with start_thread_trainer("step", checkpoint="saved") as first, monkeypatch.context() as patch:
        with start_thread_trainer("step") as second, pytest.raises(InputError, match="Another trainer"):
            second.save("step/../saved")
        patch.setattr("tests.support.thread_executor.ThreadExecutor", None)
        result = train("--steps 2 --checkpoint saved")
        assert (result.exit_code, "Another trainer is using" in result.stderr) == (2, True)
        first.save("saved")
    assert train("--steps 2 --checkpoint saved").exit_code == 0


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_temporary_files_of_a_killed_export_are_removed():
    expected = {*os.listdir(), "other.onnx"}
    assert run_and_kill(lambda: train("--steps 1 --export tuned.onnx"), make_rename_trigger("/file"))
    assert set(os.listdir()) - expected
    train("--steps 1 --export other.onnx")
    assert set(os.listdir()) == expected


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_repeated_signal_to_every_process_ends_with_a_checkpoint(number):
    ap.partition(MODEL, "dp=2", train="mse:y").save("step")
    with start_training(
        "--learning-rate 0.01 --steps 1000000 --checkpoint saved --checkpoint-every 1000000"
    ) as process:
        process.stdout.readline()
        parent = psutil.Process(process.pid)
        for member in (*parent.children(recursive=True), parent, parent):
            member.send_signal(number)
        stderr = process.communicate(timeout=60)[1]
    assert f"Stopped after step {read_step_count()}." in stderr
    assert process.returncode == 128 + number


def test_closed_output_ends_with_a_checkpoint():
    with start_training("--steps 1000000 --checkpoint saved") as process:
        process.stdout.close()
        process.stderr.close()
    assert (process.returncode, read_step_count()) == (128 + signal.SIGPIPE, 1)
