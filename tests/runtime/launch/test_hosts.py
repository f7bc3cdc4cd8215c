"""Ranks started by an external launcher, all on this host. scripts/checks/hosts.py tests two hosts."""

import socket
import sys
import threading

import numpy as np
import pytest

from autoparallel.errors import AutoParallelError, InputError
from autoparallel.formats.npz import read_npz
from autoparallel.runtime import Session
from autoparallel.runtime.launch import processes
from tests.support.launching import (
    RUN_COMMAND,
    build_launcher_command,
    find_workers,
    get_descendants,
    require_backend,
    run_with_launcher,
    wait_for_exit,
)
from tests.support.programs import assert_same, compute_mlp_reference, make_pipeline_case, write_mlp, write_pipeline

pytestmark = pytest.mark.usefixtures("loopback")


def run_under_launcher(backend, size, output_directory, tmp_path, **feeds):
    np.savez(tmp_path / "in.npz", **feeds)
    files = ["--input", tmp_path / "in.npz", "--output", tmp_path / "out.npz"]
    return run_with_launcher(
        backend, size, [*RUN_COMMAND, output_directory, *files, "--backend", backend.removeprefix("open")]
    )


@pytest.mark.parametrize("backend", ["mpi", "openmpi", "gloo"])
def test_run_joins_launcher_job_despite_inherited_rank(tmp_path, monkeypatch, backend):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "1")
    result = run_under_launcher(backend, 2, write_mlp(tmp_path / "mlp"), tmp_path, ids=np.arange(3))
    assert result.returncode == 0, result.stderr
    assert_same(read_npz(tmp_path / "out.npz"), compute_mlp_reference(np.arange(3)))


def test_stages_send_large_messages_between_processes(tmp_path):
    feeds, expected = make_pipeline_case(20, 50_001)
    result = run_under_launcher("mpi", 4, write_pipeline(tmp_path / "stages"), tmp_path, **feeds)
    assert result.returncode == 0, result.stderr
    assert_same(read_npz(tmp_path / "out.npz"), {"y": expected})


@pytest.mark.parametrize(
    ("size", "ids", "message"),
    [
        (3, [0], "has 2 ranks, but the launcher started 3"),
        (2, [0.5], "the model takes int64"),
        (2, [0, 99], "Rank 1 failed: "),
    ],
)
def test_failure_ends_launcher_job(tmp_path, size, ids, message):
    result = run_under_launcher("mpi", size, write_mlp(tmp_path / "mlp", tp=1, dp=2), tmp_path, ids=ids)
    assert result.returncode != 0
    assert message in result.stderr
    assert not (tmp_path / "out.npz").exists()


def test_launched_rank_times_out_if_rank_0_stalls_between_steps(tmp_path):
    script = """import pathlib, sys, time, numpy
from autoparallel.runtime import Executor, ProcessGroup, Session, Settings
directory, world = pathlib.Path(sys.argv[1]), ProcessGroup.join()
if world.rank == 0:
    session = Session(directory, launcher=world)
    session.run(None, {"ids": numpy.arange(3)})
    time.sleep(60)
else:
    Executor.serve(world, directory, Settings(None, "mpi", None, [], [("cpu", {})], timeout=3, pin=False))"""
    result = run_with_launcher("mpi", 2, [sys.executable, "-c", script, write_mlp(tmp_path)])
    assert "Rank 1 still waited for rank 0 when the timeout of 3 seconds expired" in result.stderr


@pytest.mark.parametrize("backend", ["mpi", "gloo"])
def test_hostfile_session_reports_dead_rank(tmp_path, private_tmp, backend):
    require_backend(backend)
    (tmp_path / "hosts").write_text("localhost slots=2  # both\n", "utf-8-sig")
    before = get_descendants()
    with Session(write_mlp(tmp_path / "mlp"), backend=backend, hostfile=tmp_path / "hosts") as session:
        for ids in (np.arange(3), np.zeros(5000, np.int64)):
            assert_same(session.run(None, {"ids": ids}), list(compute_mlp_reference(ids).values()))
        started = get_descendants() - before
        find_workers(started)[1].kill()
        with pytest.raises(AutoParallelError, match=r"(?s)Rank 1 died.*Killed"):
            session.run(None, {"ids": np.arange(3)})
    assert not wait_for_exit(started)
    assert not list(private_tmp.iterdir())


def test_open_mpi_session_reports_dead_rank(tmp_path):
    before = get_descendants()
    with Session(write_mlp(tmp_path), launcher=build_launcher_command("openmpi", 2)) as session:
        assert_same(session.run(None, {"ids": np.arange(3)}), list(compute_mlp_reference(np.arange(3)).values()))
        started = get_descendants() - before
        find_workers(started)[1].kill()
        with pytest.raises(AutoParallelError, match=r"(?s)Rank 1 died.*Killed"):
            session.run(None, {"ids": np.arange(3)})
    assert not wait_for_exit(started)


def test_open_mpi_rank_can_start_sessions(tmp_path):
    script = f"""import os, numpy, psutil, autoparallel.runtime as r
before = dict(os.environ)
with r.ProcessGroup.join():
    assert os.environ == before
    os.environ["MPI4PY_LIBMPI"] = "libmpi.so.40"
    for words, library in [(None, "libmpi.so.12"), ({build_launcher_command("openmpi", 2)}, "libmpi.so.40")]:
        with r.Session({str(write_mlp(tmp_path))!r}, launcher=words) as session:
            session.run(None, {{"ids": numpy.arange(3)}})
            rank = psutil.Process().children()[0].children()[0]
            assert any(library in mapped.path for mapped in rank.memory_maps())
"""
    result = run_with_launcher("openmpi", 1, [sys.executable, "-c", script])
    assert result.returncode == 0, result.stderr


def test_connection_without_the_secret_is_rejected(tmp_path, monkeypatch):
    received, start = [], processes.WorkerProcesses

    def visit(port):
        with socket.create_connection(("127.0.0.1", port)) as stranger:
            stranger.sendall(b"0" * 32)
            received.append(stranger.recv(1))

    def start_with_a_stranger(launches, command, environment):
        threading.Thread(target=visit, args=(int(command[-1]),)).start()
        return start(launches, command, environment)

    monkeypatch.setattr(processes, "WorkerProcesses", start_with_a_stranger)
    with Session(write_mlp(tmp_path), launcher=build_launcher_command("mpi", 2)) as session:
        assert_same(session.run(["rows"], {"ids": np.arange(3)}), [np.array([3])])
    assert received == [b""]


def test_rank_reports_missing_file(tmp_path):
    (write_mlp(tmp_path) / "1.data").unlink()
    with pytest.raises(InputError, match=r"Rank 1 failed: .*1\.data is missing"):
        Session(tmp_path, launcher=build_launcher_command("mpi", 2))


def test_wrong_launcher_size_is_rejected(tmp_path):
    before = get_descendants()
    with pytest.raises(InputError, match="has 2 ranks, but the launcher started 1"):
        Session(write_mlp(tmp_path), launcher=build_launcher_command("mpi", 1))
    assert not wait_for_exit(get_descendants() - before)
