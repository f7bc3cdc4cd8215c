"""The symbolic shapes of convolutions, pools and resampling ops match those of a real run."""

import pytest

import autoparallel as ap
from autoparallel.sharding.sizes import evaluate, get_symbols
from tests.support.graphs import make_random_feeds, parse_test_model, run_reference_model

CONSTANTS = "<float[3] up = {1,1,3}, float[3] down = {1,1,0.75}, float[3] third = {1,1,0.3333}, int64 two = {2}>"


def infer_output_shape(model):
    program = ap.load(model)
    return program.facts.infos[program.model.graph.outputs[0]].shape


def make_model(node, shape="1,2,S"):
    return parse_test_model(f"(float[{shape}] a, float[2,2,3] w) => (float[] o) {CONSTANTS} {{ o = {node} }}")


@pytest.mark.parametrize(
    ("node", "shape"),
    [
        ("Conv<strides=[2], dilations=[2], pads=[2,1]>(a, w)", "1,2,S"),
        ('Conv<strides=[4], auto_pad="SAME_LOWER">(a, w)', "1,2,S"),
        ("ConvTranspose<strides=[3], pads=[1,2], output_padding=[1]>(a, w)", "1,2,S"),
        ('ConvTranspose<strides=[2], auto_pad="SAME_UPPER">(a, w)', "1,2,S"),
        ('ConvTranspose<strides=[4], auto_pad="SAME_UPPER">(a, w)', "1,2,S"),
        ("MaxPool<kernel_shape=[7], strides=[7]>(a)", "1,2,S"),
        ("MaxPool<kernel_shape=[2], strides=[3], pads=[0,1], ceil_mode=1>(a)", "1,2,S"),
        ("AveragePool<kernel_shape=[3], strides=[2], pads=[1,1], ceil_mode=1>(a)", "1,2,S"),
        ("Resize(a, , up)", "1,2,S"),
        ("Resize(a, , down)", "1,2,S"),
        ("DFT<onesided=1>(a)", "2,S,1"),
        ("STFT(a, two, , two)", "2,S,1"),
        ("STFT(a, two, , two)", "2,S"),
    ],
)
def test_symbolic_shape_holds_at_every_length(node, shape):
    model = make_model(node, shape)
    sizes = infer_output_shape(model)
    for length in range(2, 16):
        expected = run_reference_model(model, make_random_feeds(model, S=length))["o"].shape
        assert tuple(evaluate(size, {"S": length}) for size in sizes) == expected


def test_strided_pool_and_strided_conv_have_equal_symbolic_shapes():
    pool, shortcut = "MaxPool<kernel_shape=[3], strides=[2], pads=[1,1]>(a)", "Conv<strides=[2], pads=[1,1]>(a, w)"
    assert infer_output_shape(make_model(pool)) == infer_output_shape(make_model(shortcut))


@pytest.mark.parametrize(
    "node", ["Resize(a, , third)", 'MaxPool<kernel_shape=[2], dilations=[3], auto_pad="SAME_UPPER">(a)']
)
def test_size_that_depends_on_rounding_or_the_runtime_gets_a_new_symbol(node):
    assert "S" not in get_symbols(infer_output_shape(make_model(node))[2])
