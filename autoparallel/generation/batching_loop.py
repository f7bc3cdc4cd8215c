"""Runs the schedulers, each on its own thread, and assigns waiting sequences to them."""

import os
import threading
from collections import deque
from dataclasses import dataclass

from autoparallel.errors import AutoParallelError, InputError
from autoparallel.generation.remote_cache import CacheLostError, RemoteCache
from autoparallel.generation.scheduler import Batch, Scheduler
from autoparallel.generation.sequence import Sequence

type Lane = tuple[Scheduler, RemoteCache]

_TOKENS_PER_SEQUENCE = 256  # a busier scheduler is chosen if it has this many more cached tokens per extra sequence
_CLOSED_MESSAGE = "The engine is closed."


@dataclass(frozen=True)
class EngineStatus:
    """A snapshot of an engine's load.

    Attributes:
        running_count: The number of sequences that the steps are working on.
        waiting_count: The number of sequences that wait for a slot.
        cached_token_count: The number of tokens in all slots, including those of finished sequences.
    """

    running_count: int
    waiting_count: int
    cached_token_count: int


class BatchingLoop:
    """Each of `lanes` is a scheduler with its own cache. Lanes overlap on different replicas or pipeline stages.

    At most `max_sequences` run at once.
    """

    def __init__(self, lanes: list[Lane], max_sequences: int) -> None:
        self._schedulers, self._max_sequences = [scheduler for scheduler, _ in lanes], max_sequences
        self._waiting: deque[Sequence] = deque()
        self._condition = threading.Condition()  # guards the schedulers and the queue
        self._is_closed = self._is_draining = False
        self._pid = os.getpid()
        self._threads = [
            threading.Thread(target=self._run_lane, args=lane, name="autoparallel engine", daemon=True)
            for lane in lanes
        ]
        for thread in self._threads:
            thread.start()

    def add_sequence(self, sequence: Sequence) -> None:
        if os.getpid() != self._pid:
            raise InputError("The engine's threads do not exist in a forked process.\nCreate an Engine after the fork.")
        with self._condition:
            if self._is_closed:
                raise InputError(_CLOSED_MESSAGE)
            self._waiting.append(sequence)
            self._assign_sequences()

    def get_status(self) -> EngineStatus:
        with self._condition:
            slots = (slot for scheduler in self._schedulers for slot in scheduler.allocator.slots)
            waiting_count = sum(not sequence.is_finished for sequence in self._waiting)
            return EngineStatus(self._count_running(), waiting_count, sum(len(slot.token_ids) for slot in slots))

    def close(self) -> None:
        """Fail all unfinished sequences, and wait for the running steps."""
        with self._condition:
            self._is_closed = True
            for sequences in (self._waiting, *(scheduler.sequences for scheduler in self._schedulers)):
                for sequence in sequences:
                    sequence.fail(InputError(_CLOSED_MESSAGE))
            self._condition.notify_all()
        if threading.current_thread() not in self._threads:  # a listener holds the lock that the threads need to exit
            for thread in self._threads:
                thread.join()

    def start_draining(self) -> None:
        """Let the threads exit once the accepted sequences have finished. No sequence may be added afterwards."""
        if os.getpid() == self._pid:  # in a forked process, the lock may never be released
            with self._condition:
                self._is_draining = True
                self._condition.notify_all()

    def _count_running(self) -> int:
        return sum(len(scheduler.sequences) for scheduler in self._schedulers)

    def _assign_sequences(self) -> None:
        while self._waiting and self._count_running() < self._max_sequences:
            sequence = self._waiting.popleft()
            if not sequence.is_finished:
                candidates = (scheduler for scheduler in self._schedulers if scheduler.has_free_slot)
                min(candidates, key=lambda scheduler: _estimate_cost(scheduler, sequence)).add_sequence(sequence)
            self._condition.notify_all()

    def _wait_for_batch(self, scheduler: Scheduler) -> Batch | None:
        """Return the next batch of `scheduler`, or None once the engine is closed or has no more work for it."""
        with self._condition:
            scheduler.remove_finished()
            self._assign_sequences()
            self._condition.wait_for(
                lambda: scheduler.sequences or self._is_closed or (self._is_draining and not self._waiting)
            )
            return scheduler.schedule_batch() if scheduler.sequences and not self._is_closed else None

    def _run_lane(self, scheduler: Scheduler, cache: RemoteCache) -> None:
        is_allocated = True
        while True:
            batch: Batch | None = Batch()
            try:
                if (batch := self._wait_for_batch(scheduler)) is None:
                    return
                if not is_allocated:
                    cache.allocate()
                    is_allocated = True
                tokens = cache.run_batch(batch)
                with self._condition:
                    scheduler.complete_batch(batch, tokens)
            except AutoParallelError as error:
                is_allocated = False
                with self._condition:
                    scheduler.reset_cache(batch or Batch(), None if isinstance(error, CacheLostError) else error)
            except BaseException as error:  # such as a Rust panic; no other thread would answer the callers
                with self._condition:
                    for sequence in list(scheduler.sequences):  # a listener may submit another
                        sequence.fail(AutoParallelError(f"Generation failed: {error!r}"))
                    scheduler.reset_cache(Batch(), None)


def _estimate_cost(scheduler: Scheduler, sequence: Sequence) -> int:
    _, cached_length = scheduler.allocator.find_prefix(sequence.token_ids)
    return len(scheduler.sequences) * _TOKENS_PER_SEQUENCE - cached_length
