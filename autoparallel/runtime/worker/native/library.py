"""The op library's interface apart from its ops: status, flushing and tracing. It mirrors `native/tasks.h`."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from autoparallel.errors import AutoParallelError

_MAX_TRACE_EVENTS = 1 << 16


class _Event(ctypes.Structure):
    _fields_ = (("label", ctypes.c_char_p), ("start", ctypes.c_int64), ("end", ctypes.c_int64))


class _Status(ctypes.Structure):
    _fields_ = (
        ("is_waiting", ctypes.c_int64),
        ("open_tasks", ctypes.c_int64),
        ("unmatched", ctypes.c_int64),
        ("events", ctypes.POINTER(_Event)),
        ("event_capacity", ctypes.c_int64),
        ("event_count", ctypes.c_int64),
    )


class OpLibrary:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._library = ctypes.CDLL(str(path))
        self._library.autoparallel_flush.restype = ctypes.c_char_p
        self.status = _Status.in_dll(self._library, "autoparallel_status")

    @property
    def device_provider(self) -> str:
        """The provider for which the ops that call NCCL are registered."""
        return (ctypes.c_char_p.in_dll(self._library, "autoparallel_device_provider").value or b"").decode()

    def flush(self) -> None:
        """Wait until all sends have completed."""
        if error := self._library.autoparallel_flush():
            raise AutoParallelError(error.decode())

    @cached_property
    def _events(self) -> ctypes.Array[_Event]:
        return (_Event * _MAX_TRACE_EVENTS)()

    @contextmanager
    def trace_ops(self) -> Iterator[list[tuple[str, int, int]]]:
        """Yield a list that, after the block, holds the label, start time and end time of each op."""
        status, events = self.status, self._events
        spans: list[tuple[str, int, int]] = []
        status.events, status.event_count, status.event_capacity = events, 0, len(events)
        try:
            yield spans
        finally:
            status.event_capacity = 0
        spans += ((event.label.decode(), event.start, event.end) for event in events[: status.event_count])
