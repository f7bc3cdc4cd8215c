"""Softmax and normalization ops along split dims."""

import numpy as np
import pytest

from tests.support.graphs import count_collectives, get_weight_share, parse_test_model, partition_and_check

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "LpNormalization", "MeanVarianceNormalization<axes=[1]>"])
def test_masked_shards_large_values_and_nans(op_type):
    a = [[-INF, -INF, 1, 2], [-INF] * 4, [1, 2, INF, 3], [1, 2, 3, NAN], [0] * 4, [900, 901, -5, 899]]
    feeds = [{"a": a}, {"a": [[1, 3]]}]
    parts = partition_and_check(f"(float[B,N] a) => (float[B,N] o) {{ o = {op_type}(a) }}", "a=y,x", "x=3,y=2", feeds)
    assert set(count_collectives(parts)) == {"AllReduce"}


def test_variance_is_accurate_with_large_mean():
    text = "(float[1,6] a, float[6] w) => (float[1,6] o) { o = LayerNormalization(a, w) }"
    partition_and_check(text, "a=_,x", feeds=[{"a": [np.arange(6) + 8192]}])


@pytest.mark.parametrize(
    ("node", "rounds"),
    [
        ("o = RMSNormalization(a, w)  t = Add(a, s)", 1),
        ("o = SimplifiedLayerNormalization(a, w)  t = Add(a, s)", 1),
        ('o, "", "", t = com.microsoft.SkipSimplifiedLayerNormalization(a, s, w, wc)', 1),
        ('o, "", "", t = com.microsoft.SkipLayerNormalization(a, s, w, wb, wc)', 2),
    ],
)
@pytest.mark.parametrize("dtype", ["float", "float16"])
def test_layer_norm_weights_are_split_with_normalized_axis(node, rounds, dtype):
    x, w = f"{dtype}[B,3,64]", f"{dtype}[64]"
    text = f"({x} a, {x} s, {w} w, {w} wb, {w} wc) => ({x} o, {x} t) {{ {node} }}"
    parts = partition_and_check(parse_test_model(text, 23), "a=y,_,x", "x=2,y=2", [{"B": 3}, {"B": 1}])
    assert count_collectives(parts) == {"AllReduce": rounds}
    assert get_weight_share(parts) <= 0.5


@pytest.mark.parametrize(("shard", "rounds"), [("_,3:x*4,_", 0), ("x,_,_", 0), ("_,_,x", 2), ("_,3*4:x,_", 2)])
@pytest.mark.parametrize(("opset", "weights"), [(18, 3), (21, 12)])
def test_group_norm_communicates_only_within_a_group(shard, rounds, opset, weights):
    text = f"""(float[B,12,S] a, float[{weights}] w, float[{weights}] wb) => (float[B,12,S] o)
        {{ o = GroupNormalization<num_groups=3>(a, w, wb) }}"""
    parts = partition_and_check(parse_test_model(text, opset), f"a={shard}", "x=4", [{"B": 2, "S": 3}])
    assert count_collectives(parts).total() == rounds
