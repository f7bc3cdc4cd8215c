"""A model with fused grouped-query attention and a KV cache."""

from tests.support.graphs import parse_test_model

GROUPED = """(float[B,S,32] a, float[B,{0},P,16] pk, float[B,{0},P,16] pv, int32[B] n, int64[B,T] mask, int64 wone,
    float[32,128] wq, float[32,{1}] wk, float[32,{1}] wv, float[128,32] wo)
    => (float[B,S,32] o, float[] k2, float[] v2) {{
    q = MatMul(a, wq)  k = MatMul(a, wk)  v = MatMul(a, wv)  shape = Shape(mask)  t = Gather(shape, wone)
    total = Cast<to=6>(t)
    y, k2, v2 = com.microsoft.GroupQueryAttention<num_heads=8, kv_num_heads={0}>(q, k, v, pk, pv, n, total)
    o = MatMul(y, wo) }}"""
DECODING = {"S": 1, "P": 100_000, "T": 100_001}  # the dims of a decoding step with a long cache


def build_grouped_attention(kv_head_count):
    return parse_test_model(GROUPED.format(kv_head_count, 16 * kv_head_count), wone=1)
