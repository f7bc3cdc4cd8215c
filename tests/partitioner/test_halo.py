"""Spatial splits: ranks send each other the edges of their shards, and nothing is gathered."""

import random

import pytest

from tests.support.graphs import count_collectives, get_planned_layout, parse_test_model, partition_and_check


def has_only_halo_exchanges(parts):
    return set(count_collectives(parts)) <= {"Send", "Recv"}


def count_received_bytes(parts):
    return sum(traffic.bytes for traffic in parts.summary.collectives if traffic.kind == "Recv")


def test_rank_receives_one_row_from_each_neighbor():
    parts = partition_and_check(
        "(float[1,2,12,8] a, float[3,2,3,3] w) => (float[] o) { o = Conv<pads=[1,1,1,1]>(a, w) }", "a=_,_,x,_", "x=3"
    )
    assert count_collectives(parts) == {"Send": 2, "Recv": 2}
    assert count_received_bytes(parts) == 2 * (2 * 8) * 4
    assert get_planned_layout(parts, "o") == "_,_,x,_"


def test_windows_aligned_with_shard_boundaries_need_no_exchange():
    parts = partition_and_check(
        "(float[1,2,16] a, float[3,2,4] w) => (float[] o) { o = Conv<strides=[4]>(a, w) }", "a=_,_,x"
    )
    assert not count_collectives(parts)
    assert get_planned_layout(parts, "o") == "_,_,x"


@pytest.mark.parametrize("length", ["9", "S"])
def test_a_halo_may_be_wider_than_a_shard(length):
    text = f"(float[1,2,{length}] a, float[2,2,5] w) => (float[] o) {{ o = Conv<pads=[6,6], dilations=[3]>(a, w) }}"
    assert has_only_halo_exchanges(partition_and_check(text, "a=_,_,x", "x=4", [{"S": size} for size in (1, 3, 9, 40)]))


def test_corner_halos_in_three_dims_with_an_empty_batch_shard():
    text = """(float[B,2,D,6,5] a, float[2,2,3,3,2] w) => (float[] o) {
        c = Conv<pads=[1,1,0,1,1,1]>(a, w)  o = MaxPool<kernel_shape=[2,3,2], strides=[1,2,1], ceil_mode=1>(c) }"""
    assert has_only_halo_exchanges(partition_and_check(text, "a=x,_,y,z,_", "x=2,y=2,z=2", [{"B": 1, "D": 5}]))


def test_rank_without_a_halo_agrees_on_the_loop_condition():
    text = """(float[1,1,11] a, int64 n) => (float[] o) <float zero = {0}> { o = Loop(n, , a) <
        body = body(int64 i, bool go, float[1,1,11] x) => (bool on, float[1,1,11] y) {
            p = MaxPool<kernel_shape=[2], strides=[2]>(x)  m = ReduceMax<keepdims=0>(p)  y = Add(x, m)
            s = ReduceSum<keepdims=0>(w)  r = Sin(s)  e = Exp(r)  on = Greater(e, zero) }> }"""
    model = parse_test_model(text.replace("int64 n", "int64 n, float[3] w"))
    assert "AllGather" not in count_collectives(partition_and_check(model, "a=_,_,x x=_,_,x", "x=4", [{"n": 2}]))


def test_an_encoder_and_a_decoder_stay_split():
    text = """(float[1,2,H,4] a, float[2,2,3,3] w1, float[2,2,4,4] w2) => (float[] o) <float[4] s = {1,1,2,2}> {
        down = Conv<pads=[1,1,1,1], strides=[2,2]>(a, w1)  up = ConvTranspose<pads=[1,1,1,1], strides=[2,2]>(down, w2)
        wide = Resize<mode="linear">(down, , s)  o = Add(up, wide) }"""
    parts = partition_and_check(text, "a=_,_,x,_", "x=3", [{"H": 2}, {"H": 11}])
    assert has_only_halo_exchanges(parts)
    assert get_planned_layout(parts, "o") == "_,_,x,_"


def test_quantized_sums_are_reduced_before_rounding():
    text = """(uint8[1,4,9] a, int8[3,4,3] w, int8[3] wz, int32[3] wb) => (uint8[] o)
        <float s = {0.02}, float[3] each = {0.01, 0.02, 0.03}, uint8 z = {50}, float coarse = {0.07}>
        { o = QLinearConv<pads=[1,1]>(a, s, z, w, each, wz, coarse, z, wb) }"""
    assert count_collectives(partition_and_check(text, "a=_,x,y", "x=2,y=2")) == {"AllReduce": 1, "Send": 1, "Recv": 1}


@pytest.mark.parametrize("seed", range(10))
def test_random_window_geometry(seed):
    rng = random.Random(seed)
    op = ("Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool")[seed % 5]
    kernel_size = rng.randint(2, 4)
    stride = rng.randint(1, kernel_size)
    pads = f"pads=[{rng.randrange(kernel_size)},{rng.randrange(kernel_size)}], dilations=[{rng.randint(1, 2)}]"
    attributes = [f"kernel_shape=[{kernel_size}], strides=[{stride}]"]
    attributes.append(rng.choice([pads, pads, 'auto_pad="SAME_UPPER"', 'auto_pad="SAME_LOWER"']))
    attributes += [f"ceil_mode={rng.randint(0, 1)}"] * ("Pool" in op)
    attributes += [f"count_include_pad={rng.randint(0, 1)}"] * (op == "AveragePool")
    attributes += [f"output_padding=[{rng.randrange(stride)}]"] * (op == "ConvTranspose")
    node = f"o = {op}<{', '.join(attributes)}>(a{', w' * ('Conv' in op)})"
    for length, feeds in ((rng.randint(7, 15), [{}]), ("S", [{"S": 7}, {"S": 12}])):
        text = f"(float[1,2,{length}] a, float[2,2,{kernel_size}] w) => (float[] o) {{ {node} }}"
        assert has_only_halo_exchanges(partition_and_check(text, "a=_,_,x", "x=3", feeds))
