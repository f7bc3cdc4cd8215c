"""Compares a request's predicted peak with the memory limit, and finds the parts in which it fits."""

import math
import shlex
from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache

from autoparallel.cluster.units import format_size
from autoparallel.errors import MemoryLimitError
from autoparallel.formats.memory import MemoryProfile

type Sizes = Mapping[str, int]  # input symbol -> global size

TARGET_UTILIZATION = 0.5
"""The fraction of the non-resident memory that a step may fill, if its row count can be chosen.

The rest is headroom: an allocator that serves many shapes fragments. MiniLM needs it to stay within 100 MiB.
"""
_CACHE_SIZE = 1024


class MemoryLimit:
    """Checks requests against `profile`. `batch_symbols` are the symbols that count the rows of a request."""

    def __init__(self, profile: MemoryProfile, batch_symbols: Collection[str]) -> None:
        self.profile, self._batch_symbols = profile, batch_symbols
        self._target_bytes = []
        for stage in profile.stages:
            usable_bytes = TARGET_UTILIZATION * (stage.limit_bytes - stage.resident_bytes)
            self._target_bytes.append(max(stage.planned_bytes, stage.resident_bytes + usable_bytes))

        @lru_cache(_CACHE_SIZE)
        def predict(items: tuple[tuple[str, int], ...], micro_batch_count: int | None) -> list[float]:
            if micro_batch_count is None:
                return profile.predict_inference_peaks(dict(items))
            return profile.predict_training_peaks(dict(items), micro_batch_count)

        self._predict = predict

    def predict_peaks(self, sizes: Sizes, row_count: int, micro_batch_count: int | None = None) -> list[float]:
        """Return each stage's peak bytes for `sizes` with `row_count` rows.

        With `micro_batch_count`, it is a training step of that many micro-batches of these sizes.
        """
        return self._predict(tuple(self.replace_rows(sizes, row_count).items()), micro_batch_count)

    def replace_rows(self, sizes: Sizes, row_count: int) -> dict[str, int]:
        """Return a copy of `sizes` with `row_count` rows."""
        return {name: row_count if name in self._batch_symbols else size for name, size in sizes.items()}

    def allows(self, peaks: Sequence[float]) -> bool:
        """Return True if each stage's entry in `peaks` is within that stage's limit."""
        return all(peak <= stage.limit_bytes for peak, stage in zip(peaks, self.profile.stages))

    def leaves_headroom(self, peaks: Sequence[float]) -> bool:
        """Return True if `peaks` are within the planned peaks, or within `TARGET_UTILIZATION` of available memory."""
        return all(peak <= target for peak, target in zip(peaks, self._target_bytes))

    def find_max_rows(self, sizes: Sizes, row_count: int, copies: int = 1) -> int:
        """Return how many of `row_count` rows fit in one inference step with headroom. The result may be 0.

        A replica runs its rows as one shard of a batch that has `copies` times as many.
        """

        def fits(rows: int) -> bool:
            return self.leaves_headroom(self.predict_peaks(sizes, rows * copies))

        return row_count if fits(row_count) else find_last(fits, row_count - 1)

    def count_micro_batches(self, sizes: Sizes, row_count: int, min_count: int, replica_count: int) -> int:
        """Return the number of micro-batches, at least `min_count`, that a training step of `row_count` rows needs.

        Each is divided among `replica_count` replicas. Raise MemoryLimitError if no allowed number fits.
        """

        def predict(count: int) -> list[float]:
            return self.predict_peaks(sizes, math.ceil(row_count / count), count)

        if self.allows(predict(min_count)):
            return min_count
        reason = (
            "its batch is static, its loss is not known to be a sum over independent rows, or it was partitioned for "
            "one micro-batch"
        )
        if self.profile.may_add_micro_batches:
            replica_rows, reason = math.ceil(row_count / replica_count), "one row on each replica exceeds the limit"
            initial_rows = math.ceil(replica_rows / min_count)
            if max_rows := find_last(lambda rows: self.allows(predict(math.ceil(replica_rows / rows))), initial_rows):
                return math.ceil(replica_rows / max_rows)
        raise self.build_error(self.replace_rows(sizes, row_count), predict(min_count), reason)

    def build_error(self, sizes: Sizes, peaks: Sequence[float], reason: str) -> MemoryLimitError:
        """Return the error for a request of `sizes` that needs `peaks`. `reason` says why it cannot run in parts."""
        limits = (stage.limit_bytes for stage in self.profile.stages)
        peak, limit = max(zip(peaks, limits), key=lambda stage: stage[0] - stage[1])
        dims = ", ".join(f"{name}={size}" for name, size in sizes.items())
        flags = "".join(f" --dim {shlex.quote(f'{name}={size}')}" for name, size in sizes.items())
        return MemoryLimitError(
            f"The request{dims and f' with {dims}'} has a predicted peak of {format_size(peak)} "
            f"({math.ceil(peak):,} bytes) on a rank, which exceeds the memory limit of {format_size(limit)}.\n"
            f"It cannot run in parts, since {reason}.\n"
            f"Send a smaller request, or partition again with{flags}{flags and ' and'} more devices or a higher "
            "--memory-limit."
        )


def find_last(predicate: Callable[[int], bool], stop: int) -> int:
    """Bisect for the last number from 1 to `stop` that satisfies `predicate`. Return 0 if 1 does not.

    A result above 0 satisfies `predicate` even if that is not monotonic.
    """
    return bisect_left(range(1, stop + 1), True, key=lambda number: not predicate(number))
