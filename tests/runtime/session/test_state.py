import gc
import shlex
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import autoparallel as ap
from autoparallel import measurement
from autoparallel.errors import AutoParallelError, InputError
from autoparallel.formats import ties
from autoparallel.formats.manifest import IOSpec, Manifest
from autoparallel.runtime.protocol import channel
from autoparallel.sharding import ProcessMesh
from examples import transformer
from tests.support.programs import assert_same, make_numbers, parse_program, run_reference, write_output_directory

TIES = {"present.*": "past.*"}
TABLE = make_numbers(10, 3)


def write_cache_model(directory):
    """Write a model that appends a table row to a column-sharded cache, and passes `past.constant` through."""
    text = """g (int64[1] id, float[t,c] "past.rows", float[n] "past.constant", int64[1] length)
        => (float[u,c] "present.rows", float[1] total, float[n] "present.constant", int64[1] seen) {
        row = Gather(table, id)
        "present.rows" = Concat<axis=0>("past.rows", row)
        part = ReduceSum<keepdims=0>("present.rows")
        flat = Reshape(part, one)
        total = @AllReduce<group=[0,1], op="sum">(flat)
        "present.constant" = @AsyncNetBarrier("past.constant")
        seen = Identity(length)
    }"""
    mains = [parse_program(text, table=part.copy(), one=np.array([1])) for part in np.array_split(TABLE, 2, 1)]
    constant_spec = ("float32", ("N",), "_")
    inputs = [("id", "int64", (1,), "_"), ("past.rows", "float32", ("T", 3), "_,tp"), ("past.constant", *constant_spec)]
    outputs = [("present.rows", "float32", ("T + 1", 3), "_,tp"), ("total", "float32", (1,), "_")]
    outputs += [("present.constant", *constant_spec), ("seen", "int64", (1,), "_")]
    return write_output_directory(directory, mains, inputs, outputs, size_inputs={"T": "length"})


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    with ap.Session(write_cache_model(tmp_path_factory.mktemp("cache"))) as session:
        yield session


def start_state(session, first_id=0, constant_size=4):
    state = session.tie(TIES)
    state.run(
        None,
        {
            "id": [first_id],
            "past.rows": make_numbers(0, 3),
            "past.constant": make_numbers(constant_size, seed=first_id),
        },
    )
    return state


def test_tied_tensors_are_transferred_only_on_request(session, monkeypatch):
    state, transferred = start_state(session), []
    stage, receive = channel.Channel.stage, channel.Channel.receive
    monkeypatch.setattr(channel.Channel, "stage", lambda c, n, v: (transferred.extend(v), stage(c, n, v)))
    monkeypatch.setattr(channel.Channel, "receive", lambda c: (actual := receive(c), transferred.extend(actual[1]))[0])
    for count in range(1, 4):
        assert_same(state.run(None, {"id": [count]}), [TABLE[: count + 1].sum().reshape(1), np.array([count])])
    assert set(transferred) == {"id", "length", "total", "seen"}
    assert_same(state.run(["present.rows", "present.constant"], {"id": [4]}), [TABLE[:5], make_numbers(4)])


def test_states_are_independent_across_threads(session):
    def run_conversation(first_id):
        state = start_state(session, first_id)
        for _ in range(5):
            actual = state.run(["present.rows", "present.constant"], {"id": [first_id]})
        assert_same(actual, [TABLE[[first_id] * 6], make_numbers(4, seed=first_id)])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run_conversation, range(8)))


def test_feed_replaces_one_tied_input_and_reset_clears_all(session):
    state = start_state(session)
    actual = state.run(["present.rows", "present.constant"], {"id": [2], "past.rows": TABLE[:2]})
    assert_same(actual, [TABLE[:3], make_numbers(4)])
    state.reset()
    with pytest.raises(InputError, match=r"No value is given for 'past\.rows', 'past\.constant'"):
        state.run(None, {"id": [0]})


def test_failed_step_leaves_the_state_unchanged(session):
    state = start_state(session)
    with pytest.raises(AutoParallelError, match="out of data bounds"):
        state.run(None, {"id": [99]})
    assert_same(state.run(["present.rows"], {"id": [1]}), [TABLE[:2]])


def test_ranks_free_an_unreferenced_state(session):
    megabytes = 40
    start_state(session, constant_size=megabytes << 18)
    before = measurement.get_worker_statuses(session)[0]["memory"]
    for _ in range(3):
        start_state(session, constant_size=megabytes << 18)
        gc.collect()
    assert measurement.get_worker_statuses(session)[0]["memory"] - before < megabytes << 20


def test_state_lost_in_a_restart_is_reported(session):
    state = start_state(session)
    psutil.Process(session.executor.pids[0]).kill()
    with pytest.raises(AutoParallelError, match="died"):
        state.run(None, {"id": [1]})
    start_state(session)
    with pytest.raises(AutoParallelError, match="Feed the tied inputs again"):
        state.run(None, {"id": [1]})
    assert_same(
        state.run(["seen"], {"id": [1], "past.rows": TABLE, "past.constant": make_numbers(1)}), [np.array([10])]
    )


def test_decoder_with_resident_cache_matches_the_reference(tmp_path):
    decoder = transformer.build(cache=True, layers=1)
    ap.partition(decoder, mesh="2x2").save(tmp_path / "split")
    feeds = transformer.build_feeds(decoder, batch=3, length=4)
    step_feeds = feeds
    with ap.Session(tmp_path / "split") as session:
        state = session.tie({"present.*": "past_key_values.*"})
        for length in range(5, 9):
            expected = run_reference(decoder, feeds)
            np.testing.assert_allclose(state.run(None, step_feeds)[0], expected["logits"], atol=1e-4)
            step_feeds = {
                "input_ids": expected["logits"][:, -1:].argmax(-1),
                "attention_mask": np.ones((3, length), np.int64),
                "position_ids": np.full((3, 1), length - 1),
            }
            cache = {name.replace("present", "past_key_values"): value for name, value in expected.items()}
            feeds = step_feeds | {name: value for name, value in cache.items() if name != "logits"}


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        ({"presents.*": "past.*"}, r"no output 'presents\.\*'"),
        ({"present.*": "pasts.*"}, r"no input 'pasts\.a'.\nDid you mean 'past\.a'"),
        ({"present.*": "past.a"}, r"same number of \*"),
        ({"present.a": "past.a", "twin": "past.a"}, "Both 'present.a' and 'twin'"),
        ({"replicated": "past.a"}, r"layout is _,_, and the input's is _,tp.\n.*--tie replicated=past\.a"),
        ({"thirds": "past.a"}, r"layout is _,3\*2:tp"),
        ({"half": "past.a"}, "it is float16"),
        ({"later": "past.a"}, r"is on the ranks \[2, 3\]"),
    ],
)
def test_invalid_ties_are_rejected(patterns, message):
    def build_spec(name, layout="_,tp", dtype="float32", ranks=(0, 1)):
        return IOSpec(name, dtype, ("T", 6), layout, ranks)

    outputs = [
        build_spec("present.a"),
        build_spec("twin"),
        build_spec("replicated", "_,_"),
        build_spec("thirds", "_,3*2:tp"),
    ]
    outputs += [build_spec("half", dtype="float16"), build_spec("later", ranks=(2, 3))]
    manifest = Manifest(ProcessMesh("pp=2,tp=2"), (build_spec("past.a"),), tuple(outputs), {}, {}, {})
    with pytest.raises(InputError, match=message):
        ties.resolve_ties(manifest, patterns)


def test_suggested_tie_flag_is_shell_quoted():
    specs = (IOSpec(name, "float32", (6,), layout, (0, 1)) for name, layout in (("h' $x", "tp"), ("y", "_")))
    manifest = Manifest(ProcessMesh("tp=2"), (next(specs),), (next(specs),), {}, {}, {})
    with pytest.raises(InputError) as error:
        ties.resolve_ties(manifest, {"y": "h' $x"})
    assert shlex.split(str(error.value).rpartition(": ")[2].removesuffix(".")) == ["--tie", "y=h' $x"]
