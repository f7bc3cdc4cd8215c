"""The units of work of an executor. A job sends one command to each of its ranks, and combines their responses."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from autoparallel.formats.manifest import Manifest
from autoparallel.runtime.protocol.messages import Command, Response, Values
from autoparallel.runtime.protocol.shared_buffers import SharedBuffer
from autoparallel.sharding import ProcessMesh
from autoparallel.sharding.roles import get_stage, get_stage_count

type Commands = dict[int, tuple[Command, Values]]  # by rank
type Responses = Mapping[int, tuple[Response, Values]]

_MAX_CONCURRENT_ATTEMPTS = 3


@dataclass(frozen=True, eq=False)
class RankGroup:
    ranks: tuple[int, ...]
    stages: tuple[frozenset[int], ...]  # the ranks of one stage receive their commands together


def group_by_stage(mesh: ProcessMesh, ranks: Sequence[int]) -> RankGroup:
    stages = (frozenset(rank for rank in ranks if get_stage(mesh, rank) == n) for n in range(get_stage_count(mesh)))
    return RankGroup(tuple(ranks), tuple(stages))


def list_replicas(manifest: Manifest) -> list[RankGroup]:
    """Return the smallest groups of ranks that can each run a request without the others."""
    mesh, axes = manifest.mesh, manifest.concurrency.replica_axes
    other_axes = tuple(axis for axis in mesh.axes if axis not in axes)
    return [group_by_stage(mesh, mesh.get_group(first, other_axes)) for first in mesh.get_group(0, axes)]


@dataclass(eq=False, slots=True)
class TensorHandle:
    """Refers to the tensors that `ranks` store under `key`. They are freed when the handle is garbage collected."""

    key: int
    ranks: Sequence[int]
    _first_valid_keys: Sequence[int]  # by rank; shared with the supervisor, like `_released`
    _released: deque[tuple[int, Sequence[int]]]

    @property
    def is_valid(self) -> bool:
        """False if a restart has lost the tensors."""
        return self.key >= max(map(self._first_valid_keys.__getitem__, self.ranks))

    def __del__(self) -> None:
        self._released.append((self.key, self.ranks))


class JobContext(Protocol):
    """The resources that a job may allocate while it builds its commands."""

    def create_handle(self, ranks: Sequence[int]) -> TensorHandle:
        """Return a handle with a new key, under which a command can store tensors."""

    def acquire_buffer(self, size: int) -> SharedBuffer | None:
        """Return shared memory for outputs, if there is any. Call it only while no other job is in flight."""


class Job(ABC):
    """A job must be repeatable: it runs again if the workers restart because of another job."""

    placements: Sequence[RankGroup]  # any one of them can run the job
    idle_placement: RankGroup | None = None  # a faster one, used if the workers have no other job
    uses_load_timeout = False
    merge_key: Hashable = None  # queued jobs with equal keys may be merged
    check_termination: Callable[[], None] | None = None  # raises if the caller has asked to terminate the job
    postprocess: Callable[[Any], Any] | None = None  # applied to the result of a job that succeeds
    row_count = 1
    attempt_count = 0  # of attempts that a restart has interrupted

    future: Future[Any] | None = None  # None if the caller's own thread drives the workers
    is_complete = False
    _result: Any = None
    _error: BaseException | None = None

    @abstractmethod
    def build_commands(self, placement: RankGroup, context: JobContext, is_only_job: bool) -> Commands:
        """Return a command for each rank of `placement`. `is_only_job` is True if no other job is in flight."""

    @abstractmethod
    def read_responses(self, responses: Responses) -> Any:
        """Return the job's result, which must not share memory with `responses`."""

    def get_merge_limit(self, pending_rows: int, max_rows: int) -> int:
        """Return the row limit for a merged job, given the `pending_rows` of all queued and running jobs."""
        return 0

    def merge(self, others: Sequence[Job]) -> Job:
        """Return one job that does the work of this one and of `others`, which have the same `merge_key`."""
        raise NotImplementedError

    @property
    def members(self) -> Sequence[Job]:
        """The submitted jobs that this one executes."""
        return (self,)

    @property
    def is_exclusive(self) -> bool:
        """True if it must run alone, since a stream of failing requests could otherwise interrupt it forever."""
        return self.attempt_count >= _MAX_CONCURRENT_ATTEMPTS

    @property
    def is_cancelled(self) -> bool:
        return self.future is not None and self.future.cancelled()

    def complete(self, result: Any = None, error: BaseException | None = None) -> None:
        """Record the outcome of an attempt. An override may leave the job incomplete, which queues it again."""
        if error is None and self.postprocess is not None:
            result = self.postprocess(result)
        self._result, self._error, self.is_complete = result, error, True

    def take_result(self) -> Any:
        """Return the result or raise the error. Drop the error, whose traceback would keep the job's tensors alive."""
        error, self._error = self._error, None
        try:
            if error is not None:
                raise error
            return self._result
        finally:
            del error

    def resolve_future(self) -> None:
        with suppress(InvalidStateError):  # the future was cancelled
            if self.future is not None and self._error is not None:
                self.future.set_exception(self._error)
            elif self.future is not None:
                self.future.set_result(self._result)


class ControlJob(Job):
    """A job on fixed `ranks`. `build` returns their commands, and `read` returns the result.

    The ranks start together, unless they are a `RankGroup` with several stages.
    """

    def __init__(
        self,
        ranks: Iterable[int] | RankGroup,
        build: Callable[[JobContext], Commands],
        read: Callable[[Responses], Any] = lambda responses: None,
    ) -> None:
        if not isinstance(ranks, RankGroup):
            members = tuple(ranks)
            ranks = RankGroup(members, (frozenset(members),))
        self.placements, self._build, self._read = [ranks], build, read

    def build_commands(self, placement: RankGroup, context: JobContext, is_only_job: bool) -> Commands:
        return self._build(context)

    def read_responses(self, responses: Responses) -> Any:
        return self._read(responses)
