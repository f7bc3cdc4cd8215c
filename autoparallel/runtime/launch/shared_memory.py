"""Diagnoses a /dev/shm that is too small for MPICH."""

import math
import shutil
from contextlib import suppress

_DIRECTORY = "/dev/shm"
_BYTES_PER_RANK = 6 * 2**20  # MPICH 5.0 and its UCX take 5.2 MiB


def describe_shortage(rank_count: int) -> str:
    """Return an explanation if /dev/shm has too little free space for `rank_count` ranks, and otherwise "".

    MPI itself reports only a bus error or a missing transport.
    """
    required_bytes = rank_count * _BYTES_PER_RANK
    with suppress(OSError):  # not every system has the directory
        usage = shutil.disk_usage(_DIRECTORY)
        if usage.total and usage.free < required_bytes:  # a tmpfs without a limit reports no size
            return (
                f"This host's {_DIRECTORY} has {usage.free / 2**20:.1f} MiB free, and MPI needs about "
                f"{_BYTES_PER_RANK // 2**20} MiB there for each of its ranks.\n"
                f"Enlarge it with `docker run --shm-size={math.ceil(required_bytes / 2**30)}g`, or use gloo.\n"
            )
    return ""
