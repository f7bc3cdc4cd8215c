"""The in-process backend: ranks are threads, and messages are copies in queues."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass

from autoparallel.errors import AutoParallelError
from autoparallel.formats.values import Array
from autoparallel.runtime.collectives.transport import Messages, Transport, build_size_error
from autoparallel.runtime.error_formatting import build_rank_error

type _QueueKey = tuple[int, int, int]  # source, destination, tag


def run_on_threads[T](size: int, function: Callable[[Transport], T]) -> list[T]:
    """Call `function` on `size` threads and return the results by rank. Raise the first failure, or a deadlock."""
    broker = _MessageBroker(size)
    results: dict[int, T] = {}

    def run_rank(rank: int) -> None:
        try:
            results[rank] = function(_ThreadTransport(broker, rank, size))
        except BaseException as error:
            failure = build_rank_error(rank, error)
            failure.__cause__ = error
            broker.finish_rank(failure)
        else:
            broker.finish_rank(None)

    threads = [threading.Thread(target=run_rank, args=(rank,), daemon=True) for rank in range(size)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if broker.failure is not None:
        raise broker.failure
    return [results[rank] for rank in range(size)]


@dataclass
class _Receive:
    source: int
    buffer: Array
    data: Array | None = None


class _MessageBroker:
    """The message queues of all ranks. It tracks which ranks are blocked, and so detects deadlocks."""

    def __init__(self, size: int) -> None:
        self.failure: AutoParallelError | None = None
        self._lock = threading.Lock()
        self._conditions = [threading.Condition(self._lock) for _ in range(size)]
        self._unmatched_sends: defaultdict[_QueueKey, deque[Array]] = defaultdict(deque)
        self._unmatched_receives: defaultdict[_QueueKey, deque[_Receive]] = defaultdict(deque)
        self._blocked_ranks: dict[int, _Receive] = {}
        self._running_count = size

    def send(self, key: _QueueKey, data: Array) -> None:
        rank = key[1]
        with self._lock:
            if not self._unmatched_receives[key]:
                self._unmatched_sends[key].append(data)
                return
            receive = self._unmatched_receives[key].popleft()
            receive.data = data
            if self._blocked_ranks.get(rank) is receive:
                del self._blocked_ranks[rank]
                self._conditions[rank].notify()

    def start_receive(self, key: _QueueKey, buffer: Array) -> _Receive:
        receive = _Receive(key[0], buffer)
        with self._lock:
            if self._unmatched_sends[key]:
                receive.data = self._unmatched_sends[key].popleft()
            else:
                self._unmatched_receives[key].append(receive)
        return receive

    def wait_for_receive(self, rank: int, receive: _Receive) -> Array:
        with self._lock:
            while receive.data is None:
                if self.failure is not None or len(self._blocked_ranks) + 1 == self._running_count:
                    raise AutoParallelError(f"deadlock: waiting for rank {receive.source}, which will never send")
                self._blocked_ranks[rank] = receive
                self._conditions[rank].wait()
                self._blocked_ranks.pop(rank, None)
            return receive.data

    def finish_rank(self, failure: AutoParallelError | None) -> None:
        with self._lock:
            self.failure = self.failure or failure
            self._running_count -= 1
            for rank in self._blocked_ranks:
                self._conditions[rank].notify()


@dataclass
class _ThreadTransport(Transport):
    broker: _MessageBroker
    rank: int
    size: int

    def start(self, sends: Messages, receives: Messages, background: bool) -> _ThreadTransfer:
        for (destination, tag), data in sends:
            self.broker.send((self.rank, destination, tag), data.copy())
        pending = [self.broker.start_receive((source, self.rank, tag), buffer) for (source, tag), buffer in receives]
        return _ThreadTransfer(self.broker, self.rank, pending)

    def close(self) -> None:
        pass


@dataclass(frozen=True)
class _ThreadTransfer:
    broker: _MessageBroker
    rank: int
    receives: list[_Receive]

    def wait(self) -> None:
        while self.receives:
            receive = self.receives.pop(0)
            data = self.broker.wait_for_receive(self.rank, receive)
            if data.size != receive.buffer.size:
                raise build_size_error(receive.source, data.size, receive.buffer.size)
            receive.buffer[:] = data

    def is_completed(self) -> bool:
        if self.broker.failure is not None or all(receive.data is not None for receive in self.receives):
            self.wait()
        return not self.receives
