"""The interface of a backend: it transfers bytes between two ranks, and knows nothing of tensors or collectives."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

from autoparallel.errors import AutoParallelError
from autoparallel.formats.values import Array

type Route = tuple[int, int]  # a peer and a tag
type Messages = Sequence[tuple[Route, Array]]  # each array is flat uint8


class Transfer(Protocol):
    def wait(self) -> None: ...

    def is_completed(self) -> bool: ...


class Transport(ABC):
    """Between two ranks, the sends and receives of one tag are matched in the order in which they were started."""

    rank: int
    size: int

    @abstractmethod
    def start(self, sends: Messages, receives: Messages, background: bool) -> Transfer:
        """Start the transfers without blocking. With `background`, they must progress while the rank computes."""

    @abstractmethod
    def close(self) -> None:
        """Release the connections. All ranks call it, after all their transfers have completed."""


class PeerLostError(AutoParallelError):
    """The connection to another rank broke. That rank's failure is the root cause, and should be reported instead."""


def build_size_error(source: int, sent_bytes: int, expected_bytes: int) -> AutoParallelError:
    return AutoParallelError(f"rank {source} sent {sent_bytes} bytes where {expected_bytes} were expected")
