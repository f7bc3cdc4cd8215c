"""The queue of waiting jobs. It selects the next job and its ranks, and merges compatible jobs."""

import time
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from itertools import islice

from autoparallel.runtime.executor.jobs import Job, RankGroup

_BATCHING_DELAY_SECONDS = 0.001


class JobQueue:
    """Adding, removing and merging a job take a time that is independent of the queue's length."""

    def __init__(self, world_size: int, max_batch: int) -> None:
        self.jobs: OrderedDict[Job, None] = OrderedDict()  # the oldest first; modify it only through the methods
        self._jobs_by_merge_key: dict[Hashable, OrderedDict[Job, None]] = {}
        self._row_count = 0
        self._world_size, self._max_batch = world_size, max_batch
        self._batching_deadline, self._expected_length = 0.0, 0

    def add_job(self, job: Job, at_front: bool = False) -> None:
        queues = [self.jobs]
        if job.merge_key is not None:
            queues.append(self._jobs_by_merge_key.setdefault(job.merge_key, OrderedDict()))
        for queue in queues:
            queue[job] = None
            queue.move_to_end(job, last=not at_front)
        self._row_count += job.row_count

    def remove_job(self, job: Job) -> None:
        del self.jobs[job]
        self._row_count -= job.row_count
        if job.merge_key is not None:
            del self._jobs_by_merge_key[job.merge_key][job]
            if not self._jobs_by_merge_key[job.merge_key]:
                del self._jobs_by_merge_key[job.merge_key]

    def remove_all_jobs(self) -> list[Job]:
        jobs = list(self.jobs)
        self.jobs, self._jobs_by_merge_key, self._row_count = OrderedDict(), {}, 0
        return jobs

    def expect_jobs(self, count: int) -> None:
        """Delay dispatch briefly for `count` more jobs: clients that get results together tend to return together."""
        if self._max_batch > 1 and count > 1:
            self._batching_deadline = time.monotonic() + _BATCHING_DELAY_SECONDS
            self._expected_length = len(self.jobs) + count

    def get_batching_deadline(self) -> float | None:
        """Return the time until which dispatch waits for expected jobs, or None if it need not wait."""
        if len(self.jobs) >= self._expected_length or time.monotonic() >= self._batching_deadline:
            self._expected_length = 0
        return self._batching_deadline if self._expected_length else None

    def pop_ready_jobs(self, busy_ranks: set[int], running: Sequence[Job]) -> Iterator[tuple[Job, RankGroup]]:
        """Yield each job that can start, with its placement. The caller adds that job's ranks to `busy_ranks`."""
        while self.jobs and (selection := self._select_job(busy_ranks, running)):
            job, placement = selection
            self.remove_job(job)
            if job.merge_key in self._jobs_by_merge_key and not job.is_exclusive:
                job = self._merge_jobs(job, running)
            running = [*running, job]
            yield job, placement

    def _select_job(self, busy_ranks: set[int], running: Sequence[Job]) -> tuple[Job, RankGroup] | None:
        """Return the oldest job that can start now. No job takes ranks that an older one is waiting for."""
        if running and running[0].is_exclusive:
            return None
        unavailable = set(busy_ranks)
        for job in self.jobs:
            if not unavailable:
                return job, (len(self.jobs) == 1 and job.idle_placement) or job.placements[0]
            if len(unavailable) >= self._world_size or job.is_exclusive:
                break
            if ready := [group for group in job.placements if unavailable.isdisjoint(group.stages[0])]:
                return job, min(ready, key=lambda group: len(unavailable.intersection(group.ranks)))
            unavailable.update(*(group.ranks for group in job.placements))
        return None

    def _merge_jobs(self, first: Job, running: Sequence[Job]) -> Job:
        pending_rows = self._row_count + sum(job.row_count for job in (first, *running))
        free_rows, others = first.get_merge_limit(pending_rows, self._max_batch) - first.row_count, []
        # The search is bounded, or jobs that fit no batch would be scanned again for every step.
        for job in list(islice(self._jobs_by_merge_key[first.merge_key], 2 * self._max_batch)):
            if job.row_count <= free_rows and not job.is_cancelled and not job.is_exclusive:
                others.append(job)
                free_rows -= job.row_count
                self.remove_job(job)
        return first.merge(others) if others else first
