"""Requests and plans are immutable."""

from dataclasses import FrozenInstanceError

import pytest

import autoparallel as ap
from autoparallel import planner
from tests.support.graphs import get_planned_layout, parse_test_model

MLP = """(float[B,64] a, float[64,256] w1, float[256,64] w2) => (float[B,64] o) {
    h = MatMul(a, w1)  g = Relu(h)  o = MatMul(g, w2) }"""


def get_layouts(plan):
    return {value.name: str(attr) for value, attr in plan.values.items()}


def test_later_annotations_do_not_change_request_or_plan():
    context = ap.DistContext(ap.load(parse_test_model(MLP)), "tp=2")
    context.shard("w1", "_,tp")
    request, plan = context.build_request(), ap.complete(context).plan
    context.shard("w2", "_,tp")
    assert context.dist_attr("w2") is None
    assert str(ap.complete(context).dist_attr("w2")) == "_,tp"
    assert get_layouts(plan) == get_layouts(planner.propagate(request))
    assert get_layouts(plan)["w2"] == "tp,_"


def test_plan_is_unchanged_by_later_searches():
    request = ap.DistContext(ap.load(parse_test_model(MLP)), "tp=2").build_request()
    first = planner.search_plan(request)
    planner.plan_mesh(request)
    assert get_layouts(first) == get_layouts(planner.search_plan(request))
    assert get_layouts(first)["w1"] == "_,tp"


def test_graph_is_immutable():
    graph = ap.complete(ap.DistContext(ap.load(parse_test_model(MLP)), "tp=2")).plan.graph
    with pytest.raises(FrozenInstanceError):
        graph.nodes[0].repeats = 2
    with pytest.raises(TypeError):
        graph.nodes[0].tensors[0] = None
    with pytest.raises(TypeError):
        graph.tensors[0].consumers[None] = 1
    with pytest.raises(TypeError):
        graph.nodes[0].results.clear()


def test_shapes_are_inferred_once(monkeypatch):
    from autoparallel.ir import program

    text = """(float[B,8] a) => (float[B,8] o) <int64 one = {1}> {
        s = Shape(a)  n = Gather(s, one)  f = Cast<to = 1>(n)  o = Mul(a, f) }"""
    runs, infer = [], program.infer_program
    monkeypatch.setattr(program, "infer_program", lambda model: runs.append(model) or infer(model))
    parts = ap.partition(parse_test_model(text), "dp=2")
    assert [node.op_type for node in parts.context.program.main_block] == ["Cast", "Mul"]
    assert len(runs) == 1


def test_unknown_op_body_can_capture_folded_value():
    model = parse_test_model(
        """(float[4] a) => (float[4] o) {
        s = Shape(a)
        o = com.example.Apply<body = g (float[4] x) => (float[4] y) { y = Expand(x, s) }>(a) }"""
    )
    model.opset_import.add(domain="com.example", version=1)
    assert get_planned_layout(ap.partition(model, "x=2", shardings={"a": "x"}), "o") == "_"
