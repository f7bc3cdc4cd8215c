import pytest

import autoparallel as ap
from autoparallel.runtime import run_in_process
from tests.support.graphs import (
    count_collectives,
    get_planned_layout,
    make_random_feeds,
    parse_test_model,
    partition_and_check,
)

POINT_TO_POINT = {"Send", "Recv"}


def test_pad_and_slice_exchange_only_halos():
    text = """(float[60,4] a) => (float[61,4] o)
        <int64[4] pads = {2,0,2,0}, int64[1] lo = {1}, int64[1] hi = {-2}> {
        padded = Pad<mode="reflect">(a, pads)  o = Slice(padded, lo, hi) }"""
    parts = partition_and_check(text, "a=x,_", "x=3")
    assert (get_planned_layout(parts, "o"), set(count_collectives(parts))) == ("x,_", POINT_TO_POINT)
    assert sum(traffic.bytes for traffic in parts.summary.collectives) < 60 * 4 * 4 / 4


def test_concat_keeps_split_of_growing_axis():
    text = "(float[P,4] past, float[S,4] new) => (float[T,4] o) { o = Concat<axis=0>(past, new) }"
    parts = partition_and_check(
        text, "past=x,_", "x=3", [{"P": past, "S": new} for past, new in [(0, 5), (1, 1), (8, 1)]]
    )
    assert (get_planned_layout(parts, "o"), set(count_collectives(parts))) == ("x,_", POINT_TO_POINT)


def test_split_within_blocks_needs_no_communication():
    text = """(float[2,16] a) => (float[2,16] o) {
        low, high = Split<axis=1, num_outputs=2>(a)  o = Concat<axis=1>(high, low) }"""
    parts = partition_and_check(text, "a=_,2*8:x")
    assert (get_planned_layout(parts, "o"), count_collectives(parts)) == ("_,2*8:x", {})


def test_planned_slice_of_weight_needs_no_communication():
    text = """(float[61,1] a, float[101,1] w) => (float[61,1] o) <int64[1] lo = {3}, int64[1] hi = {64}> {
        part = Slice(w, lo, hi)  o = Mul(a, part) }"""
    assert count_collectives(partition_and_check(text, mesh="tp=2")) == {}


def test_trilu_and_eye_like_use_global_diagonal():
    text = "(float[N,N] a) => (float[N,N] o) { eye = EyeLike(a)  t = Trilu<upper=0>(a)  o = Add(t, eye) }"
    parts = partition_and_check(text, "a=x,y", "x=2,y=3", [{"N": 1}, {"N": 7}])
    assert (get_planned_layout(parts, "eye"), count_collectives(parts)) == ("x,y", {})


def test_send_is_not_matched_with_next_collective_of_same_ranks():
    text = "(float[3] a, float[4] b) => (float[7] o) { joined = Concat<axis=0>(a, b)  o = Neg(joined) }"
    assert count_collectives(partition_and_check(text, "a=x b=x joined=x o=_"))["AllGather"] == 1


@pytest.mark.parametrize(("operands", "size"), [("a, lengths", 8), ("a, lengths", 4), ("a", 5)])
def test_split_with_mismatched_lengths_fails(tmp_path, operands, size):
    model = parse_test_model(f"(float[S] a) => (y, z) <int64[2] lengths = {{3, 3}}> {{ y, z = Split({operands}) }}", 13)
    partition_and_check(model, "a=x", "x=3", [{"S": 6}]).save(tmp_path)
    with pytest.raises(ap.AutoParallelError, match="Split"):
        run_in_process(tmp_path, make_random_feeds(model, S=size))
