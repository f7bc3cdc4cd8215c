"""Tests accumulation, recomputation and buckets. The planner's tests cover the ZeRO stages, which are layouts."""

from collections import Counter
from itertools import takewhile

import numpy as np
import onnx
import pytest

import autoparallel as ap
from autoparallel.runtime.worker.ort_sessions import OrtSessionFactory
from tests.support.graphs import count_collectives
from tests.support.training import (
    assert_trains_like_pytorch,
    create_mlp_task,
    get_weights,
    run_steps,
    start_thread_trainer,
)


def get_nodes_before_reduction(program):
    return list(takewhile(lambda node: node.attributes.get_string("section") != "reduce", program.main.graph))


def test_accumulated_gradients_are_reduced_once():
    parts = assert_trains_like_pytorch(create_mlp_task(), "dp=2", micro_batches=2)
    assert count_collectives(parts)["AllReduce"]
    assert not any(ap.communicates(node) for node in get_nodes_before_reduction(parts[0]))


def test_onnx_runtime_runs_the_recomputed_nodes(tmp_path, monkeypatch):
    task, options, optimized = create_mlp_task(6), OrtSessionFactory.build_options, []
    assert_trains_like_pytorch(task, recompute=True).save(tmp_path)

    def create_options_that_save(*arguments, **keywords):
        session_options = options(*arguments, **keywords)
        optimized.append(tmp_path / f"optimised{len(optimized)}.onnx")
        session_options.optimized_model_filepath = str(optimized[-1])
        return session_options

    monkeypatch.setattr(OrtSessionFactory, "build_options", create_options_that_save)
    with start_thread_trainer(tmp_path) as trainer:
        trainer.step(task.batches[0], 0.1)
    run = Counter(node.op_type for path in optimized for node in onnx.load(path, load_external_data=False).graph.node)
    written = Counter(node.op_type for node in onnx.load(tmp_path / "rank0.onnx", load_external_data=False).graph.node)
    assert run["Tanh"] == written["Tanh"] > 6


def test_recomputation_lowers_the_peak():
    task = create_mlp_task(9)
    recomputed, baseline = (
        task.partition(recompute=recompute, dims={"B": 1 << 16}).summary for recompute in (True, False)
    )
    assert recomputed.peak_bytes < 0.75 * baseline.peak_bytes


def test_small_gradients_share_an_all_reduce():
    task = create_mlp_task()
    assert count_collectives(task.partition("dp=2", no_passes="bucket_gradients"))["AllReduce"] == 7
    assert count_collectives(assert_trains_like_pytorch(task, "dp=2"))["AllReduce"] <= 2


def test_full_bucket_overlaps_backward_pass():
    parts = assert_trains_like_pytorch(
        create_mlp_task(), "dp=2", passes=[ap.new_pass("bucket_gradients", bucket_bytes=9000)]
    )
    nodes = get_nodes_before_reduction(parts[0])
    first = next(node for node in nodes if node.op_type == "AllReduce" and len(node.inputs) > 1)
    overlapped = takewhile(lambda node: set(first.outputs).isdisjoint(node.inputs), nodes[nodes.index(first) :])
    assert first.attributes.get_int("sync_op") == 0
    assert {"MatMul", "Gemm"} & {node.op_type for node in overlapped}


def test_compression_does_not_round_the_updated_weights(tmp_path):
    task = create_mlp_task(1)
    task.partition("dp=2", zero=1, passes="compress_collectives").save(tmp_path)
    with start_thread_trainer(tmp_path) as trainer:
        result = run_steps(trainer, task.batches, [0])
    np.testing.assert_equal(result.weights, get_weights(task.model))


@pytest.mark.parametrize("name", ["zero", "recompute", "accumulate_gradients", "bucket_gradients"])
def test_a_pass_for_training_needs_a_training_step(name):
    with pytest.raises(ap.AutoParallelError, match="give --train"):
        ap.partition(create_mlp_task(1).model, 1, passes=name)
