"""The state of a rank in each ZeRO stage, and the stage that the planner chooses under a memory limit."""

import numpy as np
import pytest

import autoparallel as ap
from autoparallel.formats.training import Phase
from autoparallel.ir.training_step import get_phase
from examples.transformer import build
from tests.support.graphs import count_collectives
from tests.support.training import (
    assert_trains_like_pytorch,
    build_training_task,
    create_mlp_task,
    get_resident_bytes,
    start_thread_trainer,
)

MATRIX_BYTES, VECTOR_BYTES = 4 * 16 * 64 * 4, 2 * 64 * 4  # the bytes of the perceptron's weights
MARGIN_BYTES = 1 << 19  # under a limit, a program has the nodes that ZeRO-3 would need


def count_accumulator_bytes(program):
    """Return the bytes of the gradients that `program` accumulates over the micro-batches."""
    sums = (value for value in program.main.graph.inputs if value.name.endswith("/so_far") and value.shape)
    return sum(4 * np.prod(value.shape.numpy()) for value in sums)


@pytest.mark.parametrize(
    ("stage", "weights", "moments", "gradients"), [(0, 1, 1, 1), (1, 1, 0.5, 1), (2, 1, 0.5, 0.5), (3, 0.5, 0.5, 0.5)]
)
def test_each_zero_stage_shards_more_state(tmp_path, stage, weights, moments, gradients):
    task = create_mlp_task()
    parts = assert_trains_like_pytorch(
        task, "dp=2", optimizer="adamw", zero=stage, micro_batches=2, settings={"clip_norm": 0.5}
    )
    assert count_accumulator_bytes(parts[0]) == gradients * MATRIX_BYTES + VECTOR_BYTES
    assert count_collectives(parts)["ReduceScatter"] == (4 if stage else 0)
    parts.save(tmp_path)
    with start_thread_trainer(tmp_path) as trainer:
        trainer.step(task.batches[0], 0.01)
        assert get_resident_bytes(trainer) == [(weights + 2 * moments) * MATRIX_BYTES + 3 * VECTOR_BYTES] * 2


@pytest.mark.parametrize("stage", [1, 3])
def test_shards_may_be_uneven_or_empty(stage):
    assert_trains_like_pytorch(
        create_mlp_task(1, width=2), "dp=5", zero=stage, momentum=0.9, settings={"clip_norm": 0.1}
    )


def test_zero_combines_with_tensor_parallelism():
    shardings = {"wu*": "_,tp", "wd*": "tp,_", "x0": "dp,_"}
    assert_trains_like_pytorch(
        create_mlp_task(1), "2x2", shardings=shardings, plan="propagate", zero=1, optimizer="adamw"
    )


def test_optimizer_state_does_not_increase_weight_slack():
    summary = ap.partition(build(layers=1), "tp=2", train="cross-entropy:logits", plan_only=True).summary
    assert max(summary.weight_bytes) <= 0.535 * summary.model_weight_bytes


def test_loop_can_transform_weight_with_body_constants():
    text = """(float[B,4] x, float[2,8] w) => (float[B,4] y) <int64 trips = {2}> {
        y = Loop<body=step (int64 i, bool go, float[B,4] h) => (bool more, float[B,4] next) <int64[2] square = {4,4}> {
            more = Identity(go)  k = Reshape(w, square)  next = MatMul(h, k) }>(trips, "", x) }"""
    assert_trains_like_pytorch(
        build_training_task(text, lambda torch, g: g.x @ g.w.reshape(4, 4) @ g.w.reshape(4, 4)), "dp=2", zero=3
    )


def test_consumer_gathers_weight_once():
    text = """(float[B,4] x, float[4,4] w) => (float[B,4] y) {
        t = Tanh(w)  square = Mul(t, t)  k = Mul(square, square)  y = MatMul(x, k) }"""
    parts = assert_trains_like_pytorch(
        build_training_task(text, lambda torch, g: g.x @ g.w.tanh() ** 4), "dp=2", zero=3
    )
    forward = [node for node in parts.context.program.main_block if get_phase(node) is Phase.FORWARD]
    assert [node.op_type for node in forward].count("Tanh") == 1


def test_zero_without_replicas_warns():
    assert "ZeRO saves nothing" in create_mlp_task(1).partition(zero=2).summary.warnings[0]


def test_lower_limit_enables_zero_and_then_recomputation():
    task = create_mlp_task(6, width=128, sizes=[{"B": 3}])

    def get_summary(**options):
        return task.partition("dp=2", optimizer="adamw", dims={"B": 4096}, plan_only=True, **options).summary

    def get_choice(limit):
        summary = get_summary(memory_limit=limit)
        assert summary.peak_bytes <= limit
        return summary.training.zero, summary.training.recomputes

    assert get_choice(get_summary().peak_bytes + MARGIN_BYTES) == (0, False)
    assert get_choice(get_summary(zero=1).peak_bytes + MARGIN_BYTES) == (1, False)
    tight = min(get_summary(zero=stage).peak_bytes for stage in (2, 3)) - 1
    assert get_choice(tight)[1]
    with pytest.raises(ap.AutoParallelError, match="fit"):
        get_summary(memory_limit=get_summary(zero=3, recompute=True).peak_bytes // 4)
