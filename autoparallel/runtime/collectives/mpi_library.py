"""Loads and initializes the MPI library that is compatible with this process's launcher."""

import importlib
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from autoparallel.errors import AutoParallelError, InputError
from autoparallel.runtime.launch.launchers import OPEN_MPI, OVERRIDE_VARIABLE, SLURM, RankInfo

MPI_LIBRARY_VARIABLES = ("MPI4PY_LIBMPI", "MPI4PY_MPIABI")  # these select the library
_OPEN_MPI_LIBRARY = "libmpi.40.dylib" if sys.platform == "darwin" else "libmpi.so.40"
# With single-copy transfers, Open MPI 4 overruns a receive buffer that is shorter than the message.
_OPEN_MPI_DEFAULTS = {"OMPI_MCA_btl_vader_single_copy_mechanism": "none"}


def initialize_mpi(rank_info: RankInfo) -> bool:
    """Initialize MPI unless the program already has. Return True if the caller is responsible for finalizing it."""
    import mpi4py

    is_loaded = "mpi4py.MPI" in sys.modules
    if not is_loaded:
        # MPI_Finalize waits for all ranks, so a rank that has failed must not call it.
        mpi4py.rc.initialize = mpi4py.rc.finalize = False
        _load_library(rank_info)
    from mpi4py import MPI

    check_not_finalized()
    if MPI.Is_initialized():
        return not is_loaded
    settings = {name: value for name, value in _OPEN_MPI_DEFAULTS.items() if name not in os.environ}
    with _patch_environment({**settings, **dict.fromkeys(_find_outer_job_variables(rank_info))}):
        MPI.Init_thread(MPI.THREAD_MULTIPLE)
    return True


def check_not_finalized() -> None:
    from mpi4py import MPI

    if MPI.Is_finalized():
        raise InputError("This program has finalized MPI, which cannot restart.\nJoin before MPI.Finalize().")


def _load_library(rank_info: RankInfo) -> None:
    overrides = [f"{name}={os.environ[name]}" for name in MPI_LIBRARY_VARIABLES if name in os.environ]
    # The wheel's MPICH aborts under a launcher that uses PMIx.
    needs_open_mpi = _uses_pmix(rank_info) and not overrides
    try:
        with _patch_environment({"MPI4PY_LIBMPI": _OPEN_MPI_LIBRARY} if needs_open_mpi else {}):
            importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:
        if overrides:
            hint = f"Correct or unset {' and '.join(overrides)}."
        elif needs_open_mpi:
            hint = (
                f"This launcher needs Open MPI's {_OPEN_MPI_LIBRARY}: set MPI4PY_LIBMPI to its path. "
                "Or start the ranks with the mpiexec of the package mpich, or with `srun --mpi=pmi2`."
            )
        else:
            hint = "Install it with `pip install mpich`, or set MPI4PY_LIBMPI to the path of another."
        cause = str(error).splitlines()[-1]
        raise AutoParallelError(f"Cannot load the MPI library: {cause}\n{hint}") from error


def _uses_pmix(rank_info: RankInfo) -> bool:
    return rank_info.launcher == OPEN_MPI or (rank_info.launcher == SLURM and "PMIX_RANK" in os.environ)


def _find_outer_job_variables(rank_info: RankInfo) -> list[str]:
    """Return the variables that would make MPI connect to a job that this process is not part of, and abort or hang."""
    if _uses_pmix(rank_info):
        prefixes: tuple[str, ...] = ("PMI_",)
    elif rank_info.launcher and rank_info.launcher.name in ("pmi", "slurm"):
        prefixes = ("PMIX_",)
    elif rank_info.launcher or SLURM.size in os.environ or OVERRIDE_VARIABLE in os.environ:
        prefixes = ("PMI_", "PMIX_")  # this process belongs to no MPI launcher
    else:  # an unknown launcher may have set them
        prefixes = ()
    return [name for name in os.environ if name.startswith(prefixes)]


@contextmanager
def _patch_environment(changes: Mapping[str, str | None]) -> Iterator[None]:
    """Apply `changes` to `os.environ` for the duration of the block. None removes a variable."""

    def apply(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    previous = {name: os.environ.get(name) for name in changes}
    apply(changes)
    try:
        yield
    finally:
        apply(previous)
