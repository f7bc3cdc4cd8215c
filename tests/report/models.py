"""Small models in which a collective or a weight is in a different block or rank than the op that causes it."""

LOOP = """(float[4,8] x, int64 trips, float[8,8] w0, float[8,8] w1) => (float[4,8] y) <float limit = {1}> {
    y = Loop<body = g(int64 i, bool c, float[4,8] h) => (bool go, float[4,8] b) {
        a = MatMul(h, w0) b = MatMul(a, w1) most = ReduceMax<keepdims=0>(b) go = Greater(most, limit)
    }>(trips, , x) }"""

CARRIED = """(float[4,8] x, int64 trips, float[8,8] w0, float[8,8] w1) => (float[4,8] o) {
    y = Loop<body = g(int64 i, bool c, float[4,8] h) => (bool go, float[4,8] b) {
        a = MatMul(h, w0) s = MatMul(h, w1) b = Add(a, s) go = Identity(c)
    }>(trips, , x)  o = Tanh(y) }"""

OUTER_VALUE = """(float[8,8] x, bool c) => (float o) { h = Relu(x)
    o = If(c) <then_branch = yes () => (t) { t = Det(h) }, else_branch = no () => (e) { e = ReduceSum<keepdims=0>(x) }>
}"""

BIASES = """(float[4,32] a, float[32,32] w1, float[32] w2, float[32,32] w3, float[32] w4, float[32] w5)
    => (float[4,32] o) { p = Gemm(a, w1, w2)  b = Softmax(w4)  q = Gemm(a, w3, b)  t = Tanh(p)  u = Tanh(q)
                         m = Mul(t, u)  o = Add(m, w5) }"""
