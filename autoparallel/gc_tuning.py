"""Keeps the garbage collector from repeatedly traversing a large graph while it is being built."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def reduce_gc_frequency() -> Iterator[None]:
    """Raise the collector's threshold. Most objects survive here, and the default threshold costs 1/7 of the time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0] and max(thresholds[0], 200_000), *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
