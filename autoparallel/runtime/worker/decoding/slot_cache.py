"""One rank's shard of a decoder's state, for all sequences at once."""

import math
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np

from autoparallel.errors import AutoParallelError
from autoparallel.formats.states import StateSpec
from autoparallel.formats.values import Array
from autoparallel.runtime.protocol.messages import DecoderRow, SlotCopy


class StateBuffer:
    """A tensor with one row, a slot, for each sequence. A KV cache stores each slot's tokens from index 0.

    It is allocated once. Pages that are never written take no memory.
    """

    def __init__(self, spec: StateSpec, shape: Sequence[int], dtype: np.dtype[Any]) -> None:
        self.spec, count = spec, math.prod(shape)
        # numpy's own allocation would ask for huge pages, so that a few tokens would occupy 2 MiB per head.
        memory = mmap.mmap(-1, max(count * dtype.itemsize, 1), mmap.MAP_PRIVATE)
        self.array = np.frombuffer(memory, dtype, count).reshape(shape)
        self._leading_axes = (spec.batch_axis or 0, *spec.growing_axes)
        self._slots = self._view_by_row(self.array)

    def copy_slot(self, copy: SlotCopy) -> None:
        positions = slice(copy.length if self.spec.growing_axes else None)
        self._slots[copy.destination, positions] = self._slots[copy.source, positions]

    def read_rows(self, rows: Sequence[DecoderRow], width: int) -> Array:
        """Return the model's input for `rows`. A cache is padded to `width` positions, on the side that it expects."""
        shape = list(self.array.shape)
        for axis, size in zip(self._leading_axes, (len(rows), width)):
            shape[axis] = size
        result = np.zeros(shape, self.array.dtype)
        for target, row in zip(self._view_by_row(result)[:, None], rows):
            if not self.spec.growing_axes:
                target[...] = self._slots[row.slot] if row.past_length else 0
            else:
                start = width - row.past_length if self.spec.storage == "dense" else 0
                target[0, start : start + row.past_length] = self._slots[row.slot, : row.past_length]
        return result

    def write_rows(self, rows: Sequence[DecoderRow], output: Array, total_length: int) -> None:
        """Store what the model's `output` has added for `rows`. `total_length` is that of the longest row."""
        sources = self._view_by_row(output)
        if self.spec.growing_axes and self.spec.storage != "sliding" and sources.shape[1] != total_length:
            raise AutoParallelError(
                f"the cache '{self.spec.output}' has {sources.shape[1]} positions after {total_length} tokens"
            )
        for index, row in enumerate(rows):
            if not (count := len(row.token_ids)):
                continue
            if not self.spec.growing_axes:
                self._slots[row.slot] = sources[index]
            else:
                start = total_length - count if self.spec.storage == "dense" else row.past_length
                self._slots[row.slot, row.past_length : row.past_length + count] = sources[index, start : start + count]

    def _view_by_row(self, array: Array) -> Array:
        """Return a view of `array` whose first axis is the row, and whose second is the position if there is one."""
        return np.moveaxis(array, self._leading_axes, range(len(self._leading_axes)))
