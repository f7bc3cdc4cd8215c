import numpy as np
import pytest

import autoparallel as ap
from autoparallel.runtime import run_in_process
from tests.support.graphs import (
    count_collectives,
    get_planned_layout,
    get_weight_share,
    make_random_feeds,
    parse_test_model,
    partition_and_check,
    run_reference_model,
)

INDEXING_MODELS = {
    "Gather": "(float[7,2] a, int64[1] i) => (float[1,2] o) { o = Gather(a, i) }",
    "GatherElements": "(float[7] a, int64[1] i) => (float[1] o) { o = GatherElements(a, i) }",
    "GatherND": "(float[7,2] a, int64[1] i) => (float[2] o) { o = GatherND(a, i) }",
    "ScatterElements": "(float[7] a, int64[1] i, float[1] u) => (float[7] o) { o = ScatterElements(a, i, u) }",
    "ScatterND": "(float[7,2] a, int64[1] i, float[2] u) => (float[7,2] o) { o = ScatterND(a, i, u) }",
}


def assert_fails_like_unsplit(model, parts, directory, **overrides):
    feeds = make_random_feeds(model, **overrides)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run_reference_model(model, feeds)
    parts.save(directory)
    with pytest.raises(Exception, match=r"out of (data )?bounds|table has 7 entries"):
        run_in_process(directory, feeds)


@pytest.mark.parametrize("op_type", INDEXING_MODELS)
def test_valid_global_indices_work_and_out_of_range_ones_fail(op_type, tmp_path):
    model = parse_test_model(INDEXING_MODELS[op_type])
    shardings = "a=x" if "Elements" in op_type else "a=x,_"
    parts = partition_and_check(model, shardings, "x=3", [{"i": [index]} for index in (-7, -3, 0, 2, 3, 6)])
    assert count_collectives(parts).total() == ("Gather" in op_type)
    assert not count_collectives(parts)["AllGather"]
    for index in (7, -8):
        assert_fails_like_unsplit(model, parts, tmp_path, i=[index])


def test_tensor_scatter_on_split_axis_needs_no_collective(tmp_path):
    text = "(float[2,7,3] a, float[2,2,3] u, int64[2] i) => (float[2,7,3] o) { o = TensorScatter(a, u, i) }"
    model = parse_test_model(text, 24)
    parts = partition_and_check(model, "a=_,x,_", "x=3", [{"i": [2, 5]}])
    assert (get_planned_layout(parts, "o"), count_collectives(parts)) == ("_,x,_", {})
    for start in (6, -1):
        assert_fails_like_unsplit(model, parts, tmp_path, i=[0, start])


def test_masked_remote_rows_do_not_propagate_nan():
    rows = np.array([np.nan, 1, np.inf, 2], np.float32)
    text = "(float[4] a, int64[2] i) => (float[2] o) { o = GatherElements(a, i) }"
    assert not count_collectives(partition_and_check(text, "a=x", feeds=[{"a": rows, "i": [1, 3]}]))["AllGather"]


def test_scatter_add_of_split_updates_needs_one_all_reduce():
    text = """(float[5,4] a, int64[9] source, int64[9,1] target) => (float[5,4] o) {
        messages = Gather(a, source)  o = ScatterND<reduction="add">(a, target, messages) }"""
    assert count_collectives(partition_and_check(text, "source=x a=_,_ o=_,_")) == {"AllReduce": 1}


def test_one_hot_classes_follow_weight_split():
    text = """(int64[4] i, float[9,8] w) => (float[4,8] o) <int64 depth = {9}, float[2] v = {0, 1}> {
        hot = OneHot(i, depth, v)  o = MatMul(hot, w) }"""
    parts = partition_and_check(text, "w=x,_ o=_,_", "x=3", [{"i": [8, -9, 4, 20]}])
    assert (get_planned_layout(parts, "hot"), count_collectives(parts)) == ("_,x", {"AllReduce": 1})
    assert get_weight_share(parts) == pytest.approx(1 / 3)


def test_rank_with_empty_shard_gets_data_dependent_size():
    text = """(float[B,5] a, bool[5] keep) => (float[B,N] o, int64[2] shape) {
        kept = Compress<axis=1>(a, keep)  o = Relu(kept)  shape = Shape(o) }"""
    parts = partition_and_check(text, "a=x,_", "x=3", [{"B": 1, "keep": [1, 0, 1, 1, 0]}, {"B": 4, "keep": [0] * 5}])
    assert (get_planned_layout(parts, "o"), count_collectives(parts)) == ("x,_", {})


def test_op_without_rule_is_reported_with_reason():
    text = "(float[5,2] a) => (float[N,2] o) { o = Unique<axis=0>(a) }"
    (fallback,) = partition_and_check(text, "a=x,_").summary.replicated
    assert (fallback.op_type, fallback.reason) == ("Unique", "each entry is compared with all others")
    with pytest.raises(ap.AutoParallelError, match=fallback.reason):
        partition_and_check(text, "a=x,_", strict=True)
