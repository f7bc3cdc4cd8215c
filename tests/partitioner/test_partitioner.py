"""Ops that are not control flow: global shapes, empty shards, and unusual inputs and outputs."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import autoparallel as ap
from autoparallel.partitioner import context as dist_ops
from tests.support.graphs import (
    assert_matches_reference,
    count_collectives,
    make_random_feeds,
    parse_test_model,
    partition_and_check,
)

BATCHES = [{"B": 1}, {"B": 2}, {"B": 7}]


@pytest.mark.parametrize("opset", [11, 21])
def test_shapes_and_ranges_stay_global(opset):
    model = parse_test_model(
        """(float[B] a) => (int64[1] s, float[B] o) <int64 zero = {0}, int64 one = {1}> {
        s = Shape(a)  n = Size(a)  r = Range(zero, n, one)  f = Cast<to=1>(r)  o = Add(a, f) }""",
        opset,
    )
    assert count_collectives(partition_and_check(model, "a=x", "x=3", BATCHES)) == {}


def test_shared_reshape_target_is_localized_for_each_consumer():
    text = """(float[B,12] q, float[B,4] k) => (float[B,6,2] a, float[B,2,2] b) <int64[3] t = {0,-1,2}> {
        a = Reshape(q, t)  b = Reshape(k, t) }"""
    assert count_collectives(partition_and_check(text, "q=x,y k=x,_", "x=2,y=2", BATCHES)) == {}


def test_bias_is_added_once_when_the_contracted_dim_is_split():
    text = "(float[3,2] a, float[2,4] w, float[4] wb) => (float[3,4] o) { o = Gemm<beta=2.0>(a, w, wb) }"
    assert count_collectives(partition_and_check(text, "a=_,x")) == {"AllReduce": 1}
    partition_and_check(text, "a=_,x", "x=3")


@pytest.mark.parametrize("scaling", ["Mul(p, winf)", "Mul(winf, p)", "Div(p, zero)", "Div(p, b)"])
def test_partial_sum_is_reduced_before_scaling_by_infinity(scaling):
    model = parse_test_model(
        f"""(float[4,8] a, float[8,4] w, float[4] b, float winf) => (float[4,4] o) <float zero = {{0}}> {{
        p = MatMul(a, w)  o = {scaling} }}""",
        winf=np.inf,
    )
    partition_and_check(model, "a=_,x", feeds=[{"b": [0, 1, 0, 2]}])


def test_a_size_of_0_in_a_target_copies_the_dim():
    text = """(float[2,6] a, float[N] b) => (float[M,6] o, int64[2] s) <int64[1] six = {6}> {
        n = Shape(b)  t = Concat<axis=0>(n, six)  o = Reshape(a, t)  s = Shape(o) }"""
    partition_and_check(text, "o=x,_", feeds=[{"N": 0}, {"N": 2}])


def test_no_kernel_runs_on_an_empty_shard():
    """ONNX Runtime's LSTM would crash the process."""
    text = (
        "(float[3,B,2] a, float[1,8,2] w, float[1,8,2] wr) => (float[3,1,B,2] o) { o = LSTM<hidden_size=2>(a, w, wr) }"
    )
    parts = partition_and_check(text, "a=_,x,_", "x=3", BATCHES)
    assert count_collectives(parts) == {}
    assert ["If" in str(program) for program in parts] == [False, True, True]


def test_rank_with_empty_shard_computes_a_data_dependent_size():
    text = """(float[B,6] a, int64[1] n) => (float[B,N] o) <int64[1] one = {1}> {
        s = Slice(a, one, n, one)  o = Neg(s) }"""
    assert count_collectives(
        partition_and_check(text, "a=x,_ s=x,_ o=_,_", feeds=[{"B": 1, "n": [4]}, {"B": 3, "n": [2]}])
    ) == {"AllGather": 1}


def test_output_of_unknown_size_is_assembled_from_shard_shapes():
    text = """(float[2,5] a, int64[1] n) => (float[N] o) <int64[1] one = {1}, int64[1] flat = {-1}> {
        s = Slice(a, one, n, one)  o = Reshape(s, flat) }"""
    partition_and_check(text, "a=x,_", "x=3", [{"n": [4]}])


def test_outputs_may_be_inputs_weights_or_duplicates():
    model = parse_test_model("(float[5,4] a, float[4,4] w) => (float[5,4] o, float[4,4] w) { o = MatMul(a, w) }")
    model.graph.output.add(name="a")
    model.graph.output.add(name="o")
    partition_and_check(model, "a=x,_ w=_,y", "x=2,y=2")


def test_an_index_out_of_range_fails_as_it_does_unsplit():
    model = parse_test_model("(int64[2] i, float[9,2] w) => (float[2,2] o) { j = Neg(i)  o = Gather(w, j) }")
    parts = partition_and_check(model, "w=x,_", feeds=[{"i": [9, -8]}])
    with pytest.raises(ap.AutoParallelError, match="out of data bounds"):
        assert_matches_reference(model, parts, [make_random_feeds(model, i=[0, -9])])


def test_sequence_ops_and_opaque_bodies_run_replicated():
    parts = partition_and_check(
        """(float[4,3] a, float[3] b) => (float[4,3] o) { s = SplitToSequence(a)
        t = SequenceMap(s) <body = each (float[1,3] row) => (float[1,3] r) { r = Add(row, b) }>
        o = ConcatFromSequence<axis=0>(t) }""",
        "a=x,_ b=x",
    )
    assert count_collectives(parts) == {"AllGather": 2}


def test_dist_op_can_read_values_of_the_startup_block(monkeypatch):
    monkeypatch.setattr(dist_ops._DIST_OPS, "_entries", dict(dist_ops._DIST_OPS.entries))

    @ap.register_dist_op("Neg")
    def add_rank(context):
        rank = ir.node("Constant", [], {"value_float": float(context.rank_id)})
        rank.outputs[0].dtype = ir.DataType.FLOAT
        context.startup_block.graph.append(rank)
        context.work_block.graph.append(total := ir.node("Add", [context.inputs[0], rank.outputs[0]]))
        return total.outputs

    model = parse_test_model("(float[3] a) => (float[3] o) { o = Neg(a) }")
    parts = ap.partition(model, "x=3", shardings={"a": "x"}, plan="propagate")
    equivalent_model = parse_test_model("(float[3] a) => (float[3] o) <float[3] ranks = {0,1,2}> { o = Add(a, ranks) }")
    assert_matches_reference(equivalent_model, parts, [{"a": np.ones(3, np.float32)}])
    assert parts[2].startup_block.outputs[0].name == parts[2].main_block.inputs[-1].name


@pytest.mark.parametrize("opset", [11, 13, 18, 21])
def test_rank_programs_are_valid_onnx_at_the_source_opset(opset, tmp_path):
    model = parse_test_model(
        "(int64[B] i, float[9,300] w) => (float[B,300] o) { e = Gather(w, i)  o = Softmax(e) }", opset
    )
    partition_and_check(model, "i=x w=y,_ o=_,y", "x=2,y=2", BATCHES).save(tmp_path)
    for path in tmp_path.glob("*.onnx"):
        onnx.checker.check_model(path, full_check=True)
        assert onnx.load(path).opset_import[0].version == opset


def test_partition_does_not_modify_its_input():
    model = parse_test_model(
        "(float[2,16] a, float[16,16] w) => (float[2,16] o) { s = Shape(a)  r = Reshape(a, s)  o = MatMul(r, w) }"
    )
    program = ap.load(model)
    before = model.SerializeToString(), str(program)
    assert str(ap.partition(model, 2)) == str(ap.partition(program, 2))
    assert (model.SerializeToString(), str(program)) == before
