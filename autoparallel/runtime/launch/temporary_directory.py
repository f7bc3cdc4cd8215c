"""The private directory that workers use during startup. It is removed however the startup ends."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from autoparallel.errors import AutoParallelError
from autoparallel.runtime.launch import resource_tracker


@dataclass(frozen=True)
class TrackedDirectory:
    """A temporary directory, and the pipe to the resource tracker that removes it if this process dies."""

    path: Path
    tracker_pipe: IO[bytes]

    def kill_if_orphaned(self, pid: int) -> None:
        """Have the tracker kill `pid` if this process dies. A worker inside MPI_Init would not notice that itself."""
        _send_line(self.tracker_pipe, str(pid))


@contextmanager
def create_tracked_directory() -> Iterator[TrackedDirectory]:
    """Create a directory that only this user can enter. On exit, remove it and the segments of dead MPI ranks."""
    directory = Path(tempfile.gettempdir(), f"autoparallel-{secrets.token_hex(8)}")
    with subprocess.Popen(
        [sys.executable, "-I", "-S", resource_tracker.__file__, directory, str(time.time())],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # so that it survives a signal to this process's group
    ) as tracker:
        assert tracker.stdin is not None
        try:
            try:
                directory.mkdir(0o700)
            except OSError as error:
                raise AutoParallelError(
                    f"Cannot create a directory in {directory.parent}: {error.strerror}.\nSet TMPDIR to a writable one."
                ) from error
            yield TrackedDirectory(directory, tracker.stdin)
        finally:
            shutil.rmtree(directory, ignore_errors=True)
            _send_line(tracker.stdin, "")


def _send_line(pipe: IO[bytes], line: str) -> None:
    with suppress(BrokenPipeError):  # the tracker is only a safeguard, so its death is not an error
        pipe.write(f"{line}\n".encode())


@contextmanager
def open_socket_address(path: Path) -> Iterator[str]:
    """Yield an address for the socket `path`. The limit is about 100 bytes, so on Linux it goes through /proc."""
    descriptor = os.open(path.parent, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{descriptor}/{path.name}" if sys.platform == "linux" else str(path)
    finally:
        os.close(descriptor)
