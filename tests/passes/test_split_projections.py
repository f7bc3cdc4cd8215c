import onnx_ir as ir
import pytest

import autoparallel as ap
from tests.support.graphs import (
    assert_same,
    count_collectives,
    get_weight_share,
    make_random_feeds,
    parse_test_model,
    partition_and_check,
    run_reference_model,
)

CONSTANTS = """<int64[3] widths = {24,8,8}, int64[1] n0 = {0}, int64[1] n24 = {24}, int64[1] n32 = {32},
    int64[1] end = {9999}, int64[1] last = {-1}, int64[1] back = {-8}, int64[2] rows = {-1,32},
    int64[3] shape = {2,-1,40}>"""
SPLIT = "q, k, v = Split<axis=-1>(p, widths)"
SLICES = "q = Slice(p, n0, n24, last)  k = Slice(p, n24, n32, last)  v = Slice(p, back, end, last)"
MATMUL = "float[32,40] w, float[40] wb", "m = MatMul(a, w)  p = Add(wb, m)"
PROJECTIONS = {
    "MatMul": MATMUL,
    "Gemm": (
        "float[40,32] w, float[40] wb",
        "r = Reshape(a, rows)  m = Gemm<transB=1>(r, w, wb)  p = Reshape(m, shape)",
    ),
    "MatMulNBits": (
        "uint8[40,2,8] w, float[80] ws, uint8[40,1] wz, float[40] wb",
        'p = com.microsoft.MatMulNBits<K=32, N=40, bits=4, block_size=16>(a, w, ws, wz, "", wb)',
    ),
    "DequantizeLinear": (
        "int4[40,32] w, float[40] ws",
        "d = DequantizeLinear<axis=0>(w, ws)  t = Transpose(d)  p = MatMul(a, t)",
    ),
    "MatMulInteger": (
        "int8[32,40] w, int8[40] wz, float[40] ws",
        """b, s, z = DynamicQuantizeLinear(a)  i = MatMulInteger(b, w, z, wz)  f = Cast<to=1>(i)
        scale = Mul(s, ws)  p = Mul(f, scale)""",
    ),
}


def build_attention(projection, parts=SPLIT, extra_nodes="", outputs=""):
    weights, nodes = projection
    return parse_test_model(
        f"""(float[2,S,32] a, {weights}) => (float[2,S,24] o {outputs}) {CONSTANTS} {{ {nodes}  {parts}  {extra_nodes}
            o = Attention<q_num_heads=6, kv_num_heads=2>(q, k, v) }}""",
        23,
    )


def apply_pass(model):
    program = ap.load(model)
    return ap.PassManager([ap.new_pass("split_projections")]).apply(program), program


@pytest.mark.parametrize(
    ("name", "parts"), [*((name, SPLIT) for name in PROJECTIONS), ("MatMul", SLICES), ("Gemm", SLICES)]
)
def test_each_part_is_split_by_heads(name, parts):
    result = partition_and_check(build_attention(PROJECTIONS[name], parts), "o=_,_,x", feeds=[{"S": 3}])
    assert not count_collectives(result) and get_weight_share(result) <= 0.5


@pytest.mark.parametrize("name", PROJECTIONS)
def test_results_are_unchanged_and_packed_weight_is_removed(name):
    model = build_attention(PROJECTIONS[name])
    changed, program = apply_pass(model)
    assert changed and "w" not in program.model.graph.initializers
    feeds = make_random_feeds(model, S=3)
    assert_same(run_reference_model(ir.to_proto(program.model), feeds)["o"], run_reference_model(model, feeds)["o"])


def test_planning_reads_no_weight():
    def fail_on_read():
        raise AssertionError("the weight was read")

    program = ap.load(build_attention(MATMUL))
    weight = program.model.graph.initializers["w"]
    weight.const_value = ir.LazyTensor(fail_on_read, weight.dtype, weight.shape, name="w")
    assert get_weight_share(ap.partition(program, "tp=2")) < 0.55


@pytest.mark.parametrize(
    "model",
    [
        build_attention(MATMUL, outputs=", float[2,S,40] p"),
        build_attention(MATMUL, extra_nodes="e = Neg(m)", outputs=", float[2,S,40] e"),
        build_attention(MATMUL, extra_nodes="e = Neg(w)", outputs=", float[32,40] e"),
        build_attention(MATMUL, SLICES.replace("back, end", "n24, n32")),
        build_attention(("float[32,40] w, float[40] b", "m = MatMul(a, w)  p = Add(b, m)")),
    ],
    ids=["an output", "read whole too", "a weight with another use", "parts overlap", "a bias that is an input"],
)
def test_projection_with_other_uses_is_not_split(model):
    assert not apply_pass(model)[0]


def test_an_annotated_weight_stays():
    assert "w" in partition_and_check(build_attention(MATMUL), "w=x,_", feeds=[{"S": 3}])[0].main.graph.initializers


def test_branches_still_share_a_weight():
    branch = "() => (float[2,S,24] r) { p = MatMul(a, w)  " + SPLIT + "  r = Attention<%s>(q, k, v) }"
    heads = "q_num_heads=6, kv_num_heads=2"
    model = parse_test_model(
        f"""(float[2,S,32] a, bool c, float[32,40] w) => (float[2,S,24] o) {CONSTANTS} {{
            o = If(c) <then_branch = t {branch % heads}, else_branch = e {branch % (heads + ", is_causal=1")}> }}""",
        23,
    )
    parts = partition_and_check(model, "o=_,_,x", feeds=[{"S": 3, "c": condition} for condition in (True, False)])
    assert not count_collectives(parts) and max(parts.summary.weight_bytes) == 32 * 40 * 4 / 2
