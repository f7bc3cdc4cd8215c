"""The collective algorithms, shared by all backends.

Reductions run here in group order, so every member and every backend computes the same bits. An asynchronous
operation requires only that its peers have started it, so ranks may wait for their tasks in different orders.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from autoparallel.errors import AutoParallelError
from autoparallel.formats.values import Array, Value, is_ml_dtype
from autoparallel.runtime.collectives.communicator import Communicator, Rounds

_REDUCTION_UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply}

# At this size and above, an all-reduce is a reduce-scatter and an all-gather, which need less traffic and memory.
_TWO_ROUND_BYTES = 1 << 16

type Sizes = Sequence[int] | None


class Collectives:
    """The operations of one member of a group. Members are identified by index. No method modifies its argument."""

    def __init__(self, communicator: Communicator, ranks: Sequence[int]) -> None:
        self._communicator = communicator
        self._size = len(ranks)
        self._index = ranks.index(communicator.transport.rank)
        self._routes, self._message_routes = communicator.open_routes(ranks)
        self._peers = [(index, route) for index, route in enumerate(self._routes) if index != self._index]
        self._peer_routes = [route for _, route in self._peers]

    def all_reduce(self, x: Array, op: str, is_synchronous: bool) -> Rounds[Array]:
        """`is_synchronous` guarantees that all members wait for the result immediately, which permits two rounds."""
        if is_synchronous and self._size > 2 and x.nbytes >= _TWO_ROUND_BYTES:
            return self._all_reduce_in_two_rounds(x, op)
        return self._exchange_and_reduce([x] * self._size, op)

    def all_reduce_coalesced(self, tensors: Sequence[Array], op: str, is_synchronous: bool) -> Rounds[list[Array]]:
        if len(dtypes := {x.dtype.name for x in tensors}) != 1:
            raise AutoParallelError(f"one all-reduce takes tensors of one type, got {sorted(dtypes)}")
        total = yield from self.all_reduce(np.concatenate(tensors, axis=None), op, is_synchronous)
        ends = accumulate(x.size for x in tensors)
        return [total[end - x.size : end].reshape(x.shape) for x, end in zip(tensors, ends)]

    def reduce_scatter(self, x: Array, op: str, axis: int, sizes: Sizes) -> Rounds[Array]:
        return self._exchange_and_reduce(self._split(x, axis, sizes), op)

    def all_gather(self, x: Array, axis: int, sizes: Sizes) -> Rounds[Array]:
        return self._exchange_and_concatenate([x] * self._size, axis, sizes)

    def all_to_all(self, x: Array, split_axis: int, split: Sizes, concat_axis: int, concat: Sizes) -> Rounds[Array]:
        return self._exchange_and_concatenate(self._split(x, split_axis, split), concat_axis, concat)

    def broadcast(self, x: Value, root: int) -> Rounds[Value]:
        if root != self._index:
            return (yield from self._communicator.receive_values([self._routes[root]]))[0]
        self._communicator.send_value(x, self._peer_routes)
        return x

    def scatter(self, x: Array | None, root: int, axis: int, sizes: Sizes) -> Rounds[Value]:
        if root != self._index:
            return (yield from self._communicator.receive_values([self._routes[root]]))[0]
        if x is None:
            raise AutoParallelError("the root of a scatter has no tensor")
        shards = self._split(x, axis, sizes)
        for index, route in self._peers:
            self._communicator.send_value(shards[index], [route])
        return shards[root]

    def gather(self, x: Array, root: int, axis: int, sizes: Sizes) -> Rounds[Array | None]:
        x = x if sizes is None else _fit_extent(x, axis, self._validate_sizes(sizes)[self._index])
        if root != self._index:
            self._communicator.send_value(x, [self._routes[root]])
            return None
        return (yield from self._receive_and_concatenate(x, axis))

    def send(self, x: Value, destination: int) -> Rounds[None]:
        self._communicator.send_value(x, [self._message_routes[destination]])
        yield from ()

    def receive(self, source: int) -> Rounds[Value]:
        return (yield from self._communicator.receive_values([self._message_routes[source]]))[0]

    def barrier(self) -> Rounds[None]:
        yield from self._exchange_and_reduce([np.zeros(1, np.uint8)] * self._size, "max")

    def _all_reduce_in_two_rounds(self, x: Array, op: str) -> Rounds[Array]:
        sizes = [(x.size + index) // self._size for index in range(self._size)]
        shard = yield from self.reduce_scatter(x.reshape(-1), op, 0, sizes)
        return (yield from self.all_gather(shard, 0, sizes)).reshape(x.shape)

    def _exchange_and_reduce(self, shards: list[Array], op: str) -> Rounds[Array]:
        """Send shard i to member i, and reduce the shards that all members send to this one."""
        local = shards[self._index]
        shape, dtype = local.shape, local.dtype
        if dtype.kind in "OUS":
            raise AutoParallelError("strings cannot be reduced")
        if not self._peers:
            return local
        sends, receives, total = [], [], local
        for index, route in reversed(self._peers):
            sends.append((route, _view_bytes(shards[index])))
            total = shards[index] = np.empty(shape, dtype)
            receives.append((route, _view_bytes(total)))
        yield sends, receives
        # The result overwrites the first received term, which is consumed before any later term is read.
        is_low_precision = dtype.char == "e" or is_ml_dtype(dtype)
        total = np.empty(shape, np.float32) if is_low_precision else total
        accumulator, *remaining_terms = shards
        with np.errstate(all="ignore"):
            for term in remaining_terms:
                accumulator = _REDUCTION_UFUNCS[op](accumulator, term, out=total, dtype=total.dtype)
            return total.astype(dtype) if is_low_precision else total

    def _exchange_and_concatenate(self, shards: list[Array], axis: int, sizes: Sizes) -> Rounds[Array]:
        local = shards[self._index]
        if sizes is None or local.dtype.kind in "OU":  # then only the sender knows how many bytes it has
            for index, route in self._peers:
                self._communicator.send_value(shards[index], [route])
            local = local if sizes is None else _fit_extent(local, axis, self._validate_sizes(sizes)[self._index])
            return (yield from self._receive_and_concatenate(local, axis))
        local = _fit_extent(local, axis, self._validate_sizes(sizes)[self._index])
        result = np.empty(_replace_extent(local.shape, axis, sum(sizes)), local.dtype)
        views = self._split(result, axis, sizes)
        views[self._index][...] = local
        # A shard is received directly into the result if its view is contiguous.
        buffers = [view if view.flags.c_contiguous else np.empty_like(view, order="C") for view in views]
        sends = [(route, _view_bytes(shards[index])) for index, route in self._peers]
        yield sends, [(route, _view_bytes(buffers[index])) for index, route in self._peers]
        for index, _ in self._peers:
            if buffers[index] is not views[index]:
                views[index][...] = buffers[index]
        return result

    def _receive_and_concatenate(self, local: Array, axis: int) -> Rounds[Array]:
        shards = yield from self._communicator.receive_values(self._peer_routes)
        shards.insert(self._index, local)
        if len(dtypes := {"string" if shard.dtype.kind in "OU" else shard.dtype.name for shard in shards}) > 1:
            raise AutoParallelError(f"the members' tensors differ in type: {sorted(dtypes)}")
        try:
            return np.concatenate(shards, axis)
        except ValueError as error:
            shapes = [list(shard.shape) for shard in shards]
            raise AutoParallelError(f"the members' shapes {shapes} cannot be joined along axis {axis}") from error

    def _split(self, x: Array, axis: int, sizes: Sizes) -> list[Array]:
        if sizes is None:
            return np.array_split(x, self._size, axis)
        x = _fit_extent(x, axis, sum(self._validate_sizes(sizes)))
        leading_slices = (slice(None),) * (axis % x.ndim)
        return [x[(*leading_slices, slice(end - size, end))] for size, end in zip(sizes, accumulate(sizes))]

    def _validate_sizes(self, sizes: Sequence[int]) -> Sequence[int]:
        if len(sizes) != self._size or min(sizes) < 0:
            raise AutoParallelError(f"the sizes {list(sizes)} are not one extent for each of {self._size} members")
        return sizes


def _fit_extent(x: Array, axis: int, extent: int) -> Array:
    """Reshape an empty `x` to `extent` along `axis`. Raise an error if any other `x` has a different extent.

    A loop of zero iterations yields 0 for each dynamic dim, so an empty tensor may have the wrong extent.
    """
    if x.shape[axis] == extent:
        return x
    shape = _replace_extent(x.shape, axis, extent)
    if x.size or 0 not in shape:
        raise AutoParallelError(f"the input has shape {list(x.shape)}, but the sizes give {extent} for axis {axis}")
    return x.reshape(shape)


def _view_bytes(array: Array) -> Array:
    return array.ravel().view(np.uint8)


def _replace_extent(shape: tuple[int, ...], axis: int, extent: int) -> tuple[int, ...]:
    dims = list(shape)
    dims[axis] = extent
    return tuple(dims)
