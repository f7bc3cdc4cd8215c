"""Bounds the number and the lifetime of HTTP connections.

uvicorn times out only a connection that is silent after a response, and its `limit_concurrency` closes none.
"""

import asyncio
import os
import resource
import socket
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT
from uvicorn.protocols.http.h11_impl import H11Protocol

_CHECKS_PER_HEADER_TIMEOUT = 10
_MAX_ACCEPTS_PER_ITERATION = 128


@dataclass(frozen=True)
class Timeouts:
    header_seconds: float = 20  # from the connection's start, or its last response, to the end of a request's headers
    body_seconds: float = 60  # from the end of the headers to the end of the body
    write_seconds: float = 60  # without progress in sending a response


class HttpServer(uvicorn.Server):
    """Serves `app` with `timeouts`. Connections take at most half of the file descriptors that are free now.

    At most `max_stalled_count` responses stay in memory for clients that have stopped reading.
    """

    def __init__(self, app: ASGIApp, timeouts: Timeouts, max_stalled_count: int) -> None:
        free_count = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - len(os.listdir("/dev/fd"))

        class Connection(_Connection):
            pool = _ConnectionPool(max(free_count // 2, 1), max_stalled_count, timeouts)

        # asyncio accepts `backlog` connections per iteration, and an eviction takes four iterations to close one.
        backlog = min(max(free_count // 16, 1), _MAX_ACCEPTS_PER_ITERATION)
        config = uvicorn.Config(app, http=Connection, ws="none", backlog=backlog, log_level="warning", lifespan="off")
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(socket.SOMAXCONN)  # asyncio has also applied `backlog` to the kernel's queue


@dataclass(frozen=True)
class _ConnectionPool:
    max_count: int
    max_stalled_count: int
    timeouts: Timeouts
    connections: OrderedDict[_Connection, None] = field(default_factory=OrderedDict)  # least recently active first
    stalled: set[_Connection] = field(default_factory=set)  # their response had made no progress at the last check

    def add_connection(self, connection: _Connection) -> None:
        """If the pool is full, evict the least recently active connection that waits for its client."""
        self.connections[connection] = None
        if len(self.connections) > self.max_count:
            evicted = next(candidate for candidate in self.connections if candidate.is_waiting_for_client)
            del self.connections[evicted]
            evicted.transport.abort()

    def record_activity(self, connection: _Connection) -> None:
        if connection in self.connections:
            self.connections.move_to_end(connection)


class _Connection(H11Protocol):
    pool: _ConnectionPool

    @property
    def is_waiting_for_client(self) -> bool:
        return not self._has_open_request or self.cycle.more_body or self.transport.get_write_buffer_size() > 0

    @property
    def _has_open_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._wait_start, self._unsent_bytes = self.loop.time(), 0
        self._timer = self._schedule_check()
        self.pool.add_connection(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self.pool.connections.pop(self, None)
        self.pool.stalled.discard(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self.pool.record_activity(self)
        super().data_received(data)
        # uvicorn stops reading at a pipelined request, and would then not see that the client disconnects.
        if self._has_open_request and not self.cycle.more_body and len(self.conn.trailing_data[0]) < HIGH_WATER_LIMIT:
            self.flow.resume_reading()

    def on_response_complete(self) -> None:
        self._restart_timeout()
        super().on_response_complete()

    def _restart_timeout(self) -> None:
        self._wait_start, self._unsent_bytes = self.loop.time(), self.transport.get_write_buffer_size()
        self.pool.stalled.discard(self)
        self.pool.record_activity(self)

    def _schedule_check(self) -> asyncio.TimerHandle:
        interval = self.pool.timeouts.header_seconds / _CHECKS_PER_HEADER_TIMEOUT
        return self.loop.call_later(interval, self._check_timeouts)

    def _check_timeouts(self) -> None:
        """The application times out a request's body, since it can respond with a status."""
        self._timer = self._schedule_check()
        pool, elapsed = self.pool, self.loop.time() - self._wait_start
        if self.transport.get_write_buffer_size() != self._unsent_bytes:
            self._restart_timeout()
        elif self._unsent_bytes:
            is_over_limit = self in pool.stalled and len(pool.stalled) > pool.max_stalled_count
            pool.stalled.add(self)
            if is_over_limit or elapsed > pool.timeouts.write_seconds:
                pool.stalled.remove(self)
                self.transport.abort()
        elif elapsed > pool.timeouts.header_seconds and not self._has_open_request:
            self.transport.abort()
