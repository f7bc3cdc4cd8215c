"""The manifest's record of what the compiler has proved about running requests concurrently."""

from dataclasses import dataclass

_NOT_ANALYZED = "the compiler has not analyzed this model"


@dataclass(frozen=True)
class Concurrency:
    batch: str | None = None  # the symbol of the batch size, or None if that is static
    dependent_rows: str | None = _NOT_ANALYZED  # why rows are not known to be independent; None if they are
    replica_axes: tuple[str, ...] = ()  # mesh axes along which each index is a replica that can run a request alone
    stages_overlap: bool = True  # whether no pipeline stage waits for a later one
    most_rows: int | None = None  # the maximum row count of a request on one replica, if memory is limited
    obstacles: tuple[str, ...] = (_NOT_ANALYZED,)  # why requests cannot run concurrently along the other axes
