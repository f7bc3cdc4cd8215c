import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from autoparallel.errors import AutoParallelError, InputError
from autoparallel.formats.batching import METADATA_KEY, Batching
from autoparallel.runtime import Session
from autoparallel.runtime.executor.connections import SocketConnections
from tests.support.launching import (
    build_launcher_command,
    find_workers,
    get_descendants,
    require_backend,
    wait_for_exit,
)
from tests.support.programs import assert_same, parse_program, write_output_directory

# Rank 1 looks `i` up, and then both all-reduce `trips` times.
LOOKUP_TEMPLATE = """g (int64[1] i, int64 trips) => (int64[1] y) {{
    x = {}
    y = Loop(trips, "", x) <body = b (int64 n, bool c, int64[1] a) => (bool c, int64[1] m) {{
        m = @AllReduce<group=[0,1], op="max">(a)
    }}>
}}"""
ENDLESS_TRIP_COUNT = 2**62


def write_lookup(directory):
    mains = [
        parse_program(LOOKUP_TEMPLATE.format(op), table=np.array([7, 8])) for op in ("Identity(i)", "Gather(table, i)")
    ]
    return write_output_directory(
        directory, mains, [("i", "int64", (1,), "_"), ("trips", "int64", (), "")], [("y", "int64", (1,), "_")]
    )


def run_step(session, i=1, trips=1):
    return session.run(None, {"i": [i], "trips": trips})


@pytest.fixture(params=["native", "segments"])
def executor(request):
    return request.param


@pytest.mark.parametrize(("backend", "executor"), [("mpi", "native"), ("mpi", "segments"), ("gloo", "segments")])
def test_each_failure_names_its_rank_and_leaks_no_process_or_file(tmp_path, private_tmp, capfd, backend, executor):
    require_backend(backend)
    before = get_descendants()

    def get_working_ranks():
        assert_same(run_step(session), [np.array([8])])
        return find_workers(get_descendants() - before)

    with Session(write_lookup(tmp_path), backend=backend, executor=executor, timeout=2) as session:
        ranks = get_working_ranks()
        with pytest.raises(AutoParallelError, match=r"Rank 1 failed: .*out of data bounds"):
            run_step(session, 99, trips=0)
        assert get_working_ranks() == ranks  # no rank was left waiting, so none was restarted

        with pytest.raises(AutoParallelError, match=r"Rank 1 failed: .*out of data bounds"):
            run_step(session, 99)
        assert get_descendants() == before

        get_working_ranks()[1].kill()
        with pytest.raises(AutoParallelError, match=r"Rank 1 died.*Killed"):
            run_step(session, trips=ENDLESS_TRIP_COUNT)
        assert get_descendants() == before

        get_working_ranks()[0].suspend()
        with pytest.raises(AutoParallelError, match="Rank 0 stalled when the timeout of 2 seconds expired"):
            run_step(session)
        assert get_descendants() == before
    with pytest.raises(InputError, match="closed"):
        run_step(session)
    assert not list(private_tmp.iterdir())
    assert capfd.readouterr() == ("", "")


def test_deadlock_times_out(tmp_path, executor):
    mains = [parse_program(f"g () => (float[1] y) {{ y = @Recv<group=[{1 - rank},{rank}]>() }}") for rank in range(2)]
    write_output_directory(tmp_path, mains, [], [("y", "float32", (1,), "_")])
    with (
        Session(tmp_path, executor=executor, timeout=0.5) as session,
        pytest.raises(AutoParallelError, match="Ranks 0, 1 still waited"),
    ):
        session.run(None, {})


def test_no_message_of_a_failed_micro_batch_reaches_the_next_step(tmp_path, executor):
    first = parse_program("g (int64[b] i, int64[1] rows) => () { sent = @Send<group=[0,1]>(i) }")
    last = parse_program(
        "g (int64[1] rows) => (int64[b] y) <int64[b] i> { i = @Recv<group=[0,1]>() y = Gather(table, i) }",
        table=np.arange(10, 20),
    )
    batching = Batching("B", 1, {"i": (0, False)}, {"y": (0, False)}, 3, "B", 1.0, {"B": "rows"})
    for main in (first, last):
        main.metadata_props.add(key=METADATA_KEY, value=batching.to_json())
    rows = ("int64", ("B",), "_")
    write_output_directory(tmp_path, [first, last], [("i", *rows, (0,))], [("y", *rows, (1,))], "pp=2", {"B": "rows"})
    with Session(tmp_path, executor=executor) as session:
        for ids, ranks_survive in (([1, 2, 99], True), ([99, 1, 2], False)):
            with pytest.raises(AutoParallelError, match=r"Rank 1 failed: .*out of data bounds"):
                session.run(None, {"i": ids})
            assert session.executor.is_running == ranks_survive
            assert_same(session.run(None, {"i": [3, 4, 5]}), [np.array([13, 14, 15])])


def test_open_collective_of_a_failed_step_does_not_affect_the_next_step(tmp_path, executor):
    text = """g (int64[1] i) => (int64[1] y) {
        r = @AllReduce<group=[0,1], op="sum", sync_op=0>(i)
        h = Gather(table, i)
        s, g = @AsyncNetBarrier(r, h)
        y = Add(s, g)
    }"""
    spec = ("int64", (1,), "_")
    write_output_directory(
        tmp_path, [parse_program(text, table=np.array([70, 80]))] * 2, [("i", *spec)], [("y", *spec)]
    )
    with Session(tmp_path, executor=executor) as session:
        with pytest.raises(AutoParallelError, match="out of data bounds"):
            session.run(None, {"i": [99]})
        assert_same(session.run(None, {"i": [1]}), [np.array([82])])


CLIENT_SCRIPT = f"""import signal, sys
from autoparallel.runtime import Session
signal.signal(signal.SIGINT, signal.default_int_handler)
session = Session(sys.argv[1], backend=sys.argv[2], executor=sys.argv[3])
print(flush=True)
session.run(None, {{"i": [0], "trips": {ENDLESS_TRIP_COUNT}}})
"""


@pytest.mark.parametrize(
    ("backend", "executor", "signal_name"),
    [
        ("mpi", "native", "SIGKILL"),
        ("mpi", "native", "SIGINT"),
        ("mpi", "segments", "SIGINT"),
        ("gloo", "segments", "SIGKILL"),
    ],
)
def test_workers_exit_with_their_client_during_a_step(tmp_path, private_tmp, backend, executor, signal_name):
    require_backend(backend)
    command = [sys.executable, "-c", CLIENT_SCRIPT, write_lookup(tmp_path), backend, executor]
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as client:
        client.stdout.readline()
        started = client.children(recursive=True)
        while find_workers(started)[0].status() == psutil.STATUS_SLEEPING:
            time.sleep(0.01)
        client.send_signal(getattr(signal, signal_name))
    assert len(started) >= 2
    assert not wait_for_exit(started)
    assert not list(private_tmp.iterdir())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_starts_its_own_workers(tmp_path):
    with Session(write_lookup(tmp_path)) as session:
        pids = session.executor.pids
        if (child := os.fork()) == 0:
            status = 1
            try:
                with session:
                    status = int(run_step(session, 0)[0][0] != 7 or session.executor.pids == pids)
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
        assert_same(run_step(session), [np.array([8])])
        assert session.executor.pids == pids


@pytest.mark.parametrize("has_launcher", [False, True])
def test_a_signal_handler_closes_a_session_in_the_middle_of_a_step(tmp_path, monkeypatch, has_launcher):
    monkeypatch.setattr(socket, "gethostname", lambda: "localhost")
    monkeypatch.setenv("UCX_TLS", "self,sm")
    before, poll = get_descendants(), SocketConnections.poll
    session = Session(write_lookup(tmp_path), launcher=build_launcher_command("mpi", 2) if has_launcher else None)
    started = get_descendants() - before

    def handle_signal(number, frame):
        with pytest.raises(InputError, match="cannot run a step"):
            run_step(session)
        session.close()
        assert not wait_for_exit(ranks)

    ranks = find_workers(started).values()
    monkeypatch.setattr(
        SocketConnections, "poll", lambda *arguments: signal.raise_signal(signal.SIGUSR2) or poll(*arguments)
    )
    previous_handler = signal.signal(signal.SIGUSR2, handle_signal)
    try:
        with pytest.raises(InputError, match="The session is closed"):
            run_step(session, trips=ENDLESS_TRIP_COUNT)
    finally:
        signal.signal(signal.SIGUSR2, previous_handler)
    assert not wait_for_exit(started)
