import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from autoparallel.errors import AutoParallelError, InputError
from autoparallel.runtime import ProcessGroup
from tests.runtime.collectives import conformance
from tests.support.launching import run_with_launcher
from tests.support.programs import assert_same, make_numbers


@pytest.mark.parametrize("check", conformance.CHECKS)
@pytest.mark.parametrize("size", [1, 2, 5])
def test_threads_conform(size, check):
    assert ProcessGroup.on_threads(size, lambda world: conformance.run_checks(world, [check])) == list(range(size))


# Each job also checks a group of every smaller size. Gloo starts slowly, so scripts/checks/soak.py has the rest.
@pytest.mark.parametrize(("backend", "size"), [("mpi", 1), ("mpi", 4), ("openmpi", 3), ("gloo", 3)])
def test_processes_conform(backend, size):
    result = run_with_launcher(
        backend, size, [sys.executable, Path(conformance.__file__), backend.removeprefix("open")]
    )
    assert (result.returncode, result.stdout.split()[2:]) == (0, [str(rank) for rank in range(size)]), result.stderr


def test_mpi_notices_a_message_of_the_wrong_size_and_a_failure_ends_the_job():
    script = """import numpy, autoparallel.runtime as r
with r.ProcessGroup.join() as group:
    group.all_reduce(numpy.zeros(1 + group.rank, "f4")) if group.rank else group.barrier(sync_op=False)
    group.receive(1 - group.rank)
"""
    result = run_with_launcher("mpi", 2, [sys.executable, "-c", script])
    assert result.returncode != 0
    assert "rank 0 sent 1 bytes where 8 were expected" in result.stderr


def test_nccl_backend_is_rejected():
    with pytest.raises(InputError, match=r"host arrays.*\nUse the backend mpi"):
        ProcessGroup.join("nccl")


def test_world_size_is_1_without_a_launcher():
    script = "import autoparallel.runtime as r\nwith r.ProcessGroup.join() as group: print(group.ranks)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "(0,)\n"


@pytest.mark.parametrize(("dtype", "big"), [(np.float16, 2048), (ml_dtypes.bfloat16, 256)])
def test_half_precision_is_summed_in_float32(dtype, big):
    terms = np.array([[big], [1], [1]], dtype)
    results = ProcessGroup.on_threads(3, lambda group: group.all_reduce(terms[group.index]).wait())
    assert_same(results, [np.array([big + 2], dtype)] * 3)


def test_failed_task_keeps_raising():
    def work(group):
        task = group.all_gather(make_numbers(2, 2 + group.rank), sync_op=False)
        for query in (task.wait, task.wait, task.is_completed):
            with pytest.raises(AutoParallelError, match="cannot be joined"):
                query()

    ProcessGroup.on_threads(2, work)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda group: group.all_reduce(make_numbers(2 + group.rank)), "bytes where"),
        (lambda group: group.gather(make_numbers(2, 2 + group.rank), 0), "cannot be joined along axis 0"),
        (lambda group: group.all_gather(make_numbers(2).astype("fi"[group.rank])), "differ in type"),
        (lambda group: group.receive(1 - group.rank), "will never send"),
    ],
)
def test_members_that_disagree_get_an_error(call, message):
    with pytest.raises(AutoParallelError, match=message):
        ProcessGroup.on_threads(2, call)
