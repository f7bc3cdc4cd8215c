"""A feed that violates an assumption of shape inference is rejected, by the session or by a rank."""

from itertools import product

import pytest

import autoparallel as ap
from autoparallel.errors import InputError
from tests.support.graphs import (
    assert_matches_reference,
    assert_same,
    make_random_feeds,
    parse_test_model,
    partition_and_check,
    run_reference_model,
)

FLATTEN = "b = Shape<end=1>(a)  n = Shape<start=1, end=2>(a)  m = Mul(b, n)  s = Concat<axis=0>(m, four)"
STACKING_LOOP = """last, trace = Loop(n, "", a) <body = step (int64 i, bool go, float[B,8] h)
    => (bool on, float[B,8] t, float[B,8] u) { on = Identity(go)  t = Tanh(h)  u = Neg(t) }>"""
CASES = {  # (model, valid feeds, invalid feeds, error message)
    "an empty cache of another batch": (
        """(float[B,S,8] a, float[C,P,8] past) => (float o) {
            c = Concat<axis=1>(past, a)  n = Size(c)  o = Cast<to=1>(n) }""",
        {"B": 3, "S": 2, "C": 3, "P": 0},
        {"B": 3, "S": 2, "C": 1, "P": 0},
        r"\(B=3, C=1\).*Concat 'c' agree",
    ),
    "a computed 0": (
        f"(float[B,N,4] a) => (float[?,?] o) <int64[1] four = {{-1}}> {{ {FLATTEN}  o = Reshape(a, s) }}",
        {"B": 2, "N": 3},
        {"B": 2, "N": 0},
        "entry 0 of the target shape of Reshape 'o' is not 0",
    ),
    "a computed 0 in a branch": (
        f"""(float[B,N,4] a, bool c) => (float[?,?] o) <int64[1] four = {{-1}}> {{ o = If(c) <
            then_branch = yes () => (float[?,?] p) {{ {FLATTEN}  r = Reshape(a, s)  p = Neg(r) }},
            else_branch = no () => (float[?,?] q) {{ q = Flatten(a) }}> }}""",
        {"B": 2, "N": 0, "c": False},
        {"B": 2, "N": 0, "c": True},
        "Reshape 'r' is not 0",
    ),
    "zero iterations before a Shape": (
        f"(int64 n, float[B,8] a) => (int64[3] s) {{ {STACKING_LOOP}  s = Shape(trace) }}",
        {"B": 3, "n": 2},
        {"B": 3, "n": 0},
        "Loop 'last' runs at least once",
    ),
    "zero iterations before a sum": (
        f"""(int64 n, float[B,8] a) => (float[?,8] o) <int64[1] z = {{0}}> {{
            {STACKING_LOOP}  s = ReduceSum<keepdims=0>(trace, z)  o = Softmax<axis=0>(s) }}""",
        {"B": 3, "n": 2},
        {"B": 3, "n": 0},
        "runs at least once",
    ),
    "zero iterations inside a branch": (
        f"""(int64 n, float[B,8] a, bool c) => (int64[3] s) {{ o = If(c) <
            then_branch = yes () => (float[?,?,8] trace) {{ {STACKING_LOOP} }},
            else_branch = no () => (float[?,?,8] q) <int64[1] z = {{0}}> {{ q = Unsqueeze(a, z) }}>  s = Shape(o) }}""",
        {"B": 3, "n": 0, "c": False},
        {"B": 3, "n": 0, "c": True},
        "runs at least once",
    ),
}


# A pipeline changes only where a check runs: in the session, in the main block, in a branch, or at the end of a body.
PIPELINE_CASES = [
    "a computed 0",
    "a computed 0 in a branch",
    "zero iterations before a sum",
    "zero iterations inside a branch",
]


@pytest.mark.parametrize(("case", "mesh"), [*product(CASES, ["dp=2"]), *product(PIPELINE_CASES, ["pp=2"])])
def test_feed_that_violates_an_assumption_is_rejected(case, mesh):
    text, valid_feeds, invalid_feeds, message = CASES[case]
    model = parse_test_model(text)
    parts = partition_and_check(model, mesh=mesh, feeds=[valid_feeds])
    run_reference_model(model, make_random_feeds(model, **invalid_feeds))
    with pytest.raises(InputError, match=message):
        assert_matches_reference(model, parts, [make_random_feeds(model, **invalid_feeds)])


@pytest.mark.parametrize("executor", ["native", "segments"])
def test_session_is_usable_after_a_rank_rejects_a_feed(executor, tmp_path):
    text, valid_feeds, invalid_feeds, message = CASES["zero iterations before a sum"]
    model = parse_test_model(text)
    ap.partition(model, "dp=2").save(tmp_path)
    with ap.Session(tmp_path, executor=executor) as session:
        with pytest.raises(InputError, match=message):
            session.run(None, make_random_feeds(model, **invalid_feeds))
        assert_same(
            session.run(None, make_random_feeds(model, **valid_feeds))[0],
            run_reference_model(model, make_random_feeds(model, **valid_feeds))["o"],
        )


def test_proved_assumption_needs_no_check():
    text = """(float[B,S,8] a) => (float[B,S,2,4] o) <int64[2] heads = {2, 4}> {
        n = Shape<end=2>(a)  s = Concat<axis=0>(n, heads)  o = Reshape(a, s) }"""
    parts = partition_and_check(text, "a=x,_,_", feeds=[{"B": 3, "S": 0}])
    assert parts.context.program.facts.assumptions == {}


def test_output_of_zero_iterations_can_be_transposed_and_concatenated():
    text = f"""(int64 n, float[B,8] a, float[B,2,8] prompt) => (float[?,?,8] o) {{
        {STACKING_LOOP}  turned = Transpose<perm=[1,0,2]>(trace)  o = Concat<axis=1>(prompt, turned) }}"""
    partition_and_check(text, "a=x,_ prompt=x,_,_", feeds=[{"B": 3, "n": 0}, {"B": 3, "n": 2}])


def test_resharding_the_output_of_zero_iterations_is_rejected():
    text = f"(int64 n, float[B,8] a) => (float[?,?,8] o) {{ {STACKING_LOOP}  o = Identity(trace) }}"
    with pytest.raises(InputError, match="runs at least once"):
        partition_and_check(text, "a=x,_ trace=_,x,_ o=_,_,_", feeds=[{"B": 3, "n": 0}])


def test_every_consumer_of_a_stacked_output_depends_on_its_check():
    text = f"""(int64 n, float[B,8] a) => (float[?,?,8] first, float[?,?,8] o) {{
        {STACKING_LOOP}  first = Neg(trace)  o = Add(trace, a) }}"""
    with pytest.raises(InputError, match="runs at least once"):
        partition_and_check(text, "a=_,x", feeds=[{"B": 3, "n": 0}])


def test_output_of_zero_iterations_can_be_returned():
    text = f"(int64 n, float[B,8] a) => (float[?,?,8] o) {{ {STACKING_LOOP}  o = Identity(trace) }}"
    partition_and_check(text, "a=_,x", feeds=[{"B": 3, "n": 0}, {"B": 3, "n": 2}])
