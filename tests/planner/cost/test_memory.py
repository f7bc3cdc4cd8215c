"""The memory model, on graphs whose peak is easy to count."""

import numpy as np

import autoparallel as ap
from autoparallel.cluster import read_cluster
from autoparallel.planner.cost.memory import ARENA_FACTOR
from tests.support.graphs import parse_test_model

TENSOR_BYTES = 4 * 64 * 64


def compute_footprint(text, mesh="1", shard="", cluster=None, **weights):
    context = ap.DistContext(ap.load(parse_test_model(text, **weights)), mesh, cluster=cluster)
    for entry in shard.split():
        context.shard(*entry.split("="))
    ap.complete(context)
    footprints = context.plan.prediction.footprints
    return footprints if context.plan.stages else footprints[0]


def count_live_tensors(body, **options):
    text = f"(float[64,64] a, bool c, float[64,64] w) => (float[64,64] o) {{ {body} }}"
    return compute_footprint(text, **options).activations / ARENA_FACTOR / TENSOR_BYTES


def test_value_is_live_until_last_consumer():
    assert count_live_tensors("p = Neg(a)  q = Abs(p)  r = Exp(q)  o = Neg(r)") == 2
    assert count_live_tensors("p = Neg(a)  q = Abs(p)  r = Exp(q)  o = Add(r, p)") == 3


def test_view_allocates_nothing_and_keeps_operand_live():
    assert count_live_tensors("p = Neg(a)  v = Flatten(p)  o = Neg(v)") == 1
    assert count_live_tensors("p = Neg(a)  v = Flatten(p)  q = Abs(a)  r = Exp(q)  o = Add(r, v)") == 3


def test_only_one_branch_is_live():
    branch = "g () => (float[64,64] {0}2) {{ {0}1 = Neg(a)  {0}2 = Abs({0}1) }}"
    assert count_live_tensors(f"o = If<then_branch = {branch.format('t')}, else_branch = {branch.format('e')}>(c)") == 2


def test_all_gather_buffer_is_counted_with_its_shard():
    body = "p = Neg(a)  q = Det(p)  o = Mul(a, q)"
    assert count_live_tensors(body, mesh="x=2", shard="a=x,_") >= 1.5
    assert count_live_tensors("p = Neg(a)  o = Abs(p)", mesh="x=2", shard="a=x,_") == 0.5


def test_outputs_are_copied_only_in_host_memory():
    text = "(float[64,64] a) => (float[64,64] o) { o = Neg(a) }"
    assert compute_footprint(text).inputs_and_outputs == 3 * TENSOR_BYTES
    assert compute_footprint(text, cluster=read_cluster("dgx-a100")).peak == 2 * TENSOR_BYTES


def test_weights_count_in_their_resident_forms():
    head = "(float[64,64] a, int64[64] i, float[64,64] w) => (float[64,64] o)"
    assert compute_footprint(head + "{ t = Transpose(w)  o = MatMul(a, t) }").weights == TENSOR_BYTES
    twice = head + "{ h = MatMul(a, w)  g = Neg(a)  k = MatMul(g, w)  o = Add(h, k) }"
    assert compute_footprint(twice, "x=2", "w=_,x").weights == TENSOR_BYTES / 2
    assert (
        compute_footprint(head + "{ e = Gather(w, i)  t = Transpose(w)  o = MatMul(e, t) }").weights == 2 * TENSOR_BYTES
    )
    quantized = """(float[64,64] a, int8[64,64] w, float ws) => (float[64,64] o) {
        d = DequantizeLinear(w, ws)  o = MatMul(a, d) }"""
    assert compute_footprint(quantized, ws=np.float32(1)).weights == TENSOR_BYTES / 4 + 4


def test_each_stage_counts_its_weights_inputs_and_outputs():
    text = """(float[64,64] a, float[64,64] w1, float[64,64] w2) => (float[64,64] o) {
        h = MatMul(a, w1)  o = MatMul(h, w2) }"""
    stage_bytes = [
        (stage.weights, stage.inputs_and_outputs, stage.activations / ARENA_FACTOR)
        for stage in compute_footprint(text, "pp=2")
    ]
    assert stage_bytes == [(TENSOR_BYTES, TENSOR_BYTES, TENSOR_BYTES), (TENSOR_BYTES, 2 * TENSOR_BYTES, TENSOR_BYTES)]


def test_float16_is_upcast_on_cpu_but_not_on_gpu():
    def get_summary(kind, **options):
        text = f"({kind}[512,512] a, {kind}[512,2048] w) => ({kind}[] o) {{ h = MatMul(a, w)  o = ReduceSum(h) }}"
        return ap.partition(parse_test_model(text), "1", plan_only=True, **options).summary

    assert get_summary("float16").peak_bytes > get_summary("float").peak_bytes
    assert (
        get_summary("float16", cluster="dgx-h100").peak_bytes
        < 0.51 * get_summary("float", cluster="dgx-h100").peak_bytes
    )
