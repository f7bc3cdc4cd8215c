"""Edge-case feeds that ONNX Runtime accepts: each either gets ONNX Runtime's shapes or is rejected."""

import pytest

import autoparallel as ap
from autoparallel.errors import InputError
from tests.support.graphs import (
    assert_matches_reference,
    make_random_feeds,
    parse_test_model,
    partition_and_check,
    run_reference_model,
)

CONSTANTS = "int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] four = {4}"
PREFIX_SLICE, SUFFIX_SLICE = (
    "n = Shape<end=1>(a)  c = Slice(b, zero, n)",
    "n = Shape<end=1>(a)  m = Neg(n)  c = Slice(b, m, far)",
)
INT32_PRODUCT = "n = Shape(a)  i = Cast<to=6>(n)  h = Mul(i, large)  k = Cast<to=7>(h)"
STACKING_LOOP = """t = Loop(n, "") <body = step (int64 i, bool go) => (bool on, float[B,8] u) {
    on = Identity(go)  u = Neg(a) }>"""


def make_shape_model(inputs, nodes, constants=""):
    """Return a model that runs `nodes` and outputs the shape of their value `o`."""
    text = (
        f"({inputs}) => (int64[] s) <{CONSTANTS}, int64[1] far = {{{2**62}}} {constants}> {{ {nodes}  s = Shape(o) }}"
    )
    return parse_test_model(text)


REJECTED_CASES = {  # (model, valid feeds, invalid feeds, error message)
    **{
        f"{node} of {slicing}": (
            make_shape_model("float[S,2,2] a, float[T,2,2] b", f"{slicing}  o = {node}"),
            {"S": 1, "T": 3},
            {"S": 1, "T": 0},
            "slice of an empty dim",
        )
        for node, slicing in [
            ("Add(a, c)", PREFIX_SLICE),
            ("Mul(c, a)", SUFFIX_SLICE),
            ("MatMul(a, c)", PREFIX_SLICE),
            ('Einsum<equation="bij,bjk->bik">(a, c)', PREFIX_SLICE),
            ("Expand(c, t)", f"{PREFIX_SLICE}  t = Shape(a)"),
        ]
    },
    "a Reshape whose entry becomes -1": (
        make_shape_model("float[A,B] a, float[N] b", "n = Shape(b)  t = Concat<axis=0>(four, n)  o = Reshape(a, t)"),
        {"A": 2, "B": 6, "N": 3},
        {"A": 2, "B": 6, "N": 5},
        "fits its operand",
    ),
    "a Reshape of no elements": (
        make_shape_model(
            "float[B,T] a, float[N] b",
            """r = Shape<end=1>(a)  n = Shape(b)  m = Sub(n, one)  t = Concat<axis=0>(r, m)
            o = Reshape<allowzero=1>(a, t)""",
        ),
        {"B": 2, "T": 3, "N": 4},
        {"B": 0, "T": 3, "N": 6},
        "entry 1 .* fits its operand",
    ),
    "a loss of fewer labels": (
        make_shape_model("float[2,3,6] a, int64[2,N] b", 'o = NegativeLogLikelihoodLoss<reduction="none">(a, b)'),
        {"N": 6},
        {"N": 1},
        "a label for each",
    ),
    "a crop to a negative size": (
        make_shape_model("float[A] a, float[N] b", "n = Shape(b)  m = Sub(n, two)  o = CenterCropPad(a, m)"),
        {"A": 5, "N": 4},
        {"A": 5, "N": 1},
        "is negative",
    ),
    "a size that has overflowed": (
        make_shape_model(
            "float[N] a",
            f"{INT32_PRODUCT}  m = Min(k, two)  p = Max(m, one)  o = Tile(a, p)",
            f", int32 large = {{{2**30}}}",
        ),
        {"N": 1},
        {"N": 2},
        "int32",
    ),
    "an empty operand of a quantized Concat": (
        make_shape_model(
            "uint8[A,4] a, uint8[B,2] b",
            "o = com.microsoft.QLinearConcat<axis=1>(x, z, a, x, z, b, x, z)",
            ", float x = {0.1}, uint8 z = {3}",
        ),
        {"A": 2, "B": 2},
        {"A": 0, "B": 2},
        "agree in their other dims",
    ),
    **{
        f"a Concat after zero iterations along {axis}": (
            make_shape_model("int64 n, float[B,8] a", f"{STACKING_LOOP}  o = Concat<axis={axis}>(t, t)"),
            {"B": 3, "n": 2},
            {"B": 3, "n": 0},
            "runs at least once",
        )
        for axis in (0, 1)
    },
    "zero iterations of a body that declares a wrong static shape": (
        make_shape_model(
            "int64 n, float[B,8] a",
            """o = Loop(n, "") <body = step (int64 i, bool go) => (bool on, float[1,8] u) {
                on = Identity(go)  u = Neg(a) }>""",
        ),
        {"B": 1, "n": 2},
        {"B": 3, "n": 0},
        "runs at least once",
    ),
}


@pytest.mark.parametrize("case", REJECTED_CASES)
def test_feed_that_violates_an_inferred_shape_is_rejected(case):
    model, valid_feeds, invalid_feeds, message = REJECTED_CASES[case]
    parts = partition_and_check(model, feeds=[valid_feeds])
    run_reference_model(model, make_random_feeds(model, **invalid_feeds))
    with pytest.raises(InputError, match=message):
        assert_matches_reference(model, parts, [make_random_feeds(model, **invalid_feeds)])


def test_prelu_input_broadcasts_to_the_slope():
    partition_and_check(make_shape_model("float[A,5] a, float[4,5] b", "o = PRelu(a, b)"), feeds=[{"A": 1}, {"A": 4}])


@pytest.mark.parametrize("operands", ["t, b", "b, t"])
def test_output_of_zero_iterations_can_be_concatenated(operands):
    model = make_shape_model(
        "int64 n, float[B,8] a, float[P,B,8] b", f"{STACKING_LOOP}  o = Concat<axis=0>({operands})"
    )
    partition_and_check(model, feeds=[{"B": 3, "P": 2, "n": 0}, {"B": 3, "P": 0, "n": 2}])


def test_value_that_affects_no_shape_may_overflow():
    partition_and_check(
        f"(float[N] a) => (int64[1] k) <int32 large = {{{2**30}}}> {{ {INT32_PRODUCT} }}", feeds=[{"N": 3}]
    )


def test_slice_bound_that_overflows_int64_is_not_tracked():
    nodes = "n = Shape(a)  e = Add(n, largest)  o = Slice(a, zero, e)"
    partition_and_check(make_shape_model("float[N] a", nodes, f", int64 largest = {{{2**63 - 1}}}"), feeds=[{"N": 3}])


def test_slice_of_a_static_dim_needs_no_assumption():
    model = make_shape_model("float[S,2] a, float[16,2] b", f"{PREFIX_SLICE}  o = Add(a, c)")
    assert ap.load(model).facts.assumptions == {}
