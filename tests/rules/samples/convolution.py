"""Convolutions and pools with channels and groups to split, which ONNX's own tests lack."""

import numpy as np

from tests.support.onnx_cases import Sample

RANDOM = np.random.default_rng(0)

SAMPLES = [
    Sample.parse(
        "(float[2,4,7,5] a, float[6,4,3,2] w, float[6] b) => (float[] o) { o = Conv<pads=[1,0,2,1]>(a, w, b) }"
    ),
    Sample.parse("(float[2,6,S] a, float[12,2,3] w) => (float[] o) { o = Conv<group=3, strides=[2]>(a, w) }", 11, S=9),
    Sample.parse("(float[1,4,6] a, float[4,1,3] w, float[4] b) => (float[] o) { o = Conv<group=4>(a, w, b) }"),
    Sample.parse("(float[2,3,4,4] a, float[2,3,1,1] w) => (float[] o) { o = Conv(a, w) }"),
    Sample.parse(
        "(float[2,4,S] a, float[4,3,4] w, float[6] b) => (float[] o)"
        "{ o = ConvTranspose<group=2, strides=[2], pads=[1,1]>(a, w, b) }",
        S=5,
    ),
    Sample.parse(
        "(float[2,4,5,4] a, float[6,2,3,3] w, float[6] b, float[2,6,3,2] z) => (float[] o)"
        '{ o = com.microsoft.FusedConv<group=2, activation="Relu">(a, w, b, z) }'
    ),
    Sample.parse(
        "(uint8[2,4,5,4] a, uint8[6,2,3,3] w, uint8 az, uint8 wz) => (int32[] o)"
        "{ o = ConvInteger<group=2, pads=[1,1,1,1]>(a, w, az, wz) }"
    ),
    Sample.parse(
        "(uint8[2,4,5,4] a, uint8[6,2,3,3] w, float[6] ws, int32[6] b) => (uint8[] o)"
        "<float as = {0.02}, uint8 az = {47}, uint8 zero = {51}, float os = {0.03}, uint8 oz = {120}>"
        "{ o = QLinearConv<group=2, pads=[1,1,1,1]>(a, as, az, w, ws, zero, os, oz, b) }",
        ws=RANDOM.uniform(0.01, 0.03, 6),
        b=RANDOM.integers(-900, 900, 6),
    ),
    Sample.parse(
        "(int8[2,4,6] a, int8[3,4,3] w) => (int8[] o)"
        "<float s = {0.02}, int8 az = {47}, int8 z = {0}, float os = {0.1}>"
        "{ o = QLinearConv<pads=[1,1]>(a, s, az, w, s, z, os, az) }",
        11,
    ),
    Sample.parse("(float[3,4,5,4] a) => (float[] o, int64[] i) { o, i = MaxPool<kernel_shape=[2,2]>(a) }"),
    Sample.parse(
        "(float[2,3,S] a) => (float[] o)"
        "{ o = AveragePool<kernel_shape=[3], strides=[2], pads=[1,1], ceil_mode=1, count_include_pad=1>(a) }",
        S=8,
    ),
]
