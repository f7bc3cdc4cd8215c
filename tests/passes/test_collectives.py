"""fuse_collectives, overlap_communication and compress_collectives, and the barrier that none of them crosses."""

import numpy as np
import onnx
import pytest

import autoparallel as ap
from autoparallel.compiler import DEFAULT_PASSES
from autoparallel.runtime import run_in_process
from scripts.benchmarks import mlp_step
from tests.support.graphs import (
    assert_matches_reference,
    count_collectives,
    get_planned_layout,
    make_random_feeds,
    parse_test_model,
    partition_and_check,
    run_reference_model,
)
from tests.support.random_graphs import make_random_case

TWO = """(float[B,16] a, float[16,16] w) => (float[16,16] o, float[16,16] p) {{
    g = Gemm<transA=1>(a, a)  o = Tanh(g)  {}  k = Gemm<transA=1>(h, a)  p = Tanh(k) }}"""
ROWS = [{"B": 1}, {"B": 5}]
FUSE = ["fuse_collectives"]
FUSE_AND_OVERLAP = [*FUSE, "overlap_communication"]


def build_barrier_models(text):
    """Return the model with barriers, and a reference in which they are Identity nodes."""
    model = parse_test_model(text.replace("Barrier", "ai.autoparallel.AsyncNetBarrier"))
    model.opset_import.append(onnx.helper.make_opsetid("ai.autoparallel", 1))
    reference = parse_test_model(text)
    del reference.graph.node[:]
    for node in model.graph.node:
        pairs = zip(node.input, node.output) if node.domain else ()
        reference.graph.node.extend([onnx.helper.make_node("Identity", [a], [b]) for a, b in pairs] or [node])
    return model, reference


def get_op_sequence(program):
    return [node.op_type for node in program.main_block if node.domain or node.op_type in ("Gemm", "MatMul")]


def test_independent_all_reduces_share_a_message():
    assert count_collectives(partition_and_check(TWO.format("h = MatMul(a, w)"), "a=x,_", feeds=ROWS, passes=FUSE)) == {
        "AllReduce": 1
    }


def test_dependent_all_reduces_are_not_fused():
    assert count_collectives(partition_and_check(TWO.format("h = MatMul(a, o)"), "a=x,_", feeds=ROWS, passes=FUSE)) == {
        "AllReduce": 2
    }


@pytest.mark.parametrize(("backend", "default_count"), [("mpi", 2), ("gloo", 1), ("nccl", 1)])
def test_fusion_default_depends_on_backend_and_can_be_overridden(backend, default_count):
    def count_all_reduces_and_runs(**options):
        parts = partition_and_check(TWO.format("h = MatMul(a, w)"), "a=x,_", feeds=ROWS, backend=backend, **options)
        return count_collectives(parts)["AllReduce"], parts.applied_passes.count("fuse_collectives")

    assert count_all_reduces_and_runs()[0] == default_count
    assert count_all_reduces_and_runs(passes=FUSE) == (1, 1)
    assert count_all_reduces_and_runs(no_passes=FUSE) == (2, 0)
    assert count_all_reduces_and_runs(passes=[ap.new_pass("fuse_collectives", bucket_bytes=2047)]) == (2, 1)


@pytest.mark.parametrize("name", DEFAULT_PASSES["gloo"])
def test_requesting_default_pass_changes_no_program(name):
    model = TWO.format("h = MatMul(a, w)")
    requested, reference = (
        partition_and_check(model, "a=x,_", feeds=ROWS, backend="gloo", passes=passes) for passes in ([name], [])
    )
    assert str(requested) == str(reference)


def test_a_bucket_has_a_limit():
    parts = partition_and_check(TWO.format("h = MatMul(a, w)"), "a=x,_", feeds=ROWS, no_passes=FUSE)
    assert not ap.PassManager([ap.new_pass("fuse_collectives", bucket_bytes=2047)]).apply(parts)
    assert ap.PassManager([ap.new_pass("fuse_collectives", bucket_bytes=2048)]).apply(parts)


def test_collective_overlaps_next_matmul():
    options = {"no_passes": FUSE, "passes": ["overlap_communication"]}
    parts = partition_and_check(TWO.format("h = MatMul(a, w)"), "a=x,_", feeds=ROWS, **options)
    assert get_op_sequence(parts[0]) == ["Gemm", "AllReduce", "MatMul", "Gemm", "AllReduce", "AsyncNetBarrier"]
    chained = partition_and_check(TWO.format("h = MatMul(a, o)"), "a=x,_", feeds=ROWS, **options)
    assert "AsyncNetBarrier" not in get_op_sequence(chained[0])


def test_training_step_matches_reference():
    model = mlp_step.build(width=16)
    data, parameters = mlp_step.create_inputs(model, batch=5)
    parts = mlp_step.partition(model, passes=FUSE_AND_OVERLAP)
    assert count_collectives(parts) == {"AllReduce": 1}
    assert_matches_reference(model, parts, [data | parameters])


@pytest.mark.parametrize("seed", range(100, 110))
def test_random_graphs_match_reference(seed):
    case = make_random_case(seed)
    parts = ap.partition(case.model, case.mesh, shardings=case.shardings, passes=FUSE_AND_OVERLAP, plan="propagate")
    assert_matches_reference(case.model, parts, case.feeds, min_scale=1)


@pytest.mark.parametrize(("dtype", "bits"), [("float16", 11), ("bfloat16", 8)])
def test_compression_halves_the_bytes_and_costs_only_its_rounding(dtype, bits, tmp_path):
    model = parse_test_model("(float[16,8] a, float[8,16] w) => (float[16,16] o) { o = MatMul(a, w) }")
    parts = partition_and_check(model, "a=_,x")
    ap.PassManager([ap.new_pass("compress_collectives", dtype=dtype)]).apply(parts)
    assert parts.summary.collectives[0].bytes == 512
    parts.save(tmp_path)
    actual, expected = (
        run_in_process(tmp_path, make_random_feeds(model))["o"],
        run_reference_model(model, make_random_feeds(model))["o"],
    )
    assert actual.dtype == np.float32
    assert 0 < np.abs(actual - expected).max() < 3 * 2.0**-bits * np.abs(expected).max()


def test_compression_after_overlap_is_rejected():
    with pytest.raises(ap.AutoParallelError, match="must run before overlap_communication"):
        partition_and_check(TWO.format("h = Neg(a)"), "a=x,_", passes=["overlap_communication", "compress_collectives"])


@pytest.mark.parametrize("mesh", ["x=2", "pp=2,x=2"])
def test_a_barrier_keeps_each_layout(mesh):
    model, reference = (
        build_barrier_models("""(float[B,4] a, int64[3,5] b, float[4,4] w) => (float[B,4] o, int64[3,5] p) {
        h = MatMul(a, w)  g, c = Barrier(h, b)  o = MatMul(g, w)  p = Neg(c) }""")
    )
    parts = ap.partition(model, mesh, shardings={"a": "x,_", "p": "_,x"}, plan="propagate")
    assert [get_planned_layout(parts, name) for name in "gbc"] == ["x,_", "_,x", "_,x"]
    assert set(count_collectives(parts)) <= {"Send", "Recv"} and not parts.summary.replicated
    assert_matches_reference(reference, parts, [make_random_feeds(reference, **rows) for rows in ROWS])


def test_barrier_rule_maps_each_input_to_its_output():
    attrs = [ap.TensorDistAttr.parse(text, ap.ProcessMesh("x=2"), (4, 6)) for text in ("x,_", "_,x", "_,_ max(x)")]
    rule = ap.get_spmd_rule("AsyncNetBarrier", "ai.autoparallel")
    _, outputs = rule.infer_forward([ap.DistTensorSpec((4, 6), attr) for attr in attrs])
    assert [spec.dist_attr for spec in outputs] == attrs


def test_no_pass_moves_work_across_a_barrier():
    model, reference = build_barrier_models(TWO.format("b = Barrier(a)  h = MatMul(b, w)"))
    parts = ap.partition(model, "x=2", shardings={"a": "x,_"}, plan="propagate", passes=FUSE_AND_OVERLAP)
    assert get_op_sequence(parts[0]) == ["Gemm", "AllReduce", "AsyncNetBarrier", "MatMul", "Gemm", "AllReduce"]
    assert_matches_reference(reference, parts, [make_random_feeds(reference, **rows) for rows in ROWS])


def test_verify_takes_a_model_with_a_barrier(tmp_path):
    model, _ = build_barrier_models(
        "(float[4] a, float[2] b) => (float[4] o, float[2] p) { g = Neg(a)  o, p = Barrier(g, b) }"
    )
    ap.partition(model, "x=2", shardings={"a": "x"}).save(tmp_path)
    assert ap.verify(model, tmp_path, threads=1).ok
