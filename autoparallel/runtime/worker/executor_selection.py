"""Chooses between the native and the segment executor. All ranks must use the same one."""

import ctypes
from contextlib import suppress
from importlib import metadata

import numpy as np
from onnx import ModelProto

from autoparallel.errors import InputError
from autoparallel.native import find_library
from autoparallel.native.support import NcclPolicy, get_unsupported_reason
from autoparallel.runtime.collectives.group import ProcessGroup
from autoparallel.runtime.settings import Settings
from autoparallel.runtime.worker.model_runner import NativeConfig
from autoparallel.runtime.worker.native.library import OpLibrary
from autoparallel.runtime.worker.providers import Provider
from autoparallel.sharding import ProcessMesh

_NCCL = "libnccl.so.2"


def choose_executor(
    world: ProcessGroup, settings: Settings, mesh: ProcessMesh, main: ModelProto, provider: Provider
) -> tuple[NativeConfig | None, str | None]:
    """Return the native configuration, or None for segments, and a notice if segments are an unrequested fallback."""
    if settings.executor == "segments":
        return None, None
    library, reason = _load_library(main)
    reasons = world.all_gather(np.array([reason], object)).wait()
    if first_reason := next(filter(None, reasons), None):
        if settings.executor == "native":
            raise InputError(f"the native executor cannot run this output directory: {first_reason}.")
        return None, f"The ranks run in segments, which is slower: {first_reason}."
    assert library is not None
    if settings.backend == "nccl":
        _load_nccl(library, provider)
    return NativeConfig(library, NcclPolicy.from_backend(settings.backend, mesh, world.rank)), None


def _load_library(main: ModelProto) -> tuple[OpLibrary | None, str]:
    """Return the op library and "", or None and the reason why it cannot run `main`."""
    if (path := find_library()) is None:
        return None, "the op library was not built; install a C compiler, and then this package again"
    if reason := get_unsupported_reason(main):
        return None, reason
    try:
        return OpLibrary(path), ""
    except OSError as error:
        return None, f"the op library does not load ({error}); install this package again"


def _load_nccl(library: OpLibrary, provider: Provider) -> None:
    """Load the system's NCCL, or else that of a wheel, which is not on the loader's search path."""
    if library.device_provider not in provider.chain:
        raise InputError(f"the backend nccl needs {library.device_provider}, not {provider.name}.\nUse --backend mpi.")
    wheels = (wheel for cuda in (13, 12) for wheel in metadata.distributions(name=f"nvidia-nccl-cu{cuda}"))
    for path in (_NCCL, *(file.locate() for wheel in wheels for file in wheel.files or () if file.name == _NCCL)):
        with suppress(OSError):
            ctypes.CDLL(str(path))
            return
    raise InputError(f"the backend nccl needs {_NCCL}.\nInstall it, for example with `pip install nvidia-nccl-cu13`.")
