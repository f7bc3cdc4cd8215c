"""Uses of a `DistContext` other than annotating and completing it."""

import copy
import pickle

import pytest

import autoparallel as ap
from autoparallel.errors import InputError
from tests.support.graphs import parse_test_model

MLP = """(float[B,64] a, float[64,256] w1, float[256,64] w2) => (float[B,64] o) {
    h = MatMul(a, w1)  g = Relu(h)  o = MatMul(g, w2) }"""


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda parts: pickle.loads(pickle.dumps(parts))])
def test_parts_and_their_context_can_be_copied(duplicate):
    parts = ap.partition(parse_test_model(MLP), "pp=2,tp=2")
    other = duplicate(parts)
    assert str(other.summary) == str(parts.summary)
    assert str(ap.Partitioner(other.context).partition(3)) == str(ap.Partitioner(parts.context).partition(3))


def test_note_added_to_context_appears_in_summary():
    parts = ap.partition(parse_test_model(MLP), "tp=2")
    parts.context.notes.append("Fused by hand.")
    assert "Fused by hand." in str(parts.summary)
    assert ap.complete(parts.context).notes == []


def test_rejected_cut_leaves_context_unchanged():
    context = ap.DistContext(ap.load(parse_test_model(MLP)), "pp=2")
    context.cut("h")
    with pytest.raises(InputError, match="too few stages to cut at 'h', 'g'"):
        context.cut("g")
    assert ap.complete(context).dist_attr("g").stage == 1


def test_partitioner_uses_the_latest_plan():
    context = ap.DistContext(ap.load(parse_test_model(MLP)), "tp=2")
    partitioner = ap.Partitioner(context)
    assert "@_,tp" not in str(partitioner.partition(0))
    context.shard("w1", "_,tp")
    ap.complete(context)
    assert str(partitioner.partition(0)) == str(ap.Partitioner(context).partition(0))
