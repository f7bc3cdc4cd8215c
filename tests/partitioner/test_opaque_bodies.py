"""Ops with a body, other than If, Loop and Scan, run replicated."""

import numpy as np
import onnx
import pytest

import autoparallel as ap
from autoparallel.errors import InputError
from tests.support.graphs import assert_matches_reference, parse_test_model, partition_and_check

DECODER = """(int32[B,S] input_ids, int32[B,S] position_ids, int32[B,T] attention_mask, float[2,B,2,P,8] past_0,
        float[32,16] w1, float[16,32] w2) => (float[B,S,32] logits, float[2,B,2,T,8] present_0)
        <int64[5] heads = {1,0,0,2,8}, int64[1] front = {0}> {
    x = Gather(w1, input_ids)  logits = MatMul(x, w2)
    u = Unsqueeze(x, front)  r = Reshape(u, heads)  k = Transpose<perm=[0,1,3,2,4]>(r)
    kv = Concat<axis=0>(k, k)  present_0 = Concat<axis=3>(past_0, kv) }"""
SEARCHES = {
    "GreedySearch": "(int32[B,S] input_ids, int32[1] length) => (int32[B,L] o) { o = %s(input_ids, length) }",
    "BeamSearch": """(int32[B,S] input_ids, int32[1] length) => (int32[B,1,L] o)
        <int32[1] one = {1}, int32[1] two = {2}, float[1] penalty = {1}> {
        o = %s(input_ids, length, one, two, one, penalty) }""",
}


@pytest.mark.parametrize(("op", "mesh"), [("GreedySearch", "2"), ("BeamSearch", "dp=2"), ("BeamSearch", "pp=2")])
def test_search_op_keeps_the_input_names_of_its_decoder(op, mesh, tmp_path):
    model = parse_test_model(SEARCHES[op] % f"com.microsoft.{op}<eos_token_id=31, pad_token_id=31>", 17)
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("decoder", parse_test_model(DECODER, 17).graph))
    feeds = {"input_ids": np.int32([[1, 2], [3, 4], [5, 6]]), "length": np.int32([5])}
    assert_matches_reference(model, parts := ap.partition(model, mesh), [feeds], kinds=["segments", "native"])
    assert max(parts.summary.weight_bytes) >= 2 * 32 * 16 * 4
    parts.save(tmp_path)
    assert sum(path.stat().st_size for path in tmp_path.glob("*.data")) < 2 * 4096, "the weights are stored once"


@pytest.mark.parametrize("mesh", ["2", "dp=2", "pp=2"])
def test_a_body_may_hold_control_flow_and_sizes_that_depend_on_data(mesh):
    model = parse_test_model("""(float[B,8] a, int64 n, float[8,8] w1, float[8,8] w2) => (float[?,8] o) {
        h = MatMul(a, w1)  rows = SplitToSequence(h)
        mapped = SequenceMap(rows) <body = b (float[?,8] row) => (float[?,8] r) {
            found = NonZero(row)  count = Size(found)  scale = Cast<to=1>(count)
            s = Shape(row)  again = Reshape(row, s)
            last, trace = Loop(n, "", again) <body = l (int64 i, bool go, float[?,8] x) => (bool on, y, z) {
                on = Identity(go)  y = MatMul(x, w2)  z = Neg(y) }>
            sum = ReduceSum(trace)  m = Mul(last, scale)  e = ReduceMax<keepdims=0>(sum)  r = Add(m, e) }>
        o = ConcatFromSequence<axis=0>(mapped) }""")
    partition_and_check(model, mesh=mesh, feeds=[{"B": 3, "n": 2}])


def test_random_op_in_a_body_needs_a_seed():
    text = """(float[4,8] a, float[8,64] w) => (float[4,64] o) {
        rows = SequenceConstruct(a)
        noisy = SequenceMap<body = add_noise (float[4,8] row) => (float[4,8] result) {
            noise = RandomNormalLike%s(row)  result = Add(row, noise) }>(rows)
        joined = ConcatFromSequence<axis=0>(noisy)  o = MatMul(joined, w) }"""
    with pytest.raises(InputError, match="RandomNormalLike in the body of SequenceMap has no seed"):
        ap.partition(parse_test_model(text % ""), "2")
    partition_and_check(parse_test_model(text % "<seed=3.0>"), mesh="2", feeds=[{}])
