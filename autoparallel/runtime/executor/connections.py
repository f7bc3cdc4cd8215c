"""The client's connections to one set of running workers."""

import logging
import select
import socket
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import asdict
from typing import NamedTuple

from autoparallel.errors import AutoParallelError, RankDiedError
from autoparallel.runtime.collectives.backends import get_backend
from autoparallel.runtime.error_formatting import decode_root_cause
from autoparallel.runtime.executor.jobs import Commands, Responses
from autoparallel.runtime.launch import shared_memory
from autoparallel.runtime.launch.processes import Launcher
from autoparallel.runtime.launch.rendezvous import Rendezvous
from autoparallel.runtime.launch.temporary_directory import create_tracked_directory
from autoparallel.runtime.protocol import messages
from autoparallel.runtime.protocol.channel import Channel
from autoparallel.runtime.protocol.messages import Response, Values
from autoparallel.runtime.protocol.shared_buffers import SharedBuffer, SharedBufferPool
from autoparallel.runtime.settings import Settings

FAILURE_GRACE_SECONDS = 1  # the time that the other workers have to respond after one has failed or stalled
_MIN_REPORT_SECONDS = 0.01
_EXPORT_SECONDS = 30  # the time that a worker has to send its stored tensors
_WORKER_COMMAND = (sys.executable, "-P", "-m", "autoparallel.runtime.worker")
_WORKER_LOGGER = logging.getLogger("autoparallel.runtime.worker")


class FinalState(NamedTuple):
    is_waiting: bool  # for another rank
    tensors: Values | None  # all stored tensors, or None if they did not arrive


class ConnectionLostError(Exception):
    def __init__(self, rank: int) -> None:
        self.rank = rank


class WorkerConnections(ABC):
    """A transport for commands. The default methods suit workers whose processes the client does not control."""

    is_running = True
    pids: Sequence[int] = ()  # of local worker processes
    buffers: SharedBufferPool | None = None

    @abstractmethod
    def send(self, commands: Commands) -> None: ...

    @abstractmethod
    def poll(self, deadline: float | None, wakeup_descriptor: int | None = None) -> tuple[list[int], bool]:
        """Wait for an event. Return the ranks that have responded, and whether `wakeup_descriptor` is readable."""

    @abstractmethod
    def receive(self, rank: int) -> tuple[Response, Values]:
        """Return a response, whose arrays are valid until the rank's next command, or raise ConnectionLostError."""

    @abstractmethod
    def stop(self) -> None:
        """Ask idle workers to exit."""

    def kill(self) -> None:
        self.detach()

    def detach(self) -> None:
        """Close this process's side only. Workers exit once every process, such as a forked child, has done so."""
        self.is_running = False

    def interrupt(self, error: AutoParallelError) -> None:  # noqa: B027
        """Terminate the workers from a signal handler, so that the call that is waiting for them raises `error`."""

    def request_shutdown(self) -> dict[int, FinalState]:
        """Make the workers exit, even in the middle of a step, and return the state of those that report it."""
        return {}

    def build_exit_error(self, rank: int) -> AutoParallelError:
        """Return the error for the lost connection to `rank`, and kill the other workers."""
        return RankDiedError(f"Rank {rank} died.")

    def execute(self, commands: Commands, timeout: float | None) -> Responses:
        """Send `commands` to idle workers, and wait for all responses. Any failure kills all workers."""
        try:
            self.send(commands)
            return self._wait_for_responses(commands, timeout)
        except BaseException:
            self.kill()
            raise

    def _wait_for_responses(self, ranks: Collection[int], timeout: float | None) -> Responses:
        deadline, has_failed = timeout and time.monotonic() + timeout, False
        responses: dict[int, tuple[Response, Values]] = {}
        while len(responses) < len(ranks) and (ready_ranks := self.poll(deadline)[0]):
            for rank in ready_ranks:
                try:
                    responses[rank] = self.receive(rank)
                except ConnectionLostError:
                    raise self.build_exit_error(rank) from None
                if isinstance(responses[rank][0], messages.Failure) and not has_failed:
                    has_failed, deadline = True, time.monotonic() + FAILURE_GRACE_SECONDS
        if has_failed:
            raise decode_root_cause(response for response, _ in responses.values())
        if pending_ranks := set(ranks) - responses.keys():
            raise build_timeout_error(pending_ranks, self.request_shutdown(), timeout)
        return responses


class SocketConnections(WorkerConnections):
    """Starts workers with `launcher`, and has them join their process group. They load no model yet."""

    def __init__(self, world_size: int, settings: Settings, launcher: Launcher) -> None:
        self._world_size, self._timeout = world_size, settings.timeout
        self._uses_mpi = get_backend(settings.backend).uses_mpi
        self._channels: dict[int, Channel] = {}
        self._ranks_by_descriptor: dict[int, int] = {}
        self._poller, self._poller_with_wakeup = select.poll(), select.poll()
        self._interruption: AutoParallelError | None = None
        self.buffers = SharedBufferPool(self._share_buffer) if launcher.is_local else None
        with (
            create_tracked_directory() as scratch,
            closing(Rendezvous(world_size, scratch.path if launcher.is_local else None)) as rendezvous,
        ):
            try:
                command = [*_WORKER_COMMAND, *rendezvous.listen()]
                self._processes = launcher.start(command, rendezvous.environment, scratch.path)
            except OSError as error:
                raise AutoParallelError(f"Cannot start the ranks from {scratch.path}: {error}") from error
            try:
                self.pids = self._processes.pids
                for rank, channel in rendezvous.accept_workers(self._processes, settings.load_timeout):
                    self._add_channel(rank, channel)
                for pid in self.pids:
                    scratch.kill_if_orphaned(pid)
                self._initialize_workers(settings, str(scratch.path / "store") if launcher.is_local else None)
            except BaseException:
                self.kill()
                raise

    def send(self, commands: Commands) -> None:
        # A worker that wakes may take this thread's core, so all copying comes first.
        for rank, command in commands.items():
            self._channels[rank].stage(*command)
        for rank in commands:
            try:  # noqa: SIM105 - `suppress` is too slow for every step
                self._channels[rank].flush()
            except OSError:
                pass  # `receive` reports it

    def poll(self, deadline: float | None, wakeup_descriptor: int | None = None) -> tuple[list[int], bool]:
        poller = self._poller
        if wakeup_descriptor is not None:
            (poller := self._poller_with_wakeup).register(wakeup_descriptor, select.POLLIN)
        events = poller.poll(deadline and max(1000 * (deadline - time.monotonic()), 0))
        ranks = [self._ranks_by_descriptor[descriptor] for descriptor, _ in events if descriptor != wakeup_descriptor]
        return ranks, len(ranks) < len(events)

    def receive(self, rank: int) -> tuple[Response, Values]:
        try:
            response, values = self._channels[rank].receive()
        except OSError:
            raise ConnectionLostError(rank) from None
        for level, message in response.log_records:
            _WORKER_LOGGER.log(level, "%s", message)
        return response, values

    def request_shutdown(self) -> dict[int, FinalState]:
        self._shut_down_sockets(socket.SHUT_WR)
        states, deadline = {}, time.monotonic() + FAILURE_GRACE_SECONDS
        for rank, channel in self._channels.items():
            with suppress(OSError, ValueError):
                channel.socket.settimeout(max(deadline - time.monotonic(), _MIN_REPORT_SECONDS))
                while not isinstance(report := channel.receive()[0], messages.ShutdownReport):
                    continue  # a late response
                states[rank] = FinalState(report.is_waiting, None)
                channel.socket.settimeout(_EXPORT_SECONDS)
                states[rank] = FinalState(report.is_waiting, channel.receive()[1])
        return states

    def build_exit_error(self, rank: int) -> AutoParallelError:
        if self._interruption is not None:
            return self._interruption
        if not self.pids:  # workers on other hosts exit when their connection closes
            self.detach()
        message = self._processes.describe_exit(rank)
        return RankDiedError((shared_memory.describe_shortage(self._world_size) if self._uses_mpi else "") + message)

    def stop(self) -> None:
        if not self.is_running:
            return
        try:
            with suppress(OSError):
                for channel in self._channels.values():
                    channel.send(messages.Stop())
                self._processes.wait_for_exit()
        finally:
            self.kill()

    def kill(self) -> None:
        try:
            if not self.pids:
                self.detach()
            self._processes.kill()
        finally:
            self.detach()

    def interrupt(self, error: AutoParallelError) -> None:
        self._interruption = error
        if not self.pids:
            self._shut_down_sockets(socket.SHUT_RDWR)
        self._processes.terminate()

    def detach(self) -> None:
        self.is_running = False
        for channel in self._channels.values():
            channel.close()
        if self.buffers is not None:
            self.buffers.close()

    def _add_channel(self, rank: int, channel: Channel) -> None:
        self._channels[rank], self._ranks_by_descriptor[channel.socket.fileno()] = channel, rank
        channel.set_timeout(self._timeout)
        for poller in (self._poller, self._poller_with_wakeup):
            poller.register(channel.socket, select.POLLIN)

    def _initialize_workers(self, settings: Settings, rendezvous_address: str | None) -> None:
        """If `rendezvous_address` is None, start a rendezvous store on rank 0."""
        if rendezvous_address is None:
            commands: Commands = {0: (messages.StartRendezvousStore(settings.backend), {})}
            response, _ = self.execute(commands, settings.load_timeout)[0]
            assert isinstance(response, messages.RendezvousAddress)
            rendezvous_address = response.address
        command = messages.Initialize(asdict(settings), rendezvous_address, _WORKER_LOGGER.getEffectiveLevel())
        self.execute(dict.fromkeys(range(self._world_size), (command, {})), settings.load_timeout)

    def _share_buffer(self, buffer: SharedBuffer) -> None:
        try:
            for channel in self._channels.values():
                with suppress(OSError):  # `receive` reports it
                    channel.send(messages.MapBuffer(buffer.index))
                    channel.send_file(buffer.file)
            self._wait_for_responses(self._channels, self._timeout)
        except BaseException:
            self.kill()
            raise

    def _shut_down_sockets(self, how: int) -> None:
        for channel in self._channels.values():
            with suppress(OSError):
                channel.socket.shutdown(how)


def build_timeout_error(
    pending_ranks: Collection[int], states: Mapping[int, FinalState], timeout: float | None
) -> AutoParallelError:
    """Return an error that names the `pending_ranks` that were not waiting for another rank, as they are the cause."""
    stalled = [rank for rank in pending_ranks if rank not in states or not states[rank].is_waiting]
    ranks, cause = (stalled, "stalled") if stalled else (pending_ranks, "still waited for a message")
    return AutoParallelError(
        f"Rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, sorted(ranks)))} {cause} when the timeout of "
        f"{timeout:g} seconds expired.\nIf the work takes longer, raise the timeout."
    )
