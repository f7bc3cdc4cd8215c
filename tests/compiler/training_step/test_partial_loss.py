"""A model's own loss over several micro-batches equals its loss on the whole batch."""

import math

import numpy as np
import pytest

from autoparallel.errors import InputError
from tests.support.graphs import parse_test_model, run_reference_model
from tests.support.training import TrainingTask, assert_trains_like_pytorch, export_model, start_thread_trainer

CLASS_WEIGHTS = [0.5, 2, 1]
MASKED = """l = SoftmaxCrossEntropyLoss<ignore_index=-100, reduction="none">(y, t)
    is_counted = GreaterOrEqual(t, zero)  mask = Cast<to=1>(is_counted)  p = Mul(l, mask)
    s = ReduceSum<keepdims=0>(p)  n = ReduceSum<keepdims=0>(mask)  """
SQUARES = "q = Mul(y, y)  squares = ReduceMean<keepdims=0>(q)  "


def compute_entropy(torch, values, **options):
    return torch.nn.functional.cross_entropy(values.x @ values.w, values.t, **options)


def compute_weighted_entropy(torch, values):
    return compute_entropy(torch, values, weight=values.wclass.detach())


def compute_entropy_sum(torch, values):
    return compute_entropy(torch, values, reduction="sum")


LOSSES = {
    "ignored labels": ("loss = SoftmaxCrossEntropyLoss<ignore_index=-100>(y, t)", compute_entropy),
    "class weights": (
        "l = LogSoftmax(y)  loss = NegativeLogLikelihoodLoss<ignore_index=-100>(l, t, wclass)",
        compute_weighted_entropy,
    ),
    "sum": ('loss = SoftmaxCrossEntropyLoss<ignore_index=-100, reduction="sum">(y, t)', compute_entropy_sum),
    "masked mean": (MASKED + "c = Max(n, one)  loss = Div(s, c)", compute_entropy),
    "ratio of means": (
        MASKED + "a = ReduceMean<keepdims=0>(p)  b = ReduceMean<keepdims=0>(mask)  loss = Div(a, b)",
        compute_entropy,
    ),
    "several terms": (
        MASKED + SQUARES + "e = Div(s, n)  r = ReduceSumSquare<keepdims=0>(w)  loss = Sum(e, squares, r)",
        lambda torch, values: (
            compute_entropy(torch, values) + ((values.x @ values.w) ** 2).mean() + (values.w**2).sum()
        ),
    ),
}
DYNAMIC_LOSSES = {
    "sum over row count": (
        MASKED + "size = Size(l)  rows = Cast<to=1>(size)  loss = Div(s, rows)",
        lambda torch, values: compute_entropy_sum(torch, values) / len(values.x),
    ),
    "normalized weights": (MASKED + "d = Div(p, n)  loss = ReduceSum<keepdims=0>(d)", compute_entropy),
}
INSEPARABLE_LOSSES = {
    "root of a mean": SQUARES + "loss = Sqrt(squares)",
    "maximum": "loss = ReduceMax<keepdims=0>(y)",
    "contrastive": "u = Transpose(y)  z = MatMul(y, u)  loss = ReduceMean<keepdims=0>(z)",
    "softmax over rows": "u = Softmax<axis=0>(y)  z = Mul(u, y)  loss = ReduceMean<keepdims=0>(z)",
    "centered": SQUARES + "d = Sub(y, squares)  a = Abs(d)  loss = ReduceMean<keepdims=0>(a)",
}


def build_task(body, forward=None, batch="B"):
    """The second of three micro-batches has no counted label."""
    text = f"""(float[{batch},6] x, int64[{batch}] t, float[6,3] w, float[3] wclass) => (float loss)
        <int64 zero = {{0}}, float one = {{1}}, float half = {{0.5}}> {{ y = MatMul(x, w)  {body} }}"""
    features = np.random.default_rng(0).standard_normal((6, 6), np.float32)
    batches = [
        {"x": features, "t": np.array([0, 1, -100, -100, 2, -100])},
        {"x": features[:4], "t": np.array([1, 1, 2, -100])},
    ]
    return TrainingTask(parse_test_model(text, wclass=CLASS_WEIGHTS), "loss", forward, batches)


@pytest.mark.parametrize("name", [*LOSSES, *DYNAMIC_LOSSES])
def test_loss_over_micro_batches(name):
    assert_trains_like_pytorch(build_task(*(LOSSES | DYNAMIC_LOSSES)[name]), "dp=2", frozen=["wclass"], micro_batches=3)


@pytest.mark.parametrize("name", LOSSES)
def test_loss_over_static_batches(name):
    assert_trains_like_pytorch(build_task(*LOSSES[name], batch=2), frozen=["wclass"])


def test_loss_in_a_pipeline():
    assert_trains_like_pytorch(build_task(*LOSSES["several terms"]), "pp=2", frozen=["wclass"])


@pytest.mark.parametrize("name", INSEPARABLE_LOSSES)
def test_inseparable_loss_rejects_micro_batches(name):
    with pytest.raises(InputError, match="cannot be summed over micro-batches"):
        build_task(INSEPARABLE_LOSSES[name]).partition(micro_batches=2)


@pytest.mark.parametrize(
    "body", [*INSEPARABLE_LOSSES.values(), MASKED + "loss = Mul(s, half)"], ids=[*INSEPARABLE_LOSSES, "folded mean"]
)
def test_inseparable_loss_takes_one_static_batch(tmp_path, body):
    task = build_task(body, batch=2)
    task.partition(trainable="w").save(tmp_path)
    with start_thread_trainer(tmp_path) as trainer:
        with pytest.raises(InputError, match=r"rows must be 2, got 6.\nIts loss cannot be summed"):
            trainer.step(task.batches[0], 0.1)
        feed = {name: array[:2] for name, array in task.batches[0].items()}
        assert trainer.step(feed, 0.1) == pytest.approx(run_reference_model(task.model, feed)["loss"], rel=1e-5)


@pytest.mark.parametrize("name", ["ignored labels", "masked mean", "normalized weights"])
def test_batch_without_labels_changes_no_weight(tmp_path, name):
    task = build_task(*(LOSSES | DYNAMIC_LOSSES)[name])
    task.partition(optimizer="adamw").save(tmp_path)
    with start_thread_trainer(tmp_path) as trainer:
        assert math.isnan(trainer.step(task.batches[0] | {"t": np.full(6, -100)}, 0.1))
        assert (trainer.steps, export_model(trainer)) == (1, task.model)


@pytest.mark.parametrize("name", ["sum", "several terms"])
def test_validation_loss_is_that_of_all_rows(tmp_path, name):
    task = build_task(*LOSSES[name])
    task.partition().save(tmp_path)
    with start_thread_trainer(tmp_path) as trainer:
        expected = run_reference_model(task.model, task.batches[0])["loss"]
        assert trainer.evaluate(task.batches[0], batch_size=4) == pytest.approx(expected, rel=1e-5)
