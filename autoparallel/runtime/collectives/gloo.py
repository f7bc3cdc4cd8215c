"""The Gloo backend, through `torch.distributed`."""

import os
import secrets
import socket
import struct
import threading
import warnings
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import distributed

from autoparallel.errors import AutoParallelError, InputError
from autoparallel.formats.values import Array
from autoparallel.runtime.collectives.transport import Messages, PeerLostError, Route, Transport, build_size_error
from autoparallel.runtime.launch.launchers import RankInfo

_RENDEZVOUS_TIMEOUT = timedelta(minutes=5)
_MAX_TIMEOUT = timedelta(days=20)  # the client enforces timeouts; this is close to the largest that Gloo accepts
_TOKEN_BYTES = 16

# Gloo aborts on a message that is longer than the receive buffer, and does not report a shorter one. So each message
# starts with a frame that always fits. The payload follows the frame's header, or is sent under its own tag if large.
_HEADER = struct.Struct("<qq")  # the payload's size and tag
_MAX_INLINE_BYTES = 1 << 18
_BODY_TAGS = range(1 << 30, 1 << 31)  # above the tags of a communicator

# Gloo only reads what it sends.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)
_server_stores: list[Any] = []


def start_rendezvous() -> str:
    """Start a TCP store on this host that ranks on any host can reach, and return its address."""
    store = distributed.TCPStore(socket.gethostname(), 0, None, True, _RENDEZVOUS_TIMEOUT, wait_for_workers=False)
    _server_stores.append(store)
    return f"tcp://{socket.gethostname()}:{store.port}"


class GlooTransport(Transport):
    """Connects through the file or TCP store at `rendezvous_address`, or through the launcher's store if it is None."""

    def __init__(self, rank_info: RankInfo, rendezvous_address: str | None) -> None:
        self.rank, self.size = rank_info.rank, rank_info.size
        self._body_indices = count()
        store = _open_store(rank_info, rendezvous_address)
        # The store outlives a group, and still has the addresses and tokens of earlier ones.
        join_count = store.add(f"autoparallel/joins/{self.rank}", 1)
        store = distributed.PrefixStore(f"autoparallel/{join_count}", store)
        gloo: Any = distributed.ProcessGroupGloo
        if self.size > 1 and (rendezvous_address is None or rendezvous_address.startswith("tcp://")):
            self._gloo = gloo(store, self.rank, self.size, _RENDEZVOUS_TIMEOUT)
        else:
            options = gloo._Options()
            options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], _RENDEZVOUS_TIMEOUT
            self._gloo = gloo(store, self.rank, self.size, options)
        self._authenticate_peers(store)

    def start(self, sends: Messages, receives: Messages, background: bool) -> _GlooTransfer:
        try:
            pending_receives = [self._start_receive(route, buffer) for route, buffer in receives]
            works = [work for route, data in sends for work in self._start_send(route, data)]
        except RuntimeError as error:
            raise _build_peer_error(error) from error
        transfer = _GlooTransfer(self._gloo, pending_receives, works)
        if background and any(buffer.size > _MAX_INLINE_BYTES for _, buffer in receives):
            transfer.wait_in_background()  # a thread must read the frames and post the receives of their payloads
        return transfer

    def close(self) -> None:
        del self._gloo

    def _start_receive(self, route: Route, buffer: Array) -> _PendingReceive:
        frame = np.empty(_HEADER.size + _MAX_INLINE_BYTES, np.uint8)
        return _PendingReceive(route[0], buffer, frame, self._gloo.recv([torch.from_numpy(frame)], *route))

    def _start_send(self, route: Route, data: Array) -> list[Any]:
        tag = _BODY_TAGS[next(self._body_indices) % len(_BODY_TAGS)]
        header = np.frombuffer(_HEADER.pack(data.size, tag), np.uint8)
        if data.size <= _MAX_INLINE_BYTES:
            messages = [(route, np.concatenate([header, data]))]
        else:
            messages = [(route, header), ((route[0], tag), data)]
        return [self._gloo.send([torch.from_numpy(part)], *destination) for destination, part in messages]

    def _authenticate_peers(self, store: Any) -> None:
        """Require each peer to send a token from the store first, because any local user can connect to a port."""
        peers = [peer for peer in range(self.size) if peer != self.rank]
        tokens = {peer: secrets.token_bytes(_TOKEN_BYTES) for peer in peers}
        for peer, token in tokens.items():
            store.set(f"token/{self.rank}/{peer}", token)
        received_tokens = {peer: np.empty(_TOKEN_BYTES, np.uint8) for peer in peers}
        sends = [((peer, 0), np.frombuffer(token, np.uint8)) for peer, token in tokens.items()]
        self.start(sends, [((peer, 0), buffer) for peer, buffer in received_tokens.items()], False).wait()
        for peer, buffer in received_tokens.items():
            if not secrets.compare_digest(buffer.tobytes(), store.get(f"token/{peer}/{self.rank}")):
                raise AutoParallelError(f"the process that connected as rank {peer} sent an invalid token")


@dataclass(frozen=True)
class _PendingReceive:
    source: int
    buffer: Array
    frame: Array
    work: Any  # the Gloo request that fills `frame`


class _GlooTransfer:
    """Gloo transfers on its own thread but reports completion only to a blocking wait, so polling needs a thread."""

    def __init__(self, gloo: Any, pending_receives: list[_PendingReceive], works: list[Any]) -> None:
        self._gloo = gloo
        self._pending_receives = pending_receives
        self._works = works
        self._waiter: threading.Thread | None = None
        self._error: Exception | None = None

    def wait(self) -> None:
        if self._waiter is None:
            self._wait()
        else:
            self._waiter.join()
        if self._error is not None:
            raise self._error

    def wait_in_background(self) -> threading.Thread:
        if self._waiter is None:
            self._waiter = threading.Thread(target=self._wait, daemon=True)
            self._waiter.start()
        return self._waiter

    def is_completed(self) -> bool:
        if self.wait_in_background().is_alive():
            return False
        self.wait()
        return True

    def _wait(self) -> None:
        try:
            while self._pending_receives:
                self._finish_receive(self._pending_receives.pop())
            while self._works:
                self._works.pop().wait(_MAX_TIMEOUT)
        except RuntimeError as error:
            self._error = self._error or _build_peer_error(error)
        self._gloo = None  # a task that the user retains must not keep the ports open

    def _finish_receive(self, receive: _PendingReceive) -> None:
        """Read the frame and receive the payload, even one of the wrong size, so that its sender continues."""
        receive.work.wait(_MAX_TIMEOUT)
        size, tag = _HEADER.unpack_from(receive.frame.data)
        buffer = receive.buffer
        if size != buffer.size:
            self._error = build_size_error(receive.source, size, buffer.size)
            buffer = np.empty(size, np.uint8)
        if size <= _MAX_INLINE_BYTES:
            buffer[:] = receive.frame[_HEADER.size : _HEADER.size + size]
        else:
            self._works.append(self._gloo.recv([torch.from_numpy(buffer)], receive.source, tag))


def _open_store(rank_info: RankInfo, rendezvous_address: str | None) -> Any:
    if rendezvous_address is not None and rendezvous_address.startswith("tcp://"):
        host, _, port = rendezvous_address.removeprefix("tcp://").rpartition(":")
        return distributed.TCPStore(host, int(port), None, False, _RENDEZVOUS_TIMEOUT)
    if rendezvous_address is not None:
        return distributed.FileStore(rendezvous_address, -1)
    if rank_info.size == 1:
        return distributed.HashStore()
    if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise InputError("Gloo has no rendezvous address.\nSet MASTER_ADDR and MASTER_PORT, as torchrun does.")
    return _open_launcher_store(rank_info, os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"])


@cache
def _open_launcher_store(rank_info: RankInfo, *address: str) -> Any:
    """Cache one store per `address`: if rank 0 is its server, a rank that rejoins must not find it shutting down."""
    return next(distributed.rendezvous("env://", rank_info.rank, rank_info.size, timeout=_RENDEZVOUS_TIMEOUT))[0]


def _build_peer_error(error: RuntimeError) -> PeerLostError:
    return PeerLostError(f"Gloo could not exchange a message: {error}")
