"""Workers that an external launcher such as mpiexec has already started. Rank 0 is both the client and a worker.

Commands travel over the process group. A rank that fails raises its error, and the launcher then ends the job.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from autoparallel.runtime.collectives.group import ProcessGroup
from autoparallel.runtime.error_formatting import build_rank_error
from autoparallel.runtime.executor.connections import FAILURE_GRACE_SECONDS, WorkerConnections
from autoparallel.runtime.executor.jobs import Commands
from autoparallel.runtime.protocol.messages import Command, LoadModel, Ping, Response, Stop, Values, decode_message
from autoparallel.runtime.settings import Settings


class ProcessGroupConnections(WorkerConnections):
    """All ranks construct one together. Rank 0 gives it to its executor, and the others call `serve`."""

    def __init__(self, world: ProcessGroup, settings: Settings) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        from autoparallel.runtime.worker.worker import Worker

        self._world, self._settings = world, settings
        self._commands: Commands = {}
        self._responses: dict[int, tuple[Response, Values]] = {}
        self._worker: Worker | None = None
        with self._watch(is_load=True):
            self._worker = Worker(world, settings)

    def serve(self, directory: Path) -> None:
        """Execute rank 0's commands until it stops. `directory` is this host's copy of the output directory."""
        assert self._worker is not None
        is_load = True  # after a load, this rank also waits for the ranks that are still loading
        while True:
            with self._watch(is_load):
                fields, values = self._world.receive(0).wait()
            if isinstance(command := decode_message(fields), Stop):
                return
            if is_load := isinstance(command, LoadModel):
                command = LoadModel(str(directory), command.fingerprint)
            with self._watch(is_load):
                self._send_message(0, *self._worker.handle_command(command, values))
                self._world.communicator.flush()

    def send(self, commands: Commands) -> None:
        self._commands |= commands

    def poll(self, deadline: float | None, wakeup_descriptor: int | None = None) -> tuple[list[int], bool]:
        """Run all sent commands to completion. The other ranks get a `Ping`, which restarts their timeout."""
        assert self._worker is not None
        commands, self._commands = self._commands, {}
        remote_ranks = self._world.ranks[1:]
        with self._watch(any(isinstance(command, LoadModel) for command, _ in commands.values())):
            for rank in remote_ranks:
                self._send_message(rank, *commands.get(rank, (Ping(), {})))
            if 0 in commands:
                self._responses[0] = self._worker.handle_command(*commands[0])
            for rank in remote_ranks:
                fields, values = self._world.receive(rank).wait()
                self._responses[rank] = decode_message(fields), values
        return list(commands), False

    def receive(self, rank: int) -> tuple[Response, Values]:
        return self._responses.pop(rank)

    def stop(self) -> None:
        if self.is_running:
            self.detach()
            for rank in self._world.ranks[1:]:
                self._send_message(rank, Stop(), {})

    def _send_message(self, rank: int, message: Command | Response, values: Values) -> None:
        self._world.send([msgspec.to_builtins(message), values], rank)

    @contextmanager
    def _watch(self, is_load: bool) -> Iterator[None]:
        """Add the rank to any error, and exit the process if the timeout expires."""
        is_done, timeout = threading.Event(), self._settings.load_timeout if is_load else self._settings.timeout
        threading.Thread(target=self._exit_on_timeout, args=(is_done, timeout), daemon=True).start()
        try:
            yield
        except Exception as error:
            raise build_rank_error(self._world.rank, error) from error
        finally:
            is_done.set()

    def _exit_on_timeout(self, is_done: threading.Event, timeout: float | None) -> None:
        if is_done.wait(timeout):
            return
        is_in_op = self._worker is not None and self._worker.is_waiting_in_op
        awaited = () if is_in_op else self._world.communicator.awaited_routes
        # A rank that is only waiting lets the stalled rank report first.
        if awaited is not None and is_done.wait(FAILURE_GRACE_SECONDS):
            return
        peers = ", ".join(str(peer) for peer, _ in awaited or ())
        state = "stalled" if awaited is None else f"still waited for {f'rank {peers}' if peers else 'the others'}"
        print(f"Rank {self._world.rank} {state} when the timeout of {timeout:g} seconds expired.", file=sys.stderr)
        os._exit(1)
