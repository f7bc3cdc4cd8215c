"""Bidirectional recurrent layers, with initial states and sequences of different lengths."""

from tests.support.onnx_cases import Sample

BIDIRECTIONAL = 'hidden_size=2, direction="bidirectional"'

SAMPLES = [
    Sample.parse(
        "(float[4,B,3] a, float[2,8,3] w, float[2,8,2] wr, float[2,16] wb, int32[B] n, float[2,B,2] h, float[2,B,2] c,"
        "float[2,6] wp) => (float[] y, float[] yh, float[] yc) "
        f"{{ y, yh, yc = LSTM<{BIDIRECTIONAL}>(a,w,wr,wb,n,h,c,wp) }}",
        B=3,
        n=[4, 2, 0],
    ),
    Sample.parse(
        "(float[4,3,3] a, float[2,6,3] w, float[2,6,2] wr, int32[3] n, float[2,3,2] h) => (float[] y, float[] yh)"
        f'{{ y, yh = GRU<{BIDIRECTIONAL}, activations=["Sigmoid","Tanh","Tanh","Relu"]>(a, w, wr, , n, h) }}',
        11,
        n=[1, 4, 0],
    ),
    Sample.parse(
        "(float[4,3,3] a, float[2,2,3] w, float[2,2,2] wr, int32[3] n, float[2,3,2] h) => (float[] y, float[] yh)"
        f"{{ y, yh = RNN<{BIDIRECTIONAL}>(a, w, wr, , n, h) }}",
        n=[0, 4, 2],
    ),
]
