"""Compares a training step on each kind of mesh with PyTorch, and checks the validation of training options."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest

import autoparallel as ap
from autoparallel.compiler.driver import annotate
from autoparallel.errors import InputError
from autoparallel.formats.manifest import Manifest
from autoparallel.runtime.worker.training import TrainingRunner
from tests.support.graphs import (
    count_collectives,
    get_planned_layout,
    get_weight_share,
    make_random_feeds,
    parse_test_model,
)
from tests.support.training import (
    assert_trains_like_pytorch,
    build_training_task,
    create_language_model_task,
    create_mlp_task,
    get_weights,
    run_steps,
    start_thread_trainer,
)

MEGATRON = {"wu*": "_,tp", "wd*": "tp,_"}
CONTROL_FLOW = """(float[B,16] x, int64 trips, bool c, float[16,16] w0, float[16,48] w1, float[48,16] w2,
                   float[16,16] w3) => (float[B,16] y) {
    first = MatMul(x, w0)
    last = Loop<body=step (int64 i, bool go, float[B,16] h) => (bool more, float[B,16] next) {
        more = Identity(go)  a = MatMul(h, w1)  t = Tanh(a)  d = MatMul(t, w2)  next = Add(h, d) }>(trips, "", first)
    y = If<then_branch=yes () => (float[B,16] p) { p = MatMul(last, w3) },
           else_branch=no () => (float[B,16] q) { q = MatMul(last, w0) }>(c) }"""
FLAT = """(float[B,T,8] x, float[8,8] w0, float[8,4] w1) => (float[N,4] y) {
    rows = Constant<value=int64[2] {-1,8}>()  h = MatMul(x, w0)  r = Reshape(h, rows)  y = MatMul(r, w1) }"""
DROPOUT = """(float[B,8] x, float[8,8] w0, float[8,32] w1, float[32,8] w2) => (float[B,8] y) {
    p = Constant<value=float {0.5}>()  on = Constant<value=bool {1}>()
    a = MatMul(x, w0)  h = Dropout(a, p, on)  u = MatMul(h, w1)  t = Dropout(u, p, on)  y = MatMul(t, w2) }"""


@pytest.fixture(scope="module")
def transformer():
    return create_language_model_task()


def get_input_names(program):
    return {value.name for value in program.main.graph.inputs}


def test_replicas_reduce_their_gradients_and_nothing_else(transformer):
    parts = assert_trains_like_pytorch(transformer, "dp=2", momentum=0.9, settings={"clip_norm": 1})
    assert set(count_collectives(parts)) == {"AllReduce"}
    assert get_weight_share(parts) == pytest.approx(1, abs=0.01)


def test_tensor_parallel_ranks_hold_half_of_the_weights():
    parts = assert_trains_like_pytorch(create_mlp_task(), "tp=2", optimizer="adamw", settings={"clip_norm": 0.5})
    assert get_weight_share(parts) < 0.55
    assert count_collectives(parts).total() <= 6  # two for each layer, and the loss and the norm


def test_a_transformer_on_two_axes(transformer):
    parts = assert_trains_like_pytorch(transformer, "2x2", momentum=0.9, settings={"clip_norm": 1})
    assert get_weight_share(parts) < 0.6


@pytest.mark.parametrize(
    ("mesh", "cuts", "options"),
    [
        ("pp=2", ["r"], {}),
        ("pp=2", ["r"], {"micro_batches": 1}),
        ("pp=3", ["r", "h"], {"recompute": True}),
        ("pp=2,dp=2", ["r"], {"zero": 2}),
    ],
)
def test_a_weight_that_is_tied_across_stages_gets_the_sum_of_its_gradients(transformer, mesh, cuts, options):
    parts = assert_trains_like_pytorch(transformer, mesh, cuts=cuts, momentum=0.9, settings={"clip_norm": 1}, **options)
    first, last = get_input_names(parts[0]), get_input_names(parts[-1])
    assert "we" in first & last
    assert "wo" in first - last


def test_stages_with_split_layers():
    parts = assert_trains_like_pytorch(
        create_mlp_task(), "pp=2,tp=2", shardings=MEGATRON, cuts=["x1"], plan="propagate"
    )
    assert get_weight_share(parts) < 0.3


def test_stages_follow_1f1b_schedule(tmp_path, monkeypatch):
    task, schedule, schedules = create_mlp_task(3), TrainingRunner._iterate_schedule, set()

    def record_schedule(self, count):
        turns = list(schedule(self, count))
        schedules.add(" ".join(f"{'FB'[self._passes.index(section)]}{number}" for number, section in turns))
        return turns

    monkeypatch.setattr(TrainingRunner, "_iterate_schedule", record_schedule)
    task.partition("pp=3", cuts=["x1", "x2"], micro_batches=4).save(tmp_path)
    with start_thread_trainer(tmp_path) as trainer:
        trainer.step(task.batches[0], 0.1)
    assert schedules == {"F0 F1 F2 B0 F3 B1 B2 B3", "F0 F1 B0 F2 B1 F3 B2 B3", "F0 B0 F1 B1 F2 B2 F3 B3"}


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ("tp=2", {}),
        ("pp=3", {"cuts": ["first", "last"]}),
        ("pp=2,dp=2", {"cuts": ["last"], "zero": 3, "recompute": True}),
    ],
)
def test_loops_and_branches(mesh, options):
    def forward(torch, g):
        h = g.x @ g.w0
        for _ in range(g.trips):
            h = h + torch.tanh(h @ g.w1) @ g.w2
        return h @ (g.w3 if g.c else g.w0)

    sizes = [{"B": 5, "trips": 2, "c": True}, {"B": 3, "trips": 0, "c": False}, {"B": 4, "trips": 3, "c": False}]
    assert_trains_like_pytorch(build_training_task(CONTROL_FLOW, forward, sizes=sizes), mesh, **options)


def test_mesh_search_chooses_dp_for_large_batch():
    assert assert_trains_like_pytorch(create_mlp_task(), None, devices=2, dims={"B": 1 << 16}).summary.mesh == "dp=2"


@pytest.mark.parametrize("mesh", ["dp=2", "pp=2"])
def test_a_static_batch_is_a_micro_batch(mesh):
    task = replace(create_mlp_task(batch=2, sizes=[{}]), batches=create_mlp_task(sizes=[{"B": 6}, {"B": 2}]).batches)
    assert_trains_like_pytorch(task, mesh, cuts=["x1"] * (mesh == "pp=2"))


def test_labels_without_the_batch_dim_are_not_cut():
    task = build_training_task(
        FLAT, lambda torch, g: (g.x @ g.w0).flatten(0, 1) @ g.w1, "cross-entropy:y", [{"B": 3, "T": 2}]
    )
    notes = assert_trains_like_pytorch(task, "pp=2", cuts=["h"]).summary.notes
    assert "A step has one micro-batch, since no dim of 'labels' is the batch, B." in notes
    with pytest.raises(InputError, match="cannot be cut into micro-batches"):
        task.partition(micro_batches=2)


def test_stages_do_not_cut_a_batch_whose_rows_depend_on_each_other():
    text = """(float[B,8] x, float[8,8] w0, float[8,8] w1) => (float[B,8] y) {
        h = MatMul(x, w0)  s = Softmax<axis=0>(h)  y = MatMul(s, w1) }"""
    task = build_training_task(text, lambda torch, g: (g.x @ g.w0).softmax(0) @ g.w1)
    assert assert_trains_like_pytorch(task, "pp=2", cuts=["s"]).summary.training.micro_batches == 1


def test_only_seeded_dropout_prevents_micro_batches():
    def get_summary(text):
        return ap.partition(parse_test_model(text), "pp=2", train="mse:y", cuts=["u"]).summary

    assert get_summary(DROPOUT).training.micro_batches == 8
    assert get_summary(DROPOUT.replace("Dropout", "Dropout<seed=1>")).training.micro_batches == 1


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ("tp=2", {"shardings": {"w0": "_,_", "w1": "_,tp", "w2": "tp,_"}, "plan": "propagate"}),
        ("dp=2,pp=2", {"cuts": ["u"], "zero": 3, "recompute": True}),
    ],
)
def test_forward_and_backward_use_same_dropout_mask(tmp_path, mesh, options):
    """With its masks fixed, the loss is quadratic in each weight. So a weight times its gradient is twice the loss."""
    model = parse_test_model(DROPOUT)
    batch = {**make_random_feeds(model, B=7), "target": np.zeros((7, 8), np.float32)}
    ap.partition(model, mesh, train="mse:y", optimizer="sgd", **options).save(tmp_path)
    with start_thread_trainer(tmp_path) as trainer:
        result = run_steps(trainer, [batch], [1])
    for name, weight in get_weights(model).items():
        assert np.sum(weight * (weight - result.weights[name])) == pytest.approx(2 * result.losses[0], rel=1e-4)


def test_float16_rounding_is_unchanged_by_zero_and_recompute(tmp_path):
    task, outcomes = create_mlp_task(3, dtype="float16"), []
    for number, options in enumerate([{}, {"zero": 3}, {"recompute": True}]):
        task.partition("dp=2", **options).save(tmp_path / str(number))
        with start_thread_trainer(tmp_path / str(number)) as trainer:
            outcomes.append(run_steps(trainer, task.batches))
    for outcome in outcomes[1:]:
        np.testing.assert_allclose(outcome.losses, outcomes[0].losses, rtol=1e-6)


def test_user_layouts_are_kept_under_zero():
    parts = assert_trains_like_pytorch(
        create_mlp_task(), "dp=2", shardings={"wu0": "_,_", "t0": "_,dp"}, zero=3, momentum=0.9
    )
    assert [get_planned_layout(parts, name) for name in ("wu0", "t0")] == ["_,_", "_,dp"]
    assert "dp" in get_planned_layout(parts, "wu1")


def test_model_annotations_apply_to_training(tmp_path):
    task = create_mlp_task(1)
    onnx.save(task.model, tmp_path / "plain.onnx")
    annotate(
        tmp_path / "plain.onnx", "tp=2", tmp_path / "annotated.onnx", shardings=[("wu0", "tp,_")], plan="propagate"
    )
    task = replace(task, model=onnx.load(tmp_path / "annotated.onnx"))
    assert get_planned_layout(assert_trains_like_pytorch(task, "tp=2"), "wu0") == "tp,_"
    assert get_planned_layout(task.partition("tp=2", ignore_annotations=True), "wu0") != "tp,_"


def test_only_an_output_for_training_has_the_training_keys(tmp_path):
    task = create_mlp_task(1)
    for is_training, parts in ((False, ap.partition(task.model, 2)), (True, task.partition())):
        parts.save(tmp_path)
        document = json.loads((tmp_path / "manifest.json").read_text())
        assert ("training" in document) == ("training" in document["plan"]) == is_training
    ap.partition(task.model, 1).save(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"manifest.json", *Manifest.read(tmp_path).files}


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"train": None, "zero": 1}, "--optimizer requires a loss"),
        ({"train": None, "optimizer": "adamw", "lora": 4}, "--lora requires a loss"),
        ({"optimizer": "lion"}, "unknown optimizer 'lion'"),
        ({"optimizer": "adamw", "momentum": 0.9}, "momentum applies only to sgd"),
        ({"momentum": 1}, "less than 1"),
        ({"zero": 4}, "zero must be 0, 1, 2 or 3, got 4"),
        ({"lora": 0}, "at least 1"),
        ({"micro_batches": 0}, "at least 1"),
        ({"ties": {"y": "x0"}}, "no output to --tie"),
        ({"micro_batches": 2, "no_passes": "accumulate_gradients"}, "need the pass accumulate_gradients"),
        ({"zero": 1, "no_passes": "zero"}, "both requested and disabled"),
    ],
)
def test_invalid_options_are_rejected(options, error):
    with pytest.raises(InputError, match=error):
        ap.partition(create_mlp_task(1).model, 1, **{"train": "mse:y", "optimizer": "sgd", **options})
