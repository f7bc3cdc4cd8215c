"""float16 values that ONNX Runtime's CPU kernels keep in float32 also stay float32 between ranks."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import autoparallel as ap
from autoparallel.onnx_graph.float16_upcast import upcast_float16
from tests.support.graphs import (
    assert_same,
    count_collectives,
    get_planned_layout,
    make_random_feeds,
    parse_test_model,
    partition_and_check,
    run_reference_model,
)

BIG = np.full((4, 8), 300)
SQUARE = "p = Mul(a, a)"  # 90,000 is beyond float16
BRANCH = "then_branch = yes () => (float16[B,8] t) { s = Mul(a, a)  m = ReduceMax<axes=[0]>(s)  t = Div(s, m) }"
OVERFLOWING = {
    "a partial sum": ("o = MatMul(a, w)", "w=x,_", "x=2", "AllReduce"),
    "a gather": (f"{SQUARE}  o = Div(p, a)", "a=x,_ p=x,_ o=_,x", "x=3", "AllToAll"),
    "a norm's operand": (
        f"{SQUARE}  r = Add(p, a)  n = LayerNormalization(r, wg)  o = Neg(n)",
        "a=_,x r=_,_",
        "x=2",
        "AllGather",
    ),
    "a guard": (f"{SQUARE}  s = ReduceSum<keepdims=1>(p)  o = Div(p, s)", "a=x,_", "x=5", "AllReduce"),
    "a branch": (
        f"o = If(c) <{BRANCH}, else_branch = no () => (float16[B,8] e) {{ e = Neg(a) }}>",
        "a=x,_",
        "x=2",
        "AllReduce",
    ),
}


@pytest.mark.parametrize("case", OVERFLOWING)
def test_a_value_beyond_float16_survives(case):
    body, shard, mesh, kind = OVERFLOWING[case]
    text = f"(float16[B,8] a, bool c, float16[8,8] w, float16[8] wg) => (float16[B,8] o) {{ {body} }}"
    model = parse_test_model(text, 17, w=np.repeat([100, -99], 4)[:, None] * np.ones(8))
    feeds = {"a": BIG + np.arange(8), "c": True}
    assert np.isfinite(run_reference_model(model, make_random_feeds(model, **feeds))["o"]).all()
    assert kind in count_collectives(partition_and_check(model, shard, mesh, [feeds]))


def test_value_beyond_float16_survives_between_stages():
    model = parse_test_model(f"(float16[B,8] a) => (float16[B,8] o) {{ {SQUARE}  o = Div(p, a) }}")
    assert "Send" in count_collectives(partition_and_check(model, mesh="pp=2", feeds=[{"a": BIG}], cuts=["p"]))


def upcast_model(model):
    copy = onnx.ModelProto.FromString(onnx.shape_inference.infer_shapes(model).SerializeToString())
    upcast_float16(copy.graph)
    return copy


@pytest.mark.parametrize(
    "body",
    [
        "f = Cast<to=1>(a)  g = Mul(f, f)  h = Cast<to=10>(g)  o = Div(h, a)",
        "f = Cast<to=1>(a)  g = Mul(f, f)  h = Cast<to=10>(g)  k = Cast<to=1>(h)  l = Div(k, f)  o = Cast<to=10>(l)",
        "p = Abs(a)  s = SequenceConstruct(p, a)  o = ConcatFromSequence<axis=0>(s)",
        "s = Shape(a)  z = ConstantOfShape<value=float16[1] {15360}>(s)  o = Add(a, z)",
        "o = Transpose(a)",
        """f = Cast<to=1>(a)  g = Mul(f, f)  h = Cast<to=10>(g)  t = Transpose(h)
            k = Cast<to=1>(t)  l = Sqrt(k)  o = Cast<to=10>(l)""",
        "p = Mul(a, a)  i = IsInf(p)  o = Cast<to=10>(i)",
        """o = Loop(n, "", a) <body = step (int64 i, bool go, float16[4,8] h) => (bool on, float16[4,8] t) {
            on = Identity(go)  t = Transpose<perm=[0,1]>(a) }>""",
    ],
    ids=[
        "a cast before arithmetic does not round",
        "a round-trip cast rounds",
        "a sequence",
        "a constant",
        "a transpose",
        "a round-trip cast around a transpose rounds",
        "IsInf sees the rounded value",
        "a body's narrow result",
    ],
)
def test_upcast_preserves_results(body):
    model = parse_test_model(f"(float16[4,8] a, int64 n) => (float16[?,?] o) {{ {body} }}")
    feeds = make_random_feeds(model, a=BIG, n=2)
    assert_same(run_reference_model(upcast_model(model), feeds)["o"], run_reference_model(model, feeds)["o"])


@pytest.mark.parametrize(
    "body",
    [
        "m = MatMul(a, w)  q = QuantizeLinear(m, ws, wz)  o = DequantizeLinear(q, ws, wz)",
        "d = DequantizeLinear(wq, ws, wz)  o = MatMul(one, d)",
        "o, mask = Dropout(a, ws)",
        """s = SequenceConstruct(a, a)
            l = SequenceMap(s) <body = each (float16[8,32] x) => (float16[8,32] t) { t = Add(x, a) }>
            k = ConcatFromSequence<axis=0>(l)  o = Add(k, ws)""",
    ],
    ids=["QDQ", "a quantized weight", "a ratio", "a result of no known type"],
)
def test_type_sensitive_ops_keep_float16_operands(body):
    weights = "float16[32,32] w, float16 ws, int8 wz, int8[32,32] wq"
    model = parse_test_model(
        f"(float16[8,32] a, float16[8,32] one, {weights}) => (float16[?,32] o) {{ {body} }}", ws=0.03
    )
    partition_and_check(model, "a=x,_ one=x,_", feeds=[{"one": np.ones((8, 32))}])


def test_compressed_collective_stays_float16():
    text = "(float[64,8] a, float[8,8] w) => (float[64,8] o) { o = MatMul(a, w) }"
    parts = ap.partition(
        parse_test_model(text), "x=2", shardings={"w": "x,_", "o": "_,_"}, passes=["compress_collectives"]
    )
    graph = ir.to_proto(parts[0].main).graph
    upcast_float16(graph)
    (reduction,) = (node for node in graph.node if node.domain)
    (cast,) = (node for node in graph.node if node.output == reduction.input)
    assert cast.attribute[0].i == onnx.TensorProto.FLOAT16


def test_lookup_table_stays_float16():
    model = upcast_model(
        parse_test_model("(int64[3] i, float16[99,8] w) => (float16[3,8] o) { r = Gather(w, i)  o = Exp(r) }")
    )
    assert [node.op_type for node in model.graph.node] == ["Gather", "Cast", "Exp", "Cast"]


def test_loop_carried_values_are_rounded_as_in_onnx_runtime():
    """In float16, 2048 + 1 is 2048."""
    text = """(int64 n, float16[4,2] a, float16[4,2] b) => (float16[4,2] o) {
        o = Loop(n, "", a) <body = step (int64 i, bool go, float16[4,2] h) => (bool on, float16[4,2] t) {
            on = Identity(go)  t = Add(h, b) }> }"""
    partition_and_check(text, "a=x,_", feeds=[{"n": 100, "a": np.full((4, 2), 2048), "b": np.ones((4, 2))}])


def test_loop_carried_partial_sums_are_not_rounded():
    text = """(int64 n, float16[1,2] a, float16[2,1] w, float16[1,1] b) => (float16[1,1] o) {
        o = Loop(n, "", b) <body = step (int64 i, bool go, float16[1,1] h) => (bool on, float16[1,1] t) {
            on = Identity(go)  p = MatMul(a, w)  t = Add(h, p) }> }"""
    parts = partition_and_check(
        parse_test_model(text, w=[[300], [-299]]), "a=_,x", feeds=[{"n": 3, "a": [[300, 300]], "b": [[0]]}]
    )
    assert "sum(x)" in get_planned_layout(parts, "h")


def test_a_query_whose_mask_hides_all_keys_gets_zeros():
    text = "(float16[2,1,2,4] q, float16[2,2] m) => (float16[2,1,2,4] o) { o = Attention(q, q, q, m) }"
    partition_and_check(parse_test_model(text, 23), "q=x,_,_,_", feeds=[{"m": [[-65504, -65504], [0, -65504]]}])
