"""Selection of a process's launcher from its environment variables."""

import os
import pty
import shlex
import subprocess
import sys

import numpy as np
import pytest

from autoparallel.errors import InputError
from autoparallel.runtime.launch.launchers import OVERRIDE_VARIABLE, RankInfo, build_child_environment, get_rank_info
from tests.support.launching import RUN_COMMAND, build_launcher_command, run_with_launcher
from tests.support.programs import write_mlp

SRUN = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}
MPIEXEC = {"PMI_RANK": "2", "PMI_SIZE": "3", "MPI_LOCALNRANKS": "3"}
MPIRUN = {"OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_SIZE": "4"}
MANUAL = {"RANK": "5", "WORLD_SIZE": "8"}
TORCHRUN = MANUAL | {"TORCHELASTIC_RUN_ID": "none"}
CONTAINER = {"RANK": "0", "WORLD_SIZE": "1"}
# What Slurm 22.05 sets under `srun -n 2 --pty bash`, with --mpi=pmi2 and with --mpi=pmix.
PTY = {
    "SLURM_PROCID": "0",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_PTY_PORT": "1",
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
}
PMI2 = {"PMI_RANK": "0", "PMI_SIZE": "2", "PMI_FD": "99", "PMI_JOBID": "7.0"}
PMIX = {"PMIX_RANK": "0", "PMIX_NAMESPACE": "slurm.pmix.7.0"}

PRINT_RANK = "from autoparallel.runtime.launch.launchers import *; s = get_rank_info(); print(s.rank, s.size)"
PRINT_RANK_COMMAND = shlex.join([sys.executable, "-c", PRINT_RANK])


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, RankInfo(0, 1)),  # a batch script, not a step of srun
        ({"RANK": "16", "WORLD_SIZE": "2"}, RankInfo(0, 1)),
        (MANUAL, RankInfo(5, 8)),
        (SRUN | CONTAINER, RankInfo(1, 2)),
        (SRUN | MANUAL, RankInfo(1, 2)),
        (SRUN | MPIEXEC | CONTAINER, RankInfo(2, 3)),
        (SRUN | MPIRUN | CONTAINER, RankInfo(3, 4)),
        (SRUN | MPIEXEC | TORCHRUN, RankInfo(5, 8)),
        (SRUN | TORCHRUN | CONTAINER, RankInfo(0, 1)),  # a torchrun of one process
    ],
)
def test_launcher_precedence_and_child_environment(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert get_rank_info() == expected
    assert variables.keys() & build_child_environment().keys() <= {"SLURM_NTASKS"}


def test_children_keep_the_users_settings_for_open_mpi(monkeypatch):
    settings = {"PMIX_MCA_gds": "hash", "OMPI_MCA_orte_tmpdir_base": "/tmp"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    assert settings.items() <= build_child_environment().items()


@pytest.mark.parametrize(
    ("override", "expected"),
    [("torchrun", (5, 8)), ("env", (5, 8)), ("openmpi", (3, 4)), ("pmi", (2, 3)), ("slurm", (1, 2)), ("none", (0, 1))],
)
def test_override_selects_launcher_and_is_not_inherited(monkeypatch, override, expected):
    for name, value in (SRUN | MPIEXEC | MPIRUN | TORCHRUN | {OVERRIDE_VARIABLE: override}).items():
        monkeypatch.setenv(name, value)
    assert get_rank_info() == RankInfo(*expected)
    assert OVERRIDE_VARIABLE not in build_child_environment()


@pytest.mark.parametrize("override", ["slurm", "misspelled"])
def test_override_of_absent_launcher_is_rejected(monkeypatch, override):
    monkeypatch.setenv(OVERRIDE_VARIABLE, override)
    with pytest.raises(InputError, match=f"{OVERRIDE_VARIABLE}={override} names no launcher"):
        get_rank_info()


def run_in_slurm_task(command, variables, has_terminal=True, is_typed=True):
    """Return the output of `command` in a shell that is a Slurm task. `is_typed` enables job control."""
    script = f"export SLURM_TASK_PID=$$; {'set -m; ' if is_typed else ''}{command}; exit $?"
    controller, terminal = pty.openpty()
    with open(controller), open(terminal):
        result = subprocess.run(
            ["bash", "-c", script],
            env=os.environ | variables | {"UCX_TLS": "self,sm"},
            stdin=terminal if has_terminal else subprocess.DEVNULL,
            capture_output=True,
            text=True,
            start_new_session=True,
            timeout=120,
        )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


@pytest.mark.parametrize(
    ("has_terminal", "is_typed", "expected"),
    [
        (True, True, "0 1"),
        (True, False, "0 2"),  # srun --pty wrapper.sh
        (False, True, "0 2"),  # a step that a shell of srun --pty or salloc has started
    ],
)
def test_command_typed_in_slurm_shell_is_not_a_rank(has_terminal, is_typed, expected):
    assert run_in_slurm_task(PRINT_RANK_COMMAND, PTY | PMI2, has_terminal, is_typed) == expected


@pytest.mark.parametrize("protocol", [PMI2, PMIX], ids=["pmi2", "pmix"])
def test_slurm_shell_starts_independent_jobs(tmp_path, protocol):
    join = "import autoparallel.runtime as r\nwith r.ProcessGroup.join() as world: world.rank or print(world.size)"
    assert run_in_slurm_task(shlex.join([sys.executable, "-c", join]), PTY | protocol) == "1"
    assert (
        run_in_slurm_task(shlex.join([*build_launcher_command("mpi", 2), sys.executable, "-c", join]), PTY | protocol)
        == "2"
    )
    np.savez(tmp_path / "in.npz", ids=np.arange(3))
    files = ["--input", tmp_path / "in.npz", "--output", tmp_path / "out.npz"]
    run_in_slurm_task(shlex.join(map(str, [*RUN_COMMAND, write_mlp(tmp_path / "mlp"), *files])), PTY | protocol)
    assert (tmp_path / "out.npz").exists()


def test_size_unknown_to_mpi_names_its_variable():
    join = "import autoparallel.runtime as r; r.ProcessGroup.join()"
    result = subprocess.run([sys.executable, "-c", join], env=os.environ | MANUAL, capture_output=True, text=True)
    assert "set WORLD_SIZE=8, but MPI's world size is 1" in result.stderr


@pytest.mark.parametrize("backend", ["mpi", "openmpi"])
def test_script_may_copy_launcher_rank_variables(backend):
    script = """import os, autoparallel.runtime as runtime
rank = os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"]
os.environ.update(RANK=rank, WORLD_SIZE="2")
with runtime.ProcessGroup.join("mpi") as world:
    assert (world.rank, world.size) == (int(rank), 2)"""
    result = run_with_launcher(backend, 2, [sys.executable, "-c", script])
    assert result.returncode == 0, result.stderr
