"""The multi-process backends: how each starts local workers, and how a worker connects to its peers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import util
from typing import TYPE_CHECKING

from autoparallel.errors import AutoParallelError, InputError
from autoparallel.runtime.collectives.mpi_library import MPI_LIBRARY_VARIABLES
from autoparallel.runtime.launch.launchers import OVERRIDE_VARIABLE, LaunchSpec, find_mpich_program, get_rank_info

if TYPE_CHECKING:
    from autoparallel.runtime.collectives.transport import Transport


@dataclass(frozen=True)
class Backend:
    module: str  # the Python package that it requires
    install_hint: str
    build_local_launches: Callable[[int], Sequence[LaunchSpec]]  # one for all ranks, or one per rank
    start_rendezvous: Callable[[], str | None]  # run on one rank of a multi-host job; returns the address
    connect: Callable[[str | None], Transport]  # takes the rendezvous address; None uses the launcher's
    uses_mpi: bool = False


def get_backend(name: str) -> Backend:
    """Return the backend `name`. Raise an error if it is unknown or its package is not installed."""
    if name not in BACKENDS:
        raise InputError(f"There is no backend {name!r}. Choose from: {', '.join(BACKENDS)}.")
    backend = BACKENDS[name]
    if util.find_spec(backend.module) is None:
        raise AutoParallelError(f"The backend {name} needs the package {backend.module}.\n{backend.install_hint}")
    return backend


def _build_mpi_launches(size: int) -> list[LaunchSpec]:
    """Use mpiexec.gforker over POSIX shared memory, which opens no port. The default mpiexec listens on all interfaces.

    UCX's System V segments would be accessible to the user's whole group. The user's choice of MPI library is
    removed from the environment, because that library may not support gforker.
    """
    changes = {"UCX_TLS": "self,posix", **dict.fromkeys(MPI_LIBRARY_VARIABLES)}
    return [([find_mpich_program("mpiexec.gforker"), "-n", str(size)], changes)]


def _connect_mpi(rendezvous_address: str | None) -> Transport:
    from autoparallel.runtime.collectives.mpi import MpiTransport

    transport, rank_info = MpiTransport(), get_rank_info()
    if rank_info.launcher is not None and transport.size < rank_info.size:
        raise InputError(
            f"The launcher set {rank_info.launcher.size}={rank_info.size}, but MPI's world size is {transport.size}."
            "\nUse the backend gloo under torchrun, `--mpi=pmi2` with srun, and otherwise the launcher that belongs "
            f"to this MPI. If this process is not part of that job, set {OVERRIDE_VARIABLE}=none."
        )
    return transport


def _build_gloo_launches(size: int) -> list[LaunchSpec]:
    return [([], {"RANK": str(rank), "WORLD_SIZE": str(size)}) for rank in range(size)]


def _start_gloo_rendezvous() -> str:
    from autoparallel.runtime.collectives.gloo import start_rendezvous

    return start_rendezvous()


def _connect_gloo(rendezvous_address: str | None) -> Transport:
    from autoparallel.runtime.collectives.gloo import GlooTransport

    return GlooTransport(get_rank_info(), rendezvous_address)


_MPI = Backend(
    module="mpi4py",
    install_hint="Install it with `pip install mpi4py mpich`; on Windows, use WSL.",
    build_local_launches=_build_mpi_launches,
    start_rendezvous=lambda: None,
    connect=_connect_mpi,
    uses_mpi=True,
)
BACKENDS = {
    "mpi": _MPI,
    "gloo": Backend(
        module="torch",
        install_hint="Install it with `pip install 'onnx-autoparallel[gloo]'`.",
        build_local_launches=_build_gloo_launches,
        start_rendezvous=_start_gloo_rendezvous,
        connect=_connect_gloo,
    ),
    "nccl": _MPI,  # sizes and conditions go through MPI, and the op library calls NCCL itself
}
