"""Variants of reductions, normalizations and random ops that ONNX's node tests lack."""

from tests.support.onnx_cases import Sample

SAMPLES = [
    Sample.parse("(float[4,3,5] a) => (float[3] o) { o = ReduceMean<axes=[0,-1], keepdims=0>(a) }", 11),
    Sample.parse("(float16[4,6] a) => (float16 o) { o = ReduceSum<keepdims=0>(a) }"),
    Sample.parse("(int32[4,6] a) => (int32[4,1] o) { o = ReduceL2<axes=[1]>(a) }", 13),
    Sample.parse("(int64[4,6] a) => (int64[4,1] o) { o = ReduceLogSumExp<axes=[1]>(a) }", 11),
    Sample.parse("(uint8[4,6] a) => (int64[4] o) { o = ArgMin<axis=-1, keepdims=0>(a) }", 11),
    Sample.parse("(float16[4,6] a) => (int64[1,6] o) { o = ArgMax<select_last_index=1>(a) }", 12),
    Sample.parse("(int32[6,3] a) => (int32[4,3] v, int64[4,3] i) <int64[1] k={4}> { v, i = TopK<axis=0>(a, k) }", 11),
    Sample.parse("(int64[6,3] a) => (int64[6,3] o) <int32 d = {0}> { o = CumSum<exclusive=1>(a, d) }", 11),
    Sample.parse("(float16[3,6] a) => (float16[3,6] o) <int64 d = {-1}> { o = CumProd<reverse=1>(a, d) }", 26),
    Sample.parse("(float[2,3,4,5] a) => (float[2,3,4,5] o) { o = MeanVarianceNormalization(a) }", 13),
    Sample.parse("(float[4,3] a) => (float[4,3] o) { o = Hardmax(a) }", 11),
    Sample.parse("(float16[3,6] a, float16[6] g) => (float16[3,6] o) { o = LayerNormalization(a, g) }"),
    Sample.parse(
        "(float[2,12,3] a, float[12] g, float[12] b) => (float[2,12,3] o)"
        "{ o = GroupNormalization<num_groups=3>(a, g, b) }"
    ),
    Sample.parse("(float[3,2,5] a) => (float[3,2,1] o) { o = GlobalLpPool<p=3>(a) }", 11),
    Sample.parse(
        "(float[3,6] a, float[6] g) => (float[3,6] o, float[3,1] s) { o, s = SimplifiedLayerNormalization(a, g) }",
        14,
    ),
    Sample.parse(
        """(float[3,2,6] a, float[1,2,6] s, float[6] g, float[6] b, float[6] c) => (float[3,2,6] o, float[3,2,6] t)
        { o, "", "", t = com.microsoft.SkipLayerNormalization(a, s, g, b, c) }"""
    ),
    Sample.parse(
        """(float[3,2,6] a, float[3,2,6] s, float[6] g) => (float[3,2,6] o, float[3,2,6] t)
        { o, "", "", t = com.microsoft.SkipSimplifiedLayerNormalization<epsilon=0.1>(a, s, g) }"""
    ),
    Sample.parse("() => (float[4,3] o) { o = RandomNormal<shape=[4,3]>() }"),
    Sample.parse("() => (float[4,3] o) { o = RandomUniform<shape=[4,3], seed=1.0>() }"),
    Sample.parse("(float[4,3] a) => (float[4,3] o) { o = RandomNormalLike<seed=1.0>(a) }"),
    Sample.parse("(int32[4,3] a) => (float[4,3] o) { o = RandomUniformLike<dtype=1>(a) }", 11),
    Sample.parse("(float[4,3] a) => (int32[4,2] o) { o = Multinomial<sample_size=2, seed=3.0>(a) }"),
]
