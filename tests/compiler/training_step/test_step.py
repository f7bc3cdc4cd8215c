"""The losses and the optimizers, against PyTorch."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from onnx import helper

import autoparallel as ap
from autoparallel.errors import InputError
from tests.support.graphs import get_planned_layout, parse_test_model
from tests.support.training import (
    assert_trains_like_pytorch,
    build_training_task,
    compute_reference_loss,
    create_mlp_task,
    export_model,
    get_weights,
    run_steps,
    start_thread_trainer,
    train_in_pytorch,
)

CLASSIFIER = (
    "(float[B,T,8] x, float[8,8] w0, float[8,50] w1) => (float[B,T,50] y) { h = MatMul(x, w0)  y = MatMul(h, w1) }"
)
MODEL_WITH_LOSS = """(float[B,8] x, float[B,4] z, float[8,4] w) => (float[B,4] y, float loss) {
    y = MatMul(x, w)  d = Sub(y, z)  s = Mul(d, d)  loss = ReduceMean<keepdims=0>(s) }"""
FLOAT16_MODEL = """(float16[B,8] x, float16[8,8] w0, float16[8,8] w1) => (float16[B,8] y) {
    a = MatMul(x, w0)  t = Tanh(a)  y = MatMul(t, w1) }"""


def create_classifier_task():
    sizes = [{"B": 5, "T": 4}, {"B": 2, "T": 3}, {"B": 1, "T": 2}]
    return build_training_task(
        CLASSIFIER, lambda torch, values: values.x @ values.w0 @ values.w1, "cross-entropy:y", sizes
    )


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({}, {}),
        ({}, {"weight_decay": 0.1, "clip_norm": 0.5}),
        ({"momentum": 0.9}, {}),
        ({"momentum": 0.5}, {"weight_decay": 0.1, "clip_norm": 0.5}),
        ({"optimizer": "adamw"}, {}),
        ({"optimizer": "adamw"}, {"weight_decay": 0.3, "clip_norm": 0.5, "betas": (0.5, 0.8)}),
        ({"optimizer": "adamw"}, {"weight_decay": 0, "clip_norm": 1e6}),
    ],
    ids=str,
)
def test_optimizer_matches_pytorch_with_varying_learning_rate(options, settings):
    assert_trains_like_pytorch(create_mlp_task(1), settings=settings, **options)


@pytest.mark.parametrize(("mesh", "micro_batches"), [("dp=2", 1), ("dp=3", 1), (1, 3), ("dp=2", 2)])
def test_loss_is_mean_over_unevenly_distributed_labels(mesh, micro_batches):
    task = create_classifier_task()
    task.batches[0]["labels"][3:] = -100  # all those of a rank, or of a micro-batch
    assert_trains_like_pytorch(task, mesh, micro_batches=micro_batches)


def test_logits_stay_sharded_by_class():
    parts = assert_trains_like_pytorch(
        create_classifier_task(), "tp=2", shardings={"w0": "_,_", "w1": "_,tp"}, plan="propagate"
    )
    assert get_planned_layout(parts, "y") == "_,_,tp"
    communicated = [value for node in parts[0].main.graph if ap.communicates(node) for value in node.outputs]
    assert communicated
    assert not any(value.shape and value.shape[-1] in (25, 50) for value in communicated)


def test_labels_use_batch_axis_of_output():
    text = "(float[B,T,8] x, float[8,4] w) => (float[T,B,4] y) { h = Transpose<perm=[1,0,2]>(x)  y = MatMul(h, w) }"
    sizes = [{"B": 4, "T": 4}, {"B": 3, "T": 2}]
    task = build_training_task(
        text, lambda torch, values: values.x.transpose(0, 1) @ values.w, "cross-entropy:y", sizes
    )
    assert_trains_like_pytorch(task, "dp=2", micro_batches=2)


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_loss_computed_by_model(micro_batches):
    task = build_training_task(
        MODEL_WITH_LOSS, lambda torch, values: ((values.x @ values.w - values.z) ** 2).mean(), "loss"
    )
    warnings = assert_trains_like_pytorch(task, "dp=2", micro_batches=micro_batches).summary.warnings
    assert not warnings


def test_master_weights_accumulate_small_float16_updates(tmp_path):
    task = build_training_task(FLOAT16_MODEL, lambda torch, values: torch.tanh(values.x @ values.w0) @ values.w1)
    task = replace(task, batches=[task.batches[0]] * 100)
    rates = [1e-4] * 100  # each update is less than half a float16 ULP
    task.partition("dp=2").save(tmp_path)
    with start_thread_trainer(tmp_path) as trainer:
        actual = run_steps(trainer, task.batches, rates)
        loss = compute_reference_loss(export_model(trainer), task.loss, task.batches[0])
        assert loss == pytest.approx(trainer.step(task.batches[0], 0), rel=1e-3)
    expected = train_in_pytorch(task, rates)
    np.testing.assert_allclose(actual.losses, expected.losses, rtol=1e-3)
    for name, initial in get_weights(task.model).items():
        assert actual.weights[name].dtype == np.float16
        assert (actual.weights[name] != initial).mean() > 0.5
        np.testing.assert_allclose(actual.weights[name], expected.weights[name], rtol=2**-10, atol=1e-5)


def test_weight_used_only_for_its_shape_is_not_trained():
    text = """(float16[B,8] x, float16[8,8] w, float16[2,4] ws) => (float16[B,8] y) {
        s = Shape(ws)  c = Cast<to=10>(s)  m = ReduceMax(c)  a = MatMul(x, w)  y = Mul(a, m) }"""
    assert ap.partition(parse_test_model(text), 1, train="mse:y").summary.training.trained.names == ["w"]


def test_initializers_listed_as_inputs_are_trained():
    task = create_mlp_task(1)
    graph = task.model.graph
    graph.input.extend(helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in graph.initializer)
    assert_trains_like_pytorch(task)


PACKED = "parts = Constant<value=int64[2] {8,4}>()  h = MatMul(x, w)  a, b = Split<axis=1>(h, parts)"


@pytest.mark.parametrize(
    ("body", "forward", "is_sliced"),
    [
        ("y = Concat<axis=1>(b, a)", lambda torch, values: (values.x @ values.w).roll(4, 1), True),
        ("y = Concat<axis=1>(a, a)", lambda torch, values: (values.x @ values.w)[:, :8].repeat(1, 2), False),
        (
            "c = Concat<axis=1>(b, a)  t = Tanh(x)  k = MatMul(t, w)  y = Mul(c, k)",
            lambda torch, values: (values.x @ values.w).roll(4, 1) * (torch.tanh(values.x) @ values.w),
            False,
        ),
    ],
    ids=["sliced", "unused slice", "also used unsliced"],
)
def test_packed_weight_trains_as_single_parameter(body, forward, is_sliced):
    task = build_training_task(f"(float[B,8] x, float[8,12] w) => (float[B,N] y) {{ {PACKED}  {body} }}", forward)
    parts = assert_trains_like_pytorch(task, "dp=2", optimizer="adamw", zero=1)
    assert ("w[8:12]" in {value.name for value in parts[0].main.graph.inputs}) == is_sliced


def test_suggested_freeze_avoids_op_without_gradient():
    text = """(float[B,8] x, float[8,8] w0, float[8] wb, float[8,8] w1) => (float[B,8] y) {
        a = MatMul(x, w0)  b = Add(a, wb)  n = Identity(b)  y = MatMul(n, w1) }"""
    task = build_training_task(text, lambda torch, values: (values.x @ values.w0 + values.wb) * 2 @ values.w1)
    task.model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    task.model.graph.node[2].CopyFrom(
        helper.make_node("Scaler", ["b"], ["n"], domain="ai.onnx.ml", offset=[0.0], scale=[2.0])
    )
    with pytest.raises(InputError, match="Scaler") as error:
        task.partition()
    words = str(error.value).split()
    names = [name for flag, name in pairwise(words) if flag == "--freeze"]
    assert names == ["w0", "wb"]
    assert_trains_like_pytorch(task, freeze=names, frozen=names)
    with pytest.raises(InputError, match="no --freeze avoids it"):
        task.partition(freeze="w1")


@pytest.mark.parametrize(
    ("loss", "error"),
    [
        ("mse", "names no output.\nGive mse:y"),
        ("hinge:y", "unknown loss 'hinge:y'"),
        ("mse:yy", "no output 'yy'. Did you mean 'y'"),
        ("y", "not a scalar.\nGive cross-entropy:y or mse:y"),
        ("cross-entropy:loss", "at least 2 classes"),
        (" ", "unknown loss"),
    ],
)
def test_invalid_loss_is_rejected(loss, error):
    with pytest.raises(InputError, match=error):
        ap.partition(parse_test_model(MODEL_WITH_LOSS), 1, train=loss)


def test_model_with_input_named_labels_is_rejected():
    model = parse_test_model(MODEL_WITH_LOSS.replace(" z", " labels"))
    with pytest.raises(InputError, match="adds the input 'labels'"):
        ap.partition(model, 1, train="cross-entropy:y")
