"""fold_shapes, remove_dead_nodes and cancel_collectives."""

from dataclasses import replace

import onnx_ir as ir

import autoparallel as ap
from tests.support.graphs import (
    assert_matches_reference,
    count_collectives,
    make_random_feeds,
    parse_test_model,
    partition_and_check,
)

SCALED = """(float[B,16] a) => (float[B,16] o) <int64 one = {1}> {
    s = Shape(a)  d = Gather(s, one)  f = Cast<to=1>(d)  r = Sqrt(f)  o = Div(a, r) }"""


def get_op_types(block):
    return [node.op_type for node in block]


def test_a_static_size_becomes_a_constant():
    assert get_op_types(partition_and_check(SCALED, "a=x,_", feeds=[{"B": 3}])[0].main_block) == ["Cast", "Sqrt", "Div"]
    assert "Gather" in get_op_types(
        partition_and_check(SCALED, "a=x,_", feeds=[{"B": 3}], no_passes=["fold_shapes"])[0].main_block
    )


def test_an_annotated_value_is_not_folded_away():
    assert len(partition_and_check(SCALED, "s=_", feeds=[{"B": 3}])[0].pinned) == 1


def test_a_rank_keeps_no_weight_that_it_does_not_read():
    text = "(float[3,2] a, float[2,64] w, float[64] wb) => (float[3,64] o) { o = Gemm(a, w, wb) }"
    assert partition_and_check(text, "a=_,x").summary.weight_bytes == [512, 256]


def test_work_that_only_another_rank_needs_is_removed():
    text = "(float[3,2] a, float[2,4] w, float[4] b) => (float[3,4] o) { c = Exp(b)  o = Gemm(a, w, c) }"
    assert ["Exp" in get_op_types(program.main_block) for program in partition_and_check(text, "a=_,x")] == [
        True,
        False,
    ]
    assert all(
        "Exp" in get_op_types(program.main_block)
        for program in partition_and_check(text, "a=_,x", no_passes=["remove_dead_nodes"])
    )


def test_gather_sliced_back_to_local_shard_is_removed():
    text = "(float[5] a) => (float[5] o) <int64[1] s = {5}> { w = Reshape(a, s)  o = Neg(w) }"
    model = parse_test_model(text)
    context = ap.DistContext(ap.load(model), "x=2")
    for name, layout in {"a": "x", "w": "_", "o": "x"}.items():
        context.shard(name, layout)
    parts = ap.Parts(context, [ap.Partitioner(context).partition(rank) for rank in range(2)])
    assert not ap.PassManager([ap.new_pass("cancel_collectives")]).apply(parts), "the gathered value is annotated"
    context.plan = replace(context.plan, request=replace(context.plan.request, annotations={}))
    parts = ap.Parts(context, [ap.Partitioner(context).partition(rank) for rank in range(2)])
    assert count_collectives(parts) == {"AllGather": 1}
    ap.PassManager([ap.new_pass("cancel_collectives")]).apply(parts)
    assert count_collectives(parts) == {}
    assert_matches_reference(model, parts, [make_random_feeds(model)])


def test_duplicate_collective_is_removed():
    model = parse_test_model("(float[6] a) => (float[1] o) { s = ReduceSum(a)  o = Mul(s, s) }")
    parts = partition_and_check(model, "a=x")
    for program in parts:
        _, first, product = program.main_block
        duplicate = ir.node("AllReduce", first.inputs, dict(first.attributes), domain=first.domain)
        duplicate.outputs[0].type, duplicate.outputs[0].shape = first.outputs[0].type, first.outputs[0].shape
        program.main.graph.insert_after(first, duplicate)
        product.replace_input_with(1, duplicate.outputs[0])
    assert count_collectives(parts) == {"AllReduce": 2}
    ap.PassManager([ap.new_pass("cancel_collectives")]).apply(parts)
    assert count_collectives(parts) == {"AllReduce": 1}
    assert_matches_reference(model, parts, [make_random_feeds(model)])
