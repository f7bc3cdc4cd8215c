"""Shared memory in which local workers assemble large outputs, which the client then returns without a copy.

Otherwise the client would copy every shard into new memory on one core, while the workers' cores are idle.
"""

import mmap
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import BinaryIO

from autoparallel.runtime.protocol.channel import create_memory_file

_MAX_BUFFERS = 3  # a loop holds one step's results while it runs the next; a client that holds more gets copies


@dataclass
class SharedBuffer:
    index: int
    file: BinaryIO
    size: int
    get_mapping: Callable[[], mmap.mmap | None] = lambda: None  # returns None once no result refers to the buffer

    def map(self, size: int) -> mmap.mmap:
        """Map `size` bytes copy-on-write, so that results behave like ordinary arrays, also in a forked child."""
        mapping = mmap.mmap(self.file.fileno(), size, access=mmap.ACCESS_COPY)
        self.get_mapping = weakref.ref(mapping)
        return mapping


class SharedBufferPool:
    """The client's buffers. `share` sends a new buffer to the workers, where it replaces the one of the same index."""

    def __init__(self, share: Callable[[SharedBuffer], None]) -> None:
        self._share = share
        self._buffers: dict[int, SharedBuffer] = {}

    def acquire(self, size: int) -> SharedBuffer | None:
        """Return a buffer of at least `size` bytes that no result refers to, or None if all are in use."""
        for index in range(_MAX_BUFFERS):
            buffer = self._buffers.get(index)
            if buffer is not None and buffer.get_mapping() is not None:
                continue
            if buffer is None or buffer.size < size:
                if buffer is not None:
                    self._buffers.pop(index).file.close()
                buffer = SharedBuffer(index, create_memory_file(2 * size), 2 * size)  # unwritten pages cost nothing
                self._share(buffer)
                self._buffers[index] = buffer  # last, or after an interrupt the workers would write to the old buffer
            return buffer
        return None

    def retire_mapped_buffers(self) -> None:
        """Prevent the reuse of the buffers that results currently refer to."""
        for buffer in self._buffers.values():
            if buffer.get_mapping() is not None:
                buffer.size = 0

    def close(self) -> None:
        """Release all buffers. A result keeps its own mapping alive."""
        while self._buffers:
            self._buffers.popitem()[1].file.close()
