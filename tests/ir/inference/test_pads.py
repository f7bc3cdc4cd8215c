"""The padding arithmetic of PyTorch exports: pads from a transposed list of pairs, and sizes such as S - 1."""

import autoparallel as ap
from autoparallel.sharding.sizes import symbol
from tests.support.graphs import count_collectives, parse_test_model, partition_and_check


def test_pads_are_tracked_through_a_transpose():
    program = ap.load(
        parse_test_model("""(float[B,S] a) => (float[] o) <int64[2,2] pairs = {0,0,1,2}, int64[1] flat = {-1}> {
            ends = Transpose(pairs)  pads = Reshape(ends, flat)  o = Pad(a, pads) }""")
    )
    assert str(program.facts.infos[program.model.graph.outputs[0]].shape) == "(B, S + 3)"


def test_reshape_entry_that_may_be_minus_one_is_inferred_from_the_others():
    model = parse_test_model("""(float[B,4,S] a) => (float[] o)
        <int64[6] pads = {0,0,0,0,0,-1}, int64[3] more = {0,2,2}, int64[1] zero = {0}, int64[1] two = {2}> {
        cut = Pad(a, pads)  n = Shape<start=2>(cut)  all = Slice(cut, zero, n, two)
        target = Concat<axis=0>(more, n)  o = Reshape(all, target) }""")
    program = ap.load(model)
    assert program.facts.infos[program.model.graph.outputs[0]].shape[:3] == (symbol("B"), 2, 2)
    assert not count_collectives(partition_and_check(model, "a=_,x,_", feeds=[{"B": 2, "S": 2}, {"B": 1, "S": 6}]))
