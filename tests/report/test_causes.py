from collections import Counter

import pytest

from autoparallel.report.terminal import format_explanation
from examples import transformer
from tests.report.models import LOOP
from tests.support.pipelines import build_chain
from tests.support.plans import BRANCHES, MLP, explain_parts, get_record, list_collectives, plan_model

TWO_SUMS = """(float[2,32] a, float[32,8] w1, float[32,8] w2) => (float[2,8] o) {
    p = MatMul(a, w1)  q = MatMul(a, w2)  s = Tanh(p)  t = Tanh(q)  o = Mul(s, t) }"""


def test_reshard_reason_names_producer_and_consumer():
    (reported,) = list_collectives(explain_parts(plan_model(MLP, "x=2", "w1=_,x w2=x,_ p=_,_", dims={"B": 3})))
    assert (reported.kind, reported.axes, reported.subject, reported.bytes) == ("AllReduce", ["x"], "p", 3 * 32 * 4)
    assert reported.reason == "MatMul 'p' makes it _,_ sum(x); the annotation needs _,_"


def test_branches_that_reuse_a_name_are_distinguished():
    layers = explain_parts(plan_model(BRANCHES, "x=2", "w1=_,x w2=x,_")).layers
    reasons = {
        layer.block: (collective.reason, collective.runs) for layer in layers for collective in layer.collectives
    }
    assert reasons == {
        "If 'o' > then_branch": ("MatMul 'p' makes it _,_ sum(x); Tanh 't' needs _,_", 0.5),
        "If 'o' > else_branch": ("MatMul 'p' makes it _,_ sum(x); Sin 'e' needs _,_", 0.5),
    }


def test_dist_op_collective_names_its_op():
    reported = list_collectives(
        explain_parts(plan_model("(float[2,64] a) => (float[2,64] o) { o = Softmax(a) }", "x=2", "a=_,x"))
    )
    assert {collective.reason for collective in reported} == {"Softmax 'o' works across ranks on 'a' as _,x"}


def test_fused_collectives_keep_separate_reasons():
    reported = list_collectives(explain_parts(plan_model(TWO_SUMS, "x=2", "a=_,x", passes=["fuse_collectives"])))
    assert [(collective.subject, collective.fused) for collective in reported] == [("p", True), ("q", True)]


@pytest.mark.parametrize("passes", [[], ["compress_collectives"]])
def test_send_reason_names_both_stages(passes):
    (sent,) = explain_parts(plan_model(build_chain(2, width=64), "pp=2", passes=passes)).between_stages
    assert sent.reason == "MatMul 'h1' makes it on stage 0; MatMul 'u1' reads it on stage 1"


@pytest.mark.parametrize("passes", [[], ["compress_collectives", "overlap_communication"]])
def test_record_matches_summary(passes):
    parts = plan_model(transformer.build(width=32, positions=16), "2x2", passes=passes)
    record, summary, sent = get_record(parts), parts.summary, Counter()
    for collective in record.collectives:
        sent[collective.kind] += collective.bytes
        assert " needs " in collective.reason or "across ranks" in collective.reason
    assert sent == {traffic.kind: traffic.bytes for traffic in summary.collectives} != {}
    assert sum(op.nanoseconds for op in record.ops) / 1e9 == pytest.approx(summary.step_seconds, rel=1e-3)
    assert max(sum(rank) - rank.limit for rank in record.memory) == pytest.approx(summary.peak_bytes, abs=5)


def test_send_in_loop_names_body_and_trip_count():
    explanation = explain_parts(plan_model(LOOP, "pp=2,x=2", "w0=_,x"))
    reported = {collective.subject: (collective.block, collective.runs) for collective in explanation.between_stages}
    assert reported == dict.fromkeys(("a", "b", "go"), ("Loop 'y' > body", 16))
    assert "16 times a step, in Loop 'y' > body: 'go'" in format_explanation(explanation)
