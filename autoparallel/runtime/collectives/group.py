"""`ProcessGroup`: collectives on numpy arrays, with the same results on every backend."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from autoparallel.errors import InputError
from autoparallel.formats.communication import validate_reduction
from autoparallel.formats.values import Array, Value
from autoparallel.runtime.collectives.backends import get_backend
from autoparallel.runtime.collectives.communicator import Communicator, Rounds, Task
from autoparallel.runtime.collectives.operations import Collectives, Sizes
from autoparallel.runtime.collectives.threads import run_on_threads


class ProcessGroup:
    """An ordered group of ranks, as seen by one of its members. Create one with `join` or `on_threads`.

    Every operation returns a `Task`, whose `wait()` returns the result. No operation modifies its argument, but a
    result may be that argument. Members must start a group's collectives in the same order, each from one thread.

    Every operation takes two keyword arguments. With `sync_op=True`, the default, the task has completed on return.
    `use_calc_stream=True` raises `InputError`, because host arrays have no compute stream.

    `root`, `source` and `destination` are ranks of the whole job. `sizes` lists the members' extents along an axis. If
    it is None, a tensor is split as by `numpy.array_split`, and gathered extents are sent with the data.

    Attributes:
        ranks: The members' ranks in the job, in shard order.
        rank: This member's rank in the job.
        index: This member's index in `ranks`.
        size: The number of members.
    """

    def __init__(self, communicator: Communicator, ranks: Sequence[int] | None = None) -> None:
        self.communicator = communicator
        self.ranks = tuple(range(communicator.transport.size) if ranks is None else ranks)
        self.rank = communicator.transport.rank
        self.index = self.ranks.index(self.rank)
        self.size = len(self.ranks)
        self._is_world = ranks is None
        self._collectives = Collectives(communicator, self.ranks)

    @classmethod
    def join(cls, backend: str = "mpi") -> Self:
        """Join the job that a launcher such as `mpiexec` or `torchrun` started. Use the result in a `with` statement.

        Args:
            backend: "mpi" or "gloo".

        Returns:
            The group of all ranks. Without a launcher it has one member.

        Raises:
            InputError: `backend` is unknown or does not match the launcher.
        """
        if backend == "nccl":
            raise InputError("A ProcessGroup works on host arrays, which NCCL does not carry.\nUse the backend mpi.")
        return cls(Communicator(get_backend(backend).connect(None)))

    @classmethod
    def on_threads[T](cls, size: int, work: Callable[[Self], T]) -> list[T]:
        """Run `work` on `size` ranks that are threads of this process.

        Args:
            size: The number of ranks.
            work: The function to call on each rank, with the group of all ranks.

        Returns:
            The return value of `work` on each rank.

        Raises:
            AutoParallelError: A rank raised an exception, or the ranks deadlocked.
        """
        if size < 1:
            raise InputError(f"size must be at least 1, got {size}.")
        return run_on_threads(size, lambda transport: work(cls(Communicator(transport))))

    def new_group(self, ranks: Sequence[int]) -> ProcessGroup | None:
        """Create a subgroup. Any two ranks must create their common groups in the same order.

        Args:
            ranks: Distinct members of this group, in shard order.

        Returns:
            The new group, or None if this rank is not in `ranks`.

        Raises:
            InputError: `ranks` has a duplicate or a rank outside this group.
        """
        if len(set(ranks)) != len(ranks) or not set(ranks) <= set(self.ranks):
            raise InputError(f"The ranks {list(ranks)} are not distinct members of the group {list(self.ranks)}.")
        return ProcessGroup(self.communicator, ranks) if self.rank in ranks else None

    def leave(self) -> None:
        """Complete all sends and wait for the other members. On the group of all ranks, also close the backend."""
        self.communicator.flush()
        self.barrier()
        if self._is_world:
            self.communicator.transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        """After an exception, do not wait for peers, so that the process can exit and its launcher can end the job."""
        if exception_type is None:
            self.leave()

    def all_reduce[T: (Array, list[Array])](
        self, x: T, op: str = "sum", *, sync_op: bool = True, use_calc_stream: bool = False
    ) -> Task[T]:
        """Reduce the members' tensors elementwise. All members must pass the same `sync_op`.

        Args:
            x: A tensor, or a list of tensors of one dtype, which are sent as one message.
            op: "sum", "max", "min" or "prod".

        Returns:
            A task for the reduced tensor or list.
        """
        reduce: Any = self._collectives.all_reduce_coalesced if isinstance(x, list) else self._collectives.all_reduce
        return self._start_task(reduce(x, validate_reduction(op), sync_op), sync_op, use_calc_stream)

    def all_gather(
        self, x: Array, axis: int = 0, sizes: Sizes = None, *, sync_op: bool = True, use_calc_stream: bool = False
    ) -> Task[Array]:
        """Concatenate the members' tensors on every member.

        Args:
            x: This member's shard.
            axis: The axis to concatenate along.
            sizes: The members' extents along `axis`.

        Returns:
            A task for the concatenated tensor.
        """
        return self._start_task(self._collectives.all_gather(x, axis, sizes), sync_op, use_calc_stream)

    def reduce_scatter(
        self,
        x: Array,
        op: str = "sum",
        axis: int = 0,
        sizes: Sizes = None,
        *,
        sync_op: bool = True,
        use_calc_stream: bool = False,
    ) -> Task[Array]:
        """Reduce the members' tensors, and split the result among the members.

        Args:
            x: This member's tensor.
            op: "sum", "max", "min" or "prod".
            axis: The axis to split along.
            sizes: The members' extents along `axis`.

        Returns:
            A task for this member's shard of the result.
        """
        rounds = self._collectives.reduce_scatter(x, validate_reduction(op), axis, sizes)
        return self._start_task(rounds, sync_op, use_calc_stream)

    def all_to_all(
        self,
        x: Array,
        split_axis: int = 0,
        split_sizes: Sizes = None,
        concat_axis: int = 0,
        concat_sizes: Sizes = None,
        *,
        sync_op: bool = True,
        use_calc_stream: bool = False,
    ) -> Task[Array]:
        """Send shard i of `x` to member i, and concatenate the received shards.

        Args:
            x: This member's tensor.
            split_axis: The axis along which `x` is split.
            split_sizes: The members' extents along `split_axis`.
            concat_axis: The axis along which the received shards are concatenated.
            concat_sizes: The members' extents along `concat_axis`.

        Returns:
            A task for the concatenated tensor.
        """
        rounds = self._collectives.all_to_all(x, split_axis, split_sizes, concat_axis, concat_sizes)
        return self._start_task(rounds, sync_op, use_calc_stream)

    def broadcast(self, x: Value, root: int, *, sync_op: bool = True, use_calc_stream: bool = False) -> Task[Value]:
        """Send the root's value to every member.

        Args:
            x: The value. It is ignored on all ranks but `root`.
            root: The sending rank.

        Returns:
            A task for the root's value.
        """
        return self._start_task(self._collectives.broadcast(x, self._get_index(root)), sync_op, use_calc_stream)

    def scatter(
        self,
        x: Array | None,
        root: int,
        axis: int = 0,
        sizes: Sizes = None,
        *,
        sync_op: bool = True,
        use_calc_stream: bool = False,
    ) -> Task[Array]:
        """Split the root's tensor among the members.

        Args:
            x: The tensor. It is ignored on all ranks but `root`.
            root: The sending rank.
            axis: The axis to split along.
            sizes: The members' extents along `axis`.

        Returns:
            A task for this member's shard.
        """
        rounds = self._collectives.scatter(x, self._get_index(root), axis, sizes)
        return self._start_task(rounds, sync_op, use_calc_stream)

    def gather(
        self,
        x: Array,
        root: int,
        axis: int = 0,
        sizes: Sizes = None,
        *,
        sync_op: bool = True,
        use_calc_stream: bool = False,
    ) -> Task[Array | None]:
        """Concatenate the members' tensors on the root.

        Args:
            x: This member's shard.
            root: The receiving rank.
            axis: The axis to concatenate along.
            sizes: The members' extents along `axis`.

        Returns:
            A task for the concatenated tensor on `root`, and for None on the other ranks.
        """
        rounds = self._collectives.gather(x, self._get_index(root), axis, sizes)
        return self._start_task(rounds, sync_op, use_calc_stream)

    def send(self, x: Value, destination: int, *, sync_op: bool = True, use_calc_stream: bool = False) -> Task[None]:
        """Send a copy of a value. This never waits for the receiver.

        Args:
            x: The value.
            destination: The receiving rank, which must be another member.

        Returns:
            A completed task.
        """
        return self._start_task(self._collectives.send(x, self._get_peer_index(destination)), sync_op, use_calc_stream)

    def receive(self, source: int, *, sync_op: bool = True, use_calc_stream: bool = False) -> Task[Value]:
        """Receive the next value that a member sends to this rank in this group.

        Args:
            source: The sending rank, which must be another member.

        Returns:
            A task for the value, which has the sender's shape and type.
        """
        return self._start_task(self._collectives.receive(self._get_peer_index(source)), sync_op, use_calc_stream)

    def barrier(self, *, sync_op: bool = True, use_calc_stream: bool = False) -> Task[None]:
        """Synchronize the members.

        Returns:
            A task that completes once all members have started the barrier.
        """
        return self._start_task(self._collectives.barrier(), sync_op, use_calc_stream)

    def _start_task[T](self, rounds: Rounds[T], sync_op: bool, use_calc_stream: bool) -> Task[T]:
        if use_calc_stream:
            raise InputError("This backend works on host memory and has no compute stream.\nDrop use_calc_stream.")
        return Task(self.communicator, rounds, sync_op)

    def _get_index(self, rank: int) -> int:
        if rank not in self.ranks:
            raise InputError(f"Rank {rank} is not in the group {list(self.ranks)}.")
        return self.ranks.index(rank)

    def _get_peer_index(self, rank: int) -> int:
        if rank == self.rank:
            raise InputError(f"Rank {rank} cannot exchange a message with itself.")
        return self._get_index(rank)
