import numpy as np
import pytest

import autoparallel as ap
from tests.support.graphs import (
    count_collectives,
    get_planned_layout,
    get_weight_share,
    parse_test_model,
    partition_and_check,
)

BOTH_BRANCH_FEEDS = [{"c": True, "B": 1}, {"c": False, "B": 3}]
LOOP_FEEDS = [{"n": 0, "B": 1}, {"n": 3, "B": 3}]


def list_collectives_by_block(parts):
    nodes = ((block.name, node) for block in parts[0].main_block.walk() for node in block)
    return [(name, node.op_type) for name, node in nodes if node.domain == "ai.autoparallel"]


def make_loop(body, extra_inputs="", result="float[B,4] o"):
    return f"""(int64 n, float[B,4] a {extra_inputs}) => ({result}) {{
        o = Loop(n, "", a) <body = step (int64 i, bool go, float[B,?] s) => (bool on, float[B,?] t) {{
            on = Identity(go)  {body} }}> }}"""


def make_if(then_nodes, else_nodes, extra_inputs="", final_nodes="o = Identity(d)"):
    return f"""(bool c, float[B,4] a {extra_inputs}) => (float[?,?] o) {{
        d = If(c) <then_branch = yes () => (float[?,?] r) {{ {then_nodes} }},
                   else_branch = no () => (float[?,?] r) {{ {else_nodes} }}>  {final_nodes} }}"""


MLP, WEIGHTS = "h = MatMul({}, w1)  g = {}(h)  {} = MatMul(g, w2)", ", float[4,64] w1, float[64,4] w2"


@pytest.mark.parametrize("shard", ["", "h=?,tp"])
def test_weights_that_both_branches_capture_are_split_and_stored_once(shard):
    parts = partition_and_check(
        make_if(MLP.format("a", "Relu", "r"), MLP.format("a", "Tanh", "r"), WEIGHTS), shard, "2x2", BOTH_BRANCH_FEEDS
    )
    assert get_weight_share(parts) == 0.5
    assert count_collectives(parts).total() <= 2


def test_annotation_applies_in_both_branches():
    parts = partition_and_check(
        make_if("h = Neg(a)  r = Relu(h)", "h = Sin(a)  r = Relu(h)"), "h=_,x", feeds=BOTH_BRANCH_FEEDS
    )
    assert [str(attr) for value, attr in parts.context.plan.values.items() if value.name == "h"] == ["_,x", "_,x"]
    assert (get_planned_layout(parts, "a"), get_planned_layout(parts, "o"), count_collectives(parts)) == (
        "_,x",
        "_,x",
        {},
    )


def test_branches_may_differ_in_the_size_of_a_split_dim():
    after = "n = Size(d)  f = Cast<to=1>(n)  o = Mul(d, f)"
    parts = partition_and_check(
        make_if("r = Concat<axis=0>(a, a)", "r = Neg(a)", final_nodes=after), "r=x,_ a=_,_", feeds=BOTH_BRANCH_FEEDS
    )
    assert (get_planned_layout(parts, "o"), count_collectives(parts)) == ("x,_", {})


def test_an_empty_dummy_in_one_branch_does_not_make_the_other_gather():
    parts = partition_and_check(
        make_if("r = Constant<value = float[0,4] {}>()", "r = Neg(a)"), mesh="dp=2", feeds=BOTH_BRANCH_FEEDS
    )
    assert (get_planned_layout(parts, "o"), count_collectives(parts)) == ("dp,_", {})


def test_branch_may_return_an_outer_value():
    model = parse_test_model(make_if("r = Neg(a)", "r = Neg(a)"))
    body = model.graph.node[0].attribute[0].g
    del body.node[:]
    body.output[0].name = "a"
    parts = ap.partition(model, "x=2", shardings={"a": "x,_"}, plan="propagate")
    assert (get_planned_layout(parts, "o"), count_collectives(parts)) == ("x,_", {})


def test_reshard_is_not_hoisted_out_of_a_branch():
    parts = partition_and_check(make_if("r = Neg(a)", "r = Sin(a)"), "a=x,_ r=_,x", feeds=BOTH_BRANCH_FEEDS)
    assert list_collectives_by_block(parts) == [("then_branch", "AllToAll"), ("else_branch", "AllToAll")]


def test_loop_invariant_reshard_is_hoisted():
    parts = partition_and_check(
        make_loop("t = Add(s, b)", ", float[B,4] b"), "a=x,_ s=x,_ t=x,_ b=_,x", feeds=LOOP_FEEDS
    )
    assert list_collectives_by_block(parts) == [("main", "AllToAll")]


@pytest.mark.parametrize("plan", ["propagate", "auto"])
def test_a_sum_that_a_loop_only_accumulates_is_reduced_after_it(plan):
    text = make_loop("p = MatMul(b, w)  t = Add(s, p)", ", float[B,6] b, float[6,4] w")
    assert list_collectives_by_block(partition_and_check(text, "b=_,x w=x,_ o=_,_", feeds=LOOP_FEEDS, plan=plan)) == [
        ("main", "AllReduce")
    ]


def test_a_growing_carry_stays_split_along_its_other_dims():
    parts = partition_and_check(
        make_loop("e = Sin(a)  t = Concat<axis=1>(s, e)", result="float[B,T] o"), "a=x,_", feeds=LOOP_FEEDS
    )
    assert (get_planned_layout(parts, "o"), count_collectives(parts)) == ("x,_", {})


@pytest.mark.parametrize("shard", ["a=x,_", "w=x,_", "u=x,_ o=_,x"])
def test_carries_of_different_sizes_may_swap(shard):
    text = """(int64 n, float[B,4] a, float[S,4] b, float[4,4] w) => (float[M,4] o, float[N,4] p) <bool go = {1}> {
        o, p = Loop(n, go, a, b) <body = trip (int64 i, bool c, float[?,4] u, float[?,4] v)
            => (bool d, float[?,4] v, float[?,4] e) { d = Identity(c)  e = MatMul(u, w) }> }"""
    partition_and_check(text, shard, feeds=[{"n": n, "B": 1, "S": 3} for n in (0, 1, 2)])


@pytest.mark.parametrize("shard", ["a=x,_", "w=x,_", "s=x,_"])
def test_trip_count_and_carry_size_may_depend_on_data(shard):
    text = """(float[B,4] a, float[4,4] w) => (float[N,4] o) <bool go = {1}, float half = {0.5}> {
        large = Greater(a, half)  places = NonZero(large)  n = Size(places)
        o = Loop(n, go, a) <body = trip (int64 i, bool c, float[?,4] u) => (bool d, float[?,4] e) {
            d = Identity(c)  m = ReduceMax<axes=[1], keepdims=0>(u)  kept = Greater(m, half)
            s = Compress<axis=0>(u, kept)  h = MatMul(s, w)  e = Concat<axis=0>(h, a) }> }"""
    partition_and_check(parse_test_model(text, 13), shard, feeds=[{"B": 1}, {"B": 3}])


def test_body_may_have_its_own_weights():
    body = "w = Constant<value = float[4,4] {1,2,3,4,5,6,7,8,9,1,2,3,4,5,6,7}>()  t = MatMul(s, w)"
    assert list_collectives_by_block(partition_and_check(make_loop(body), "w=x,_ t=_,_", feeds=LOOP_FEEDS)) == [
        ("body", "AllReduce")
    ]


@pytest.mark.parametrize("shard", ["a=x,_", "a=_,x", "a=_,x rows=_,_,_"])
def test_stacked_output_of_zero_iterations_is_empty(shard):
    text = """(int64 n, float[3,4] a) => (float[3,4] o, float[T,3,4] rows) {
        o, rows = Loop(n, "", a) <body = step (int64 i, bool go, float[3,4] s)
            => (bool on, float[3,4] t, float[3,4] u) {
            on = Identity(go)  t = Softmax(s)  u = Neg(t) }> }"""
    partition_and_check(text, shard, feeds=[{"n": 0}, {"n": 2}])


def test_scan_along_a_later_axis_handles_an_empty_shard():
    text = """(float[B,2] h, float[B,3,2] a) => (float[B,2] o, float[B,2,3] all) {
        o, all = Scan(h, a) <num_scan_inputs=1, scan_input_axes=[-2], scan_output_axes=[2], scan_input_directions=[1],
            body = step (float[B,2] s, float[B,2] e) => (float[B,2] t, float[B,2] u) { t = Add(s, e)  u = Sin(t) }> }"""
    assert count_collectives(partition_and_check(text, "a=x,_,_", feeds=[{"B": 1}, {"B": 3}])) == {}


CONDITIONAL = """(float[6] a) => (float[6] o) <float zero = {0}> { s = ReduceSum<keepdims=0>(a)  c = Greater(s, zero)
    o = If(c) <then_branch = yes () => (float[6] r) { m = ReduceSum(a)  r = Sub(a, m) },
               else_branch = no () => (float[6] r) { r = Neg(a) }> }"""


def test_a_condition_from_split_data_is_broadcast():
    feeds = [{"a": [5, 5, 5, -1, -1, -1]}, {"a": [1, 1, 1, -5, -5, -5]}, {"a": [1, 1, 1, 1, 1, np.nan]}]
    actual = list_collectives_by_block(partition_and_check(CONDITIONAL, "a=x", feeds=feeds))
    assert actual == [("main", "AllReduce"), ("main", "Broadcast"), ("then_branch", "AllReduce")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (make_loop("t = Add(s, nowhere)"), r"main > Loop 'o' > body: Add 't' reads 'nowhere', which nothing defines"),
        (make_loop("t = Neg(s)").replace('"", a)', '"", a, a)'), r"main > Loop 'o' > body: .* carries 2 values"),
        (make_loop("t = Neg(s)").replace("bool go, ", ""), r"main > Loop 'o' > body: expected 3 inputs, got 2"),
        (make_if("q = Neg(a)", "r = Neg(a)"), r"main > If 'd' > then_branch: nothing computes the output 'r'"),
    ],
)
def test_error_for_malformed_body_has_its_path(text, message):
    with pytest.raises(ap.AutoParallelError, match=message):
        ap.load(parse_test_model(text))
