"""Convolution and recurrent weights are split with the minimal number of collectives."""

from tests.support.graphs import count_collectives, get_planned_layout, get_weight_share, partition_and_check


def test_two_convolutions_need_one_all_reduce():
    text = """(float[2,4,6,6] a, float[8,4,3,3] w1, float[4,8,3,3] w2, float[4] wb) => (float[] o) {
        h = Conv(a, w1)  g = Relu(h)  p = MaxPool<kernel_shape=[2,2]>(g)  o = Conv(p, w2, wb) }"""
    parts = partition_and_check(text, "w1=x,_,_,_")
    assert count_collectives(parts) == {"AllReduce": 1}
    assert get_weight_share(parts) < 0.52


def test_depthwise_convolution_keeps_uneven_channel_split():
    text = """(float[1,3,6] a, float[5,3,1] w1, float[10,1,3] w2) => (float[] o) {
        h = Conv(a, w1)  o = Conv<group=5>(h, w2) }"""
    parts = partition_and_check(text, "w1=x,_,_")
    assert not count_collectives(parts)
    assert get_planned_layout(parts, "o") == "_,5:x*2,_"


def test_bidirectional_lstm_is_split_by_direction():
    text = """(float[S,1,3] a, float[2,16,3] w, float[2,16,4] wr) => (float[] o) {
        o = LSTM<hidden_size=4, direction="bidirectional">(a, w, wr) }"""
    parts = partition_and_check(text, "w=x,_,_", feeds=[{"S": 5}])
    assert not count_collectives(parts)
    assert get_weight_share(parts) == 0.5
