"""A small model and helpers for tests of concurrent requests. A suspended worker simulates a busy one."""

import time
from contextlib import contextmanager

import numpy as np
import psutil

import autoparallel as ap
from tests.support.graphs import assert_same, parse_test_model, run_reference_model

# An index of 8 or more fails on the ranks, in the first stage, and `seen` grows by a row's sum in each step.
LOOKUP_MODEL = parse_test_model("""(int64[B] i, float[B,T] seen, float[8,64] w0, float[64,64] w1, float[64,64] w2)
    => (float[B,64] o, float[B,U] more) {
    j = Abs(i)  x = Gather(w0, j)  h = MatMul(x, w1)  g = Relu(h)  o = MatMul(g, w2)
    one = Constant<value_ints=[1]>()  s = ReduceSum(o, one)  more = Concat<axis=1>(seen, s) }""")
TIMEOUT_SECONDS = 60


def make_lookup_feeds(*rows):
    return {"i": np.array(rows), "seen": np.zeros((len(rows), 1), "f4")}


def assert_matches_reference(actual, model, feeds):
    assert_same(actual, list(run_reference_model(model, feeds).values()))


def open_session(directory, model, mesh, plan=(), **options):
    ap.partition(model, mesh, **dict(plan)).save(directory)
    return ap.Session(directory, **options)


def get_worker_processes(session):
    ranks = map(psutil.Process, session.executor.pids)
    return {int(rank.environ()["PMI_RANK"]): rank for rank in ranks}


@contextmanager
def suspend_workers(session, *ranks):
    workers = [get_worker_processes(session)[rank] for rank in ranks]
    for rank in workers:
        rank.suspend()
    try:
        yield
    finally:
        for rank in filter(psutil.Process.is_running, workers):
            rank.resume()


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def dispatch_request(session, feeds):
    """Submit a request to suspended workers, and return its future once it is dispatched."""
    count, future = len(session.executor._dispatcher.jobs), session.run_async(None, feeds)
    wait_until(lambda: len(session.executor._dispatcher.jobs) > count)
    return future
