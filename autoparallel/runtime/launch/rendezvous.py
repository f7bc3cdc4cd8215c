"""How new workers connect to their client. The handshake is a secret, the protocol version and a `Hello`."""

import os
import secrets
import select
import socket
import struct
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from autoparallel.errors import AutoParallelError, InputError
from autoparallel.runtime.launch.processes import WorkerProcesses
from autoparallel.runtime.launch.temporary_directory import open_socket_address
from autoparallel.runtime.protocol.channel import HOST_TIMEOUT_SECONDS, Channel, read_exactly
from autoparallel.runtime.protocol.messages import PROTOCOL_VERSION, Hello, decode_message

_SECRET_VARIABLE = "AUTOPARALLEL_SECRET"
_VERSION = struct.Struct("<I")  # outside any message, so that it can be read whatever else has changed
_POLL_SECONDS = 0.01
_HANDSHAKE_SECONDS = 2
_CONNECT_SECONDS = 30


class Rendezvous:
    """The client's listening socket: a Unix socket in `directory`, or a TCP port if that is None."""

    def __init__(self, world_size: int, directory: Path | None) -> None:
        self._world_size, self._directory, self._secret = world_size, directory, secrets.token_hex(16)
        self.environment = {_SECRET_VARIABLE: self._secret}  # for the workers
        self._listener = socket.socket(socket.AF_INET if directory is None else socket.AF_UNIX)

    def listen(self) -> list[str]:
        """Start to listen, and return the address for `connect_to_client`."""
        if self._directory is None:
            self._listener.bind(("", 0))
            address = [socket.gethostname(), str(self._listener.getsockname()[1])]
        else:
            with open_socket_address(self._directory / "socket") as short_address:
                self._listener.bind(short_address)
            address = [str(self._directory / "socket")]
        self._listener.listen(self._world_size)
        self._listener.settimeout(_POLL_SECONDS)
        return address

    def accept_workers(self, processes: WorkerProcesses, timeout: float | None) -> Iterator[tuple[int, Channel]]:
        """Yield the rank and channel of each worker as it connects. The caller closes the channels."""
        start_time, ranks, closed_connections = time.monotonic(), set[int](), select.poll()
        while len(ranks) < self._world_size:
            try:
                channel = Channel(self._listener.accept()[0], decode_message)
            except TimeoutError:
                is_late = timeout is not None and time.monotonic() - start_time > timeout
                if is_late or processes.count_exited_children() or closed_connections.poll(0):
                    raise AutoParallelError(f"The ranks did not start.{processes.read_log_tail()}") from None
                continue
            if (hello := self._read_handshake(channel)) is None:
                channel.close()
                continue
            if hello.world_size != self._world_size or hello.rank in ranks:
                channel.close()
                raise build_size_error(self._world_size, hello.world_size)
            ranks.add(hello.rank)
            closed_connections.register(channel.socket, select.POLLIN)
            if self._directory is not None:
                processes.pids.append(hello.pid)
            elif sys.platform == "linux":  # keepalive probes are not sent while a command is unacknowledged
                channel.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * HOST_TIMEOUT_SECONDS)
            yield hello.rank, channel
        self.close()

    def close(self) -> None:
        self._listener.close()

    def _read_handshake(self, channel: Channel) -> Hello | None:
        """Return None if the peer does not know the secret. None of its data is then parsed."""
        channel.socket.settimeout(_HANDSHAKE_SECONDS if self._directory is None else None)
        with suppress(OSError):
            if secrets.compare_digest(read_exactly(channel.socket, len(self._secret)), self._secret.encode()):
                channel.socket.settimeout(None)
                (version,) = _VERSION.unpack(read_exactly(channel.socket, _VERSION.size))
                if version != PROTOCOL_VERSION:
                    channel.close()
                    raise AutoParallelError(
                        f"A worker uses protocol version {version}, but this process uses {PROTOCOL_VERSION}.\n"
                        "Install the same version of onnx-autoparallel on every host."
                    )
                hello: Hello = channel.receive()[0]
                return hello
        return None


def connect_to_client(address: Sequence[str], rank: int, world_size: int) -> Channel:
    """Connect a worker to the `address` from `Rendezvous.listen`, and send the handshake. Raise OSError on failure."""
    if len(address) == 1:
        with open_socket_address(Path(address[0])) as short_address:
            (connection := socket.socket(socket.AF_UNIX)).connect(short_address)
    else:
        connection = socket.create_connection((address[0], int(address[1])), _CONNECT_SECONDS)
        connection.settimeout(None)
    channel = Channel(connection, decode_message)
    connection.sendall(os.environ.pop(_SECRET_VARIABLE, "").encode() + _VERSION.pack(PROTOCOL_VERSION))
    channel.send(Hello(rank, world_size, os.getpid()))
    return channel


def build_size_error(rank_count: int, process_count: int) -> InputError:
    return InputError(f"The partition has {rank_count} ranks, but the launcher started {process_count} processes.")
