"""Tracks the jobs in flight. A worker has one command at a time, and all workers take their jobs in the same order.

A worker that has responded gets its next command at once, so replicas and pipeline stages work on different jobs.
The ranks of a failed job get no command until it is known that no message of that job is still in transit.
"""

import copy
import logging
import time
from dataclasses import dataclass, field

from autoparallel.errors import AutoParallelError
from autoparallel.runtime.error_formatting import decode_root_cause
from autoparallel.runtime.executor.connections import FAILURE_GRACE_SECONDS, ConnectionLostError, build_timeout_error
from autoparallel.runtime.executor.jobs import Commands, Job, RankGroup
from autoparallel.runtime.executor.supervisor import WorkerSupervisor
from autoparallel.runtime.protocol.messages import Failure, Response, Values

_LOGGER = logging.getLogger(__name__)
_MAX_ATTEMPTS = 5  # the last attempts run alone, so only workers that keep dying exhaust them
_MIN_ABORT_DELAY_SECONDS = 3


@dataclass(eq=False, slots=True)
class InFlightJob:
    job: Job
    placement: RankGroup
    commands: Commands
    unsent_stages: tuple[frozenset[int], ...]
    pending_ranks: set[int] = field(default_factory=set)  # they have their command and have not responded
    responses: dict[int, tuple[Response, Values]] = field(default_factory=dict)
    borrowed_ranks: set[int] = field(default_factory=set)  # their next response overwrites the arrays in `responses`
    deadline: float | None = None
    abort_deadline: float | None = None  # set once the job is cancelled
    has_failed: bool = False

    def has_messages_in_transit(self) -> bool:
        responses = [response for response, _ in self.responses.values()]
        unmatched_count = sum(response.unmatched_count for response in responses)
        return unmatched_count != 0 or any(response.has_open_collectives for response in responses)

    def get_error(self) -> AutoParallelError:
        return decode_root_cause(response for response, _ in self.responses.values())


class JobDispatcher:
    def __init__(self, supervisor: WorkerSupervisor) -> None:
        self._supervisor = supervisor
        self.in_flight: list[InFlightJob] = []
        self.returned_jobs: list[Job] = []  # submitted jobs that have left the workers: complete, or to be run again

    @property
    def jobs(self) -> list[Job]:
        return [entry.job for entry in self.in_flight]

    def send_ready_stages(self) -> set[int]:
        """Send the commands of every stage whose ranks are free. Return the ranks that are busy or reserved."""
        busy_ranks: set[int] = set()
        for entry in self.in_flight:
            self._send_stages(entry, busy_ranks)
        return busy_ranks

    def start_job(self, job: Job, placement: RankGroup, busy_ranks: set[int]) -> None:
        try:
            for member in job.members:
                if member.check_termination is not None:
                    member.check_termination()
            commands = job.build_commands(placement, self._supervisor, not self.in_flight)
        except Exception as error:
            self._complete_job(job, error=error)
        else:
            self.in_flight.append(InFlightJob(job, placement, commands, placement.stages))
            self._send_stages(self.in_flight[-1], busy_ranks)

    def process_responses(self, deadline: float | None, wakeup_descriptor: int) -> bool:
        """Wait for responses, for `deadline` or for `wakeup_descriptor`. Return True if the last is readable."""
        for entry in self.in_flight:
            for job_deadline in (entry.deadline, entry.abort_deadline):
                if job_deadline and (deadline is None or job_deadline < deadline):
                    deadline = job_deadline
        connections = self._supervisor.connections
        ready_ranks, is_woken = connections.poll(deadline, wakeup_descriptor)
        try:
            for rank in ready_ranks:
                if connections.is_running:
                    self._record_response(rank, connections.receive(rank))
        except ConnectionLostError as lost:
            self._supervisor.collect_final_states()
            failed = [entry for entry in self.in_flight if lost.rank in entry.pending_ranks]
            self._kill_workers(failed, connections.build_exit_error(lost.rank))
        if deadline is not None and time.monotonic() >= deadline:
            self._check_deadlines(ready_ranks)
        return is_woken

    def abort_cancelled_jobs(self) -> bool:
        """Kill the workers if a cancelled job has kept running for as long as a restart takes. Return True if so.

        The other jobs run again. An operator or a collective cannot be interrupted in any other way.
        """
        for entry in self.in_flight:
            # A job with unsent stages waits for an earlier job, and one that has failed has its own deadline.
            if not entry.job.is_cancelled or entry.unsent_stages or entry.has_failed:
                entry.abort_deadline = None
                continue
            now = time.monotonic()
            is_overdue = entry.abort_deadline is not None and entry.abort_deadline <= now
            if is_overdue and self._supervisor.can_restart():
                self._kill_workers([entry], AutoParallelError("The ranks were restarted to abort a cancelled request."))
                return True
            if is_overdue or entry.abort_deadline is None:
                entry.abort_deadline = now + max(self._supervisor.startup_seconds, _MIN_ABORT_DELAY_SECONDS)
        return False

    def reset(self) -> None:
        """Kill the workers, and drop all jobs."""
        self.in_flight, self.returned_jobs = [], []
        if self._supervisor.connections.is_running:
            self._supervisor.connections.kill()

    def _send_stages(self, entry: InFlightJob, busy_ranks: set[int]) -> None:
        for stage in entry.unsent_stages:
            if not busy_ranks.isdisjoint(stage):
                break
            for other in self.in_flight:
                for rank in stage & other.borrowed_ranks:
                    response, values = other.responses[rank]
                    other.responses[rank] = response, copy.deepcopy(values)
                    other.borrowed_ranks.remove(rank)
            self._supervisor.send({rank: entry.commands[rank] for rank in stage})
            entry.pending_ranks |= stage
            entry.unsent_stages = entry.unsent_stages[1:]
            # Until its last stage is sent, a job waits for an earlier job, which has its own deadline.
            if not entry.unsent_stages and (timeout := self._get_timeout(entry.job)):
                entry.deadline = time.monotonic() + timeout
        busy_ranks.update(entry.placement.ranks if entry.has_failed else entry.pending_ranks, *entry.unsent_stages)

    def _get_timeout(self, job: Job) -> float | None:
        settings = self._supervisor.settings
        return settings.load_timeout if job.uses_load_timeout else settings.timeout

    def _record_response(self, rank: int, response: tuple[Response, Values]) -> None:
        (entry,) = [entry for entry in self.in_flight if rank in entry.pending_ranks]
        entry.pending_ranks.remove(rank)
        entry.responses[rank] = response
        entry.borrowed_ranks.add(rank)
        if type(response[0]) is Failure and not entry.has_failed:
            entry.has_failed, entry.unsent_stages, entry.deadline = True, (), time.monotonic() + FAILURE_GRACE_SECONDS
        if entry.pending_ranks or entry.unsent_stages:
            return
        if entry.has_failed and entry.has_messages_in_transit():
            self._supervisor.collect_final_states()
            self._kill_workers([entry], entry.get_error())
            return
        self.in_flight.remove(entry)
        if entry.has_failed:
            self._complete_job(entry.job, error=entry.get_error())
            return
        try:
            result = entry.job.read_responses(entry.responses)
        except Exception as error:
            self._complete_job(entry.job, error=error)
        else:
            self._complete_job(entry.job, result)

    def _check_deadlines(self, ready_ranks: list[int]) -> None:
        """Fail the first overdue job, unless one of its ranks has just responded."""
        now = time.monotonic()
        for entry in self.in_flight:
            if entry.deadline and entry.deadline <= now and set(entry.placement.ranks).isdisjoint(ready_ranks):
                states = self._supervisor.collect_final_states(even_without_tensors=not entry.has_failed)
                pending_ranks, timeout = entry.pending_ranks, self._get_timeout(entry.job)
                error = entry.get_error() if entry.has_failed else build_timeout_error(pending_ranks, states, timeout)
                self._kill_workers([entry], error)
                return

    def _kill_workers(self, failed: list[InFlightJob], error: AutoParallelError) -> None:
        """Kill the workers. The `failed` jobs get `error`, and the others run again."""
        _LOGGER.info("Stopping the workers: %s", error)
        self._supervisor.connections.kill()
        entries, self.in_flight = self.in_flight, []
        for entry in entries:
            if entry in failed:
                self._complete_job(entry.job, error=copy.copy(error))
                continue
            for job in entry.job.members:
                job.attempt_count += 1
                if job.attempt_count >= _MAX_ATTEMPTS:
                    job.complete(error=copy.copy(error))
                self.returned_jobs.append(job)

    def _complete_job(self, job: Job, result: object = None, error: BaseException | None = None) -> None:
        job.complete(result, error)
        self.returned_jobs += job.members
