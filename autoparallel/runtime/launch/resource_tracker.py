"""A helper process that removes the files that workers create during startup, even if its parent is killed.

It runs as a script and imports only the standard library, so that it starts within milliseconds.
"""

import glob
import os
import shutil
import signal
import stat
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

_MPICH_SEGMENTS = "/dev/shm/mpich_*"
_MIN_SWEEPS, _MAX_SWEEPS = 3, 100  # a process that was just killed may still create a file, or hold one open
_SWEEP_INTERVAL_SECONDS = 0.05


def kill_workers(pids: Sequence[int]) -> None:
    """Kill the processes `pids`, and unlink the UCX segments that they have open.

    A UCX segment has a random name until it is initialized, so only its creator's open files identify it.
    """
    try:
        _send_signal(pids, signal.SIGSTOP)
        for link in (link for pid in pids for link in glob.glob(f"/proc/{pid}/fd/*")):
            with suppress(OSError):
                if (path := os.readlink(link)).startswith("/dev/shm/ucx_shm_posix_"):
                    os.unlink(path)
    finally:
        _send_signal(pids, signal.SIGKILL)


def _send_signal(pids: Sequence[int], signal_number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal_number)


def _remove_orphaned_segments(start_time: float) -> bool:
    """Remove the MPICH segments created since `start_time` that no process has open. Return False if one is in use.

    Ranks unlink their segments once all have initialized MPI, so a job that dies before that leaves them behind.
    Linux grants a write lease only if no other process has the file open or mapped.
    """
    if sys.platform != "linux":
        return True
    import fcntl

    is_complete = True
    for path in glob.glob(_MPICH_SEGMENTS):
        try:
            status = os.lstat(path)  # /dev/shm is shared by all users, and opening a FIFO would block
            if stat.S_ISREG(status.st_mode) and status.st_uid == os.getuid() and status.st_ctime >= start_time:
                with open(path, "rb") as file:
                    fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
                    os.unlink(path)
        except OSError as error:
            is_complete = is_complete and not isinstance(error, BlockingIOError)
    return is_complete


def _track_resources(directory: str, start_time: float) -> None:
    """Read one worker pid per line from the parent. An empty line means a normal end, and EOF that the parent died."""
    pids = []
    for line in sys.stdin:
        if not line.strip():
            _remove_orphaned_segments(start_time)
            return
        pids.append(int(line))
    kill_workers(pids)
    for sweep_count in range(1, _MAX_SWEEPS + 1):
        shutil.rmtree(directory, ignore_errors=True)
        if _remove_orphaned_segments(start_time) and sweep_count >= _MIN_SWEEPS:
            return
        time.sleep(_SWEEP_INTERVAL_SECONDS)


if __name__ == "__main__":
    for signal_number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGIO):  # SIGIO reports a broken lease
        signal.signal(signal_number, signal.SIG_IGN)
    _track_resources(sys.argv[1], float(sys.argv[2]))
