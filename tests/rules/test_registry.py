import pytest

import autoparallel as ap
from tests.support.graphs import count_collectives, parse_test_model, partition_and_check

MESH = ap.ProcessMesh("x=2,y=2")


def make_spec(shape, text=None, **options):
    return ap.DistTensorSpec(shape, text and ap.TensorDistAttr.parse(text, MESH, shape), **options)


def format_layouts(sides):
    return [[str(item.dist_attr) for item in side if item and item.dist_attr] for side in sides]


def test_infer_forward_split_contraction_gives_partial_sum():
    result = ap.get_spmd_rule("MatMul").infer_forward([make_spec((8, 6), "x,y"), make_spec((6, 4))])
    assert format_layouts(result) == [["x,y", "y,_"], ["x,_ sum(y)"]]


def test_infer_backward_splits_both_inputs():
    result = ap.get_spmd_rule("MatMul").infer_backward(
        [make_spec((8, 6)), make_spec((6, 4))], [make_spec((8, 4), "x,y")]
    )
    assert format_layouts(result) == [["x,_", "_,y"], ["x,y"]]


def test_a_reshape_keeps_a_split_of_its_minor_dim_as_a_factor():
    result = ap.get_spmd_rule("Reshape").infer_forward([make_spec((3, 4, 5), "_,x,_"), make_spec((1,), contents=(-1,))])
    assert format_layouts(result)[1] == ["3*20:x"]


def test_add_stays_partial_only_if_both_inputs_are_partial():
    rule, partial = ap.get_spmd_rule("Add"), make_spec((4,), "_ sum(x)")
    assert format_layouts(rule.infer_forward([partial, partial]))[1] == ["_ sum(x)"]
    assert format_layouts(rule.infer_forward([partial, make_spec((4,), "_")])) == [["_", "_"], ["_"]]


def test_two_symbols_are_not_known_to_be_equal():
    parts = partition_and_check(
        "(float[A] a, float[B] b) => (float[C] o) { o = Add(a, b) }", "a=x", feeds=[{"A": 1, "B": 4}]
    )
    assert count_collectives(parts) == {"AllGather": 1}


def test_unsupported_attribute_is_reported_and_fails_in_strict_mode():
    model = parse_test_model("(float[4] a) => (float[4] o) { o = Relu<novelty=1>(a) }")
    (fallback,) = ap.partition(model, "x=2", shardings={"a": "x"}, plan_only=True).summary.replicated
    assert (fallback.op_type, fallback.reason) == ("Relu", "its rule does not support the attribute novelty")
    with pytest.raises(ap.AutoParallelError, match=r"Relu .* novelty"):
        ap.partition(model, "x=2", strict=True)
