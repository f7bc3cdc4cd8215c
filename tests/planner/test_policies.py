"""The roles of mesh axes and of values."""

import pytest
from click.testing import CliRunner
from onnx import save

import autoparallel as ap
from autoparallel.cli import command
from autoparallel.errors import InputError
from autoparallel.planner import policies
from autoparallel.sharding import roles
from tests.support.graphs import count_collectives, get_planned_layout, parse_test_model, partition_and_check

MLP = """(float[B,64] a, float[64,256] w1, float[256,64] w2) => (float[B,64] o) {
    h = MatMul(a, w1)  g = Relu(h)  o = MatMul(g, w2) }"""
SCORES = """(float[N,8] keys, float[N,8] bias, float[B,8] queries) => (float[B,N] o) {
    k = Add(keys, bias)  t = Transpose(k)  o = MatMul(queries, t) }"""


def test_new_axis_role_is_one_class(monkeypatch):
    monkeypatch.setattr(policies, "_POLICIES", dict(policies._POLICIES))
    monkeypatch.setattr(roles, "_ROLES", dict(roles._ROLES))

    @policies.register_policy(roles.AxisRole("rows", divides_weights=True))
    class DivideRows(policies.AxisPolicy):
        def constrain(self, search):
            def filter_options(node, options):
                return [option for option in options if not node.is_weight or str(option.attr(0)) == "rows,_"]

            return policies.Constraints(search.regions, filter_options)

    parts = partition_and_check(parse_test_model(MLP), mesh="rows=2", feeds=[{"B": 3}])
    assert [get_planned_layout(parts, name) for name in ("w1", "w2")] == ["rows,_", "rows,_"]
    searched = ap.partition(parse_test_model(MLP), devices=2, shardings={"w1": "rows,_"}, plan_only=True)
    assert searched.summary.mesh == "rows=2"


def test_declared_batch_overrides_inferred_batch():
    model, feeds = parse_test_model(SCORES), [{"N": 5, "B": 3}]
    assert get_planned_layout(partition_and_check(model, mesh="dp=2", feeds=feeds), "o") == "_,dp"
    assert (
        get_planned_layout(partition_and_check(model, mesh="dp=2", feeds=feeds, roles={"queries": "batch"}), "o")
        == "dp,_"
    )


@pytest.mark.parametrize("declared", [{"a": "batch"}, {"m": "weight"}])
def test_roles_identify_static_batch_among_inputs_of_equal_size(declared):
    text = "(float[8,512] a, float[8,512] m) => (float[8,8] o) { t = Transpose(m)  o = MatMul(a, t) }"
    parts = partition_and_check(parse_test_model(text), mesh="dp=2", roles=declared)
    assert [get_planned_layout(parts, name) for name in ("a", "m")] == ["dp,_", "_,_"]


def test_input_declared_as_weight_is_sharded():
    parts = partition_and_check(
        parse_test_model("(float[1,16] a, float[16,16] m) => (float[1,16] o) { h = MatMul(a, m)  o = Softmax(h) }"),
        mesh="tp=2",
        roles={"m": "weight"},
    )
    assert "tp" in get_planned_layout(parts, "m")
    assert sum(count_collectives(parts).values()) == 1


def test_declared_state_is_split_like_weights():
    text = """(float[1,16] a, float[1,16] memory, float[16,16] w1, float[16,16] w2) => (float[1,16] o) {
        h = MatMul(a, w1)  g = Max(h, memory)  o = MatMul(g, w2) }"""
    assert (
        get_planned_layout(
            partition_and_check(parse_test_model(text), mesh="tp=2", roles={"memory": "state"}), "memory"
        )
        == "_,tp"
    )


@pytest.mark.parametrize(("name", "role", "message"), [("a", "cache", "got 'cache'"), ("h", "batch", "not an input")])
def test_invalid_role_is_rejected(name, role, message):
    with pytest.raises(InputError, match=message):
        ap.partition(parse_test_model(MLP), 2, roles={name: role})


def test_cli_role_is_parsed_and_saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(parse_test_model(SCORES), "model.onnx")
    arguments = ["annotate", "model.onnx", "--mesh", "dp=2", "--role", "quer* = Batch", "-o", "out.onnx"]
    assert CliRunner().invoke(command, arguments, catch_exceptions=False).exit_code == 0
    assert ap.partition("out.onnx", "dp=2").summary.dims == {"N": 128, "B": 2}
