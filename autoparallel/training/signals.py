"""Defers signals until a step or a checkpoint write has finished."""

import signal
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def defer_signals(numbers: Iterable[int]) -> Iterator[list[int]]:
    """Yield a list that collects these signals instead of handling them. A second SIGINT has its usual effect.

    Other signals stay deferred, since one request to stop often delivers them twice: to the process and to its group.
    """
    received: list[int] = []
    interrupt_handler = signal.getsignal(signal.SIGINT)

    def record_signal(number: int, frame: object) -> None:
        received.append(number)
        if number == signal.SIGINT:
            signal.signal(number, interrupt_handler)

    with ExitStack() as restore:
        for number in numbers:
            restore.callback(signal.signal, number, signal.signal(number, record_signal))
        yield received
