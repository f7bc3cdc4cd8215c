"""Starts the worker processes, reports how one exited, and ensures that none is left running."""

import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from autoparallel.runtime.launch.launchers import LaunchSpec, build_child_environment
from autoparallel.runtime.launch.resource_tracker import kill_workers

_GRACE_SECONDS = 3
_POLL_SECONDS = 0.005
_LOG_LINE_COUNT = 5
# Huge pages for packed weights save 2 to 3% of a memory-bound step. The user's own setting takes precedence.
_DEFAULT_ENVIRONMENT = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_FIXED_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",  # workers never use numpy's BLAS, which would start a thread per core in each
    "ORT_DISABLE_TELEMETRY": "1",  # it leaves a temporary file behind, and connects to other hosts
}
# The line in which mpiexec.gforker, the launcher for local MPI workers, reports how a rank exited.
_EXIT_REPORT = re.compile(r"^\[\d+\](?P<rank>\d+):(?:Return code = 0, )?(?P<cause>.+)\n", re.MULTILINE)


@dataclass(frozen=True)
class Launcher:
    """Starts a command once for each rank."""

    get_launches: Callable[[Path], Sequence[LaunchSpec]]  # takes a scratch directory; one launch, or one per rank
    blocked_signals: Sequence[str] = ()
    is_local: bool = False  # if False, workers may be on other hosts, and connect over TCP

    def start(self, command: Sequence[str], environment: Mapping[str, str], scratch_directory: Path) -> WorkerProcesses:
        launches = self.get_launches(scratch_directory)
        # A process inherits this thread's signal mask, whatever handlers it sets.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.Signals[name] for name in self.blocked_signals])
        try:
            return WorkerProcesses(launches, command, environment)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class WorkerProcesses:
    """The child processes of one launch: the workers themselves, or a launcher program such as mpiexec."""

    def __init__(self, launches: Sequence[LaunchSpec], command: Sequence[str], environment: Mapping[str, str]) -> None:
        self.pids: list[int] = []  # of local workers, added as they connect
        self._has_launcher_program = bool(launches[0][0])
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed by `kill`
        self._children: list[subprocess.Popen[bytes]] = []
        try:
            for prefix, overrides in launches:
                variables = {**_DEFAULT_ENVIRONMENT, **build_child_environment(), **_FIXED_ENVIRONMENT, **environment}
                child = subprocess.Popen(
                    [*prefix, *command],
                    env={name: value for name, value in {**variables, **overrides}.items() if value is not None},
                    stdin=subprocess.DEVNULL,
                    stdout=self._log,
                    stderr=self._log,
                    start_new_session=True,  # only the client receives the terminal's Ctrl-C
                )
                self._children.append(child)
        except BaseException:
            self.kill()
            raise

    def count_exited_children(self) -> int:
        """Reap the children that have exited, and return their number."""
        return sum(child.poll() is not None for child in self._children)

    def read_log_tail(self) -> str:
        """Return the last lines of the processes' output, each after a newline."""
        lines = [line for line in _EXIT_REPORT.sub("", self._read_log()).splitlines() if line.strip("=- ")]
        return "".join(f"\n{line}" for line in lines[-_LOG_LINE_COUNT:])

    def describe_exit(self, rank: int) -> str:
        """Return the error message for the death of `rank`. Kill the others first: only then does a launcher report."""
        kill_workers(self._find_live_pids())
        _wait_until(self._has_exited)
        if self._has_launcher_program:
            causes = {int(report["rank"]): report["cause"] for report in _EXIT_REPORT.finditer(self._read_log())}
            cause = causes.get(rank, "its process exited or its host is unreachable")
        else:
            code = self._children[rank].poll() or 0
            cause = f"signaled with {signal.strsignal(-code)}" if code < 0 else f"it exited with status {code}"
        log_tail = self.read_log_tail()
        hint = "\nIf nobody killed it, the host may have run out of memory." if "Killed" in cause + log_tail else ""
        return f"Rank {rank} died: {cause}.{hint}{log_tail}"

    def wait_for_exit(self) -> None:
        """Wait for the workers if they are local, since their launcher may take seconds longer to exit."""
        _wait_until(lambda: self._has_exited() or (bool(self.pids) and not self._find_live_pids()))

    def terminate(self) -> None:
        """Kill local workers, so that their launcher reaps them. For other hosts, terminate the launcher."""
        if self.pids:
            kill_workers(self._find_live_pids())
        else:
            for child in self._children:
                child.terminate()
        self.wait_for_exit()

    def kill(self) -> None:
        try:
            self.terminate()
        finally:
            for child in self._children:
                if child.poll() is None:
                    os.killpg(child.pid, signal.SIGKILL)
                    child.wait()
            self._log.close()

    def _has_exited(self) -> bool:
        return self.count_exited_children() == len(self._children)

    def _read_log(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace")

    def _find_live_pids(self) -> list[int]:
        """Return the workers that are not yet reaped. A reused pid is recognized by its different session."""
        session_ids, live_pids = {child.pid for child in self._children}, []
        for pid in self.pids:
            with suppress(ProcessLookupError, PermissionError):
                if os.getsid(pid) in session_ids:
                    live_pids.append(pid)
        return live_pids


def _wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    while not condition() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
