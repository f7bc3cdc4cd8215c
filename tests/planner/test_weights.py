"""No plan puts a weight, or a value computed from weights alone, through a collective."""

import pytest

from tests.support.graphs import count_collectives, get_weight_share, partition_and_check

LAYER = "h = MatMul(s, v)  p = Softmax<axis=0>(h)  t = MatMul(p, v)"
FORWARDED_WEIGHTS = {
    "scanned": f"""(float[B,8] a, float[3,8,8] w) => (float[B,8] o) {{
        o = Scan(a, w) <num_scan_inputs=1, body = b (float[B,8] s, float[8,8] v) => (float[B,8] t) {{ {LAYER} }}> }}""",
    "carried": f"""(float[B,8] a, float[8,8] w) => (float[B,8] o) <int64 n = {{3}}, bool go = {{1}}> {{
        o, last = Loop(n, go, a, w) <body = b (int64 i, bool c, float[B,8] s, float[8,8] v)
            => (bool d, float[B,8] t, float[8,8] u) {{ d = Identity(c)  u = Identity(v)  {LAYER} }}> }}""",
    "chosen": f"""(bool c, float[B,8] s, float[8,8] w, float[8,8] w2) => (float[B,8] t) {{
        v = If(c) <then_branch = y () => (float[8,8] e) {{ e = Identity(w) }},
                   else_branch = n () => (float[8,8] f) {{ f = Identity(w2) }}>  {LAYER} }}""",
}


def list_collective_shapes(parts):
    """Return the result shapes of the collectives of rank 0."""
    nodes = parts[0].main.graph.all_nodes()
    return [value.shape for node in nodes if node.domain == "ai.autoparallel" for value in node.outputs]


@pytest.mark.parametrize("text", FORWARDED_WEIGHTS.values(), ids=FORWARDED_WEIGHTS)
def test_weight_forwarded_by_control_flow_is_not_communicated(text):
    parts = partition_and_check(text, mesh="tp=2", feeds=[{"B": 3}], dims={"B": 100_000})
    assert get_weight_share(parts) == 0.5 and all(shape[0] == "B" for shape in list_collective_shapes(parts))


@pytest.mark.parametrize("scaled", ["n = ReduceL2(w)  v = Div(w, n)", "n = Softmax<axis=0>(w)  v = Softmax(n)"])
def test_weight_normalization_does_not_communicate(scaled):
    text = f"(float[B,8] a, float[8,8] w) => (float[B,8] o) {{ {scaled}  o = MatMul(a, v) }}"
    assert all(
        shape[0] == "B" for shape in list_collective_shapes(partition_and_check(text, mesh="tp=2", feeds=[{"B": 3}]))
    )


def test_embedding_tables_before_feature_interaction_are_sharded():
    text = """(int64[B,2] ids, float[500,16] w1, float[300,16] w2) => (float[B,4,4] o) {
        e = Gather(w1, ids)  f = Gather(w2, ids)  c = Concat<axis=1>(e, f)  t = Transpose<perm=[0,2,1]>(c)
        o = MatMul(c, t) }"""
    parts = partition_and_check(text, mesh="2", feeds=[{"B": 3}])
    assert (get_weight_share(parts), count_collectives(parts).total()) == (0.5, 1)
