"""Batch normalization in training mode updates its running statistics, and is exported for inference."""

import numpy as np
import onnx
import pytest

from autoparallel.errors import InputError
from tests.support.graphs import run_reference_model
from tests.support.training import (
    build_training_task,
    compute_reference_loss,
    export_model,
    get_weights,
    start_thread_trainer,
)

pytestmark = pytest.mark.filterwarnings("ignore::autoparallel.errors.PartitionWarning")
NORM = "n, mean, variance = BatchNormalization<training_mode=1, momentum=0.75>(x, wg, wb, wmean, wvar)"


def create_batch_norm_task(body=f"{NORM}  a = MatMul(n, w)  y = MatMul(a, wv)", dtype="float"):
    vectors = ", ".join(f"{dtype}[3] {name}" for name in ("wg", "wb", "wmean", "wvar"))
    text = f"({dtype}[B,3,4] x, {vectors}, {dtype}[4,4] w, {dtype}[4,4] wv) => ({dtype}[B,3,4] y) {{ {body} }}"
    task = build_training_task(text, None, sizes=({"B": 7}, {"B": 5}), wmean=np.zeros(3), wvar=np.ones(3))
    for batch in task.batches:
        batch["x"] += 20
    return task


def assert_statistics(model, batches, tolerance=1e-5):
    mean, variance = np.zeros(3), np.ones(3)
    for x in (batch["x"].astype(np.float64) for batch in batches):
        mean, variance = 0.75 * mean + 0.25 * x.mean((0, 2)), 0.75 * variance + 0.25 * x.var((0, 2), ddof=1)
    weights = get_weights(model)
    np.testing.assert_allclose([weights["wmean"], weights["wvar"]], [mean, variance], rtol=tolerance)


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        (1, {"lora": 2, "trainable": "w"}),
        ("dp=2", {"zero": 3, "recompute": True}),
        ("dp=2", {"micro_batches": 3}),
        ("pp=2", {"micro_batches": 2}),
        ("tp=2", {"shardings": {"wmean": "tp"}}),
    ],
)
def test_statistics_are_those_of_the_whole_batch(mesh, options, tmp_path):
    task = create_batch_norm_task()
    task.partition(mesh, **options).save(tmp_path)
    with start_thread_trainer(tmp_path) as trainer:
        for batch in task.batches:
            trainer.step(batch, 0.01)
        model, loss = export_model(trainer), trainer.evaluate(batch)
    assert_statistics(model, task.batches)
    assert loss == pytest.approx(compute_reference_loss(model, task.loss, batch), rel=1e-4)


def test_checkpoint_restores_statistics_on_another_mesh(tmp_path):
    task = create_batch_norm_task(dtype="float16")
    for index, mesh in enumerate((1, "dp=2")):
        task.partition(mesh, optimizer="adamw").save(tmp_path / str(index))
        with start_thread_trainer(tmp_path / str(index)) as trainer:
            if index:
                trainer.load(tmp_path / "checkpoint")
            trainer.step(task.batches[index], 0.01)
            trainer.save(tmp_path / "checkpoint")
            assert_statistics(export_model(trainer), task.batches[: index + 1], tolerance=1e-3)


def test_export_uses_running_statistics_and_no_dropout(tmp_path):
    dropout = "ratio = Constant<value=float {0.5}>()  mode = Constant<value=bool {1}>()  y = Dropout(n, ratio, mode)"
    task = create_batch_norm_task(f"{NORM}  {dropout}")
    task.partition().save(tmp_path)
    with start_thread_trainer(tmp_path) as trainer:
        trainer.step(task.batches[0], 0.01)
        model = export_model(trainer)
    onnx.checker.check_model(model, full_check=True)
    scale, bias, mean, variance = (get_weights(model)[name][:, None] for name in ("wg", "wb", "wmean", "wvar"))
    x = task.batches[1]["x"]
    expected = (x - mean) / np.sqrt(variance + 1e-5) * scale + bias
    np.testing.assert_allclose(run_reference_model(model, {"x": x})["y"], expected, rtol=1e-4)


def test_batch_norm_in_subgraph_requires_frozen_statistics():
    task = create_batch_norm_task(
        f"""s = ReduceSumSquare<keepdims=0>(x)  c = Cast<to=9>(s)
        y = If(c) <then_branch = t () => (float[B,3,4] n) {{ {NORM} }},
                   else_branch = e () => (float[B,3,4] q) {{ q = Neg(x) }}>"""
    )
    with pytest.raises(InputError, match="--freeze wmean"):
        task.partition()
    assert task.partition(freeze="wmean").summary.training.trained.names == ["wg", "wb"]
