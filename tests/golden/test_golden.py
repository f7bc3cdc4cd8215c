"""The printed rank programs of telling cases. `scripts/test tests/golden --snapshot-update` renews them."""

import numpy as np
import pytest
from syrupy.extensions.single_file import SingleFileSnapshotExtension, WriteMode

from examples import control_flow
from tests.support.graphs import parse_test_model, partition_and_check


class Text(SingleFileSnapshotExtension):
    file_extension = "txt"
    _write_mode = WriteMode.TEXT


ROWS = [{"B": 1}, {"B": 5}]
GRADIENTS = """(float[6,4] a, float[4,4] w) => (float[4,4] o, float[4,4] p) {
    g = Gemm<transA=1>(a, a)  o = Sub(w, g)  h = MatMul(a, w)  k = Gemm<transA=1>(h, a)  p = Sub(w, k) }"""
CASES = {
    "mlp": (
        """(float[8,16] a, float[16,64] w1, float[64] wb, float[64,16] w2) => (float[8,16] o) {
        h = MatMul(a, w1)  b = Add(h, wb)  g = Gelu(b)  o = MatMul(g, w2) }""",
        {"shard": "a=dp,_ w1=_,tp", "mesh": "2x2"},
    ),
    "bias-counts-once": (
        "(float[4,16] a, float[6,16] w, float[6] wb) => (float[4,6] o) { o = Gemm<transB=1>(a, w, wb) }",
        {"shard": "a=_,x"},
    ),
    "partials-add-first": (
        """(float[4,16] a, float[16,6] w1, float[16,6] w2) => (float[4,6] o) {
        p = MatMul(a, w1)  q = MatMul(a, w2)  s = Add(p, q)  o = Tanh(s) }""",
        {"shard": "a=_,x o=x,_"},
    ),
    "all-to-all": ("(float[7,9] a) => (float[7,9] o) { o = Relu(a) }", {"shard": "a=x,_ o=_,x", "mesh": "x=3"}),
    "gather-inside-a-factor": ("(float[18] a) => (float[18] o) { o = Neg(a) }", {"shard": "a=3*3:x*2 o=_"}),
    "flatten-keeps-both-splits": (
        "(float[4,6,3] a) => (float[24,3] o) <int64[2] s = {-1,3}> { o = Reshape(a, s) }",
        {"shard": "a=x,y,_", "mesh": "x=2,y=2"},
    ),
    "fused-qkv-uneven-heads": (
        """(float[5,12] a, float[12,36] wqkv, float[12,12] wo) => (float[5,12] o)
        <int64[3] heads = {-1,3,4}, int64[2] merged = {5,12}> {
        p = MatMul(a, wqkv)  q, k, v = Split<axis=1, num_outputs=3>(p)
        q3 = Reshape(q, heads)  k3 = Reshape(k, heads)  v3 = Reshape(v, heads)
        qt = Transpose<perm=[1,0,2]>(q3)  kt = Transpose<perm=[1,2,0]>(k3)  vt = Transpose<perm=[1,0,2]>(v3)
        s = MatMul(qt, kt)  m = Softmax(s)  c = MatMul(m, vt)  ct = Transpose<perm=[1,0,2]>(c)
        r = Reshape(ct, merged)  o = MatMul(r, wo) }""",
        {"shard": "qt=x,_,_"},
    ),
    "tied-embedding": (
        """(int64[5] ids, float[37,8] w) => (float[5,37] o) {
        e = Gather(w, ids)  h = Tanh(e)  t = Transpose(w)  o = MatMul(h, t) }""",
        {"shard": "w=x,_", "feeds": [{"ids": [0, 18, 19, -1, 5]}]},
    ),
    "dynamic-batch-may-be-empty": (
        "(float[B,4] a, float[4,4] w) => (float[B,4] o) { h = MatMul(a, w)  o = Relu(h) }",
        {"mesh": "dp=2", "feeds": ROWS},
    ),
    "size-stays-global": (
        "(float[B,4] a) => (float[B,4] o) { n = Size(a)  f = Cast<to=1>(n)  o = Div(a, f) }",
        {"shard": "a=_,x", "feeds": ROWS},
    ),
    "statically-empty-shard": (
        "(float[1,3] a) => (float[1,3] e, float[1,1] o) { e = Exp(a)  o = ReduceSum(e) }",
        {"shard": "a=x,_"},
    ),
    "no-rule-runs-replicated": ("(float[4,3] a) => (int64[2,N] o) { r = Relu(a)  o = NonZero(r) }", {"shard": "a=_,x"}),
    "opset-11": (
        parse_test_model("(float[B,6] a) => (float[B,3] p, float[B,3] q) { p, q = Split<axis=1>(a) }", 11),
        {"shard": "a=_,2*3:x", "feeds": ROWS},
    ),
    "fuse-collectives": (GRADIENTS, {"shard": "a=x,_", "passes": ["fuse_collectives"]}),
    "overlap-communication": (GRADIENTS, {"shard": "a=x,_", "passes": ["overlap_communication"]}),
    "compress-collectives": (
        "(float[2,256] a) => (float[1,256] o) <int64[1] x = {0}> { o = ReduceMax(a, x) }",
        {"shard": "a=x,_", "passes": ["compress_collectives"], "feeds": [{"a": np.arange(512).reshape(2, 256)}]},
    ),
    **{
        name: (control_flow.build_model(name), {"shard": "w1=_,tp", "mesh": "2", "feeds": control_flow.CONTROL_INPUTS})
        for name in control_flow.GRAPHS
    },
}


@pytest.mark.parametrize("name", CASES)
def test_programs(name, snapshot):
    model, options = CASES[name]
    parts = partition_and_check(model, **options)
    assert f"rank 0\n{parts[0]}\n\nrank {len(parts) - 1}\n{parts[-1]}\n" == snapshot(extension_class=Text)
