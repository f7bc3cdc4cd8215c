"""Chooses the rows of each step of `autoparallel train`."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from autoparallel.formats.json_decoding import Natural
from autoparallel.formats.values import Array


@dataclass(frozen=True)
class DataPosition:
    """The next row to train on. It does not depend on the batch size."""

    epoch: Natural
    offset: Natural  # within the epoch's order
    seed: Natural | None  # of this epoch's order; None is the order of the file


@dataclass(frozen=True)
class Sampler:
    """Visits each of `row_count` rows once per epoch. A batch may span two epochs."""

    row_count: int
    batch_size: int
    seed: int | None  # of the epochs that have not begun; None keeps the order of the file

    def find_position(self, step_count: int) -> DataPosition:
        """Return the position after `step_count` steps from the start of the data."""
        return DataPosition(*divmod(step_count * self.batch_size, self.row_count), self.seed)

    def take_rows(self, position: DataPosition) -> tuple[Array, DataPosition]:
        """Return the row indices of the batch at `position`, and the position after that batch."""
        if not position.offset:
            position = replace(position, seed=self.seed)
        stop = position.offset + self.batch_size
        rows = _compute_order(self.row_count, position.seed, position.epoch)[position.offset : stop]
        if stop < self.row_count:
            return rows, replace(position, offset=stop)
        position = DataPosition(position.epoch + 1, stop - self.row_count, self.seed)
        next_rows = _compute_order(self.row_count, position.seed, position.epoch)[: position.offset]
        return np.concatenate([rows, next_rows]), position


@lru_cache(1)
def _compute_order(row_count: int, seed: int | None, epoch: int) -> Array:
    # Unlike that of `Generator`, the stream of `RandomState` is the same in every version of NumPy.
    return np.arange(row_count) if seed is None else np.random.RandomState([seed, epoch]).permutation(row_count)
