import pytest

import autoparallel as ap
from tests.support.graphs import (
    count_collectives,
    get_planned_layout,
    get_weight_share,
    parse_test_model,
    partition_and_check,
)

MLP = """(float[8,6] a, float[6,12] w1, float[12] wb, float[12,6] w2) => (float[8,6] o) {
    h = MatMul(a, w1)  b = Add(h, wb)  g = Relu(b)  o = MatMul(g, w2) }"""


@pytest.mark.parametrize("annotation", ["w1=_,x", "wb=x", "g=_,x", "w2=x,_", "w[12]=?,? h=?,x"])
def test_one_annotation_anywhere_gives_the_column_then_row_split(annotation):
    parts = partition_and_check(MLP, annotation)
    assert [get_planned_layout(parts, name) for name in ("a", "w1", "wb", "w2")] == ["_,_", "_,x", "x", "x,_"]
    assert count_collectives(parts) == {"AllReduce": 1}


def test_values_that_no_annotation_reaches_stay_replicated():
    parts = partition_and_check(
        "(float[4] a, float[4] b) => (float[4] o, float[4] p) { o = Neg(a)  p = Neg(b) }", "a=x"
    )
    assert (get_planned_layout(parts, "o"), get_planned_layout(parts, "p")) == ("x", "_")


def test_an_annotation_holds_even_where_it_costs_a_collective():
    parts = partition_and_check(MLP, "w1=_,x g=_,_ w2=x,_")
    assert count_collectives(parts) == {"AllGather": 1, "AllReduce": 1}
    assert "%g: f32[8,12] = AllGather" in str(parts[0])


def test_unfactored_annotation_on_fused_weight_selects_the_factor():
    parts = partition_and_check(
        """(float[5,6] a, float[6,24] w, float[8,6] wo) => (float[5,6] o) {
        p = MatMul(a, w)  q, k, v = Split<axis=1, num_outputs=3>(p)  s = Mul(q, k)  m = Mul(s, v)
        o = MatMul(m, wo) }""",
        "w=_,x",
    )
    assert (get_planned_layout(parts, "w"), count_collectives(parts), get_weight_share(parts)) == (
        "_,3*8:x",
        {"AllReduce": 1},
        0.5,
    )


def test_value_is_reduced_once_for_all_consumers():
    parts = partition_and_check(
        """(float[4,6] a, float[6,4] w) => (float[4,4] r, float[4,4] s, int32[4,4] c) {
        p = MatMul(a, w)  r = Relu(p)  s = Mul(p, p)  c = Cast<to=6>(p) }""",
        "a=_,x r=x,_",
    )
    assert count_collectives(parts) == {"AllReduce": 1}


def test_partial_sums_are_added_before_they_are_reduced():
    parts = partition_and_check(
        """(float[4,6] a, float[6,4] w1, float[6,4] w2) => (float[4,4] o) {
        p = MatMul(a, w1)  q = MatMul(a, w2)  s = Sub(p, q)  o = Tanh(s) }""",
        "a=_,x o=x,_",
    )
    assert count_collectives(parts) == {"ReduceScatter": 1}


def test_complete_gives_every_value_and_node_a_dist_attr():
    program = ap.load(parse_test_model(MLP))
    context = ap.DistContext(program, ap.ProcessMesh("dp=2,tp=2"))
    context.shard("w1", "_,tp")
    assert context.dist_attr("w2") is None
    ap.complete(context)
    assert all(context.dist_attr(subject) for subject in (*program.values(), *program.main_block))
    assert str(context.dist_attr(program.model.graph[-1])) == "_,tp; tp,_ -> _,_ sum(tp)"
    rank = ap.Partitioner(context).partition(rank_id=3)
    assert [node.attributes.get_ints("group") for node in rank.startup_block] == [(0, 1), (2, 3)]


@pytest.mark.parametrize(
    ("shardings", "message"),
    [
        ([("w3", "_,x")], "no value is named 'w3'. Valid names: .*'w1'"),
        ([("w1", "x")], "for 'w1'.* each of 2 dims"),
        ([("w1", "_,x"), ("w1", "x,_")], "'w1' has two layouts"),
        ([("h", "_,_ sum(x)")], "partial"),
    ],
)
def test_invalid_annotation_is_rejected(shardings, message):
    with pytest.raises(ap.AutoParallelError, match=message):
        ap.partition(parse_test_model(MLP), "x=2", shardings=shardings)
