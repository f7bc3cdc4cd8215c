"""The work that the queue of waiting jobs does for each job."""

from types import SimpleNamespace

import pytest

from autoparallel.runtime.executor.job_queue import JobQueue
from autoparallel.runtime.session.inference_jobs import InferenceJob


class CountingJob(InferenceJob):
    """Counts the reads of its attributes."""

    read_count = 0

    def __init__(self, rows, merge_key):
        self.row_count, self.merge_key = rows, merge_key
        self.placements = [SimpleNamespace(ranks=(0,), stages=({0},))]
        self.model = SimpleNamespace(overlapping_stages=1, memory_limit=None)

    def __getattribute__(self, name):
        CountingJob.read_count += 1
        return super().__getattribute__(name)


@pytest.mark.parametrize(("rows", "key_count", "expected_size"), [(1, 1, 4), (1, 5, 4), (3, 1, 1), (1, 10**6, 1)])
def test_draining_the_queue_takes_linear_work(rows, key_count, expected_size):
    read_counts = []
    for job_count in (100, 1000):
        queue, CountingJob.read_count = JobQueue(1, max_batch=4), 0
        for index in range(job_count):
            queue.add_job(CountingJob(rows, index % key_count))
        sizes = []
        while queue.jobs:
            sizes.append(len(next(queue.pop_ready_jobs(set(), []))[0].members))
        assert sizes == [expected_size] * (job_count // expected_size)
        read_counts.append(CountingJob.read_count)
    assert read_counts[1] < 12 * read_counts[0]
