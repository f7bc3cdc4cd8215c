"""The gradients of If, Loop and Scan."""

import pytest

from autoparallel.autodiff import NoGradientError
from tests.support.gradient_validator import build_backward_program, convert_to_float16, validate_gradients
from tests.support.onnx_cases import Sample

CELL = "p = MatMul(h, w)  next = Tanh(p)"
BODY_WEIGHT = "<float[3] w_body = {0.5, -1, 2}>"


def make_loop(body, trips="n", condition='""', initializers="", inputs=""):
    """`body` must define `more`, `next` and `out`."""
    return f"""(float[B,3] a, float[3,3] w, int64 n {inputs}) => (float[] last, float[] all) {{
        last, all = Loop<body = step (int64 i, bool go, float[B,3] h) => (bool more, float[B,3] next, float[B,3] out)
            {initializers} {{ {body} }}>({trips}, {condition}, a) }}"""


def make_scan(attributes="", sequence="[T,B,3]"):
    return f"""(float[B,3] a, float{sequence} x, float[3,3] w) => (float[] last, float[] all) {{
        last, all = Scan<num_scan_inputs=1 {attributes}, body = step (h, xt) => (next, out) {BODY_WEIGHT} {{
            p = MatMul(h, w)  q = Mul(xt, w_body)  s = Add(p, q)  next = Tanh(s)  out = Mul(next, h) }}>(a, x) }}"""


BRANCHES = f"""(float[B,3] a, float[3,3] w, float[3] wb, bool c) => (float[] o, float[] r) {{
    o, r = If(c) <then_branch = yes () => (float[] p, float[] q) {BODY_WEIGHT} {{
            p = MatMul(a, w)  q = Mul(p, w_body) }},
        else_branch = no () => (float[] s, float[] t) {{ s = Add(a, wb)  t = Identity(a) }}> }}"""

UNEQUAL_BRANCHES = """(float[B,3] a, float[3,5] w, bool c) => (float[] o) {
    r = If(c) <then_branch = yes () => (float[] p) { p = MatMul(a, w) },
        else_branch = no () => (float[] s) { s = Sin(a) }>
    o = Tanh(r) }"""

COUNTED = make_loop(
    f"more = Identity(go)  {CELL}  f = Cast<to=1>(i)  q = Mul(h, f)  out = Mul(q, w_body)", initializers=BODY_WEIGHT
)
STOPS_EARLY = f"more = Less(i, stop)  {CELL}  out = Mul(h, next)"

BRANCH_IN_LOOP = make_loop(
    f"""more = Identity(go)  two = Constant<value_int=2>()  rest = Mod(i, two)  is_odd = Cast<to=9>(rest)
    next = If(is_odd) <then_branch = yes () => (float[B,3] y) {{ y = MatMul(h, w) }},
        else_branch = no () => (float[B,3] z) {BODY_WEIGHT} {{ q = Mul(h, w_body)  z = Sin(q) }}>
    out = Mul(next, a)"""
)

LOOP_IN_LOOP = make_loop(
    """more = Identity(go)
    next = Loop<body = inner (int64 j, bool on, float[B,3] g) => (bool still, float[B,3] after) {
        still = Identity(on)  p = MatMul(g, w)  q = Add(p, h)  after = Tanh(q) }>(i, "", h)
    out = Identity(next)"""
)

SCAN_IN_BRANCH = """(float[B,3] a, float[T,B,3] x, float[3,3] w, bool c) => (float[] o) {
    o = If(c) <else_branch = no () => (float[] s) { s = Neg(a) }, then_branch = yes () => (float[] last) {
        last = Scan<num_scan_inputs=1, body = step (h, xt) => (next) {
            p = MatMul(h, w)  next = Mul(p, xt) }>(a, x) }> }"""

LATE_ACTIVE_CARRY = """(float[3] a, float[3] w, int64 n) => (float[] o) <float[3] first = {1, 2, 3}, int64 zero = {0}> {
    count, unread, o = Loop<body = step (int64 i, bool go, int64 k, float[3] g, float[3] h)
        => (bool more, int64 k2, float[3] g2, float[3] h2) {
        more = Identity(go)  k2 = Add(k, i)  f = Cast<to=1>(k)  s = Add(g, f)  g2 = Mul(s, w)  h2 = Mul(h, g)
    }>(n, "", zero, first, a) }"""

SLICES_BY_ITERATION = """(float[T,3] x, float[3] w) => (float[] o) {
    shape = Shape<end=1>(x)  n = Squeeze(shape)
    o = Loop<body = step (int64 i, bool go) => (bool more, float[3] out) {
        more = Identity(go)  xt = Gather(x, i)  out = Mul(xt, w) }>(n, "") }"""

ONE_ELEMENT_CONDITION = """(float[3] a, float[3] w, int64[1] n, bool[1] c) => (float[] o) {
    o = Loop<body = step (int64[1] i, bool[1] go, float[3] h) => (bool[1] more, float[3] next) {
        more = Identity(go)  f = Cast<to=1>(i)  p = Add(h, f)  next = Mul(p, w) }>(n, c, a) }"""

RECURRENT_IN_BRANCH = """(float[T,B,3] x, float[1,6,3] w, float[1,6,2] wr, bool c) => (float[] o) {
    o = If(c) <then_branch = yes () => (float[] p) { y, p = GRU<hidden_size=2>(x, w, wr) },
        else_branch = no () => (float[] s) { s = Neg(x) }> }"""

CASES = {
    "then": (BRANCHES, {"c": True}),
    "else": (BRANCHES, {"c": False}),
    "branches of unequal shapes": (UNEQUAL_BRANCHES, {"c": True}),
    "trip count input": (COUNTED, {"n": 4}),
    "one iteration": (COUNTED, {"n": 1}),
    "early exit": (
        make_loop(STOPS_EARLY, condition="c", inputs=", int64 stop, bool c"),
        {"n": 9, "stop": 2, "c": 1},
    ),
    "condition only": (make_loop(STOPS_EARLY, '""', "c", inputs=", int64 stop, bool c"), {"stop": 3, "c": 1}),
    "a condition of one element": (ONE_ELEMENT_CONDITION, {"n": [3], "c": [1]}),
    "carry active from iteration 2": (LATE_ACTIVE_CARRY, {"n": 3}),
    "slices by iteration": (SLICES_BY_ITERATION, {}),
    "scan": (make_scan(), {}),
    "scan axes": (make_scan(", scan_input_axes=[1], scan_output_axes=[2]", "[B,T,3]"), {}),
    "negative scan axes": (make_scan(", scan_input_axes=[-1], scan_output_axes=[-2]", "[B,3,T]"), {}),
    "reads backward": (make_scan(", scan_input_directions=[1]"), {}),
    "writes backward": (make_scan(", scan_output_directions=[1]"), {}),
    "both backward": (make_scan(", scan_input_directions=[1], scan_output_directions=[1]"), {}),
    "branch in loop": (BRANCH_IN_LOOP, {"n": 4}),
    "loop in loop": (LOOP_IN_LOOP, {"n": 3}),
    "scan in branch": (SCAN_IN_BRANCH, {"c": True}),
    "recurrent in branch": (RECURRENT_IN_BRANCH, {"c": True}),
}


def make_sample(text, overrides, opset=21):
    return Sample.parse(text, opset, B=2, T=4, **overrides)


@pytest.mark.parametrize("name", CASES)
def test_control_flow_gradient_matches_finite_differences(name):
    validate_gradients(make_sample(*CASES[name]))


@pytest.mark.parametrize("name", ["then", "trip count input", "both backward"])
def test_control_flow_gradient_at_opset_11_and_in_float16(name):
    validate_gradients(make_sample(*CASES[name], opset=11))
    validate_gradients(convert_to_float16(make_sample(*CASES[name])))


@pytest.mark.parametrize("outputs", [["last"], ["all"], ["last", "all"]], ids=" and ".join)
@pytest.mark.parametrize(
    "case",
    [(COUNTED, {"n": 0}), (CASES["condition only"][0], {"stop": 3, "c": 0}), (COUNTED, {"n": 2}), (make_scan(), {})],
    ids=["no iterations", "initially false", "loop", "scan"],
)
def test_loss_depends_on_subset_of_loop_outputs(case, outputs):
    validate_gradients(make_sample(*case), outputs)


GROWING_CARRY = """(float[1,3] a, int64 n) => (float[] last) {
    last = Loop<body = step (int64 i, bool go, float[N,3] h) => (bool more, float[M,3] next) {
        more = Identity(go)  next = Concat<axis=0>(h, h) }>(n, "", a) }"""


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GROWING_CARRY, "Loop 'last' has no gradient: .* not a tensor of the same shape"),
        (
            make_loop("more = Identity(go)  r = RandomNormalLike(h)  next = Mul(h, r)  out = Neg(h)"),
            "would generate different random numbers",
        ),
        (make_loop("more = Identity(go)  next = CumProd(h, i)  out = Neg(h)"), "CumProd 'next.*' has no gradient"),
    ],
    ids=["a carry grows", "random", "an op in the body"],
)
def test_unsupported_loop_raises_no_gradient_error(text, message):
    with pytest.raises(NoGradientError, match=message) as raised:
        build_backward_program(Sample.parse(text, 26, B=2).model, ["a"], ["last"])
    assert raised.value.node.op_type == "Loop"
