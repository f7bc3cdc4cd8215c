import numpy as np
import onnx_ir as ir
import pytest

from tests.support.graphs import (
    count_collectives,
    get_weight_share,
    make_random_feeds,
    parse_test_model,
    partition_and_check,
    run_reference_model,
)


def test_dynamic_range_needs_one_collective_over_both_axes():
    text = "(float[B,6] a) => (uint8[B,6] q, float s, uint8 z) { q, s, z = DynamicQuantizeLinear(a) }"
    feeds = [{"B": 1}, {"B": 5}, {"a": np.zeros((2, 6))}, {"a": -np.arange(1, 13).reshape(2, 6)}]
    assert count_collectives(partition_and_check(text, "a=x,y", "x=2,y=2", feeds)) == {"AllReduce": 1}


def test_partial_sums_are_reduced_before_requantization():
    model = parse_test_model(
        """(uint8[64,48] a, int8[48,64] w, float[64] ws, int8[64] wz) => (uint8[64,64] o)
        <float s = {0.02}, uint8 z = {50}, float t = {0.013}, uint8 y = {128}> {
            o = QLinearMatMul(a, s, z, w, ws, wz, t, y) }""",
        ws=np.linspace(0.001, 0.003, 64),
    )
    assert len(np.unique(run_reference_model(model, make_random_feeds(model))["o"])) > 100
    parts = partition_and_check(model, "w=x,_", "x=3")
    assert count_collectives(parts) == {"AllReduce": 1} and get_weight_share(parts) < 0.45


@pytest.mark.parametrize("dtype", ["int4", "int8"])
def test_weights_stay_quantized(dtype):
    dequantize = "{0} = DequantizeLinear<axis=0, block_size=8>(w{0}, ws{0})"
    parts = partition_and_check(
        f"""(float[3,32] a, {dtype}[32,48] wu, float[4,48] wsu, {dtype}[48,32] wd, float[6,32] wsd)
            => (float[3,32] o) {{
            {dequantize.format("u")}  {dequantize.format("d")}  h = MatMul(a, u)  r = Relu(h)  o = MatMul(r, d) }}""",
        mesh="tp=2",
    )
    assert count_collectives(parts).total() == 1 and get_weight_share(parts) == 0.5
    for program in parts:
        assert program.main.graph.initializers["wu"].dtype == ir.DataType[dtype.upper()]
        assert not any(node.op_type in ("Slice", "Cast") for node in program.main.graph.all_nodes())


@pytest.mark.parametrize("dtype", ["INT4", "UINT4", "FLOAT8E4M3FN"])
def test_low_precision_activations_are_resharded(dtype):
    parts = partition_and_check(
        f"""(float[B,7] a) => (float[B,7] o) <float s = {{0.3}}> {{
            q = QuantizeLinear<output_dtype={ir.DataType[dtype].value}>(a, s)  o = DequantizeLinear(q, s) }}""",
        "a=x,_ q=_,x o=_,x",
        feeds=[{"B": 1}, {"B": 3}],
    )
    assert count_collectives(parts) == {"AllToAll": 1}


def test_empty_shard_guard_preserves_dequantize_matmul_fusion():
    """The fused kernel computes in int8, so a rank that dequantized its weight would differ by 1e-3."""
    text = """(float[B,64] a, int4[64,32] w, float[2,32] ws) => (float[B,32] o) {
        d = DequantizeLinear<axis=0, block_size=32>(w, ws)  o = MatMul(a, d) }"""
    parts = partition_and_check(text, "a=x,_ w=_,y", "x=2,y=2", [{"B": 1}, {"B": 4}])
    assert "DequantizeLinear" not in [node.op_type for node in parts[3].main_block]


@pytest.mark.parametrize(
    ("packed", "shard"), [("0,2,16", ""), ("16,0,16", "a=x,_"), ("16,2,0", "a=_,x"), ("16,0,16", "wb=x"), ("0,0,0", "")]
)
def test_matmul_nbits_with_empty_weight_outputs_bias(packed, shard):
    text = f"""(float[B,64] a, uint8[{packed}] w, float[0] ws, float[16] wb) => (float[] q, float[] k)
        <int64[2] parts = {{12, 4}}> {{
            p = com.microsoft.MatMulNBits<K=64, N=16, bits=4, block_size=32>(a, w, ws, "", "", wb)
            u, v = Split<axis=1>(p, parts)  q = Neg(u)  k = Neg(v) }}"""
    partition_and_check(text, shard, feeds=[{"B": 3}])


def test_matmul_nbits_weight_input_may_be_empty():
    text = """(float[B,64] a, uint8[N,2,16] b, float[N,2] s) => (float[B,16] o) {
        o = com.microsoft.MatMulNBits<K=64, N=16, bits=4, block_size=32>(a, b, s) }"""
    assert not count_collectives(partition_and_check(text, "a=x,_", feeds=[{"B": 3, "N": 0}, {"B": 3, "N": 16}]))
