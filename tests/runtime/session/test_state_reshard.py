"""A state's rows and positions are sliced and joined on the ranks. The reference is numpy on the global tensors."""

import numpy as np
import pytest

import autoparallel as ap
from autoparallel.errors import InputError
from autoparallel.runtime.protocol import channel
from tests.support.graphs import assert_same, parse_test_model, run_reference_model

CACHE = parse_test_model("""(float[B,4,1] x, float[B,4,T] k, float[T,B] v)
    => (float[B,4,U] k2, float[U,B] v2, float[B,4,U] o) {
    k2 = Concat<axis=2>(k, x)  o = Neg(k2)
    i = Constant<value_ints=[0]>()  row = Gather<axis=1>(x, i)  flat = Flatten(row)  t = Transpose(flat)
    v2 = Concat<axis=0>(v, t) }""")
TIES = {"k2": "k", "v2": "v"}
LAYOUTS = {  # of k and v
    "dp=2,tp=2": ("dp,tp,_", "_,dp"),
    "dp=3": ("dp,_,_", "_,dp"),
    "x=2,y=2": ("x+y,_,_", "x,y"),
    "x=3": ("_,_,x", "x,_"),
}


def open_session(directory, mesh):
    k, v = LAYOUTS[mesh]
    ap.partition(CACHE, mesh, shardings={"k": k, "k2": k, "v": v, "v2": v}, roles={"x": "batch"}).save(directory)
    return ap.Session(directory)


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    with open_session(tmp_path_factory.mktemp("cache"), "dp=3") as session:
        yield session


def run_step(state, rng, arrays, feeds=None):
    x = {"x": rng.random((len(arrays["k"]), 4, 1), "f4")}
    expected = run_reference_model(CACHE, x | arrays)
    assert_same(state.run(None, x | (feeds or {})), [expected["o"]])
    return {"k": expected["k2"], "v": expected["v2"]}


def start_state(session, rng, rows, length):
    state, arrays = (
        session.tie(TIES),
        {"k": rng.random((rows, 4, length), "f4"), "v": rng.random((length, rows), "f4")},
    )
    return state, run_step(state, rng, arrays, arrays)


def pad_arrays(arrays, length, side):
    missing_count = length - len(arrays["v"])
    pad_widths = (missing_count, 0) if side == "left" else (0, missing_count)
    return {"k": np.pad(arrays["k"], [(0, 0), (0, 0), pad_widths]), "v": np.pad(arrays["v"], [pad_widths, (0, 0)])}


@pytest.mark.parametrize("mesh", LAYOUTS)
def test_random_edits_match_numpy(tmp_path, mesh):
    rng = np.random.default_rng(0)
    with open_session(tmp_path, mesh) as session:
        for _ in range(12):
            state, arrays = start_state(session, rng, rng.integers(1, 4), rng.integers(4))
            for edit in rng.choice(["select", "truncate", "join", "step"], 6):
                snapshot, before = state.copy(), arrays
                if edit == "select":
                    state.select(rows := rng.integers(-1, len(arrays["k"]), rng.integers(1, 7)))
                    arrays = {"k": arrays["k"][rows], "v": arrays["v"][:, rows]}
                elif edit == "truncate":
                    start, stop = sorted(rng.integers(len(arrays["v"]) + 1, size=2))
                    state.truncate(stop, start=start)
                    arrays = {"k": arrays["k"][..., start:stop], "v": arrays["v"][start:stop]}
                elif edit == "join":
                    other, other_arrays = start_state(session, rng, rng.integers(1, 3), rng.integers(4))
                    state.join(other, pad=(side := rng.choice(["left", "right"])))
                    operands = [
                        pad_arrays(operand, max(len(arrays["v"]), len(other_arrays["v"])), side)
                        for operand in (arrays, other_arrays)
                    ]
                    arrays = {
                        name: np.concatenate([operand[name] for operand in operands], axis)
                        for axis, name in enumerate("kv")
                    }
                else:
                    arrays = run_step(state, rng, arrays)
                for checked_state, expected in ((state, arrays), (snapshot, before)):
                    assert checked_state.shapes == {name: array.shape for name, array in expected.items()}
                    assert_same(list(checked_state.read(["k", "v"]).values()), [expected["k"], expected["v"]])


def test_edits_transfer_no_tensor_to_the_caller(session, monkeypatch):
    rng, transferred = np.random.default_rng(1), []
    (state, _), (other, _) = start_state(session, rng, 3, 2), start_state(session, rng, 1, 4)
    stage, receive = channel.Channel.stage, channel.Channel.receive
    monkeypatch.setattr(channel.Channel, "stage", lambda c, n, v: (transferred.extend(v), stage(c, n, v)))
    monkeypatch.setattr(channel.Channel, "receive", lambda c: (got := receive(c), transferred.extend(got[1]))[0])
    state.select([2, 2, 0, 1])
    state.join(other, pad="left")
    state.truncate(4)
    assert (state.shapes["k"], transferred) == ((5, 4, 4), [])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda state, other: state.select([2]), "row 2 is out of range for a state of 2 rows"),
        (lambda state, other: state.select([0.5]), "must be integers"),
        (lambda state, other: state.select(np.array([True, False])), "a mask"),
        (lambda state, other: state.truncate(4), "has 3 positions"),
        (lambda state, other: state.truncate(1, dim="B"), "no tied dim 'B'"),
        (lambda state, other: state.join(other), "'T' is 3 in one state and 5 in the other"),
        (lambda state, other: state.join(other, pad="start"), "'left' or 'right'"),
        (lambda state, other: state.read(["x"]), "no tied input 'x'"),
        (lambda state, other: other.reset() or other.select([0]), "empty"),
    ],
)
def test_invalid_edit_leaves_the_state_unchanged(session, edit, message):
    rng = np.random.default_rng(2)
    (state, arrays), (other, _) = start_state(session, rng, 2, 2), start_state(session, rng, 1, 4)
    with pytest.raises(InputError, match=message):
        edit(state, other)
    run_step(state, rng, arrays)


@pytest.mark.parametrize("mesh", ["dp=3", "x=3"])
def test_only_the_last_position_is_fetched(tmp_path, mesh):
    model = parse_test_model(
        '(float[B,S,4] a) => (float[B,S,4] o, float[B,4] s) { o = Neg(a) s = Einsum<equation="bsc->bc">(a) }'
    )
    layout = "dp,_,_" if mesh == "dp=3" else "_,x,_"
    ap.partition(model, mesh, shardings={"a": layout}, plan="propagate").save(tmp_path)
    with ap.Session(tmp_path) as session:
        for length in (1, 2, 7, 50_000):
            a = np.random.default_rng(length).random((2, length, 4), "f4")
            assert_same(session.run(["o"], {"a": a}, last_position="o"), [-a[:, -1:]])
        assert all(
            len(connection._incoming) < 1 << 16
            for connection in session.executor._supervisor.connections._channels.values()
        )
        with pytest.raises(InputError, match="'s' has no last position"):
            session.run(None, {"a": a}, last_position=["s"])


@pytest.mark.parametrize("rows", [1, 3])
def test_placeholder_leaves_its_input_unchanged(tmp_path, rows):
    model = parse_test_model("""(bool cached, float[B,E,4] e, float[B,K,4] keys)
        => (float[B,K,4] o, float[B,K,4] next) {
        o, next = If(cached) <
            then_branch = t () => (float[B,K,4] a, float[0,1,4] none) {
                a = Neg(keys)  none = Constant<value=float[0,1,4] {}>() },
            else_branch = f () => (float[B,E,4] b, float[B,E,4] made) { made = Relu(e)  b = Neg(made) }> }""")
    parts = ap.partition(model, "dp=2")
    assert {old.name: new.name for old, new in parts.context.plan.request.states.items()} == {"keys": "next"}
    parts.save(tmp_path)
    e = np.random.default_rng(0).random((rows, 5, 4), "f4")
    with ap.Session(tmp_path) as session:
        for first in ({"cached": False, "keys": e[:, :0]}, {"cached": True, "keys": e}):
            state = session.tie({"next": "keys"})
            for feeds in (first, {"cached": True}, {"cached": True}):
                assert_same(state.run(["o"], {"e": e} | feeds), [-e])


def test_emptied_queue_is_not_a_placeholder(tmp_path):
    model = parse_test_model("""(float[B,2] queue) => (float[R,2] rest) {
        one = Constant<value_ints=[1]>()  end = Constant<value_ints=[99]>()  rest = Slice(queue, one, end) }""")
    ap.partition(model, "1").save(tmp_path)
    with ap.Session(tmp_path) as session:
        state = session.tie({"rest": "queue"})
        state.run(["rest"], {"queue": np.ones((1, 2), "f4")})
        assert state.read()["queue"].shape == (0, 2)


def test_rows_are_not_selected_if_a_tensor_may_have_them_under_another_name(tmp_path):
    model = parse_test_model("""(float[B,2] x, float[B,2] k, float[N,2] v) => (float[B,2] k2, float[N,2] v2) {
        k2 = Add(k, x)  v2 = Neg(v) }""")
    ap.partition(model, "1").save(tmp_path)
    with ap.Session(tmp_path) as session:
        state = session.tie(TIES)
        state.run(["k2"], dict.fromkeys("xkv", np.eye(2, dtype="f4")))
        with pytest.raises(InputError, match="input 'v' has no dim named 'B'"):
            state.select([1, 0])
