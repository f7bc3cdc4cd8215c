"""Resampling ops with a batch and channels to split, which most of ONNX's own tests lack."""

from tests.support.onnx_cases import Sample

NEAREST = 'coordinate_transformation_mode="asymmetric", nearest_mode="floor"'


def make_resize(attributes, scales, opset=19):
    constants = f"<float[0] roi = {{}}, float[4] s = {{{scales}}}>"
    text = f"(float[2,3,H,5] a) => (float[] o) {constants} {{ o = Resize<{attributes}>(a, roi, s) }}"
    return Sample.parse(text, opset, H=7)


SAMPLES = [
    make_resize(NEAREST, "1,1,2,3", 11),
    make_resize('mode="linear"', "1,1,4,2"),
    make_resize('mode="cubic", exclude_outside=1', "1,1,2,0.7"),
    make_resize('mode="linear", coordinate_transformation_mode="align_corners"', "1,1,0.3,1"),
    Sample.parse(
        "(float[2,3,5] a) => (float[] o) <int64[2] s = {10,2}> { o = Resize<axes=[-1,0]>(a, , , s) }",
    ),
    Sample.parse("(float[2,3,4,4] a, float[2,5,3,2] g) => (float[] o) { o = GridSample(a, g) }"),
    Sample.parse("(float[3,2,3] a) => (float[] o) <int64[4] s = {3,1,4,5}> { o = AffineGrid(a, s) }"),
    Sample.parse(
        "(float[2,3,6,6] a, float[3,4] r, int64[3] i) => (float[] o) { o = RoiAlign<output_height=2>(a, r, i) }",
        r=[[0, 0, 3, 4], [1, 2, 5, 5], [2, 0, 4, 3]],
        i=[1, 0, 1],
    ),
    Sample.parse(
        "(float[2,3,6,6] a, float[3,5] r) => (float[] o) { o = MaxRoiPool<pooled_shape=[2,2]>(a, r) }",
        r=[[1, 0, 0, 3, 4], [0, 1, 2, 5, 5], [1, 2, 0, 4, 3]],
    ),
    Sample.parse(
        "(float[2,4,4,4] a, float[6,2,2,2] w, float[2,8,3,3] d, float[6] b, float[2,4,3,3] m) => (float[] o)"
        "{ o = DeformConv<group=2>(a, w, d, b, m) }"
    ),
    Sample.parse("(float[2,12,9] a) => (float[] o) <int64[2] s = {4,4}, int64[2] k = {2,2}> { o = Col2Im(a, s, k) }"),
    Sample.parse("(float[2,S,3,1] a) => (float[] o) { o = DFT<onesided=1>(a) }", 17, S=6),
    Sample.parse("(float[3,S,1] a, float[4] w) => (float[] o) <int64 step = {2}> { o = STFT(a, step, w) }", S=11),
]
