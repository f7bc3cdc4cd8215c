"""Training with one process per rank: the executors, the backends, and failures."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import autoparallel as ap
from autoparallel.errors import InputError
from autoparallel.training.remote_weights import RemoteWeights
from tests.support.launching import find_workers, get_descendants, require_backend, wait_for_exit
from tests.support.training import (
    LEARNING_RATES,
    assert_same_result,
    assert_trains_like_pytorch,
    build_training_task,
    create_mlp_task,
    run_steps,
    start_thread_trainer,
    train_in_pytorch,
)


def create_trainer_factory(**settings):
    return lambda directory, **options: ap.Trainer(directory, threads=1, **settings, **options)


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ("dp=2", {"zero": 1, "optimizer": "adamw"}),
        ("dp=2", {"zero": 3, "micro_batches": 2, "recompute": True}),
        ("pp=2", {"cuts": ["x1"], "momentum": 0.9}),
    ],
)
def test_native_executor_updates_in_place(mesh, options, tmp_path, monkeypatch):
    shutil.copy(Path(__file__).with_name("update_probe.py"), tmp_path / "sitecustomize.py")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert_trains_like_pytorch(
        create_mlp_task(), mesh, create_trainer_factory(executor="native"), {"weight_decay": 0.1}, **options
    )
    updates = [json.loads(line) for log in tmp_path.glob("*.jsonl") for line in log.read_text().splitlines()]
    assert len(updates) == 2 * len(LEARNING_RATES)  # one per rank and step
    for is_in_place in updates:
        assert set(is_in_place.values()) == {True}, is_in_place


def test_gloo_with_the_segments_executor():
    require_backend("gloo")
    start = create_trainer_factory(backend="gloo", executor="segments")
    assert_trains_like_pytorch(create_mlp_task(), "dp=2", start, backend="gloo", zero=2, optimizer="adamw")


def test_failed_step_changes_nothing_and_killed_worker_requires_checkpoint(tmp_path):
    text = """(float[B,8] x, int64[B] kinds, float[8,8] w0, float[3,8] w1) => (float[B,8] y) {
        k = Abs(kinds)  h = MatMul(x, w0)  e = Gather(w1, k)  y = Mul(h, e) }"""
    task = build_training_task(text, lambda torch, values: values.x @ values.w0 * values.w1[values.kinds])
    task.partition("dp=2", momentum=0.9).save(tmp_path / "step")
    (first, *others), before = task.batches, get_descendants()
    with ap.Trainer(tmp_path / "step", threads=1) as trainer:
        with pytest.raises(ap.AutoParallelError, match=r"The loss of step 1 is nan\. It is not finite, so no weight"):
            trainer.step(first | {"x": first["x"] * np.float32([[1], [1], [1], [1], [np.nan]])}, 0.1)
        with pytest.raises(ap.AutoParallelError, match="out of"):  # on one rank, while the other waits for it
            trainer.step(first | {"kinds": np.array([0, 0, 0, 0, 7])}, 0.1)
        trainer.step(first, LEARNING_RATES[0])
        trainer.save(tmp_path / "saved")
        trainer.step(first, 1)
        worker = find_workers(get_descendants() - before)[1]
        worker.kill()
        assert not wait_for_exit([worker])
        with pytest.raises(ap.AutoParallelError):
            trainer.step(first, 1)
        for method in (trainer.save, trainer.export):
            with pytest.raises(ap.AutoParallelError, match="Load the last checkpoint"):
                method(tmp_path / "saved" if method == trainer.save else tmp_path / "tuned.onnx")
        trainer.load(tmp_path / "saved")
        actual = run_steps(trainer, others, LEARNING_RATES[1:])
    expected = train_in_pytorch(task, momentum=0.9)
    assert_same_result(actual, expected._replace(losses=expected.losses[1:], norms=expected.norms[1:]))


def test_non_finite_gradient_changes_nothing(tmp_path):
    text = "(float[B,8] x, float[8,8] w) => (float[B,8] y) { h = MatMul(x, w)  a = Cos(h)  y = Acos(a) }"
    task = build_training_task(text, lambda torch, values: (values.x @ values.w).cos().acos())
    task.partition().save(tmp_path)
    with start_thread_trainer(tmp_path) as trainer:
        with pytest.raises(ap.AutoParallelError, match="Its gradient is not finite"):
            trainer.step(task.batches[0] | {"x": np.zeros((5, 8), np.float32)}, 0.1)
        assert_same_result(run_steps(trainer, task.batches), train_in_pytorch(task))


def test_sigint_is_deferred_until_step_ends(task, step_directory, monkeypatch):
    update = RemoteWeights.update
    with start_thread_trainer(step_directory) as trainer:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(RemoteWeights, "update", lambda *args: signal.raise_signal(signal.SIGINT) or update(*args))
            trainer.step(task.batches[0], LEARNING_RATES[0])
        assert trainer.steps == 1
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert trainer.step(task.batches[1], 0) == pytest.approx(train_in_pytorch(task).losses[1], rel=1e-5)


def test_trainer_and_session_reject_each_others_directories(task, step_directory, tmp_path):
    ap.partition(create_mlp_task(1).model, 1).save(tmp_path)
    with pytest.raises(InputError, match=r"holds no training step\.\nPartition the model with --train"):
        ap.Trainer(tmp_path)
    with pytest.raises(InputError, match="holds a training step"):
        ap.Session(step_directory)
