"""Op variants that exporters produce and ONNX's node tests lack."""

from tests.support.onnx_cases import Sample

SAMPLES = [
    Sample.parse("(float[6,1,4] a, float[5,4] b) => (float[6,5,4] o) { o = Add(a, b) }"),
    Sample.parse("(int32[5] a) => (int32[5] o) <int32 d = {2}> { o = Div(a, d) }"),
    Sample.parse("(float[2,1,4,6] a, float[3,6,5] b) => (float[2,3,4,5] o) { o = MatMul(a, b) }"),
    Sample.parse("(float[6] a, float[6,4] b) => (float[4] o) { o = MatMul(a, b) }"),
    Sample.parse("(float[6,4] a, float[5,6] b, float[5] c) => (float[4,5] o) { o = Gemm<transA=1,transB=1>(a, b, c) }"),
    Sample.parse("(float[B,S,12] a) => (float[B,S,3,4] o) <int64[4] s = {0,-1,3,4}> { o = Reshape(a, s) }", B=3, S=2),
    Sample.parse("(float[B,3,S] a) => (float[N,S] o) { o = Flatten<axis=2>(a) }", 11, B=2, S=2),
    Sample.parse("(float[4,6] a) => (float[6,4] o) <int64[2] s = {6,4}> { o = Reshape(a, s) }", 11),
    Sample.parse("(float[3,1,2] a) => (float[3,2] o) { o = Squeeze(a) }"),
    Sample.parse("(float[2,18] a) => (float[2,12] q, float[2,6] k) { q, k = Split<axis=1, split=[12,6]>(a) }", 11),
    Sample.parse("(float[2,4] a, float[2,8] b) => (float[2,12] o) { o = Concat<axis=-1>(a, b) }"),
    Sample.parse("(float[12,3] a) => (float[4,3] o) <int64[1] lo = {4}, int64[1] hi = {8}> { o = Slice(a, lo, hi) }"),
    Sample.parse(
        "(float[B,6] a, int64[1] lo) => (float[B,N] o) <int64[1] hi = {9}, int64[1] x = {1}> { o = Slice(a,lo,hi,x) }",
        B=2,
        lo=[2],
    ),
    Sample.parse("(float[3,1] a) => (float[2,3,4] o) <int64[3] s = {2,1,4}> { o = Expand(a, s) }"),
    Sample.parse(
        "(float[2,7,3] a, int64[2,2] i) => (float[2,2,2,3] o) { o = Gather<axis=1>(a, i) }", i=[[0, -7], [6, -2]]
    ),
    Sample.parse("(int8[7,2] a, int32 i) => (int8[2] o) { o = Gather(a, i) }", 11, i=-1),
    Sample.parse("(bool[7] a, int64[3] i) => (bool[3] o) { o = Gather(a, i) }"),
    Sample.parse("(float[4,3,2] a) => (float[4,3,2] o) { o = Softmax(a) }", 11),
]
