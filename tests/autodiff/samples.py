"""Op variants with error-prone gradients that neither ONNX's tests nor the rule samples cover."""

import numpy as np

from tests.rules.samples.experts import make_moe
from tests.rules.samples.fused import MS, ROTARY, make_gqa, make_mha, make_sample
from tests.rules.samples.generative import make_linear_attention, make_multimodal_rotary
from tests.rules.samples.indexing import make_slice
from tests.support.onnx_cases import Sample


def make_sample_with_constants(inputs, constants, node, opset=21, **overrides):
    return Sample.parse(f"({inputs}) => (float[] o) <{constants}> {{ o = {node} }}", opset, **overrides)


def make_resize(attributes, target="float[4] s = {1, 1, 1.7, 0.6}", opset=21):
    operands = '"", "", s' if target.startswith("int64") else '"", s'
    return make_sample_with_constants("float[2,2,4,5] a", target, f"Resize<{attributes}>(a, {operands})", opset)


def make_convolution(op_type, attributes, x="[2,4,7,6]", kernel="[4,2,3,2]"):
    return make_sample(f"float{x} a, float{kernel} w, float[4] wb", f"{op_type}<group=2, {attributes}>(a, w, wb)")


def make_recurrent(op_type, attributes, gates, operands=""):
    inputs = f"float[4,2,3] a, float[1,{2 * gates},3] w, float[1,{2 * gates},2] wr, float[1,{4 * gates}] wb"
    return make_sample(inputs, f"{op_type}<hidden_size=2, {attributes}>(a, w, wr, wb{operands})", "y, last")


def make_loss(op_type, attributes):
    return make_sample("float[3,3,4] a, int64[3,4] i, float[3] w", f"{op_type}<{attributes}>(a, i, w)", w=[0.5, 1, 2])


POSITIVE = np.linspace(0.5, 2, 6).reshape(2, 3)
WIDE_RANGE = np.linspace(-5, 5, 12)

SAMPLES = [
    *(
        make_sample("float[3,1,4] a, float[2,1] b", f"{name}(a, b)")
        for name in ("Sub", "Mul", "Div", "Min", "Max", "Mean")
    ),
    make_sample("float[3,4] a", "Mul(a, a)"),
    make_sample("float[3,4] a, float[4] b", "Mod<fmod=1>(a, b)"),
    make_sample("bool[3,1] c, float[4] a, float[2,1,1] b", "Where(c, a, b)", c=[[1], [0], [1]]),
    make_sample("float[2,3] a, float w", "Pow(a, w)", a=POSITIVE, w=2),
    *(
        make_sample_with_constants("float[3,4] a", power, "Pow(a, p)")
        for power in ("float p = {2}", "int64 p = {3}", "float p = {4}")
    ),
    make_sample("float[12] a, float low, float high", "Clip(a, low, high)", a=WIDE_RANGE, low=-1, high=2),
    *(make_sample("float[12] a", f"{name}(a)", a=WIDE_RANGE) for name in ("Erf", "HardSwish", "HardSigmoid", "Mish")),
    make_sample("float[3,4] a, float b", "CastLike(a, b)"),
    Sample.parse("(float[3,4] a) => (float16[3,4] o) { o = Cast<to=10>(a) }"),
    Sample.parse("(float[3,4] a) => (double[3,4] o) { o = Cast<to=11>(a) }"),
    make_sample("float[2,3,4] a, float[4] b", "MatMul(a, b)"),
    make_sample("float[2,3,4] a, float[4,5] w", "MatMul(a, w)"),
    make_sample("float[4] a, float[2,4,5] b", "MatMul(a, b)"),
    make_sample("float[3,4] a, float[5,4] w, float[3,1] c", "Gemm<transB=1, alpha=0.5, beta=2.0>(a, w, c)"),
    make_sample("float[3,4] a, float[4,5] w", f'{MS}.FusedGemm<activation="LeakyRelu", activation_alpha=0.3>(a, w)'),
    make_sample("float[5,3] w, int64[2,4] i", "Gather(w, i)"),  # some rows are read twice
    make_sample("float[3,5,2] a, int64 i", "Gather<axis=1>(a, i)", i=-2),
    make_sample("float[3,4,2] a, int64[3,5,1] i", "GatherND<batch_dims=1>(a, i)"),
    make_sample("float[4,5] a, int64[2,3] i", "GatherElements<axis=1>(a, i)"),
    make_slice("[4,6]", [-3, 2], [-1, 99], [1, 1]),
    make_slice("[4,6]", [3, 5], [1, 2], [1, 1]),
    make_sample_with_constants("float[2,4] a", "int64[4] p = {0,2,1,3}", 'Pad<mode="wrap">(a, p)'),
    make_sample_with_constants("float[2,6] a", "int64[4] p = {0,-2,0,2}", 'Pad<mode="reflect">(a, p)'),
    make_sample_with_constants("float[2,3] a", "int64[2] r = {2,3}", "Tile(a, r)"),
    make_sample_with_constants("float[4,5] a", "int64[2] s = {7,2}", "CenterCropPad(a, s)"),
    make_sample_with_constants("float[2,3] a", "int64[1] x = {1}", "ReduceProd(a, x)"),
    make_sample("float[2,3,4] a", "ReduceMean(a)", opset=13),
    make_sample("float[2,3,4] a", "LogSoftmax(a)", opset=11),
    make_sample("float[2,3,4] a, float[3,4] w, float[4] wb", "LayerNormalization<axis=1>(a, w, wb)"),
    make_sample("float[3,4] a, float[3,4] s, float[4] w", f"{MS}.SkipLayerNormalization(a, s, w)", opset=11),
    make_sample("float[2,5,3,2] a", "LRN<size=3, alpha=0.7>(a)"),
    make_convolution("Conv", "strides=[2,3], dilations=[2,1], pads=[1,0,2,3]"),
    make_convolution("Conv", 'strides=[2,2], auto_pad="SAME_LOWER"'),
    make_convolution("Conv", 'strides=[4,4], auto_pad="SAME_UPPER"'),
    make_convolution("Conv", "strides=[1,2,1]", "[1,4,3,4,3]", "[4,2,2,2,1]"),
    make_convolution(
        "ConvTranspose", "strides=[2,3], dilations=[2,1], pads=[1,0,2,1], output_padding=[1,2]", "[2,4,3,2]"
    ),
    make_sample("float[2,3,5,4] a, float[3,1,3,2] w", "Conv<group=3, strides=[2,1], pads=[1,1,1,0]>(a, w)"),
    make_convolution("ConvTranspose", 'strides=[2,2], auto_pad="SAME_UPPER"', "[2,4,3,2]"),
    make_convolution("ConvTranspose", "strides=[2,2], output_shape=[6,3]", "[2,4,3,2]"),
    make_convolution(f"{MS}.FusedConv", 'activation="Clip", activation_params=[0.0,1.0]'),
    make_sample("float[2,2,6,5] a", "MaxPool<kernel_shape=[3,2], strides=[2,1], pads=[1,0,1,1], ceil_mode=1>(a)"),
    make_sample("float[2,2,6,5] a", "AveragePool<kernel_shape=[3,2], strides=[2,1], pads=[1,0,1,1]>(a)"),
    make_sample("float[2,2,6] a", "LpPool<kernel_shape=[3], strides=[2], p=3>(a)"),
    make_resize('mode="nearest", nearest_mode="floor", coordinate_transformation_mode="asymmetric"', opset=13),
    make_resize('mode="linear", coordinate_transformation_mode="align_corners"', "int64[4] s = {2, 2, 7, 3}"),
    make_resize('mode="cubic"', "float[4] s = {1, 1, 2, 2}"),
    *(make_loss(name, "ignore_index=1") for name in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")),
    make_recurrent("GRU", 'linear_before_reset=1, direction="reverse"', 3),
    make_recurrent("LSTM", 'activations=["Sigmoid","Softsign","Relu"]', 4),
    make_recurrent("LSTM", "clip=0.5", 4),
    make_mha("int32[3,4] m", '"", m', ", unidirectional=1", m=[[1, 1, 1, 1], [1, 1, 0, 0], [0, 0, 1, 1]]),
    make_mha("int32[3] m", '"", m', m=[4, 2, 1], keys="[3,6,8]", values="[3,6,8]"),
    make_gqa(1, 6, [4, 2], extra_inputs=", float[2,1,1,5] m", operands=', "", "", "", m', outputs="o, k2, v2"),
    make_gqa(1, 4, [3, 3], ", do_rotary=1", f"{ROTARY}, int64[2,1] p", ", wc, ws, p", p=[[2], [7]]),
    make_gqa(2, 0, [1, 1], ", do_rotary=1", f"{ROTARY}, int64[2,2] p", ", wc, ws, p", p=[[3, 7], [5, 6]]),
    make_multimodal_rotary("[2,4,24]", "num_heads=3, scale=0.5"),
    make_linear_attention(2, 2, 2, ", float[3,4,2] g", ", g", 'update_rule="gated", scale=0.3'),
    make_linear_attention(2, 1, 2, ", float[3,4,2] b", ', "", b', 'update_rule="delta"'),
    *(make_moe(f'activation_type="{name}", k=2', fused=1) for name in ("relu", "silu", "identity")),
    make_moe('activation_type="swiglu", swiglu_fusion=1, swiglu_limit=0.5, activation_beta=1.0, k=2'),
]
