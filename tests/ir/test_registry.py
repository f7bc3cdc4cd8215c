"""Replacing and duplicating registry entries, and exceptions in shape functions."""

import pytest

import autoparallel as ap
from autoparallel.ir.inference import registry as shapes
from autoparallel.ir.registry import OpRegistry
from autoparallel.rules import registry as rules
from tests.support.graphs import count_collectives, parse_test_model, partition_and_check

NEG = "(float[4] a) => (float[4] o) { o = Neg(a) }"


@pytest.fixture(autouse=True)
def isolated_registries(monkeypatch):
    for table in (shapes._SHAPES, rules._RULES):
        monkeypatch.setattr(table, "_entries", dict(table.entries))


def test_user_rule_replaces_built_in_rule():
    ap.register_spmd_rule("Neg")(lambda op: "_ -> _")
    assert count_collectives(partition_and_check(parse_test_model(NEG), "a=x")) == {"AllGather": 1}


def test_duplicate_built_in_rule_is_an_error(monkeypatch):
    monkeypatch.setattr(OpRegistry, "_has_built_in_ops", False)
    with pytest.raises(RuntimeError, match="Neg has a second rule"):
        ap.register_spmd_rule("Neg")(lambda op: "_ -> _")


def test_exception_in_shape_function_becomes_a_warning():
    ap.register_spmd_rule("Neg", shapes=lambda op: [op.input(0).shape[3]])(lambda op: "*d -> *d")
    with pytest.warns(shapes.ShapeFunctionWarning, match="Neg raised IndexError: tuple index out of range"):
        assert count_collectives(partition_and_check(parse_test_model(NEG), "a=x")) == {}


def test_shape_function_warning_is_an_error_in_the_test_suite():
    ap.register_spmd_rule("Neg", shapes=lambda op: 1 / 0)(lambda op: "*d -> *d")
    with pytest.raises(shapes.ShapeFunctionWarning):
        ap.partition(parse_test_model(NEG), 2)
