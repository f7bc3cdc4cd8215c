"""The worker process of one rank: `python -m autoparallel.runtime.worker (SOCKET | HOST PORT)`."""

import logging
import os
import select
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from msgspec.structs import replace

from autoparallel.errors import AutoParallelError
from autoparallel.runtime.collectives.backends import BACKENDS
from autoparallel.runtime.collectives.communicator import Communicator
from autoparallel.runtime.collectives.group import ProcessGroup
from autoparallel.runtime.collectives.transport import PeerLostError
from autoparallel.runtime.error_formatting import build_rank_error
from autoparallel.runtime.launch.launchers import get_rank_info
from autoparallel.runtime.launch.rendezvous import connect_to_client
from autoparallel.runtime.protocol import messages
from autoparallel.runtime.protocol.channel import Channel
from autoparallel.runtime.protocol.messages import Command, Response, Values
from autoparallel.runtime.settings import STOP_SIGNALS, Settings

if TYPE_CHECKING:
    from autoparallel.runtime.worker.worker import Worker

_SHUTDOWN_WAIT_MILLISECONDS = 1500
_SPIN_SECONDS = 0.002


class _LogCollector(logging.Handler):
    """Buffers log records, which the next response carries to the client."""

    def __init__(self) -> None:
        super().__init__()
        self.records: list[tuple[int, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append((record.levelno, self.format(record)))


class _CommandLoop:
    def __init__(self, rank: int, channel: Channel) -> None:
        self._rank, self._channel = rank, channel
        self._communicator: Communicator | None = None
        self._worker: Worker | None = None
        self._send_lock = threading.Lock()
        self._log = _LogCollector()
        self._poller = select.poll()
        self._poller.register(channel.socket, select.POLLIN)

    def run(self) -> None:
        threading.Thread(target=self._exit_on_disconnect, daemon=True).start()
        try:
            while not isinstance((received := self._channel.receive())[0], messages.Stop):
                response = self._execute(*received)
                with self._send_lock:
                    self._channel.send(*response)
                del response
                self._spin_until_command()
        except OSError:
            self._report_and_exit()
        if self._worker is not None:
            with suppress(PeerLostError):
                self._worker.world.leave()

    def _spin_until_command(self) -> None:
        """Poll briefly: a sleeping core is slow to wake, and a client in a loop is back within microseconds."""
        if self._worker is not None and self._worker.has_dedicated_cores:
            deadline = time.monotonic() + _SPIN_SECONDS
            while not self._poller.poll(0) and time.monotonic() < deadline:
                os.sched_yield()  # the client may need this core

    def _execute(self, command: Command, values: Values) -> tuple[Response, Values]:
        worker = self._worker
        unmatched_before = worker.count_pending_messages()[0] if worker else 0
        try:
            response, results = worker.handle_command(command, values) if worker else (self._initialize(command), {})
        except Exception as error:
            failure = build_rank_error(self._rank, error, is_step=isinstance(command, messages.RunStep))
            is_secondary = isinstance(error, PeerLostError)
            response, results = messages.Failure(str(failure), type(failure).__name__, is_secondary), {}
        unmatched_after, open_count = worker.count_pending_messages() if worker else (0, 0)
        if (unmatched_count := unmatched_after - unmatched_before) or open_count:
            response = replace(response, unmatched_count=unmatched_count, has_open_collectives=open_count > 0)
        if self._log.records:
            response, self._log.records = replace(response, log_records=self._log.records), []
        return response, results

    def _initialize(self, command: Command) -> Response:
        """Complete the rendezvous, which creates the `Worker` that handles all later commands."""
        if isinstance(command, messages.StartRendezvousStore):
            return messages.RendezvousAddress(BACKENDS[command.backend].start_rendezvous())
        if not isinstance(command, messages.Initialize):
            raise AutoParallelError(f"expected the command Initialize, got {command}")
        # Imported late, so that the client already knows this process if an import fails or crashes.
        from autoparallel.runtime.worker.worker import Worker

        logger = logging.getLogger("autoparallel")
        logger.setLevel(command.log_level)
        logger.addHandler(self._log)
        settings = Settings(**command.settings)
        self._communicator = Communicator(BACKENDS[settings.backend].connect(command.rendezvous_address))
        if settings.ignores_stop_signals:  # a worker on another host does not inherit the launcher's signal mask
            for name in STOP_SIGNALS:
                signal.signal(signal.Signals[name], signal.SIG_IGN)
        self._worker = Worker(ProcessGroup(self._communicator), settings, self._channel)
        return Response()

    def _exit_on_disconnect(self) -> NoReturn:
        """Exit as soon as the client closes the connection or dies, even in the middle of a step."""
        poller = select.poll()
        poller.register(self._channel.socket, getattr(select, "POLLRDHUP", select.POLLHUP))
        poller.poll()
        self._report_and_exit()

    def _report_and_exit(self) -> NoReturn:
        """Send the shutdown report and the stored tensors, which a client that restarts the workers still reads."""
        self._send_lock.acquire()
        try:
            worker, communicator = self._worker, self._communicator
            is_blocked = communicator is not None and communicator.awaited_routes is not None
            self._channel.send(messages.ShutdownReport(is_blocked or (worker is not None and worker.is_waiting_in_op)))
            self._channel.send(Response(), worker.tensors.export() if worker else {})
            # An early exit would change what the other workers report.
            poller = select.poll()
            poller.register(self._channel.socket, select.POLLHUP)
            poller.poll(_SHUTDOWN_WAIT_MILLISECONDS)
        finally:
            os._exit(0)


def main(address: list[str]) -> None:
    # When one rank dies, the launcher signals the others. They keep running, so that the client sees which one it was.
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    rank_info = get_rank_info()
    try:
        channel = connect_to_client(address, rank_info.rank, rank_info.size)
    except OSError as error:
        if len(address) == 1:
            os._exit(0)  # the local client has exited
        sys.exit(f"Rank {rank_info.rank} cannot reach the client at {':'.join(address)}: {error}")
    _CommandLoop(rank_info.rank, channel).run()


if __name__ == "__main__":
    main(sys.argv[1:])
