"""The layout of large outputs in a shared buffer, to which each rank writes its shard."""

import math
import mmap
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from autoparallel.formats.values import Array, Value, parse_dtype

MIN_SHARED_BYTES = 1 << 18  # a smaller output is faster to copy than to map


class ShardRegion(NamedTuple):
    """The location of one rank's shard of an output in a shared buffer."""

    offset: int
    dtype: str
    factors: Sequence[int]  # the global shape, with one dim for each factor
    window: Sequence[Sequence[int]]  # the shard's start and stop in each of those dims
    shard_shape: Sequence[int]

    def get_view(self, buffer: Any) -> Array:
        output = np.ndarray(self.factors, parse_dtype(self.dtype), buffer, self.offset)
        return output[tuple(slice(*bounds) for bounds in self.window)]

    def try_write(self, buffer: mmap.mmap, shard: Value) -> bool:
        """Copy `shard` into `buffer` if it has the predicted shape and type. Return True if it was copied."""
        view = self.get_view(buffer)
        matches = isinstance(shard, np.ndarray) and (shard.shape, shard.dtype) == (tuple(self.shard_shape), view.dtype)
        if matches:
            view[...] = shard.reshape(view.shape)
        return matches


def get_aligned_size(shape: Sequence[int], dtype: str) -> int:
    """Return the size of a tensor in bytes, rounded up to whole pages."""
    return -(-math.prod(shape) * parse_dtype(dtype).itemsize // mmap.PAGESIZE) * mmap.PAGESIZE
