"""Behavior of the multi-process backends that the conformance checks do not cover."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runtime.collectives import conformance
from tests.support.launching import require_backend, run_with_launcher

PRELUDE = f"""import sys, threading, time, numpy as np
from numpy.testing import assert_raises_regex
from autoparallel.errors import AutoParallelError, InputError
from autoparallel.runtime import ProcessGroup
sys.path.append({str(Path(conformance.__file__).parent)!r})
"""


def assert_script_succeeds(backend, script, size=2):
    result = run_with_launcher(backend, size, [sys.executable, "-c", PRELUDE + script])
    assert result.returncode == 0, result.stderr


REJOIN = """for index in range(3):
    with ProcessGroup.join({!r}) as world:
        assert world.all_reduce(np.array(index)).wait() == 2 * index
        time.sleep(0.2 * (world.rank == index))
    time.sleep(0.2 * (world.rank == index))  # the other rank joins first, and finds the previous group's keys
"""


@pytest.mark.parametrize("backend", ["mpi", "openmpi", "gloo"])
def test_size_mismatch_fails_on_all_members_and_group_can_be_reused_and_rejoined(backend):
    name = backend.removeprefix("open")
    script = f"""with ProcessGroup.join({name!r}) as world:
    for sizes in [(2, 3), (0, 1), (5, 300_000), (300_001, 300_000)]:
        for sync_op in (True, False):
            with assert_raises_regex(AutoParallelError, f"bytes where {{sizes[world.rank]}} were expected"):
                world.all_reduce(np.ones(sizes[world.rank], "u1"), sync_op=sync_op).wait()
    assert world.all_reduce(np.ones(300_000, "u1")).wait().min() == 2
"""
    assert_script_succeeds(backend, script + REJOIN.format(name))


def test_gloo_rejoins_when_rank_0_serves_the_store(monkeypatch):
    require_backend("gloo")
    with socket.create_server(("127.0.0.1", 0)) as free:
        monkeypatch.setenv("MASTER_PORT", str(free.getsockname()[1]))
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    assert_script_succeeds("mpi", REJOIN.format("gloo"))


@pytest.mark.parametrize("backend", ["mpi", "openmpi"])
def test_mpi_sends_messages_above_max_count(backend):
    script = """import conformance
from autoparallel.runtime.collectives import mpi
mpi._MAX_COUNT = 1000
with ProcessGroup.join() as world:
    conformance.run_checks(world, [conformance.check_all_roots, conformance.check_wait_order])
    for sizes in [(1000, 1001), (2000, 3000)]:
        assert_raises_regex(AutoParallelError, "bytes where", world.all_reduce, np.ones(sizes[world.rank], "u1"))
"""
    assert_script_succeeds(backend, script)


@pytest.mark.parametrize("level", ["funneled", "serialized"])
def test_mpi_is_called_only_as_its_thread_level_allows(level):
    script = f"""import conformance, mpi4py
from concurrent.futures import ThreadPoolExecutor
mpi4py.rc.thread_level = {level!r}
from mpi4py import MPI
with ProcessGroup.join() as world:
    assert threading.active_count() == 1
    conformance.run_checks(world)
    error = ThreadPoolExecutor().submit(world.barrier).exception()
    assert error is None if {level == "serialized"} else "only the thread that did so" in str(error)
MPI.Finalize()
assert_raises_regex(InputError, "has finalized MPI", ProcessGroup.join)
"""
    assert_script_succeeds("mpi", script)


def test_imported_but_uninitialized_mpi_is_initialized():
    script = """import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
with ProcessGroup.join() as world:
    assert world.size == 2
"""
    assert_script_succeeds("mpi", script)


@pytest.mark.parametrize(
    ("variables", "hint"),
    [
        ({}, "set MPI4PY_LIBMPI to its path"),
        ({"MPI4PY_LIBMPI": "mine.so"}, "Correct or unset MPI4PY_LIBMPI=mine.so"),
    ],
)
def test_library_load_error_has_a_hint(variables, hint):
    script = """from autoparallel.runtime.collectives import mpi_library
mpi_library._OPEN_MPI_LIBRARY = "absent.so"
ProcessGroup.join()
"""
    environment = os.environ | {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"} | variables
    result = subprocess.run([sys.executable, "-c", PRELUDE + script], env=environment, capture_output=True, text=True)
    assert "AutoParallelError: Cannot load the MPI library" in result.stderr
    assert hint in result.stderr
