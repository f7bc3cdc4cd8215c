import numpy as np
import pytest

from tests.support.graphs import (
    count_collectives,
    get_planned_layout,
    get_weight_share,
    parse_test_model,
    partition_and_check,
)


def build_standard_attention(heads, groups):
    return parse_test_model(
        f"""(float[B,S,16] a, float[1,{heads},S,S] m, float[16,{heads * 8}] wq, float[16,{groups * 8}] wk,
             float[16,{groups * 8}] wv, float[{heads * 8},16] wo) => (float[B,S,16] o) {{
            q = MatMul(a, wq)  k = MatMul(a, wk)  v = MatMul(a, wv)
            y = Attention<q_num_heads={heads}, kv_num_heads={groups}, is_causal=1>(q, k, v, m)  o = MatMul(y, wo) }}""",
        23,
    )


def build_cached_attention(heads, groups):
    """Build the pattern of onnxruntime-genai, except that the total length is a graph input."""
    cache = f"float[B,{groups},P,8]"
    return parse_test_model(
        f"""(float[B,S,16] a, {cache} pk, {cache} pv, int32[B] n, int32 t, float[16,{(heads + 2 * groups) * 8}] w,
             float[{heads}] ws, float[{heads * 8},16] wo) => (float[B,S,16] o, float[] k, float[] v) {{
            packed = MatMul(a, w)
            y, k, v = com.microsoft.GroupQueryAttention<num_heads={heads}, kv_num_heads={groups}>(
                packed, "", "", pk, pv, n, t, "", "", "", "", ws)
            o = MatMul(y, wo) }}"""
    )


def build_unfused_attention(heads, groups):
    return parse_test_model(
        f"""(float[S,16] a, float[16,{heads * 8}] wq, float[16,{groups * 8}] wk, float[{heads * 8},16] wo)
            => (float[S,16] o) <int64[3] qs = {{0,{heads},8}}, int64[4] ks = {{0,{groups},1,8}},
                                int64[2] flat = {{0,-1}}, int64[4] repeat = {{1,1,{heads // groups},1}}> {{
            q0 = MatMul(a, wq)  q1 = Reshape(q0, qs)  q = Transpose<perm=[1,0,2]>(q1)
            k0 = MatMul(a, wk)  k1 = Reshape(k0, ks)  k2 = Expand(k1, repeat)  k3 = Reshape(k2, qs)
            k = Transpose<perm=[1,2,0]>(k3)  v = Transpose<perm=[1,0,2]>(k3)
            s = MatMul(q, k)  p = Softmax(s)  y0 = MatMul(p, v)  y1 = Transpose<perm=[1,0,2]>(y0)
            y = Reshape(y1, flat)  o = MatMul(y, wo) }}"""
    )


STEP_FEEDS = [
    {"B": 2, "S": 3, "P": 0, "n": [2, 1], "t": 3},
    {"B": 1, "S": 3, "P": 2, "n": [4], "t": 5},
    {"B": 3, "S": 1, "P": 4, "n": [4, 2, 3], "t": 5},
]


@pytest.mark.parametrize("build_layer", [build_standard_attention, build_cached_attention, build_unfused_attention])
@pytest.mark.parametrize(("heads", "groups", "ranks"), [(4, 1, 4), (8, 2, 4)])
def test_query_heads_are_split_over_more_ranks_than_kv_heads(build_layer, heads, groups, ranks):
    parts = partition_and_check(build_layer(heads, groups), "", f"tp={ranks}", STEP_FEEDS, dims={"S": 4})
    assert "tp" in get_planned_layout(parts, "y")
    assert count_collectives(parts).total() == 1
    assert get_weight_share(parts) <= (np.ceil(heads / ranks) + groups) / (heads + groups) + 0.01


@pytest.mark.parametrize("build_layer", [build_standard_attention, build_cached_attention, build_unfused_attention])
@pytest.mark.parametrize("local_heads", [[1, 1, 1, 1], [2, 2, 2, 2, 1, 1]], ids=["even", "across groups"])
def test_each_rank_selects_kv_heads_of_its_query_heads(build_layer, local_heads):
    heads, tokens = sum(local_heads), "_" if build_layer is build_unfused_attention else "_,_"
    parts = partition_and_check(build_layer(heads, 2), f"y={tokens},{heads}:tp*8", f"tp={len(local_heads)}", STEP_FEEDS)
    assert count_collectives(parts) == {"AllReduce": 1}
    assert [program.main.graph.initializers["wo"].shape[0] / 8 for program in parts] == local_heads


def test_two_axes_split_kv_groups_and_query_heads():
    parts = partition_and_check(build_cached_attention(4, 2), "pk=_,x,_,_ wo=2:x*2:y*8,_", "x=2,y=2", STEP_FEEDS)
    assert get_planned_layout(parts, "k") == "_,x,_,_"
    assert count_collectives(parts) == {"AllReduce": 1}
    assert get_weight_share(parts) < 0.35


def test_rank_with_empty_batch_gets_cache_length():
    parts = partition_and_check(build_cached_attention(4, 2), "a=x,_,_", "x=2", STEP_FEEDS)
    assert get_planned_layout(parts, "k") == "x,_,_,_" and not count_collectives(parts)
