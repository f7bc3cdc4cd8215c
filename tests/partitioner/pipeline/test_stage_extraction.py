import random

import numpy as np
import onnx_ir as ir
import pytest

import autoparallel as ap
from autoparallel.partitioner.checks.agreement import check_agreement
from autoparallel.runtime import run_in_process
from examples import transformer
from examples.greedy_decoding import wrap_in_loop
from tests.support.graphs import (
    assert_matches_reference,
    get_weight_share,
    make_random_feeds,
    parse_test_model,
    partition_and_check,
)
from tests.support.pipelines import build_chain, get_stage, get_weight_names, list_op_types, list_sends
from tests.support.random_graphs import make_random_case

LOOP = """(float[4,8] x, int64 trips, float[8,8] w0, float[8,8] w1) => (float[4,8] y) <float limit = {1}> {
    y = Loop<body = g(int64 i, bool c, float[4,8] h) => (bool go, float[4,8] b) {
        a = MatMul(h, w0) b = MatMul(a, w1) most = ReduceMax<keepdims=0>(b) go = Greater(most, limit)
    }>(trips, , x) }"""


def test_the_programs_of_a_small_pipeline(snapshot):
    assert str(partition_and_check(build_chain(2), "w0a=_,x w1a=_,x", "pp=2,x=2", feeds=[{"B": 3}])) == snapshot


def test_the_programs_of_a_loop_through_two_stages(snapshot):
    assert str(partition_and_check(LOOP, mesh="pp=2", feeds=[{"trips": trips} for trips in (0, 1, 9)])) == snapshot


def test_condition_is_broadcast_within_its_stage_and_then_sent():
    parts = partition_and_check(LOOP, "w0=_,x", "pp=2,x=2", feeds=[{"trips": 9}])
    assert ["Broadcast" in list_op_types(program) for program in parts] == [False, False, True, True]
    assert {send[:2] for send in list_sends(parts)} == {(0, 2), (1, 3), (2, 0), (3, 1)}


def test_both_branches_put_a_layer_on_one_stage():
    text = """(float[4,8] x, bool c, float[8,8] w0, float[8,8] w1, float[8,8] w2, float[8,8] w3) => (float[4,8] y) {
        y = If<then_branch = t() => (float[4,8] d) { a = MatMul(x, w0) b = MatMul(a, w1) e = MatMul(b, w2)
                                                      d = MatMul(e, w3) },
               else_branch = e() => (float[4,8] d) { a = MatMul(x, w0) n = Neg(a) m = Exp(n) b = MatMul(m, w1)
                                                      d = MatMul(b, w3) }>(c) }"""
    parts = partition_and_check(text, mesh="pp=2", feeds=[{"c": True}, {"c": False}])
    assert [get_weight_names(program) for program in parts] == [{"w0", "w1"}, {"w2", "w3"}]
    assert [send[:2] for send in list_sends(parts)] == [(0, 1), (0, 1)]


def test_a_condition_from_floats_is_computed_once():
    text = """(float[4,8] x, float[8,8] w0, float[8,8] w1) => (float[4,8] y) <float zero = {0}> {
        total = ReduceSum<keepdims=0>(x) c = Greater(total, zero)
        y = If<then_branch = t() => (float[4,8] b) { a = MatMul(x, w0) b = MatMul(a, w1) },
               else_branch = e() => (float[4,8] b) { b = Neg(x) }>(c) }"""
    parts = partition_and_check(text, mesh="pp=2", feeds=[{"x": np.ones((4, 8))}, {"x": -np.ones((4, 8))}])
    assert [list_op_types(program).count("Greater") for program in parts] == [1, 0]


def test_scan_iterates_on_a_stage_that_has_no_scanned_input():
    text = """(float[3,T,8] x, float[3,8] s, float[8,8] w0, float[8,8] w1) => (float[3,8] last, float[3,T,8] y) {
        last, y = Scan<num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1], scan_output_axes = [1],
            body = g(float[3,8] h, float[3,8] row) => (float[3,8] next, float[3,8] b) {
                a = MatMul(row, w0) p = MatMul(a, w1) next = Add(h, p) b = Tanh(next) }>(s, x) }"""
    parts = partition_and_check(text, mesh="pp=2", feeds=[{"T": 4}, {"T": 1}])
    assert list_sends(parts) == [(0, 1, "a")]
    assert (get_stage(parts, "row"), get_stage(parts, "h")) == (0, 1)


def test_a_decoding_loop_keeps_each_cache_with_its_layer():
    model = wrap_in_loop(transformer.build(width=32, vocabulary=41, positions=16, cache=True), stop_token=40)
    parts = ap.partition(model, "pp=2")
    prompt = np.array([[1, 2, 3], [4, 5, 6]])
    assert_matches_reference(model, parts, [{"prompt": prompt, "max_new_tokens": np.array(n)} for n in (0, 4)])
    assert get_weight_share(parts) <= 0.55
    sent = [node.inputs[0] for program in parts for node in program.main.graph.all_nodes() if node.op_type == "Send"]
    assert [len(value.shape) for value in sent if value.dtype == ir.DataType.FLOAT] == [3]


def test_a_size_that_depends_on_data_is_sent_and_its_tensor_is_not():
    text = """(float[4,8] x, float[8,8] w0, float[8,8] w1) => (float[N,8] y) <int64[1] at = {1}, int64[1] n = {8}> {
        a = MatMul(x, w0) r = Relu(a) found = NonZero(r) shape = Shape(found) count = Gather(shape, at)
        target = Concat<axis=0>(count, n) b = MatMul(r, w1) top = ReduceMax<keepdims=0>(b) y = Expand(top, target) }"""
    parts = partition_and_check(text, mesh="pp=2", cuts=["found"])
    sent = {node.inputs[0].producer().op_type for node in parts[0].main_block if node.op_type == "Send"}
    assert sent == {"Relu", "Shape"}


def test_an_empty_shard_sends_outside_its_guard():
    parts = partition_and_check(build_chain(2), mesh="pp=2,dp=3", feeds=[{"B": 1}, {"B": 4}])
    assert [node.op_type for node in parts[2].main_block][-2:] == ["If", "Send"]


def test_a_guard_ends_between_ops_and_not_inside_one():
    text = """(float[B,6] x, int64[B,2] i, float[6,6] w0, float[6,6] w1) => (float[B,2] y) <int64[2] at = {4, -1}> {
        a = MatMul(x, w0) b = MatMul(x, w1) g = Gather<axis=1>(b, at) s = ScatterElements<axis=1>(a, i, g)
        y = Gather<axis=1>(s, at) }"""
    for cut in ("a", "b", "g", "s"):
        parts = partition_and_check(text, "x=x,_ w?=_,y", "pp=2,x=2,y=2", feeds=[{"B": 1, "i": [[0, 5]]}], cuts=[cut])
        assert cut in {node.inputs[0].name.split("/")[0] for node in parts[2].main_block if node.op_type == "Send"}


def test_all_stages_get_the_same_random_values(tmp_path):
    model = parse_test_model("""(float[4,8] x, float[8,8] w0, float[8,8] w1) => (float[4,8] early, float[4,8] late) {
        r = RandomNormalLike(x) early = MatMul(r, w0) b = MatMul(early, w1) none = Sub(b, b) late = Add(none, r) }""")
    ap.partition(model, "pp=2,x=2").save(tmp_path)
    results = run_in_process(tmp_path, make_random_feeds(model))
    w0 = ir.tensor(model.graph.initializer[0]).numpy()
    np.testing.assert_allclose(results["early"], results["late"] @ w0, atol=1e-5)


def get_loop_body(program):
    return next(node for node in program.main_block if node.op_type == "Loop").attributes["body"].value


def test_recv_without_send_is_rejected():
    parts = ap.partition(parse_test_model(build_chain(2)), "pp=2")
    parts[0].main.graph.remove(parts[0].main.graph[-1], safe=True)
    with pytest.raises(ap.AutoParallelError, match="rank 1 would wait forever at Recv"):
        check_agreement(parts.programs)


def test_condition_that_differs_from_the_sent_one_is_rejected():
    parts = ap.partition(parse_test_model(LOOP), "pp=2")
    body = get_loop_body(parts[1])
    body.append(other := ir.node("Not", [body.outputs[0]]))
    body.outputs[0] = other.outputs[0]
    with pytest.raises(ap.AutoParallelError, match="the conditions around them may differ"):
        check_agreement(parts.programs)


@pytest.mark.parametrize("seed", range(14))
def test_random_graph_with_a_random_cut_matches_reference(seed):
    case, rng = make_random_case(seed), random.Random(seed)
    axes = [f"{axis}={size}" for axis, size in ap.ProcessMesh(case.mesh).sizes.items() if axis != "pp"]
    axes.insert(rng.randint(0, len(axes)), f"pp={rng.randint(2, 3)}")
    computed = sorted({value.name for value in ap.load(case.model).values() if value.producer()})
    options = {"shardings": case.shardings, "plan": case.plan, "micro_batches": 2}
    try:
        parts = ap.partition(case.model, ",".join(axes), cuts=[rng.choice(computed or ["flag"])], **options)
    except ap.AutoParallelError as error:
        assert "no stage can end with" in str(error)
        parts = ap.partition(case.model, ",".join(axes), **options)
    assert_matches_reference(case.model, parts, case.feeds, min_scale=1)
