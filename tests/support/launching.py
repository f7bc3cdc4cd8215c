"""Starts a command once for each rank, as a user's launcher would, and finds the processes that were started."""

import os
import shutil
import subprocess
import sys
import time
from importlib import util

import psutil
import pytest

from autoparallel.runtime.launch.launchers import find_mpich_program

RUN_COMMAND = [sys.executable, "-c", "from autoparallel.cli import main; main()", "run"]
OPEN_MPI = shutil.which("mpirun.openmpi")


def require_backend(backend):
    """Skip the test unless `backend` is installed. "openmpi" is the backend mpi under Open MPI's launcher."""
    if backend == "openmpi" and OPEN_MPI is None:
        pytest.skip("Open MPI is not installed")
    if backend == "gloo" and util.find_spec("torch") is None:
        pytest.skip("the extra gloo is not installed")


def build_launcher_command(backend, size):
    require_backend(backend)
    if backend == "mpi":
        return [find_mpich_program("mpiexec.gforker"), "-n", str(size)]
    if backend == "openmpi":
        settings = ["--mca", "btl", "self,vader", "--mca", "odls_base_sigkill_timeout", "0"]
        return [OPEN_MPI, "--allow-run-as-root", "--oversubscribe", *settings, "-n", str(size)]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", f"--nproc-per-node={size}"]
    return [*torchrun, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def run_with_launcher(backend, size, command, timeout=120):
    environment = os.environ | {"UCX_TLS": "self,sm", "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    full_command = [*build_launcher_command(backend, size), *command]
    return subprocess.run(
        full_command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=timeout
    )


def get_descendants():
    return set(psutil.Process().children(recursive=True))


def find_workers(processes):
    environments = (
        (process.environ(), process) for process in processes if "autoparallel.runtime.worker" in process.cmdline()[:4]
    )
    return {
        int(variables.get("RANK") or variables.get("PMI_RANK") or variables["PMIX_RANK"]): process
        for variables, process in environments
    }


def wait_for_exit(processes):
    """Wait up to 30 seconds for `processes` to exit, and return those that are still alive."""
    for _ in range(600):
        if not (alive := [process for process in processes if _is_alive(process)]):
            break
        time.sleep(0.05)
    return alive


def _is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
