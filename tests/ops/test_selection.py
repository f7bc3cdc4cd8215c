"""ArgMax, ArgMin and TopK along a split dim."""

import numpy as np
import pytest

from tests.support.graphs import count_collectives, get_planned_layout, partition_and_check


def make_feeds_with_ties(rows, columns, choices=(0, 1, 2)):
    return {"a": np.random.default_rng(columns).choice(choices, (rows, columns))}


@pytest.mark.parametrize("op_type", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("last", [0, 1])
def test_ties_and_nans_match_reference(op_type, last):
    text = f"(float[B,N] a) => (int64[B] o) {{ o = {op_type}<axis=1, keepdims=0, select_last_index={last}>(a) }}"
    feeds = [
        make_feeds_with_ties(40, 11),
        make_feeds_with_ties(1, 2),
        make_feeds_with_ties(60, 7, (0, 1, np.nan, np.nan)),
        make_feeds_with_ties(30, 5, (0, np.inf, -np.inf)),
    ]
    assert count_collectives(partition_and_check(text, "a=y,x", "x=3,y=2", feeds)) == {"AllGather": 1}


def test_arg_max_of_integers_beyond_float64_precision():
    partition_and_check(
        "(int64[4] a) => (int64[1] o) { o = ArgMax(a) }", "a=x", feeds=[{"a": [0, 2**60, 2**60 + 1, 0]}]
    )


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_with_ties_and_shards_shorter_than_k(largest):
    text = f"""(float[B,N] a) => (float[B,3] v, int64[B,3] i) <int64[1] k = {{3}}>
        {{ v, i = TopK<largest={largest}>(a, k) }}"""
    parts = partition_and_check(
        text,
        "a=_,x+y",
        "x=2,y=2",
        [make_feeds_with_ties(9, 23), make_feeds_with_ties(9, 6), make_feeds_with_ties(2, 3)],
    )
    assert count_collectives(parts) == {"AllGather": 1}


def test_top_k_whose_k_is_a_dynamic_size():
    text = """(float[2,N] a, float[K] b) => (float[2,K] v, int64[2,K] i) { k = Shape(b)  v, i = TopK(a, k) }"""
    parts = partition_and_check(text, "a=_,x", "x=3", [{"N": 9, "K": 4}, {"N": 2, "K": 2}, {"N": 5, "K": 0}])
    assert count_collectives(parts) == {"AllGather": 1}


def test_top_k_with_data_dependent_k_splits_batch():
    text = "(float[B,7] a, int64[1] k) => (float[B,K] v, int64[B,K] i) { v, i = TopK(a, k) }"
    assert not count_collectives(partition_and_check(text, "a=x,_", feeds=[{"B": 3, "k": [2]}, {"B": 1, "k": [4]}]))


def test_arg_max_does_not_gather_logits():
    text = "(float[2,16] h, float[16,4001] w) => (int64[2,1] token) { l = MatMul(h, w)  token = ArgMax<axis=1>(l) }"
    parts = partition_and_check(text, mesh="tp=2")
    assert get_planned_layout(parts, "l") == "_,tp"
    assert sum(traffic.bytes for traffic in parts.summary.collectives) <= 64
