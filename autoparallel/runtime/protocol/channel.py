"""The connection between a client and one worker: JSON on a socket, and arrays in shared memory or after the JSON.

A step evicts the CPU caches, after which each line of Python costs about a microsecond. So each side remembers its
last message, and neither encodes nor sends the fields and the array layout that have not changed.
"""

import ctypes
import json
import mmap
import os
import socket
import struct
import sys
import tempfile
from collections.abc import Callable
from typing import Any, BinaryIO

import msgspec
import numpy as np

from autoparallel.formats.values import Array, SerializedValue, Value, deserialize_value
from autoparallel.runtime.protocol.messages import Values

HOST_TIMEOUT_SECONDS = 5  # a host that is silent for this long counts as lost

_MFD_CLOEXEC = 1
# The lengths of the changed fields, of the description of the values, and of the inline arrays. 0 means unchanged.
_HEADER = struct.Struct("<QQQ")
_UNCHANGED = bytes(_HEADER.size)
_DESCRIPTOR = struct.Struct("i")
_TIMEVAL = struct.Struct("ll")
_ANCILLARY_BYTES = socket.CMSG_SPACE(_DESCRIPTOR.size) if sys.platform != "win32" else 0
_KEEPALIVE = {"TCP_KEEPIDLE": 1, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": HOST_TIMEOUT_SECONDS - 1}


class Channel:
    """Carries messages with values. The sides take turns: received arrays are views, valid until the peer sends again.

    On one host each side writes arrays to its own memory region, which is anonymous and so is freed with the processes.
    `decode` builds a message from its fields. A message must not be modified after it is sent or received.
    """

    def __init__(self, connection: socket.socket, decode: Callable[[dict[str, Any]], Any] = dict) -> None:
        self.socket, self._decode = connection, decode
        self._is_local = connection.family == socket.AF_UNIX
        self._outgoing: mmap.mmap | None = None
        self._incoming: mmap.mmap | None = None
        self._staged: list[Any] = []
        self._unsent_region: BinaryIO | None = None
        self._sent_message: object = None
        self._sent_fields: dict[str, Any] = {}
        self._sent_layout: list[object] | None = None  # the names, shapes and types of the arrays in `_slots`
        self._slots: list[Array] = []
        self._received_fields: dict[str, Any] = {}
        self._received: tuple[Any, Values] = None, {}
        if not self._is_local:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _KEEPALIVE.items():
                if hasattr(socket, name):
                    connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def set_timeout(self, seconds: float | None) -> None:
        """Set the timeout in the kernel. With Python's own, each send and receive would take two system calls."""
        whole_seconds, fraction = divmod(seconds or 0, 1)
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            self.socket.setsockopt(socket.SOL_SOCKET, option, _TIMEVAL.pack(int(whole_seconds), int(1e6 * fraction)))

    def send(self, message: object, values: Values | None = None) -> None:
        self.stage(message, values or {})
        self.flush()

    def stage(self, message: object, values: Values) -> None:
        """Encode `message` and copy `values`, without waking the peer."""
        text = b"" if message == self._sent_message else self._encode_changes(message)
        layout: list[object] = [(name, v.shape, v.dtype) for name, v in values.items() if type(v) is np.ndarray]
        if layout == self._sent_layout and len(layout) == len(values):
            for slot, value in zip(self._slots, values.values()):
                slot[...] = value
            self._staged = [_HEADER.pack(len(text), 0, 0) + text if text else _UNCHANGED]
            return
        serialized = SerializedValue(values)
        description = json.dumps(serialized.description).encode()
        inline_size = 0 if self._is_local else serialized.size
        self._staged = [_HEADER.pack(len(text), len(description), inline_size) + text + description]
        if self._is_local:
            self._slots = serialized.write(self._reserve_region(serialized.size))
            self._sent_layout = layout if len(self._slots) == len(layout) == len(values) else None
        else:
            serialized.write(arrays := np.zeros(inline_size, np.uint8))
            self._staged.append(arrays.data)

    def flush(self) -> None:
        """Send the staged message."""
        parts, self._staged = self._staged, []
        if self._unsent_region is not None:
            with self._unsent_region as region:
                self._unsent_region = None
                socket.send_fds(self.socket, [parts[0][:1]], [region.fileno()])
            parts = [parts[0][1:]]
        for part in parts:
            self.socket.sendall(part)

    def receive(self) -> tuple[Any, Values]:
        """Return the next message and its values. Raise OSError if the peer has closed the connection."""
        header, ancillary_data, _, _ = self.socket.recvmsg(_HEADER.size, _ANCILLARY_BYTES)
        if header == _UNCHANGED:
            return self._received
        for _, _, data in ancillary_data:
            self._incoming = _map_and_close(_DESCRIPTOR.unpack(data)[0])
        if len(header) < _HEADER.size:
            header += read_exactly(self.socket, _HEADER.size - len(header))
        fields_size, description_size, inline_size = _HEADER.unpack(header)
        text, (message, values) = read_exactly(self.socket, fields_size + description_size), self._received
        if fields_size:
            is_delta, fields = json.loads(text[:fields_size].decode())
            self._received_fields = self._received_fields | fields if is_delta else fields
            message = self._decode(self._received_fields)
        if description_size:
            arrays = self._incoming if self._is_local else read_exactly(self.socket, inline_size)
            values = deserialize_value(json.loads(text[fields_size:].decode()), arrays)
        self._received = message, values
        return self._received

    def send_file(self, file: BinaryIO) -> None:
        """Send the descriptor of `file`, directly after a message that makes the peer call `map_file`."""
        socket.send_fds(self.socket, [b"."], [file.fileno()])

    def map_file(self) -> mmap.mmap:
        _, descriptors, _, _ = socket.recv_fds(self.socket, 1, 1)
        if not descriptors:
            raise ConnectionResetError("the peer sent no file descriptor")
        return _map_and_close(descriptors[0])

    def is_borrowed(self, array: Value) -> bool:
        """Return True if the peer's next message may overwrite `array`."""
        return self._incoming is not None and np.may_share_memory(array, np.frombuffer(self._incoming, np.uint8))

    def close(self) -> None:
        self.socket.close()
        self._outgoing = self._incoming = self._sent_layout = None
        self._slots, self._received = [], (None, {})

    def _encode_changes(self, message: object) -> bytes:
        previous, fields = self._sent_fields, msgspec.to_builtins(message)
        self._sent_message, self._sent_fields = message, fields
        if is_delta := fields.keys() == previous.keys():
            fields = {name: value for name, value in fields.items() if value != previous[name]}
        return json.dumps([is_delta, fields]).encode()  # msgspec's encoders reject the surrogates of non-UTF-8 paths

    def _reserve_region(self, size: int) -> mmap.mmap:
        if self._outgoing is None or size > len(self._outgoing):
            # Unwritten pages cost nothing, and the spare capacity saves a growing cache a new region at each step.
            self._unsent_region = create_memory_file(max(2 * size, mmap.PAGESIZE))
            self._outgoing = mmap.mmap(self._unsent_region.fileno(), 0)
        return self._outgoing


def read_exactly(connection: socket.socket, size: int) -> bytearray:
    data, offset = bytearray(size), 0
    while offset < size:
        if not (count := connection.recv_into(memoryview(data)[offset:])):
            raise ConnectionResetError("the peer closed the connection")
        offset += count
    return data


def create_memory_file(size: int) -> BinaryIO:
    """Return an anonymous file of `size` bytes that other processes can map."""
    file = os.fdopen(_create_memfd(), "r+b") if sys.platform == "linux" else tempfile.TemporaryFile()  # noqa: SIM115
    file.truncate(size)
    return file


def _create_memfd() -> int:
    """Call the C library directly, because conda's builds of Python have no `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"autoparallel", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _map_and_close(descriptor: int) -> mmap.mmap:
    try:
        return mmap.mmap(descriptor, 0)
    finally:
        os.close(descriptor)
