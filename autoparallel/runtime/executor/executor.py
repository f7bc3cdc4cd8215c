"""The `Executor`, which accepts jobs from any thread. One thread at a time, the driver, talks to the workers.

A caller that finds the workers idle is the driver until its own job completes, which saves two thread switches.
All other work is driven by a background thread that exits when no job is left.
"""

import atexit
import copy
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from autoparallel.errors import AutoParallelError, InputError, QueueFullError, RestartError
from autoparallel.formats import FilePath
from autoparallel.formats.directory_snapshot import compute_fingerprint
from autoparallel.formats.manifest import Manifest
from autoparallel.runtime.collectives.backends import get_backend
from autoparallel.runtime.collectives.group import ProcessGroup
from autoparallel.runtime.executor.connections import SocketConnections, WorkerConnections
from autoparallel.runtime.executor.dispatcher import JobDispatcher
from autoparallel.runtime.executor.external_launcher import ProcessGroupConnections
from autoparallel.runtime.executor.job_queue import JobQueue
from autoparallel.runtime.executor.jobs import Commands, ControlJob, Job, Responses, TensorHandle
from autoparallel.runtime.executor.supervisor import WorkerSupervisor
from autoparallel.runtime.launch.hostfile import HostFile
from autoparallel.runtime.launch.launchers import get_rank_info
from autoparallel.runtime.launch.processes import Launcher
from autoparallel.runtime.launch.rendezvous import build_size_error
from autoparallel.runtime.protocol.messages import Command, ModelLoaded, Ping, Response
from autoparallel.runtime.settings import DEFAULT_QUEUE_SIZE, STOP_SIGNALS, Settings

_EXECUTORS: weakref.WeakSet[Executor] = weakref.WeakSet()
_TERMINATION_POLL_SECONDS = 0.01
_EXIT_SECONDS = 10  # the time that the driver has at exit to notice that the workers are gone
_CLOSED_MESSAGE = "The session is closed."


class Executor:
    """Starts one worker per rank, loads a model on them, and runs jobs. After a failure, the next job restarts them.

    Args:
        directory: The output directory of the first model.
        manifest: Its manifest.
        settings: The settings of all workers.
        hostfile: An mpiexec host file that lists the workers' hosts.
        launcher: A command that starts the workers, or the process group of an external launcher's job in which this
            process is rank 0 and the others call `serve`. Without it or `hostfile`, the workers run on this host.
        max_batch: The maximum number of rows in a merged job.
        max_queue: The number of pending jobs at which `submit` raises QueueFullError.

    Attributes:
        settings: The workers' settings.
        load_result: Rank 0's response to loading the first model.
        aborts_cancelled_jobs: Set it to restart the workers if a cancelled job keeps running. Stored tensors are lost.
    """

    def __init__(
        self,
        directory: Path,
        manifest: Manifest,
        settings: Settings,
        *,
        hostfile: FilePath | None = None,
        launcher: Sequence[str] | ProcessGroup | None = None,
        max_batch: int = 1,
        max_queue: int = DEFAULT_QUEUE_SIZE,
    ) -> None:
        self.settings = replace(settings, files_checked=hostfile is None and launcher is None)
        self.world_size, self.max_batch, self._max_queue = manifest.mesh.size, max_batch, max_queue
        connect = _choose_transport(self.world_size, self.settings, hostfile, launcher)
        self._supervisor = WorkerSupervisor(directory.absolute(), manifest, self.settings, connect)
        self.load_result = self._supervisor.load_result
        self._stop_workers = weakref.finalize(self, self._supervisor.stop)
        self._stop_workers.atexit = False  # `_close_all_at_exit` stops them, after the driver has released them
        self.aborts_cancelled_jobs = False
        self._is_closed = False
        self._is_interrupted = False  # if True, not even accepted jobs may run
        self._initialize_scheduling()
        _EXECUTORS.add(self)

    def _initialize_scheduling(self) -> None:
        self._lock = threading.RLock()  # a signal handler may interrupt the thread that holds it
        self._idle_condition = threading.Condition(self._lock)
        self._driver: int | None = None
        self._blocked_threads: set[int] = set()  # they wait in `run`
        self._pending_jobs: dict[Job, None] = {}
        self._new_jobs: deque[Job] = deque()
        self._cancelled_jobs: deque[weakref.ref[Job]] = deque()
        self._wakes_on_new_job = True  # False while all ranks are busy
        self._wakeup = _WakeupPipe()
        self._queue, self._dispatcher = JobQueue(self.world_size, self.max_batch), JobDispatcher(self._supervisor)

    @staticmethod
    def has_external_launcher() -> bool:
        """Return True if mpiexec, srun or torchrun has started this process as one of several ranks."""
        return get_rank_info().size > 1

    @staticmethod
    def serve(world: ProcessGroup, directory: Path, settings: Settings) -> None:
        """Be a worker for the executor on rank 0 of `world`, until it closes. `directory` is this host's model.

        Exit the process if rank 0 sends no command within the timeout of `settings`.
        """
        ProcessGroupConnections(world, settings).serve(directory)

    @property
    def pending_count(self) -> int:
        """The number of accepted jobs whose futures are not yet resolved."""
        return len(self._pending_jobs)

    @property
    def is_running(self) -> bool:
        """False after a failure has ended the workers, until they have restarted."""
        return self._supervisor.connections.is_running

    @property
    def restart_count(self) -> int:
        """The number of times that the workers have restarted."""
        return self._supervisor.restart_count

    @property
    def pids(self) -> Sequence[int]:
        """The process ids of the workers, in no particular order. It is empty with a `hostfile` or a `launcher`."""
        return self._supervisor.connections.pids

    def run(self, job: Job) -> Any:
        """Run `job` and return its result. `max_queue` does not apply, since a blocked thread adds no more jobs."""
        thread, check = threading.get_ident(), job.check_termination
        if self._driver == thread or thread in self._blocked_threads:
            raise InputError("A signal handler or a future's callback cannot run a step in the middle of another.")
        try:
            with self._lock:
                self._check_is_open()
                if self._driver is None and check is None:
                    self._driver = thread
                    self._queue.add_job(job)
                else:
                    self._accept_job(job)
            if job.future is not None:
                self._blocked_threads.add(thread)
                while check and not wait([job.future], _TERMINATION_POLL_SECONDS).done:
                    check()
                return job.future.result()
            while not job.is_complete:
                self._run_iteration()
        except BaseException:
            if job.future is not None:
                job.future.cancel()
            elif self._driver == thread:
                self._reset()
            raise
        finally:
            self._blocked_threads.discard(thread)
            if self._driver == thread:
                self._start_driver_thread()
        return job.take_result()

    def submit(self, job: Job) -> Future[Any]:
        """Queue `job`, and return a future that can be cancelled. Raise QueueFullError at `max_queue` pending jobs."""
        with self._lock:
            self._check_is_open()
            if len(self._pending_jobs) >= self._max_queue:
                raise QueueFullError(f"The queue is full: {self._max_queue} requests are pending.\nTry again later.")
            return self._accept_job(job)

    def broadcast(self, command: Command) -> list[Any]:
        """Run `command` on all workers, and return their responses in the order of their ranks."""
        responses: list[Response] = self.run(self._build_broadcast_job(command))
        return responses

    def load_model(self, directory: Path, manifest: Manifest) -> ModelLoaded:
        """Load another model on the same workers, now and after each restart. Return rank 0's response."""
        models, key, directory = self._supervisor.models, compute_fingerprint(manifest), directory.absolute()

        def register_model(responses: Responses) -> Response:
            models[key] = directory, manifest
            return responses[0][0]

        try:
            with self._supervisor.prepare_load(directory, manifest) as commands:
                job = ControlJob(commands, lambda _: commands, register_model)
                job.uses_load_timeout = True
                response: ModelLoaded = self.run(job)
        except BaseException:
            models.pop(key, None)
            raise
        return response

    def create_handle(self, ranks: Sequence[int]) -> TensorHandle:
        """Return a handle for tensors that a later command stores. Call it only while no job is pending."""
        return self._supervisor.create_handle(ranks)

    def check_health(self) -> bool:
        """Return `is_running` without blocking. Ping idle workers, which detects a dead one or triggers a restart."""
        if not self._pending_jobs:
            with suppress(AutoParallelError):
                self.submit(self._build_broadcast_job(Ping()))
        return self.is_running

    def close(self) -> None:
        """Wait for the accepted jobs, and stop the workers. From a signal handler during `run`, fail those jobs."""
        thread = threading.get_ident()
        with self._lock:
            if self._driver == thread or thread in self._blocked_threads:
                self._interrupt()
                return
            self._is_closed = True
            self._wakeup.notify()
            self._idle_condition.wait_for(lambda: self._driver is None)
            self._stop_workers()

    def _build_broadcast_job(self, command: Command) -> ControlJob:
        ranks = range(self.world_size)
        commands: Commands = dict.fromkeys(ranks, (command, {}))
        return ControlJob(ranks, lambda _: commands, lambda responses: [responses[rank][0] for rank in ranks])

    def _interrupt(self) -> None:
        """Terminate the workers. The driver then fails all jobs and cleans up."""
        self._is_closed = self._is_interrupted = True
        self._wakeup.notify()
        self._supervisor.connections.interrupt(InputError(_CLOSED_MESSAGE))

    def _close_at_exit(self) -> None:
        with self._lock:
            if self._driver is not None:
                self._interrupt()
                self._idle_condition.wait_for(lambda: self._driver is None, _EXIT_SECONDS)
            self._is_closed = True
            self._supervisor.stop()  # finalizers may already be disabled

    def _check_is_open(self) -> None:
        if self._is_closed:
            raise InputError(_CLOSED_MESSAGE)

    def _accept_job(self, job: Job) -> Future[Any]:
        job.future = Future()
        job.future.add_done_callback(partial(_notify_if_cancelled, weakref.ref(self), weakref.ref(job)))
        self._pending_jobs[job] = None
        self._new_jobs.append(job)
        if self._driver is None:
            self._start_driver_thread()
        elif self._wakes_on_new_job:
            self._wakeup.notify()
        return job.future

    def _start_driver_thread(self) -> None:
        """Make a new thread the driver, if any job is pending."""
        with self._lock:
            if not self._try_become_idle():
                thread = threading.Thread(target=self._run_driver_loop, name="autoparallel executor", daemon=True)
                self._driver = None
                thread.start()
                self._driver = thread.ident

    def _try_become_idle(self) -> bool:
        """Release the driver role and return True if no job is pending. The caller holds the lock."""
        if self._pending_jobs:
            return False
        self._driver = None
        self._dispatcher.returned_jobs.clear()
        if self._is_closed:
            self._stop_workers()
            self._idle_condition.notify_all()
        return True

    def _run_driver_loop(self) -> None:
        while True:
            with self._lock:
                self._driver = threading.get_ident()
                if self._try_become_idle():
                    return
            try:
                self._run_iteration()
            except BaseException as error:  # no other thread would resolve the futures
                for job in list(self._pending_jobs):
                    job.complete(error=error)
                self._reset()

    def _run_iteration(self) -> None:
        """Send the next commands, resolve the finished jobs, and wait. The order keeps the workers busy."""
        dispatcher, queue = self._dispatcher, self._queue
        self._wakes_on_new_job = True
        finished_jobs = self._collect_finished_jobs()
        batching_deadline = queue.get_batching_deadline()
        busy_ranks = dispatcher.send_ready_stages()
        if queue.jobs and not batching_deadline and self._ensure_workers():
            for job, placement in queue.pop_ready_jobs(busy_ranks, dispatcher.jobs):
                dispatcher.start_job(job, placement, busy_ranks)
                if not self._supervisor.connections.is_running:
                    break
        self._wakes_on_new_job = len(busy_ranks) < self.world_size
        for job in finished_jobs:
            self._pending_jobs.pop(job, None)
            job.resolve_future()
        finished_jobs.clear()
        if self._is_closed and dispatcher.in_flight and all(j.is_cancelled for j in (*dispatcher.jobs, *queue.jobs)):
            self._reset()
            return
        if self.aborts_cancelled_jobs and dispatcher.abort_cancelled_jobs():
            self._ensure_workers()  # restart now, so that the next request does not wait for it
        must_wait = (dispatcher.in_flight or (batching_deadline and queue.jobs)) and not dispatcher.returned_jobs
        if must_wait and dispatcher.process_responses(batching_deadline, self._wakeup.read_descriptor):
            self._wakeup.drain()

    def _collect_finished_jobs(self) -> list[Job]:
        """Queue the new jobs and those that must run again. Return those that are complete or cancelled."""
        queue, finished_jobs = self._queue, []
        if returned_jobs := self._dispatcher.returned_jobs:
            finished_jobs = [job for job in returned_jobs if job.is_complete or job.is_cancelled]
            finished_set = set(finished_jobs)
            for job in reversed(returned_jobs):
                if job not in finished_set:
                    queue.add_job(job, at_front=True)
            queue.expect_jobs(len(finished_jobs))
            returned_jobs.clear()
        # Before the new jobs, or a job could arrive and be cancelled in between, and its cancellation be missed.
        cancelled_jobs = [self._cancelled_jobs.popleft()() for _ in range(len(self._cancelled_jobs))]
        while self._new_jobs:
            queue.add_job(self._new_jobs.popleft())
        for job in filter(None, cancelled_jobs):
            if job in queue.jobs:
                queue.remove_job(job)
                finished_jobs.append(job)
        return finished_jobs

    def _ensure_workers(self) -> bool:
        """Restart the workers if they are not running. If that fails, fail all queued jobs and return False."""
        if self._supervisor.connections.is_running:
            return True
        try:
            if not self._is_interrupted:
                self._supervisor.restart()
            if self._is_interrupted:  # possibly during the restart
                self._check_is_open()
        except AutoParallelError as error:
            for job in self._queue.remove_all_jobs():
                job.complete(error=RestartError(str(error)) if isinstance(error, InputError) else copy.copy(error))
                self._dispatcher.returned_jobs.append(job)
        return self.is_running

    def _reset(self) -> None:
        """Kill the workers, since an interrupt may leave a message half sent. Other callers' jobs run again."""
        self._dispatcher.reset()
        with self._lock:
            self._new_jobs.clear()
            self._queue.remove_all_jobs()
            self._dispatcher.returned_jobs = list(self._pending_jobs)


class _WakeupPipe:
    """Interrupts the driver's `poll`."""

    def __init__(self) -> None:
        self.read_descriptor, self._write_descriptor = descriptors = os.pipe()
        for descriptor in descriptors:
            os.set_blocking(descriptor, False)
            weakref.finalize(self, os.close, descriptor).atexit = False

    def notify(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._write_descriptor, b".")

    def drain(self) -> None:
        os.read(self.read_descriptor, 1 << 16)


def _choose_transport(
    size: int, settings: Settings, hostfile: FilePath | None, launcher: Sequence[str] | ProcessGroup | None
) -> Callable[[], WorkerConnections]:
    """Return a function that starts `size` workers and connects to them."""
    if isinstance(launcher, ProcessGroup):
        if launcher.size != size:
            raise build_size_error(size, launcher.size)
        return partial(ProcessGroupConnections, launcher, settings)
    signals = STOP_SIGNALS if settings.ignores_stop_signals else ()
    if hostfile is not None:
        hosts = HostFile.read(Path(hostfile))
        chosen = Launcher(lambda scratch: [(hosts.build_command(size, scratch), {})], signals)
    elif launcher is not None:
        chosen = Launcher(lambda _: [(launcher, {})], signals)
    else:
        chosen = Launcher(lambda _: get_backend(settings.backend).build_local_launches(size), signals, is_local=True)
    return partial(SocketConnections, size, settings, chosen)


def _notify_if_cancelled(executor_ref: weakref.ref[Executor], job_ref: weakref.ref[Job], future: Future[Any]) -> None:
    """Wake the driver for a cancelled job. The references are weak, so that a future keeps no workers running."""
    if future.cancelled():
        future.set_running_or_notify_cancel()  # without it, `wait` and `as_completed` would block forever
        if (executor := executor_ref()) is not None:
            executor._cancelled_jobs.append(job_ref)
            executor._wakeup.notify()


def _prepare_for_fork() -> None:
    """Retire the buffers of existing results, since the parent cannot tell for how long the child reads its copies."""
    for executor in _EXECUTORS:
        if (pool := executor._supervisor.connections.buffers) is not None:
            pool.retire_mapped_buffers()


def _detach_after_fork() -> None:
    """Make a forked child start its own workers when it first needs them."""
    for executor in _EXECUTORS:
        executor._supervisor.connections.detach()
        executor._initialize_scheduling()


def _close_all_at_exit() -> None:
    for executor in list(_EXECUTORS):
        executor._close_at_exit()


atexit.register(_close_all_at_exit)
if hasattr(os, "register_at_fork"):  # on Windows, the import must succeed so that `get_backend` can report the cause
    os.register_at_fork(before=_prepare_for_fork, after_in_child=_detach_after_fork)
