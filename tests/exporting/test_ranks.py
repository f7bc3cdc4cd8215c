"""Rank files take global inputs and return global outputs, for every layout."""

import numpy as np
import pytest

import autoparallel as ap
from autoparallel.errors import AutoParallelError
from autoparallel.exporting.inputs import DIMS_CHECK
from tests.exporting.runners import InProcessExport, assert_matches_reference, get_names
from tests.support.graphs import make_random_feeds, parse_test_model
from tests.support.pipelines import build_chain
from tests.support.plans import plan_model
from tests.support.random_graphs import make_random_case


def export_and_check(text, mesh, shard="", feeds=({},), opset=21, **options):
    model = parse_test_model(text, opset)
    export = InProcessExport(plan_model(model, mesh, shard, **options))
    for sizes in feeds:
        assert_matches_reference(export.run(inputs := make_random_feeds(model, **sizes)), model, inputs)
    return export


def get_shape(value):
    return [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]


@pytest.mark.parametrize(
    ("layout", "opset"),
    [
        ("x,_,_", 11),
        ("_,x+y,_", 21),
        ("y,_,x", 11),
        ("_,_,3*4:y*2", 21),
        ("x,_,2*3:y*4", 11),
        ("_,y,3*8:x", 21),
        ("_,_,3:x*8:y", 11),
        ("_,_,2*12:y+x", 21),
    ],
)
def test_layout_is_sharded_and_assembled(layout, opset):
    sizes = [{"B": 3, "S": 7}, {"B": 1, "S": 1}, {"B": 0, "S": 2}, {"B": 2, "S": 0}]
    text = "(float[B,S,24] a) => (float[B,S,24] o) { o = Neg(a) }"
    root = export_and_check(text, "x=2,y=3", f"a={layout} o={layout}", sizes, opset).mains[0].graph
    assert (get_shape(root.input[0]), get_shape(root.output[0])) == (["B", "S", 24], ["B", "S", 24])


@pytest.mark.parametrize("opset", [11, 21])
def test_factors_may_be_dynamic(opset):
    text = "(float[B,S,4] a) => (float[N,4] o) { o = Flatten<axis=2>(a) }"
    sizes = [{"B": 3, "S": 5}, {"B": 2, "S": 1}, {"B": 0, "S": 2}, {"B": 2, "S": 0}]
    export = export_and_check(text, "x=2,y=2", "a=x,y,_", sizes, opset)
    assert export.list_messages() == [(1, 0), (2, 0), (3, 0)]


@pytest.mark.parametrize("shard", ["picked=x,_", "picked=_,x"])
def test_a_dim_of_an_output_may_depend_on_the_data(shard):
    text = """(float[6,5] a, bool[6] keep) => (float[N,5] o, float[M] flat) <int64[1] all = {-1}> {
        picked = Compress<axis=0>(a, keep)  o = Neg(picked)  flat = Reshape(o, all) }"""
    masks = [[1, 1, 0, 1, 1, 1], [0, 0, 1, 0, 0, 0], [0] * 6]
    export = export_and_check(text, "x=2", shard, [{"keep": mask} for mask in masks])
    assert export.list_messages() == [(1, 0)]


def test_only_the_owners_of_shards_send():
    text = "(float[B,6] a) => (float[B,6] split, float[B,6] whole) { split = Neg(a)  whole = Abs(a) }"
    export = export_and_check(text, "x=2,y=2", "split=x,_ whole=_,_ a=_,_", [{"B": 3}])
    assert export.list_messages() == [(2, 0)]
    assert get_names(export.mains[0].graph.output) == ["split", "whole"]


def test_the_outputs_of_a_later_stage_reach_the_first_rank():
    export = export_and_check(build_chain(2), "pp=2,dp=2", feeds=[{"B": 1}, {"B": 5}], micro_batches=2)
    assert export.list_messages() == [(0, 2), (1, 3), (2, 0), (3, 0)]
    assert not export.mains[0].metadata_props


def test_a_rank_takes_only_the_inputs_that_it_needs():
    text = """(float[B,8] a, float[B,8,2] unread, float[8] late, float[8,8] w0, float[8,8] w1) => (float[B,8] o) {
        h = MatMul(a, w0)  g = MatMul(h, w1)  o = Add(g, late) }"""
    assert export_and_check(text, "pp=2", feeds=[{"B": 2}]).inputs == [["a"], ["late"]]


def test_rank_reads_sizes_from_smallest_input():
    text = """(float[B,S,8] a, float[B,S] mask, float[8,8] w0, float[8,8] w1) => (float[B,S,8] o) {
        h = MatMul(a, w0)  g = MatMul(h, w1)  shape = Shape(g)  count = ReduceProd(shape)  n = Cast<to=1>(count)
        o = Div(g, n) }"""
    assert export_and_check(text, "pp=2,dp=2", feeds=[{"B": 3, "S": 2}]).inputs == [["a"], ["a"], ["mask"], ["mask"]]


@pytest.mark.parametrize(("mesh", "shard"), [("x=2", "a=x,_ b=x"), ("pp=2", "")])
def test_an_output_may_be_an_input(mesh, shard):
    text = """(float[B,8] a, float[B] b, float[8,8] w0, float[8,8] w1) => (float[B] b, float[B,8] o, float[B,8] a) {
        h = MatMul(a, w0)  o = MatMul(h, w1) }"""
    export = export_and_check(text, mesh, shard, [{"B": 3}])
    assert get_names(export.mains[0].graph.output) == ["b", "o", "a"] and export.inputs[0] == ["a", "b"]


def test_the_results_of_startup_blocks_are_in_the_files():
    text = "(int64[B] ids, float[7,4] w) => (float[B,4] o) { o = Gather(w, ids) }"
    parts = plan_model(text, "x=2", "w=x,_")
    assert parts[1].startup.graph.outputs
    assert export_and_check(text, "x=2", "w=x,_", [{"ids": [0, 6, -1, 3]}]).inputs == [["ids"], ["ids"]]


@pytest.mark.parametrize("data_type", [17, 19, 22])
def test_types_unsupported_by_concat_are_assembled(data_type):
    model = parse_test_model(f"(float[5,3] a) => (o) {{ o = Cast<to={data_type}>(a) }}")
    export = InProcessExport(plan_model(model, "x=2", "a=x,_"))
    feeds = {"a": np.arange(-7, 8, dtype=np.float32).reshape(5, 3) // 2}
    assert export.mains[0].graph.output[0].type.tensor_type.elem_type == data_type
    np.testing.assert_array_equal(export.run(feeds)["o"].astype(np.float32), feeds["a"])


def test_unequal_dims_with_same_name_raise():
    text = "(float[B,2] a, float[B,2] b) => (float[B,2] p, float[B,2] q) { p = Neg(a)  q = Neg(b) }"
    export = export_and_check(text, "dp=2", feeds=[{"B": 2}])
    with pytest.raises(AutoParallelError, match=DIMS_CHECK):
        export.run({"a": np.ones((2, 2), np.float32), "b": np.ones((4, 2), np.float32)})


@pytest.mark.parametrize("seed", range(12))
def test_random_graph_matches_reference(seed):
    case = make_random_case(seed)
    export = InProcessExport(ap.partition(case.model, case.mesh, shardings=case.shardings, plan=case.plan))
    for feeds in case.feeds:
        assert_matches_reference(export.run(feeds), case.model, feeds, min_scale=1)
