"""Healthy runs whose losses resemble divergence keep their checkpoints."""

import json

import numpy as np
import pytest

import autoparallel as ap
from autoparallel.training.divergence import DivergenceError
from tests.support.graphs import parse_test_model
from tests.support.training import start_thread_trainer

LINEAR = "(float[B,2] x) => (float[B,2] y) <float[2,2] w = {1, 0, 0, 1}> { y = MatMul(x, w) }"
SIGNED = """(float[B,2] x, float[B,2] advantage) => (float loss) <float[2,2] w = {1, 0, 0, 1}> {
    y = MatMul(x, w)  p = Mul(y, advantage)  loss = ReduceMean<keepdims=0>(p) }"""
ROW = np.float32([[1, 1]])
REGRESSION, CLASSIFICATION = (LINEAR, "mse:y"), (LINEAR, "cross-entropy:y")


def create_trainer(directory, text, loss, optimizer="sgd"):
    ap.partition(parse_test_model(text), 1, train=loss, optimizer=optimizer, trainable="w").save(directory / "step")
    return start_thread_trainer(directory / "step")


def create_feeds(targets):
    return [{"x": ROW, "target": ROW * target} for target in targets]


def read_step_count(directory):
    with np.load(directory / "checkpoint.npz") as checkpoint:
        return json.loads(str(checkpoint["header"]))["steps"]


HEALTHY_RUNS = {
    "first batch already fitted": (REGRESSION, "sgd", 0.1, create_feeds([1.001, 50, 1, 60, 40])),
    "sorted targets": (REGRESSION, "sgd", 0.2, create_feeds(range(2, 40, 3))),
    "converged model": (REGRESSION, "adamw", 0.01, create_feeds([1.00001] * 4)),
    "first label is wrong": (
        CLASSIFICATION,
        "adamw",
        0.5,
        [{"x": ROW, "labels": [label]} for label in [0] + [1] * 19],
    ),
    "signed loss that starts at almost 0": (
        (SIGNED, "loss"),
        "sgd",
        0.1,
        [{"x": ROW, "advantage": np.float32([[sign, -sign + 1e-6]])} for sign in (1, -2, -2)],
    ),
}


@pytest.mark.parametrize(("task", "optimizer", "learning_rate", "feeds"), HEALTHY_RUNS.values(), ids=HEALTHY_RUNS)
def test_healthy_run_is_saved_after_each_step(tmp_path, task, optimizer, learning_rate, feeds):
    with create_trainer(tmp_path, *task, optimizer) as trainer:
        for feed in feeds:
            trainer.step(feed, learning_rate)
            trainer.save(tmp_path / "saved")
    assert read_step_count(tmp_path / "saved") == len(feeds)


def test_divergence_from_a_loss_of_0_is_detected(tmp_path):
    with create_trainer(tmp_path, SIGNED, "loss") as trainer:
        trainer.save(tmp_path / "saved")
        assert trainer.step({"x": ROW * 1e10, "advantage": np.float32([[1, -1]])}, 1e30) == 0
        with pytest.raises(DivergenceError, match="stays at step 0"):
            trainer.save(tmp_path / "saved")


@pytest.mark.parametrize(
    ("first_target", "later_target", "expected"),
    [
        (6, 9, {"saved": 5, "saved/checkpoint.last_good": 1}),  # the first batch's loss stays below its initial one
        (0, 2.5, {"saved": 1, "saved/checkpoint.regressed": 5}),
    ],
)
def test_divergence_deletes_no_checkpoint_of_a_regressed_run(tmp_path, first_target, later_target, expected):
    with create_trainer(tmp_path, *REGRESSION) as trainer:
        for feed in create_feeds([first_target, *[later_target] * 4]):
            trainer.step(feed, 0.5)
            trainer.save(tmp_path / "saved")
        trainer.step(*create_feeds([100]), 1e30)
        with pytest.raises(DivergenceError, match=f"stays at step {expected['saved']}"):
            trainer.save(tmp_path / "saved")
    assert {name: read_step_count(tmp_path / name) for name in expected} == expected
