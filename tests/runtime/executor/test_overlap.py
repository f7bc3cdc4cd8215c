"""Concurrent requests. A suspended worker simulates a busy one, so no test depends on timing."""

import subprocess
import sys
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait

import numpy as np
import onnxruntime as ort
import psutil
import pytest

from autoparallel.errors import AutoParallelError, InputError, QueueFullError
from autoparallel.runtime.session.inference_jobs import InferenceJob
from examples import transformer
from tests.support.graphs import assert_same, parse_test_model
from tests.support.launching import wait_for_exit
from tests.support.sessions import (
    LOOKUP_MODEL,
    TIMEOUT_SECONDS,
    assert_matches_reference,
    dispatch_request,
    get_worker_processes,
    make_lookup_feeds,
    open_session,
    suspend_workers,
    wait_until,
)

DECODER = transformer.build(width=32)


@pytest.fixture
def steps(monkeypatch):
    """The rows and the ranks of each step that starts."""
    started, build_commands = [], InferenceJob.build_commands

    def record_step(job, placement, *arguments):
        started.append((job.row_count, placement.ranks))
        return build_commands(job, placement, *arguments)

    monkeypatch.setattr(InferenceJob, "build_commands", record_step)
    return started


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    with open_session(tmp_path_factory.mktemp("replicas"), LOOKUP_MODEL, "dp=2", max_queue=4) as session:
        yield session


@pytest.fixture(scope="module")
def merging(tmp_path_factory):
    with open_session(tmp_path_factory.mktemp("merging"), LOOKUP_MODEL, "1", max_batch=4) as session:
        yield session


@pytest.mark.parametrize(
    ("mesh", "executor", "max_batch"), [("2x2", "native", 1), ("pp=2,dp=2", "native", 4), ("pp=2", "segments", 3)]
)
def test_concurrent_clients_get_the_reference_outputs(tmp_path, mesh, executor, max_batch):
    requests = [transformer.build_feeds(DECODER, 1 + n % 3, 2 + n % 2) for n in range(60)]
    for n, feeds in enumerate(requests):
        feeds["input_ids"][:, 0] = n
    options = {"executor": executor, "max_batch": max_batch}
    with open_session(tmp_path, DECODER, mesh, **options) as session, ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda feeds: session.run(None, feeds), requests))
    for feeds, outputs in zip(requests, results):
        assert_matches_reference(outputs, DECODER, feeds)


def test_batch_uses_all_ranks_when_idle_and_one_replica_under_load(replicas, steps):
    assert_matches_reference(replicas.run(None, make_lookup_feeds(1, 2, 3)), LOOKUP_MODEL, make_lookup_feeds(1, 2, 3))
    with suspend_workers(replicas, 0):
        blocked = dispatch_request(replicas, make_lookup_feeds(4))
        assert_matches_reference(
            replicas.run(None, make_lookup_feeds(1, 2, 3)), LOOKUP_MODEL, make_lookup_feeds(1, 2, 3)
        )
        assert not blocked.done()
    assert_matches_reference(blocked.result(TIMEOUT_SECONDS), LOOKUP_MODEL, make_lookup_feeds(4))
    assert steps == [(3, (0, 1)), (1, (0,)), (3, (1,))]


def test_states_are_assigned_to_replicas_round_robin(replicas, steps):
    states = [replicas.tie({"more": "seen"}) for _ in range(2)]
    for feeds in (make_lookup_feeds(1), {"i": [2]}):
        for state in states:
            state.run(None, feeds)
    assert steps[:2] == steps[2:] and {ranks for _, ranks in steps} == {(0,), (1,)}


def test_first_stage_continues_while_the_second_is_busy(tmp_path):
    with open_session(tmp_path, LOOKUP_MODEL, "pp=2", {"cuts": "g"}) as session:
        session.run(None, make_lookup_feeds(0))
        with suspend_workers(session, 1):
            futures = [dispatch_request(session, make_lookup_feeds(n)) for n in range(3)]
            wait_until(lambda: all(0 in entry.responses for entry in session.executor._dispatcher.in_flight))
        for n, future in enumerate(futures):
            assert_matches_reference(future.result(TIMEOUT_SECONDS), LOOKUP_MODEL, make_lookup_feeds(n))


def test_queue_is_bounded_and_cancellation_frees_a_slot(replicas, steps):
    with suspend_workers(replicas, 0, 1):
        futures = [dispatch_request(replicas, make_lookup_feeds(0)), dispatch_request(replicas, make_lookup_feeds(1))]
        futures += [replicas.run_async(None, make_lookup_feeds(n)) for n in (2, 3)]
        with pytest.raises(QueueFullError):
            replicas.run_async(None, make_lookup_feeds(4))
        assert futures[0].cancel() and futures[2].cancel()
        wait_until(lambda: replicas.executor.pending_count == 3)
        futures.append(replicas.run_async(None, make_lookup_feeds(4)))
    for n in (1, 3, 4):
        assert_matches_reference(futures[n].result(TIMEOUT_SECONDS), LOOKUP_MODEL, make_lookup_feeds(n))
    with pytest.raises(CancelledError):
        futures[0].result()
    assert len(steps) == 4 and not wait(futures, 0).not_done


def test_terminate_ends_the_wait_for_a_step(replicas):
    options = ort.RunOptions()
    with suspend_workers(replicas, 0), ThreadPoolExecutor() as pool:
        waiting = pool.submit(replicas.run, None, make_lookup_feeds(1), options)
        wait_until(lambda: replicas.executor._dispatcher.in_flight)
        options.terminate = True
        with pytest.raises(AutoParallelError, match="terminate"):
            waiting.result(TIMEOUT_SECONDS)
    assert_matches_reference(replicas.run(None, make_lookup_feeds(2)), LOOKUP_MODEL, make_lookup_feeds(2))


def test_a_callback_gets_outputs_or_an_error_and_may_run_the_next_step(replicas):
    calls, feeds = {}, make_lookup_feeds(1)
    for name, request in (("good", feeds), ("bad", make_lookup_feeds(99))):
        replicas.run_async(
            None,
            request,
            lambda outputs, key, error: calls.update({key: (outputs, error, replicas.run(None, make_lookup_feeds(2)))}),
            name,
        )
    feeds["i"][0] = 5
    wait_until(lambda: len(calls) == 2)
    assert_matches_reference(calls["good"][0], LOOKUP_MODEL, make_lookup_feeds(1))
    assert calls["good"][1] == "" and "out of data bounds" in calls["bad"][1]


def test_waiting_requests_of_one_shape_are_merged(merging, steps):
    longer = make_lookup_feeds(7) | {"seen": np.ones((1, 2), "f4")}
    requests = [make_lookup_feeds(1), longer, make_lookup_feeds(2, 3), make_lookup_feeds(4, 5), make_lookup_feeds(6)]
    with suspend_workers(merging, 0):
        dispatch_request(merging, make_lookup_feeds(0))
        futures = [merging.run_async(None, feeds) for feeds in requests]
    for feeds, future in zip(requests, futures):
        assert_matches_reference(future.result(TIMEOUT_SECONDS), LOOKUP_MODEL, feeds)
    assert [rows for rows, _ in steps] == [1, 4, 1, 2]


def test_only_the_invalid_request_of_a_merged_step_fails(merging):
    with suspend_workers(merging, 0):
        dispatch_request(merging, make_lookup_feeds(0))
        futures = [merging.run_async(None, make_lookup_feeds(n)) for n in (1, 99, 2)]
    assert "out of data bounds" in str(futures[1].exception(TIMEOUT_SECONDS))
    assert_matches_reference(futures[0].result(TIMEOUT_SECONDS), LOOKUP_MODEL, make_lookup_feeds(1))
    assert_matches_reference(futures[2].result(TIMEOUT_SECONDS), LOOKUP_MODEL, make_lookup_feeds(2))


@pytest.mark.filterwarnings("ignore:Requests are not merged")
@pytest.mark.parametrize(
    ("body", "rows"), [("o = Mul(a, k)", [1, 2, 1]), ("m = Softmax<axis=0>(a) o = Mul(m, k)", [1, 1, 1, 1])]
)
def test_rows_are_merged_only_if_independent_and_with_equal_other_inputs(tmp_path, steps, body, rows):
    model = parse_test_model(f"(float[B,2] a, float k) => (float[B,2] o) {{ {body} }}")
    requests = [{"a": np.float32([[n, 1]]), "k": np.array(k, "f4")} for n, k in enumerate([2, 3, 2])]
    with open_session(tmp_path, model, "1", max_batch=8) as session:
        with suspend_workers(session, 0):
            dispatch_request(session, requests[0])
            futures = [session.run_async(None, feeds) for feeds in requests]
        for feeds, future in zip(requests, futures):
            assert_matches_reference(future.result(TIMEOUT_SECONDS), model, feeds)
    assert [count for count, _ in steps] == rows


@pytest.mark.parametrize("executor", ["native", "segments"])
def test_restart_preserves_other_requests_and_states(tmp_path, executor):
    with open_session(tmp_path, LOOKUP_MODEL, "pp=2", {"cuts": "g"}, executor=executor) as session:
        state = session.tie({"more": "seen"})
        (before,) = state.run(["more"], make_lookup_feeds(3))
        futures = [session.run_async(None, make_lookup_feeds(n)) for n in (99, 1, 2)]
        assert "out of data bounds" in str(futures[0].exception(TIMEOUT_SECONDS))
        for n in (1, 2):
            assert_matches_reference(futures[n].result(TIMEOUT_SECONDS), LOOKUP_MODEL, make_lookup_feeds(n))
        assert session.executor.restart_count == 1
        assert_matches_reference(
            state.run(["o", "more"], {"i": [4]}), LOOKUP_MODEL, make_lookup_feeds(4) | {"seen": before}
        )


def test_repeatedly_interrupted_request_runs_alone(replicas):
    executor, retried_job = replicas.executor, replicas._build_job(None, make_lookup_feeds(2), (), None)
    retried_job.attempt_count = 3
    with suspend_workers(replicas, 0):
        first = dispatch_request(replicas, make_lookup_feeds(1))
        futures = [executor.submit(retried_job), replicas.run_async(None, make_lookup_feeds(3))]
        wait_until(lambda: len(executor._queue.jobs) == 2)
        assert not wait(futures, 0.05).done
    for n, future in enumerate([first, *futures], 1):
        assert_matches_reference(future.result(TIMEOUT_SECONDS), LOOKUP_MODEL, make_lookup_feeds(n))


def test_exit_with_a_request_in_flight_stops_the_workers(replicas):
    program = """import os, signal, sys, autoparallel as ap
session = ap.Session(sys.argv[1])
print(*(pids := session.executor.pids))
for pid in pids:
    os.kill(pid, signal.SIGSTOP)
session.run_async(None, {"i": [1], "seen": [[0.0]]})"""
    command = [sys.executable, "-c", program, replicas.directory]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, check=True)
    assert not result.stderr and len(pids := result.stdout.split()) == 2
    assert not wait_for_exit([psutil.Process(int(pid)) for pid in pids if psutil.pid_exists(int(pid))])


def test_the_last_positions_of_requests_are_not_merged_if_the_rows_are_the_positions(tmp_path):
    model = parse_test_model("(float[B,2,2] a) => (float[2,B,2] o) { o = Transpose<perm=[1,0,2]>(a) }")
    with open_session(tmp_path, model, "1", max_batch=8) as session:
        assert session._build_job(None, {"a": np.ones((1, 2, 2), "f4")}, (), None).merge_key is not None
        assert session._build_job(None, {"a": np.ones((1, 2, 2), "f4")}, "o", None).merge_key is None


def test_arguments_of_the_wrong_type_are_rejected_before_queuing(replicas):
    with pytest.raises(InputError, match="must be a dict of arrays by name, got list"):
        replicas.run(None, list(make_lookup_feeds(1).values()))
    with pytest.raises(InputError, match="callback must be a function"):
        replicas.run_async(None, make_lookup_feeds(1), "done")


def test_killed_rank_loses_only_its_own_request_and_states(replicas):
    states = [replicas.tie({"more": "seen"}) for _ in range(2)]
    seen = [state.run(["more"], make_lookup_feeds(n))[0] for n, state in enumerate(states)]
    survivor = int(states[1]._resident.placement.ranks == (1,))
    with suspend_workers(replicas, 0):
        failing = dispatch_request(replicas, make_lookup_feeds(1))
        get_worker_processes(replicas)[0].kill()
        assert "Rank 0 died" in str(failing.exception(TIMEOUT_SECONDS))
    assert_same(states[survivor].read()["seen"], seen[survivor])
    with pytest.raises(AutoParallelError, match="Feed the tied inputs again"):
        states[1 - survivor].read()


def test_an_index_outside_an_embedding_never_reaches_the_ranks(tmp_path, steps):
    feeds = transformer.build_feeds(DECODER)
    feeds["input_ids"][1, 2] = 251
    with (
        open_session(tmp_path, DECODER, "1") as session,
        pytest.raises(InputError, match=r"index 251, but .* 251 entries"),
    ):
        session.run(None, feeds)
    assert not steps


def test_health_check_restarts_a_dead_worker(replicas):
    executor = replicas.executor
    replicas.run(None, make_lookup_feeds(1))
    restart_count = executor.restart_count
    get_worker_processes(replicas)[0].kill()
    wait_until(lambda: executor.check_health() and executor.restart_count > restart_count)
    assert_matches_reference(replicas.run(None, make_lookup_feeds(2)), LOOKUP_MODEL, make_lookup_feeds(2))


def test_close_completes_accepted_requests(tmp_path):
    session = open_session(tmp_path, LOOKUP_MODEL, "1")
    with suspend_workers(session, 0):
        futures = [session.run_async(None, make_lookup_feeds(n)) for n in range(3)]
        (close_thread := threading.Thread(target=session.close)).start()
        wait_until(lambda: session.executor._is_closed)
        with pytest.raises(InputError, match="closed"):
            session.run_async(None, make_lookup_feeds(0))
    close_thread.join()
    for n, future in enumerate(futures):
        assert_matches_reference(future.result(0), LOOKUP_MODEL, make_lookup_feeds(n))
    assert not session.executor.is_running
