"""The MPI backend. Importing this module initializes MPI, so only a worker imports it."""

import atexit
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue

from autoparallel.errors import AutoParallelError, InputError
from autoparallel.formats.values import Array
from autoparallel.runtime.collectives.mpi_library import check_not_finalized, initialize_mpi
from autoparallel.runtime.collectives.transport import Messages, PeerLostError, Route, Transport, build_size_error
from autoparallel.runtime.launch.launchers import get_rank_info

_OWNS_MPI = initialize_mpi(get_rank_info())  # a program that initialized MPI itself also finalizes it

from mpi4py import MPI  # noqa: E402

_IS_MAIN_THREAD_ONLY = MPI.Query_thread() < MPI.THREAD_SERIALIZED
_MAX_COUNT = 2**31 - 1  # before MPI 4, as in Open MPI 4 and 5, a count is an int
_SPIN_COUNT, _YIELD_COUNT = 20, 30_000  # numbers of polls, which take about a microsecond each
_SLEEP_SECONDS = 1e-4
_PROGRESS_INTERVAL_SECONDS = 1e-3


class MpiTransport(Transport):
    """Below MPI_THREAD_MULTIPLE there is no progress thread, so background transfers advance only in later calls."""

    def __init__(self) -> None:
        check_not_finalized()
        _check_thread()
        atexit.unregister(MPI.Finalize)
        self._world, request = MPI.COMM_WORLD.Idup()
        _MpiTransfer([request], (), ()).wait()
        self._world.Set_errhandler(MPI.ERRORS_RETURN)
        self.rank, self.size = self._world.rank, self._world.size
        _MpiTransfer([self._world.Ibarrier()], (), ()).wait()
        if sys.platform == "linux":
            _unlink_shared_memory()
        self._background_transfers: SimpleQueue[_MpiTransfer | None] = SimpleQueue()
        self._unpolled: list[_MpiTransfer] = []  # without a progress thread, it keeps dropped tasks' buffers alive
        self._progress_thread: threading.Thread | None = None
        if MPI.Query_thread() == MPI.THREAD_MULTIPLE:
            self._progress_thread = threading.Thread(target=self._run_progress_loop, daemon=True)
            self._progress_thread.start()

    def start(self, sends: Messages, receives: Messages, background: bool) -> _MpiTransfer:
        _check_thread()
        world = self._world
        requests = [_start_request(world.Irecv, buffer, route) for route, buffer in receives]
        requests += [_start_request(world.Isend, data, route) for route, data in sends]
        transfer = _MpiTransfer(requests, sends, receives)
        if background and not transfer.is_completed():
            if self._progress_thread is None:
                self._unpolled = [other for other in self._unpolled if not other.poll()] + [transfer]
            else:
                self._background_transfers.put(transfer)
        return transfer

    def close(self) -> None:
        if self._progress_thread is not None:
            self._background_transfers.put(None)
            self._progress_thread.join()
        if _OWNS_MPI:
            atexit.register(MPI.Finalize)

    def _run_progress_loop(self) -> None:
        """Poll background transfers. MPI advances large messages only during a call, and any call advances all."""
        while (transfer := self._background_transfers.get()) is not None:
            while not transfer.has_ended:
                time.sleep(_PROGRESS_INTERVAL_SECONDS)
                transfer.poll()
            del transfer


class _MpiTransfer:
    __slots__ = ("_error", "_lock", "_pending", "_receives", "_sends", "has_ended")

    def __init__(self, requests: list[MPI.Request], sends: Messages, receives: Messages) -> None:
        self.has_ended = False
        self._pending = list(enumerate(requests))  # receives come first
        self._sends, self._receives = sends, receives  # kept alive for MPI
        self._lock = threading.Lock()  # two threads must not test one request
        self._error: Exception | None = None

    def wait(self) -> None:
        """Poll, yielding the core. MPI_Wait spins, which starves a peer if there are more ranks than cores."""
        poll_count = 0
        while not self.is_completed():
            poll_count += 1
            if poll_count > _SPIN_COUNT + _YIELD_COUNT:
                time.sleep(_SLEEP_SECONDS)
            elif poll_count > _SPIN_COUNT:
                os.sched_yield()

    def is_completed(self) -> bool:
        if self.poll() and self._error is not None:
            raise self._error
        return self.has_ended

    def poll(self) -> bool:
        """Return True if the transfer has ended, successfully or not."""
        _check_thread()
        with self._lock:
            try:
                self._pending = [entry for entry in self._pending if not self._poll_request(*entry)]
            except MPI.Exception as error:
                self._pending = []
                self._error = self._error or PeerLostError(f"MPI could not exchange a message: {error}")
            self.has_ended = not self._pending
        return self.has_ended

    def _poll_request(self, index: int, request: MPI.Request) -> bool:
        """Test one request. MPI_Testall would stop at the first error, while a peer may still be reading a send."""
        is_receive, status = index < len(self._receives), MPI.Status()
        try:
            has_ended, is_truncated = request.Test(status), False
        except MPI.Exception as error:
            if error.Get_error_class() != MPI.ERR_TRUNCATE:
                raise
            has_ended, is_truncated = True, True
        if has_ended and is_receive:  # the receiver reports a message of the wrong size
            self._check_size(index, status, is_truncated)
        return has_ended

    def _check_size(self, index: int, status: MPI.Status, is_truncated: bool) -> None:
        (source, _), buffer = self._receives[index]
        if is_truncated:
            self._error = AutoParallelError(f"rank {source} sent more bytes where {buffer.size} were expected")
        elif (count := status.Get_elements(MPI.BYTE)) != buffer.size:
            self._error = build_size_error(source, count, buffer.size)


def _start_request(start: Callable[..., MPI.Request], buffer: Array, route: Route) -> MPI.Request:
    """Call `start`, which is Isend or Irecv. A buffer above `_MAX_COUNT` is one element of a derived datatype."""
    if buffer.size <= _MAX_COUNT:
        return start(buffer, *route)
    starts = range(0, buffer.size, _MAX_COUNT)
    lengths = [min(_MAX_COUNT, buffer.size - start) for start in starts]
    datatype = MPI.BYTE.Create_hindexed(lengths, starts).Commit()
    try:
        return start([buffer, 1, datatype], *route)
    finally:
        datatype.Free()  # MPI keeps it for as long as the request needs it


def _check_thread() -> None:
    if _IS_MAIN_THREAD_ONLY and not MPI.Is_thread_main():
        raise InputError(
            "MPI was initialized below MPI_THREAD_SERIALIZED, so only the thread that did so may use it.\n"
            "Use the group on that thread, or initialize MPI with MPI_THREAD_MULTIPLE."
        )


def _unlink_shared_memory() -> None:
    """Unlink MPICH's segments, which all ranks have mapped by now. MPICH itself removes them only on a clean exit."""
    for name in re.findall(rb"/dev/shm/mpich_\w+$", Path("/proc/self/maps").read_bytes(), re.MULTILINE):
        Path(os.fsdecode(name)).unlink(missing_ok=True)
