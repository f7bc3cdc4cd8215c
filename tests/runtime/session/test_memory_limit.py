"""Requests beyond the planned sizes run in parts or are rejected."""

import sys

import numpy as np
import psutil
import pytest

import autoparallel as ap
from autoparallel.errors import InputError, MemoryLimitError
from autoparallel.runtime.session.inference_jobs import InferenceJob
from tests.support.graphs import assert_same, make_random_feeds, parse_test_model, run_reference_model
from tests.support.launching import RUN_COMMAND, run_with_launcher

MIB = 2**20
# The scores and their softmax are predicted at 16 bytes for each pair of positions: 1 MiB for a row of 256.
# Under a limit of 7 MiB, a part has three such rows and leaves the rest as headroom.
ATTENTION = """(float[b,n,4] x, float scale, float[4,4] w) => (float[b,n,4] y, float[n,b,4] z, float negated) {{
    q = MatMul(x, w)  k = Transpose<perm=[0,2,1]>(x)  s = MatMul(q, k)  p = Softmax<axis={}>(s)  v = MatMul(p, x)
    y = Mul(v, scale)  z = Transpose<perm=[1,0,2]>(v)  negated = Neg(scale) }}"""
INDEPENDENT, DEPENDENT = parse_test_model(ATTENTION.format(-1)), parse_test_model(ATTENTION.format(0))
CACHED_DECODER = parse_test_model("""(float[b,n,4] x, float[b,past,4] cache)
    => (float[b,n,4] y, float[b,total,4] present) {
    present = Concat<axis=1>(cache, x)  k = Transpose<perm=[0,2,1]>(present)
    s = MatMul(x, k)  p = Softmax(s)  y = MatMul(p, present) }""")


def partition_into(directory, model, mesh, memory_limit="7MiB", **options):
    ap.partition(model, mesh, memory_limit=memory_limit, **{"dims": {"b": 2, "n": 16}, **options}).save(directory)
    return directory


def run_unsplit(model, feeds):
    return list(run_reference_model(model, feeds).values())


@pytest.fixture
def dispatched_rows(monkeypatch):
    """The row count of each step that is sent to the ranks."""
    row_counts, build_commands = [], InferenceJob.build_commands

    def record_rows(step, *arguments):
        commands = build_commands(step, *arguments)
        row_counts.append(step.row_count)
        return commands

    monkeypatch.setattr(InferenceJob, "build_commands", record_rows)
    return row_counts


@pytest.mark.parametrize(("mesh", "expected_rows"), [("1", [3, 3, 1]), ("dp=2", [6, 1]), ("pp=2", None)])
def test_independent_rows_run_in_parts(tmp_path, dispatched_rows, mesh, expected_rows):
    feeds = make_random_feeds(INDEPENDENT, b=7, n=256)
    expected = run_unsplit(INDEPENDENT, feeds)
    with ap.Session(partition_into(tmp_path, INDEPENDENT, mesh), pin=False) as session:
        assert_same(session.run(None, feeds), expected)
        assert dispatched_rows == expected_rows if expected_rows else len(dispatched_rows) > 1
        last_positions = session.run(["y", "z"], feeds, last_position=["y", "z"])
        assert_same(last_positions, [output[..., -1:, :] for output in expected[:2]])
        vector_feeds = feeds | {"scale": feeds["scale"].reshape(1)}
        future = session.run_async(None, feeds)
        feeds["x"][:], original = 0, feeds["x"].copy()
        assert_same(future.result(), expected)
        feeds["x"][:] = original
        assert_same(session.run(None, vector_feeds), run_unsplit(INDEPENDENT, vector_feeds))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the resident memory of ranks")
def test_rank_memory_stays_within_the_limit(tmp_path):
    feeds = make_random_feeds(INDEPENDENT, b=24, n=1024)  # 192 MiB of scores in one step
    with ap.Session(partition_into(tmp_path, INDEPENDENT, "1", "40MiB"), pin=False) as session:
        processes = psutil.Process().children(recursive=True)
        session.run(None, make_random_feeds(INDEPENDENT, b=1, n=2))
        idle_bytes = sum(process.memory_info().rss for process in processes)
        session.run(None, feeds)
        assert sum(process.memory_info().rss for process in processes) - idle_bytes < 40 * MIB


@pytest.mark.parametrize(
    ("model", "dims", "reason"),
    [(INDEPENDENT, {"b": 2, "n": 1024}, "a single row exceeds"), (DEPENDENT, {"b": 32, "n": 256}, "Softmax")],
)
def test_request_that_cannot_be_split_is_rejected(tmp_path, dispatched_rows, model, dims, reason):
    with ap.Session(partition_into(tmp_path, model, "1"), pin=False) as session:
        for run in (session.run, session.run_async):
            with pytest.raises(InputError, match=reason) as raised:
                run(None, make_random_feeds(model, **dims))
        assert not dispatched_rows
        feeds = make_random_feeds(model, b=3, n=256)
        assert_same(session.run(None, feeds), run_unsplit(model, feeds))
    predicted_bytes = ap.partition(model, "1", dims=dims).summary.peak_bytes
    for part in ("b={b}, n={n}", "--dim b={b} --dim n={n}", f"{predicted_bytes:,} bytes", "limit of 7 MiB"):
        assert part.format(**dims) in str(raised.value)


def test_merged_requests_stay_within_the_limit_of_a_replica(tmp_path, dispatched_rows):
    feeds = make_random_feeds(INDEPENDENT, b=1, n=256)
    with ap.Session(partition_into(tmp_path, INDEPENDENT, "dp=2"), pin=False, max_batch=16) as session:
        with session.executor._lock:  # no step starts until all requests are queued
            futures = [session.run_async(None, feeds) for _ in range(24)]
        for future in futures:
            assert_same(future.result(), run_unsplit(INDEPENDENT, feeds))
    assert max(dispatched_rows) == 3


@pytest.mark.parametrize(("mesh", "row_count"), [("dp=2", 13), ("pp=2", 7)])
def test_step_with_a_state_runs_in_parts_until_the_cache_outgrows_the_limit(tmp_path, mesh, row_count):
    feeds = make_random_feeds(CACHED_DECODER, b=row_count, n=256, past=0)
    with ap.Session(partition_into(tmp_path, CACHED_DECODER, mesh), pin=False) as session:
        state, cache = session.tie({"present": "cache"}), feeds["cache"]
        with pytest.raises(MemoryLimitError, match="past="):
            for _ in range(12):
                expected, present = run_unsplit(CACHED_DECODER, feeds | {"cache": cache})
                assert_same(state.run(None, {"x": feeds["x"]} if cache.size else feeds), [expected])
                cache = present
        assert cache.shape[1] >= 512
        assert_same(state.read()["cache"], cache)


def test_state_cannot_be_enlarged_beyond_the_limit(tmp_path):
    with ap.Session(partition_into(tmp_path, CACHED_DECODER, "1"), pin=False) as session:
        state = session.tie({"present": "cache"})
        state.run(None, make_random_feeds(CACHED_DECODER, b=1, n=256, past=0))
        state.select([0] * 100)
        with pytest.raises(MemoryLimitError, match="b=1000, past=256"):
            state.select([0] * 1000)
        assert state.shapes == {"cache": (100, 256, 4)}


def test_state_that_ran_in_parts_can_be_truncated_and_reordered(tmp_path):
    model = parse_test_model("""(float[b,n,4] x, float[b,past,4] cache, float[4,256] w) =>
        (float[b,1,1] y, float[b,total,4] present) <int64[2] axes = {1, 2}> {
        present = Concat<axis=1>(cache, x)  h = MatMul(present, w)  y = ReduceMax(h, axes) }""")
    feeds = make_random_feeds(model, b=32, n=256, past=0)
    with ap.Session(partition_into(tmp_path, model, "1", dims={"b": 2, "n": 16, "past": 0}), pin=False) as session:
        state = session.tie({"present": "cache"})
        state.run(None, feeds)
        state.truncate(200)
        state.select(reversed(range(32)))
        assert_same(state.read()["cache"], feeds["x"][::-1, :200])


def test_run_under_a_launcher_splits_or_rejects(tmp_path):
    directory = partition_into(tmp_path / "split", INDEPENDENT, "dp=2")
    command = [*RUN_COMMAND, directory, "--input", tmp_path / "in.npz", "--output", tmp_path / "out.npz"]
    np.savez(tmp_path / "in.npz", **(feeds := make_random_feeds(INDEPENDENT, b=13, n=256)))
    assert run_with_launcher("mpi", 2, command).returncode == 0
    with np.load(tmp_path / "out.npz") as outputs:
        assert_same(list(outputs.values()), run_unsplit(INDEPENDENT, feeds))
    np.savez(tmp_path / "in.npz", **make_random_feeds(INDEPENDENT, b=1, n=1024))
    assert "exceeds the memory limit" in run_with_launcher("mpi", 2, command).stderr


def test_verify_is_not_limited(tmp_path):
    assert ap.verify(DEPENDENT, partition_into(tmp_path, DEPENDENT, "1"), dims={"n": 512}).ok
