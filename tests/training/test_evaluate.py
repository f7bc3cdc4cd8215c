import numpy as np
import pytest

import autoparallel as ap
from autoparallel.errors import InputError
from autoparallel.onnx_graph.evaluation import build_evaluation_program
from autoparallel.onnx_graph.rank_programs import read_programs
from tests.support.graphs import parse_test_model
from tests.support.training import (
    LEARNING_RATES,
    compute_reference_loss,
    create_mlp_task,
    export_model,
    get_weights,
    start_thread_trainer,
    train_in_pytorch,
)


@pytest.mark.parametrize(
    ("mesh", "options", "start_trainer"),
    [
        ("dp=2", {"zero": 3, "micro_batches": 2, "recompute": True}, start_thread_trainer),
        ("tp=2", {"shardings": {"wu*": "_,tp", "wd*": "tp,_"}, "plan": "propagate"}, start_thread_trainer),
        ("dp=2,pp=2", {"cuts": ["x1"]}, start_thread_trainer),
        ("pp=2", {"cuts": ["x1"]}, lambda directory: ap.Trainer(directory, threads=1, executor="native")),
    ],
)
def test_evaluation_matches_pytorch_and_changes_nothing(tmp_path, mesh, options, start_trainer):
    task = create_mlp_task()
    task.partition(mesh, momentum=0.9, **options).save(tmp_path)
    with start_trainer(tmp_path) as trainer:
        for batch, rate, expected in zip(task.batches, LEARNING_RATES, train_in_pytorch(task, momentum=0.9).losses):
            assert [trainer.evaluate(batch), trainer.step(batch, rate)] == pytest.approx([expected] * 2, rel=1e-4)
        assert trainer.steps == 3


def test_evaluation_program_has_no_backward_pass(tmp_path):
    create_mlp_task().partition("dp=2").save(tmp_path)
    nodes = build_evaluation_program(read_programs(tmp_path, 0)[0]).graph.node
    assert [(node.op_type, len(node.input)) for node in nodes if node.domain] == [("AllReduce", 1)]  # the loss
    assert sum(node.op_type in ("MatMul", "Gemm") for node in nodes) == 4


@pytest.mark.parametrize("batch_size", [1, 2, 100])
def test_batches_are_weighted_by_their_counted_labels(task, step_directory, batch_size):
    batch = task.batches[0]
    labels = batch["labels"].copy()
    labels[0] = -100
    batch = batch | {"labels": labels}
    with start_thread_trainer(step_directory) as trainer:
        expected = compute_reference_loss(task.model, task.loss, batch)
        assert trainer.evaluate(batch, batch_size) == pytest.approx(expected, rel=1e-5)
        with pytest.raises(InputError, match="no counted label"):
            trainer.evaluate(batch | {"labels": np.full_like(labels, -100)}, batch_size)


def test_dropout_and_batch_norm_run_in_inference_mode(tmp_path):
    text = """(float[B,3] x, float[3] ws, float[3] wb, float[3] wm, float[3] wv) => (float[B,3] y) {
        ratio = Constant<value=float {0.5}>()  is_training = Constant<value=bool {1}>()
        n, mean, variance = BatchNormalization<training_mode=1>(x, ws, wb, wm, wv)
        y = Dropout<seed=1>(n, ratio, is_training) }"""
    ap.partition(parse_test_model(text, wv=np.float32([1, 2, 3])), "dp=2", train="mse:y").save(tmp_path)
    x, target = np.random.default_rng(0).normal(3, 1, (2, 6, 3)).astype(np.float32)
    with start_thread_trainer(tmp_path) as trainer:
        trainer.step({"x": x, "target": target}, 0.1)
        model = export_model(trainer)
        loss, weights = trainer.evaluate({"x": x, "target": target}), get_weights(model)
        assert export_model(trainer) == model
    y = (x - weights["wm"]) / np.sqrt(weights["wv"] + 1e-5) * weights["ws"] + weights["wb"]
    assert loss == pytest.approx(np.mean((y - target) ** 2), rel=1e-5)


def test_overwritten_directory_is_rejected(tmp_path):
    task = create_mlp_task(1)
    task.partition().save(tmp_path)
    with start_thread_trainer(tmp_path) as trainer:
        create_mlp_task(2).partition().save(tmp_path)
        with pytest.raises(InputError, match="overwritten by another partition"):
            trainer.evaluate(task.batches[0])
