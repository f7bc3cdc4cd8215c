"""Reductions and cumulative sums along split dims, on values for which a naive split is wrong."""

import numpy as np
import pytest

from autoparallel.ops.reductions import REDUCE_OPS
from tests.support.graphs import count_collectives, parse_test_model, partition_and_check

NAN, INF = np.nan, np.inf


def build_reduce_model(op_type, dtype="float"):
    return parse_test_model(f"({dtype}[B,N] a) => ({dtype}[B] o) {{ o = {op_type}<axes=[1], keepdims=0>(a) }}", 11)


def make_feeds(*arrays):
    return [{"a": array} for array in arrays]


@pytest.mark.parametrize("op_type", REDUCE_OPS)
def test_infinities_empty_shards_and_empty_tensors(op_type):
    special = [[-INF, -INF, -INF, -INF], [1, 2, INF, 3], [1, 2, 3, -INF], [INF, 1, 2, -INF], [500, 1, 2, 501]]
    # ONNX Runtime's ReduceMax and ReduceMin keep or skip a NaN depending on its index.
    nans = [[NAN] * 4] + ([] if op_type in ("ReduceMax", "ReduceMin") else [[1, 2, 3, NAN]])
    feeds = make_feeds(special + nans, [[3, 2]], np.zeros((2, 0)), np.zeros((0, 4)))
    parts = partition_and_check(build_reduce_model(op_type), "a=y,x", "x=3,y=2", feeds)
    assert count_collectives(parts) == {"AllReduce": 2 if op_type == "ReduceLogSumExp" else 1}


@pytest.mark.parametrize("op_type", REDUCE_OPS)
def test_integers_truncate_and_saturate_only_at_the_end(op_type):
    big = 2**30
    a = [[1, 1, 3, 2, 3, 2], [-1, -2, -4, 1, 9, 1], [big] * 6, [big, big, big, -big, -big, 5 - big], [5, 5, 4, 4, 4, 5]]
    partition_and_check(build_reduce_model(op_type, "int32"), "a=_,x", feeds=make_feeds(a))


@pytest.mark.parametrize("op_type", ["ReduceSum", "ReduceMean", "ReduceL2"])
def test_half_precision_has_a_wider_accumulator(op_type):
    partition_and_check(
        build_reduce_model(op_type, "float16"),
        "a=_,x",
        feeds=make_feeds([[4e4, 4e4, -4e4, -3e4]], [[2048, 1, -2048, 0]]),
    )


@pytest.mark.parametrize("kind", ["Sum", "Max", "Min", "Prod"])
def test_partial_result_is_reduced_locally_before_all_reduce(kind):
    text = f"(float[4,6] a) => (float o) {{ r = Reduce{kind}<axes=[1]>(a)  o = Reduce{kind}<keepdims=0>(r) }}"
    (traffic,) = partition_and_check(parse_test_model(text, 11), "a=_,x").summary.collectives
    assert (traffic.kind, traffic.count, traffic.bytes) == ("AllReduce", 1, 4)


def test_several_split_axes_take_one_collective():
    parts = partition_and_check(
        "(float[2,3,5,7] a) => (float[2,3,1,1] o) { o = GlobalAveragePool(a) }", "a=_,_,x,y", "x=2,y=3"
    )
    assert count_collectives(parts) == {"AllReduce": 1}


def test_a_reduction_over_no_axes_stays_local():
    assert not count_collectives(
        partition_and_check("(float[5] a) => (float[5] o) { o = ReduceL2<noop_with_empty_axes=1>(a) }", "a=x")
    )


@pytest.mark.parametrize("attributes", ["", "<exclusive=1>", "<reverse=1>", "<exclusive=1, reverse=1>"])
def test_cumsum_of_large_integers_is_exact(attributes):
    text = f"(int64[B,N] a) => (int64[B,N] o) <int64 d = {{1}}> {{ o = CumSum{attributes}(a, d) }}"
    parts = partition_and_check(text, "a=_,x", "x=3", make_feeds([[2**60, 1, 2, 3, 4]], [[1, 2]], np.zeros((1, 0))))
    assert count_collectives(parts) == {"AllGather": 1}
