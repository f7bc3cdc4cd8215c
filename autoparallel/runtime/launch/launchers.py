"""Reads a process's rank from its launcher's environment variables, and locates the launchers of the mpich wheel."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from autoparallel.errors import AutoParallelError, InputError

# The prefix of a worker's command line, and the changes to its environment. None removes a variable.
type LaunchSpec = tuple[Sequence[str], Mapping[str, str | None]]


@dataclass(frozen=True)
class LauncherVariables:
    """The names of the environment variables that one launcher sets."""

    name: str  # the value of `OVERRIDE_VARIABLE` that selects this launcher
    rank: str
    size: str
    marker: str | None = None  # distinguishes launchers that use the same names for the rank and the size

    @property
    def variables(self) -> list[str]:
        return [name for name in (self.rank, self.size, self.marker) if name]


OVERRIDE_VARIABLE = "AUTOPARALLEL_LAUNCHER"
_TORCHRUN = LauncherVariables("torchrun", "RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID")
OPEN_MPI = LauncherVariables("openmpi", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
_HYDRA = LauncherVariables("pmi", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS")
_GFORKER = LauncherVariables("pmi", "PMI_RANK", "PMI_SIZE", "MPI_APPNUM")
_OTHER_PMI = LauncherVariables("pmi", "PMI_RANK", "PMI_SIZE")  # such as `srun --mpi=pmi2`
SLURM = LauncherVariables("slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
_MANUAL = LauncherVariables("env", "RANK", "WORLD_SIZE")
# In order of precedence, which is the order in which launchers usually nest, innermost first.
_LAUNCHERS = (_TORCHRUN, OPEN_MPI, _HYDRA, _GFORKER, _OTHER_PMI, SLURM, _MANUAL)

_JOB_PREFIXES = ("PMI_", "PMIX_", "OMPI_COMM_WORLD_", "TORCHELASTIC_")
# Under mpirun, these describe its job and make a nested mpirun fail. Elsewhere they are the user's settings.
_OPEN_MPI_JOB_PREFIXES = ("OMPI_MCA_orte_", "OMPI_MCA_ess", "OMPI_MCA_pmix", "OMPI_UNIVERSE_SIZE")
_SETTING_PREFIX = "PMIX_MCA_"


@dataclass(frozen=True)
class RankInfo:
    """The rank of a process, the size of its job, and the launcher that set them."""

    rank: int
    size: int
    launcher: LauncherVariables | None = field(default=None, compare=False)


def get_rank_info() -> RankInfo:
    """Return the rank and size that the launcher of highest precedence has set, or rank 0 of 1 if there is none.

    `OVERRIDE_VARIABLE` selects a launcher by its name instead. The value "none" ignores all launchers.
    """
    override = os.environ.get(OVERRIDE_VARIABLE)
    for launcher in _LAUNCHERS:
        info = _read_rank_info(launcher)
        if info and (launcher.name == override if override else not _is_inherited(info)):
            return info
    if override and override != "none":
        names = ", ".join(dict.fromkeys(launcher.name for launcher in _LAUNCHERS))
        raise InputError(
            f"{OVERRIDE_VARIABLE}={override} names no launcher whose variables are set in this process.\n"
            f"Unset it, or choose from: {names}, none."
        )
    return RankInfo(0, 1)


def build_child_environment() -> Mapping[str, str]:
    """Return this process's environment, without the variables from which a child would inherit its rank."""
    names = {OVERRIDE_VARIABLE, *(name for launcher in _LAUNCHERS for name in launcher.variables)}
    prefixes = _JOB_PREFIXES + (_OPEN_MPI_JOB_PREFIXES if OPEN_MPI.rank in os.environ else ())

    def is_job_variable(name: str) -> bool:
        return name in names or (name.startswith(prefixes) and not name.startswith(_SETTING_PREFIX))

    return {name: value for name, value in os.environ.items() if not is_job_variable(name)}


def _read_rank_info(launcher: LauncherVariables) -> RankInfo | None:
    if not all(name in os.environ for name in launcher.variables):
        return None
    rank, size = os.environ[launcher.rank], os.environ[launcher.size]
    is_valid = rank.isdecimal() and size.isdecimal() and int(rank) < int(size)
    return RankInfo(int(rank), int(size), launcher) if is_valid else None


def _is_inherited(info: RankInfo) -> bool:
    """Return True if `info` is a container's default, or belongs to the shell in which this command was typed.

    Many containers set RANK=0 and WORLD_SIZE=1. Under `srun --pty bash`, the step's other tasks do not run this
    command. A step that such a shell starts inherits SLURM_PTY_PORT but has no terminal, and only an interactive shell
    gives a command a process group other than the task's.
    """
    if info.launcher not in (_OTHER_PMI, SLURM):
        return info.launcher == _MANUAL and info.size == 1
    has_terminal = "SLURM_PTY_PORT" in os.environ and any(map(os.isatty, range(3)))
    return has_terminal and info.rank == 0 and os.environ.get("SLURM_TASK_PID") != str(os.getpgrp())


def find_mpich_program(name: str) -> str:
    """Return the path of the executable `name` in the mpich wheel."""
    from importlib import metadata  # slow to import, and workers do not need it

    wheels = metadata.distributions(name="mpich")
    matches = [file.locate() for wheel in wheels for file in wheel.files or () if file.name == name]
    if not matches:
        raise AutoParallelError(
            f"Starting these ranks needs {name} from the package mpich, whose wheels exist for Linux and macOS.\n"
            "Install it with `pip install mpi4py mpich`; on Windows, use WSL."
        )
    return os.fspath(matches[0])
