"""Invalid data and settings are rejected before they reach a worker."""

import numpy as np
import pytest

import autoparallel as ap
from autoparallel.errors import InputError
from tests.support.graphs import parse_test_model
from tests.support.training import build_training_task, compute_reference_loss, create_mlp_task, start_thread_trainer

IDS = np.arange(6).reshape(2, 3)


@pytest.fixture(scope="module")
def trainer(step_directory):
    with start_thread_trainer(step_directory) as instance:
        yield instance


@pytest.mark.parametrize(
    ("feed", "error"),
    [
        ({"ids": IDS}, r"No value is given for 'labels', which the loss cross-entropy:logits needs: \[B, T\]"),
        ({"labels": IDS}, "No value is given for 'ids'"),
        ({"ids": IDS, "labels": IDS + 45}, "The label 50 is out of range: labels must be from 0 to 49, or -100"),
        ({"ids": IDS, "labels": IDS - 1}, "The label -1 is out of range"),
        ({"ids": IDS, "labels": IDS[:1]}, "unequal rows: 'ids' has 2, and 'labels' has 1"),
        ({"ids": IDS, "labels": IDS[:, :2]}, r"'labels' has shape \[2, 2\], but 'logits' needs \[2, 3\]"),
        ({"ids": IDS, "labels": IDS[:, 0]}, r"'labels' has (the )?shape \[2\]"),
        ({"ids": IDS, "labels": IDS / 2}, "'labels' is float64"),
        ({"ids": IDS[:0], "labels": IDS[:0]}, "no rows"),
        ({"ids": [[1], [2, 3]], "labels": IDS}, "'ids' cannot be read as int64"),
        ({"ids": IDS + 45, "labels": IDS}, "holds the index 50"),
        ({"ids": IDS, "labels": IDS, "we": np.zeros((50, 16), np.float32)}, "no input 'we'"),
        ([IDS, IDS], "must be a dict"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_invalid_data_is_rejected(trainer, feed, error):
    with pytest.raises(InputError, match=error):
        trainer.step(feed, 0.1)
    assert trainer.steps == 0


@pytest.mark.parametrize("rate", [-1, float("nan"), float("inf"), "0.1", None])
def test_invalid_learning_rate_is_rejected(trainer, rate):
    with pytest.raises(InputError, match=r"learning.rate"):
        trainer.step({"ids": IDS, "labels": IDS}, rate)


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"weight_decay": -1}, "weight_decay"),
        ({"clip_norm": 0}, "greater than 0"),
        ({"betas": (0.9, 0.99)}, "only to adamw"),
    ],
)
def test_invalid_settings_are_rejected(step_directory, settings, error):
    with pytest.raises(InputError, match=error):
        ap.Trainer(step_directory, **settings)


def test_lists_are_split_like_arrays(tmp_path):
    task = create_mlp_task(1)
    task.partition(micro_batches=2).save(tmp_path)
    with start_thread_trainer(tmp_path) as trainer:
        as_lists = {name: array.tolist() for name, array in task.batches[0].items()}
        assert trainer.step(as_lists, 0) == trainer.step(task.batches[0], 0)


def test_target_with_equal_size_and_wrong_shape_is_rejected(tmp_path):
    text = "(float[B,1,H,W] x, float[2,1,3,3] w) => (float[B,2,P,Q] y) { y = Conv(x, w) }"
    task = build_training_task(text, None, sizes=[{"B": 1, "H": 4, "W": 5}])
    task.partition().save(tmp_path)
    (batch,) = task.batches
    with start_thread_trainer(tmp_path) as trainer, pytest.raises(InputError, match=r"'y' needs \[1, 2, 2, 3\]"):
        trainer.step(batch | {"target": batch["target"].swapaxes(2, 3)}, 0.1)


def test_static_batch_accepts_multiples_and_does_not_split_weight_input(tmp_path):
    text = "(float[2,8] x, float[2,2] mix, float[8,8] w) => (float[2,8] y) { h = MatMul(x, w)  y = MatMul(mix, h) }"
    task = build_training_task(text, None, sizes=[{}])
    task.partition(roles={"mix": "weight"}).save(tmp_path)
    (batch,) = task.batches
    with start_thread_trainer(tmp_path) as trainer:
        doubled = batch | {name: np.tile(batch[name], (2, 1)) for name in ("x", "target")}
        assert trainer.step(doubled, 0) == pytest.approx(compute_reference_loss(task.model, task.loss, batch))
        with pytest.raises(InputError, match="a multiple of 2, got 3"):
            trainer.step(doubled | {name: doubled[name][:3] for name in ("x", "target")}, 0)


def test_cache_input_is_optional(tmp_path):
    model = parse_test_model("""(float[B,T,8] x, float[B,P,8] past, float[8,8] w)
        => (float[B,T,8] y, float[B,S,8] present) {
        one = Constant<value=int64[1] {1}>()  h = MatMul(x, w)  present = Concat<axis=1>(past, h)
        m = ReduceMean(present, one)  y = Add(h, m) }""")
    ap.partition(model, "dp=2", train="mse:y").save(tmp_path)
    batch = dict(zip(("x", "target"), np.random.default_rng(0).standard_normal((2, 3, 4, 8), np.float32)))
    with start_thread_trainer(tmp_path) as trainer:
        expected = compute_reference_loss(model, "mse:y", batch | {"past": np.zeros((3, 0, 8), np.float32)})
        assert trainer.step(batch, 0) == pytest.approx(expected)
