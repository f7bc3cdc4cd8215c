"""A rank's communicator: asynchronous tasks, and messages that carry their own shape and type."""

import json
from collections import Counter, deque
from collections.abc import Generator, Sequence
from itertools import cycle

import numpy as np

from autoparallel.formats.values import SerializedValue, Value, deserialize_value
from autoparallel.runtime.collectives.transport import Messages, Route, Transfer, Transport

# An operation as a generator. It yields each round as (sends, receives), and is resumed when that round completes.
type Rounds[T] = Generator[tuple[Messages, Messages], None, T]

# A tag modulo `_TAG_KIND_COUNT` identifies the kind of message.
_COLLECTIVE_TAG, _ENVELOPE_TAG, _BODY_TAG, _TAG_KIND_COUNT = range(4)
_BODY_TAG_COUNT = 4096
_MAX_COMPLETED_SENDS = 8


class Communicator:
    """One rank's endpoint for all its groups. It allocates tags, and counts the communication in flight."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.awaited_routes: Sequence[Route] | None = None  # the receives that this rank is blocked on, or None
        self.open_tasks = 0
        self.unmatched = 0  # sends minus receives; the sum over all ranks is 0 when no message is in flight
        self._shared_group_counts: Counter[int] = Counter()
        self._body_tags = cycle(range(_BODY_TAG, _TAG_KIND_COUNT * _BODY_TAG_COUNT, _TAG_KIND_COUNT))
        self._pending_sends: deque[Transfer] = deque()

    def open_routes(self, ranks: Sequence[int]) -> tuple[list[Route], list[Route]]:
        """Return a new group's routes to `ranks`: one list for collectives, and one for point-to-point messages.

        Two ranks create their common groups in the same order, so the count of those groups is a tag that both know.
        """
        self._shared_group_counts.update(ranks)
        routes = [(rank, _TAG_KIND_COUNT * self._shared_group_counts[rank] + _COLLECTIVE_TAG) for rank in ranks]
        return routes, [(rank, tag - _COLLECTIVE_TAG + _ENVELOPE_TAG) for rank, tag in routes]

    def start(self, sends: Messages, receives: Messages, background: bool) -> Transfer:
        self.unmatched += len(sends) - len(receives)
        return self.transport.start(sends, receives, background)

    def send_value(self, value: Value, routes: Sequence[Route]) -> None:
        """Send a copy of `value` on each of `routes` without waiting.

        A fixed-size envelope announces the body's size and its unique tag, so bodies may be received in any order.
        """
        serialized = SerializedValue(value)
        header = json.dumps(serialized.description).encode()
        body = np.empty(serialized.size + len(header), np.uint8)
        serialized.write(body)
        body.data[serialized.size :] = header
        tag = next(self._body_tags)
        envelope = np.array([tag, serialized.size, body.size], np.int64).view(np.uint8)
        sends = [message for route in routes for message in ((route, envelope), ((route[0], tag), body))]
        self._pending_sends.append(self.start(sends, (), True))
        while len(self._pending_sends) > _MAX_COMPLETED_SENDS and self._pending_sends[0].is_completed():
            self._pending_sends.popleft()

    def receive_values(self, routes: Sequence[Route]) -> Rounds[list[Value]]:
        """Receive the next value from `send_value` on each of `routes`."""
        envelopes = np.empty((len(routes), 3), np.int64)
        yield (), list(zip(routes, envelopes.view(np.uint8)))
        tags, header_offsets, lengths = envelopes.T.tolist()
        bodies = [np.empty(length, np.uint8) for length in lengths]
        yield (), [((peer, tag), body) for (peer, _), tag, body in zip(routes, tags, bodies)]
        headers = (json.loads(body[offset:].tobytes()) for body, offset in zip(bodies, header_offsets))
        return list(map(deserialize_value, headers, bodies))

    def flush(self) -> None:
        """Wait until all sends of `send_value` have completed."""
        self.awaited_routes = ()
        while self._pending_sends:
            self._pending_sends.popleft().wait()
        self.awaited_routes = None


class Task[T]:
    """A pending operation of a `ProcessGroup`. Do not modify the operation's argument until the task has completed."""

    __slots__ = ("_communicator", "_error", "_receives", "_result", "_rounds", "_transfer")
    _result: T
    _receives: Messages
    _transfer: Transfer | None

    def __init__(self, communicator: Communicator, rounds: Rounds[T], sync_op: bool) -> None:
        self._communicator = communicator
        self._rounds = rounds
        self._error: Exception | None = None
        communicator.open_tasks += 1
        self._advance(not sync_op)
        if sync_op:
            self.wait()

    def wait(self) -> T:
        """Block until the operation has completed on this rank.

        Returns:
            The operation's result. Repeated calls return the same object.

        Raises:
            AutoParallelError: The members' arguments do not match, or the connection to a member was lost.
        """
        self._run(True)
        return self._result

    def is_completed(self) -> bool:
        """Return True if `wait` would return immediately. This call never blocks."""
        self._run(False)
        return self._transfer is None

    def _run(self, may_block: bool) -> None:
        if self._error is not None:
            raise self._error
        try:
            while self._transfer is not None and (may_block or self._transfer.is_completed()):
                self._communicator.awaited_routes = [route for route, _ in self._receives]
                self._transfer.wait()
                self._communicator.awaited_routes = None
                self._advance(not may_block)
        except Exception as error:
            self._error = error
            raise

    def _advance(self, background: bool) -> None:
        try:
            sends, self._receives = next(self._rounds)
        except StopIteration as end:
            self._transfer, self._receives, self._result = None, (), end.value
            self._communicator.open_tasks -= 1
        else:
            self._transfer = self._communicator.start(sends, self._receives, background)
