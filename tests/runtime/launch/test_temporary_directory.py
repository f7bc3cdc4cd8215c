"""Startup works with any TMPDIR, and leaks no files however it ends."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from autoparallel.runtime import Session
from autoparallel.runtime.launch.resource_tracker import kill_workers
from autoparallel.runtime.launch.temporary_directory import create_tracked_directory
from tests.support.launching import build_launcher_command, find_workers, require_backend, wait_for_exit
from tests.support.programs import write_mlp

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and /dev/shm")


@pytest.mark.parametrize("backend", ["mpi", "gloo"])
def test_long_tmpdir_with_special_characters(tmp_path, monkeypatch, backend):
    require_backend(backend)
    (directory := tmp_path / ("t" * 200) / "[é] *").mkdir(parents=True)
    monkeypatch.setenv("TMPDIR", str(directory))
    monkeypatch.setattr(tempfile, "tempdir", None)
    with Session(write_mlp(tmp_path / "mlp"), backend=backend) as session:
        assert session.run(["rows"], {"ids": [0]})[0] == 1
    assert not list(directory.iterdir())


# Each rank blocks at the audit event that `condition` matches, and creates a marker file named after its pid.
HOOK = """import os, sys, time
def stay():
    open(os.path.join({marks!r}, str(os.getpid())), "w").close()
    time.sleep(1000)
def watch(event, arguments):
    if "PMI_RANK" in os.environ and {condition}:
        stay()
sys.addaudithook(watch)
"""
BEFORE_CONNECTING = "event == 'socket.connect'"
WITH_NAMED_MEMORY = "event == 'os.remove' and 'mpich_' in str(arguments[0])"
WHILE_LOADING = "event == 'open' and str(arguments[0]).endswith('.startup.onnx')"
CLIENT_SCRIPT = """import signal, socket, sys
from autoparallel.runtime import Session
signal.signal(signal.SIGINT, signal.default_int_handler)
socket.gethostname = lambda: "localhost"
Session(sys.argv[1], launcher=sys.argv[2:] or None)
"""


def start_blocked_session(tmp_path, monkeypatch, condition, launcher_command=()):
    """Return the client process, once both of its ranks have blocked at `condition`."""
    (markers := tmp_path / "marks").mkdir()
    (tmp_path / "sitecustomize.py").write_text(HOOK.format(marks=str(markers), condition=condition))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    command = [sys.executable, "-c", CLIENT_SCRIPT, write_mlp(tmp_path / "mlp"), *launcher_command]
    client = psutil.Popen(command, stderr=subprocess.DEVNULL)
    while len(list(markers.iterdir())) < 2:
        assert client.poll() is None
        time.sleep(0.01)
    return client


@pytest.mark.parametrize(
    ("victim", "signal_name"), [("caller", "SIGKILL"), ("all", "SIGKILL"), ("caller", "SIGINT"), ("rank", "SIGKILL")]
)
def test_signal_during_mpi_startup_leaks_nothing(tmp_path, private_tmp, monkeypatch, victim, signal_name):
    with start_blocked_session(tmp_path, monkeypatch, WITH_NAMED_MEMORY) as client:
        started = client.children(recursive=True)
        rank = find_workers(started)[1]
        segments = [Path(mapping.path) for mapping in rank.memory_maps() if mapping.path.startswith("/dev/shm/mpich_")]
        assert segments and all(path.exists() for path in segments)
        for process in {"caller": [client], "rank": [rank], "all": [client, *find_workers(started).values()]}[victim]:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(getattr(signal, signal_name))
    assert not wait_for_exit(started)
    assert not [*private_tmp.iterdir(), *filter(Path.exists, segments)]


def test_kill_before_ranks_connect_leaks_nothing(tmp_path, private_tmp, monkeypatch):
    with start_blocked_session(tmp_path, monkeypatch, BEFORE_CONNECTING) as client:
        started = client.children(recursive=True)
        for process in (client, *find_workers(started).values()):
            process.kill()
    assert not wait_for_exit(started)
    assert not list(private_tmp.iterdir())


def test_kill_of_launched_rank_during_load_leaks_nothing(tmp_path, private_tmp, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "self,sm")
    with start_blocked_session(tmp_path, monkeypatch, WHILE_LOADING, build_launcher_command("mpi", 2)) as client:
        started = client.children(recursive=True)
        find_workers(started)[1].kill()
    assert not wait_for_exit(started)
    assert not list(private_tmp.iterdir())


@pytest.mark.needs_privileges
@pytest.mark.parametrize("size", ["1m", "6m"])
def test_small_dev_shm_is_reported_and_left_empty(tmp_path, size):
    private = ["unshare", "-Urm", "sh", "-c", f'mount -t tmpfs -o size={size} none /dev/shm && "$@"; ls /dev/shm', "-"]
    if subprocess.run(["sh", "-c", "unshare -Urm mount -t tmpfs none /dev/shm"], capture_output=True).returncode:
        pytest.skip("this user may not make mount namespaces")
    result = subprocess.run(
        [*private, sys.executable, "-c", CLIENT_SCRIPT, write_mlp(tmp_path)], capture_output=True, text=True
    )
    assert "RankDiedError: This host's /dev/shm has" in result.stderr and "--shm-size" in result.stderr
    assert not result.stdout


def test_kill_unlinks_open_ucx_segment():
    with tempfile.NamedTemporaryFile(prefix="ucx_shm_posix_", dir="/dev/shm", delete=False) as segment:
        rank = subprocess.Popen(["sleep", "1000"], stdin=segment)
    kill_workers([rank.pid])
    assert rank.wait() == -signal.SIGKILL and not Path(segment.name).exists()


def test_tracker_removes_only_new_segments_that_no_process_has_open():
    with ExitStack() as stack:

        def create_segment():
            return stack.enter_context(
                tempfile.NamedTemporaryFile(prefix="mpich_", dir="/dev/shm", delete_on_close=False)
            )

        (old := create_segment()).close()
        with create_tracked_directory():
            time.sleep(0.02)  # file timestamps lag by up to one clock tick
            in_use, orphaned = create_segment(), create_segment()
            orphaned.close()
        assert [Path(segment.name).exists() for segment in (old, in_use, orphaned)] == [True, True, False]


def test_tracker_ignores_fifo_and_symlink_with_segment_names(tmp_path):
    fifo, symlink = (Path(f"/dev/shm/mpich_{kind}_{os.getpid()}") for kind in ("fifo", "symlink"))
    with ExitStack() as stack:
        with create_tracked_directory():
            time.sleep(0.02)  # file timestamps lag by up to one clock tick
            (tmp_path / "target").touch()
            symlink.symlink_to(tmp_path / "target")
            stack.callback(symlink.unlink, missing_ok=True)
            os.mkfifo(fifo)
            stack.callback(fifo.unlink, missing_ok=True)
        assert fifo.is_fifo() and symlink.is_symlink()
