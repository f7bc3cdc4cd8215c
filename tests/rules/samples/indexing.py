"""Indexing and movement, at sizes that split unevenly, with negative indices, and at old opsets."""

from tests.support.onnx_cases import Sample

ELEMENTS = "float[5,3] a, int64[4,3] i, float[4,3] u"
ROWS = [[0, -1, 2], [4, 0, -5], [-3, 1, 3], [1, 2, 1]]
CACHE = "(float[2,3,7,2] a, float[2,3,3,2] u, int64[2] i) => (float[2,3,7,2] o)"


def make_einsum(equation, *shapes, opset=21, **sizes):
    inputs = ", ".join(f"float{shape} a{index}" for index, shape in enumerate(shapes))
    names = ", ".join(f"a{index}" for index in range(len(shapes)))
    return Sample.parse(f'({inputs}) => (float[] o) {{ o = Einsum<equation="{equation}">({names}) }}', opset, **sizes)


def make_slice(shape, starts, ends, steps, opset=21, **sizes):
    bounds = {"lo": starts, "hi": ends, "x": range(len(steps)), "by": steps}
    constants = ", ".join(f"int64[{len(steps)}] {name} = {{{str(list(v))[1:-1]}}}" for name, v in bounds.items())
    return Sample.parse(
        f"(float{shape} a) => (float[] o) <{constants}> {{ o = Slice(a, lo, hi, x, by) }}", opset, **sizes
    )


def make_pad(mode, shape, pads, **sizes):
    text = f'(float{shape} a) => (float[] o) <int64[4] p = {{{pads}}}> {{ o = Pad<mode="{mode}">(a, p) }}'
    return Sample.parse(text, **sizes)


SAMPLES = [
    make_slice("[9,7]", [-2, 1], [0, 99], [-2, 3], opset=11),
    make_slice("[5,8]", [9, 4], [-99, 8], [-1, 1]),
    make_slice("[H,W]", [1, 0], [-1, 2**62], [1, 2], H=3, W=9),
    make_slice("[H,3]", [-2], [2**62], [1], H=7),
    make_pad("constant", "[3,W]", "7,0,1,9", W=2),
    make_pad("edge", "[H,2]", "6,1,0,5", H=3),
    make_pad("reflect", "[H,7]", "3,0,1,6", H=5),
    Sample.parse("(float[1,3] a, float[0,3] b, float[6,3] c) => (float[7,3] o) { o = Concat<axis=0>(a, b, c) }", 11),
    Sample.parse("(float[2,P] a, float[2,S] b) => (float[2,T] o) { o = Concat<axis=1>(a, b) }", P=0, S=3),
    Sample.parse("(float[2,P] a, float[2,S] b) => (float[2,T] o) { o = Concat<axis=1>(a, b) }", P=6, S=1),
    Sample.parse(
        "(float[7,2] a) => (float[1,2] p, float[0,2] q, float[6,2] r) { p, q, r = Split<split=[1,0,6]>(a) }", 11
    ),
    Sample.parse("(float[N,2] a) => (float[P,2] p, float[Q,2] q) { p, q = Split<num_outputs=2>(a) }", N=7),
    make_einsum("...ik, ...kj -> ...ji", "[2,1,4,6]", "[1,3,6,5]", opset=12),
    make_einsum("bik,kj,j", "[B,3,K]", "[K,4]", "[4]", B=2, K=5),
    make_einsum("iij,kj->ik", "[3,3,4]", "[2,1]"),
    make_einsum("Ab,bc,->cA", "[3,4]", "[4,2]", ""),
    Sample.parse("(float[5,2,2] a) => (float[5] o) { o = Det(a) }", 11),
    Sample.parse("(float[5,3] a, int32[4,3] i) => (float[4,3] o) { o = GatherElements(a, i) }", 11, i=ROWS),
    Sample.parse("(int8[4,5,3] a, int64[2,3,3] i) => (int8[2,3,3] o) { o = GatherElements<axis=-2>(a, i) }"),
    Sample.parse(
        "(float[5,4,3] a, int64[3,2] i) => (float[3,3] o) { o = GatherND(a, i) }", 11, i=[[4, -1], [-5, 0], [2, 2]]
    ),
    Sample.parse("(bool[3,4,5] a, int64[3,2,2] i) => (bool[3,2] o) { o = GatherND<batch_dims=1>(a, i) }"),
    Sample.parse("(float[N,3] a, int64[1] i) => (float[3] o) { o = GatherND(a, i) }", N=5, i=[-2]),
    Sample.parse(f"({ELEMENTS}) => (float[5,3] o) {{ o = ScatterElements(a, i, u) }}", 11, i=ROWS),
    Sample.parse(f'({ELEMENTS}) => (float[5,3] o) {{ o = ScatterElements<reduction="add">(a, i, u) }}'),
    Sample.parse(f'({ELEMENTS}) => (float[5,3] o) {{ o = ScatterElements<reduction="max">(a, i, u) }}'),
    Sample.parse(
        "(float[4,5] a, int32[1,2] i, float[1,2] u) => (float[4,5] o) { o = ScatterElements<axis=1>(a, i, u) }",
        i=[[-1, 1]],
    ),
    Sample.parse(
        "(float[5,4,3] a, int64[3,2] i, float[3,3] u) => (float[5,4,3] o) { o = ScatterND(a, i, u) }",
        11,
        i=[[4, -1], [-5, 0], [2, 2]],
    ),
    Sample.parse(
        '(float[N,3] a, int64[2,4,1] i, float[2,4,3] u) => (float[N,3] o) { o = ScatterND<reduction="add">(a, i, u) }',
        N=5,
    ),
    Sample.parse(f"{CACHE} {{ o = TensorScatter(a, u, i) }}", 24, i=[4, 1]),
    Sample.parse(f'{CACHE} {{ o = TensorScatter<mode="circular">(a, u, i) }}', 24, i=[6, 15]),
    Sample.parse(
        "(float[B,T] a, float[B,S] u) => (float[B,T] o) { o = TensorScatter<axis=1>(a, u) }", 24, B=2, T=5, S=3
    ),
    Sample.parse(
        "(int64[2,3] i, float[2] v) => (float[2,7,3] o) <int64 d = {7}> { o = OneHot<axis=1>(i, d, v) }",
        11,
        i=[[0, -7, 6], [7, -8, -2]],
    ),
    Sample.parse("(int64[4] i, int64 d, float[2] v) => (float[4,N] o) { o = OneHot(i, d, v) }", d=3),
    Sample.parse("(float[3,5] a, bool[4] c) => (float[3,N] o) { o = Compress<axis=-1>(a, c) }", 11, c=[1, 0, 1, 1]),
    Sample.parse("(float[3,5] a, bool[3] c) => (float[N,5] o) { o = Compress<axis=0>(a, c) }", c=[0, 0, 0]),
    Sample.parse("(float[4,3,2] a, int64[3] n) => (float[4,3,2] o) { o = ReverseSequence(a, n) }", 11, n=[4, 1, 3]),
    Sample.parse("(float[2,5,7] a, int64 k) => (float[2,5,7] o) { o = Trilu<upper=0>(a, k) }", 14, k=-1),
    Sample.parse("(float[M,N] a) => (float[M,N] o) { o = Trilu(a) }", M=5, N=4),
    Sample.parse("(int32[M,5] a) => (float[M,5] o) { o = EyeLike<k=-1, dtype=1>(a) }", 11, M=4),
    Sample.parse(
        '(float[B,5] a) => (float[B,8] o) <int64[4] p = {0,2,0,1}> { o = Pad<mode="reflect">(a, p) }', 11, B=3
    ),
    Sample.parse("(float[3,5] a, float v) => (float[3,5] o) <int64[4] p = {0,-1,0,1}> { o = Pad(a, p, v) }"),
    Sample.parse('(float[3,5] a, int64[2] p) => (float[3,N] o) <int64[1] x = {-1}> { o = Pad(a, p, "", x) }', p=[1, 2]),
    Sample.parse("(float[B,5,3] a) => (float[B,2,3] o) <int64[1] s = {2}> { o = CenterCropPad<axes=[1]>(a, s) }", B=3),
    Sample.parse("(float[2,12,H,3] a) => (float[2,3,N,6] o) { o = DepthToSpace<blocksize=2>(a) }", 11, H=3),
    Sample.parse('(float[2,12,2,3] a) => (float[2,3,4,6] o) { o = DepthToSpace<blocksize=2, mode="CRD">(a) }'),
    Sample.parse("(float[2,C,2,3] a) => (float[2,N,4,6] o) { o = DepthToSpace<blocksize=2>(a) }", C=8),
    Sample.parse("(float[2,3,H,6] a) => (float[2,12,N,3] o) { o = SpaceToDepth<blocksize=2>(a) }", 11, H=4),
]
