"""Assigns the cache's slots to sequences. A finished sequence's tokens stay in its slot, as a prefix for later ones."""

import operator
from dataclasses import dataclass, field
from itertools import compress, count

from autoparallel.runtime import messages

_MAX_DISCARDED_TOKENS = 8  # a chat template may tokenize the end of an answer differently in the next turn


@dataclass(eq=False)
class Slot:
    index: int
    token_ids: list[int] = field(default_factory=list)  # those that the workers have cached
    is_occupied: bool = False
    release_order: int = 0


class SlotAllocator:
    """Unless the cache `can_truncate`, a slot can be reused only if all its tokens are a prefix of the new sequence."""

    def __init__(self, slot_count: int, can_truncate: bool) -> None:
        self.slots = [Slot(index) for index in range(slot_count)]
        self._can_truncate = can_truncate
        self._release_counter = count(1)

    def find_prefix(self, token_ids: list[int]) -> tuple[Slot, int]:
        """Return the slot with the longest usable prefix of `token_ids`, and its length.

        The last token never counts, because its logits must be computed.
        """
        matches = [(slot, self._count_usable_tokens(slot, token_ids[:-1])) for slot in self.slots]
        return max(matches, key=lambda match: (match[1], not match[0].is_occupied, -len(match[0].token_ids)))

    def allocate(self, token_ids: list[int]) -> tuple[Slot, messages.SlotCopy | None]:
        """Occupy a free slot, and return it with the copy, if any, that gives it the longest cached prefix."""
        source, length = self.find_prefix(token_ids)
        slot = source
        if source.is_occupied or not self._is_continuation(source, length):
            free_slots = (slot for slot in self.slots if not slot.is_occupied)
            slot = min(free_slots, key=lambda slot: (bool(slot.token_ids), slot.release_order if slot.token_ids else 0))
        slot.token_ids, slot.is_occupied = token_ids[:length], True
        return slot, messages.SlotCopy(source.index, slot.index, length) if length and slot is not source else None

    def release(self, slot: Slot) -> None:
        slot.is_occupied, slot.release_order = False, next(self._release_counter)

    def _count_usable_tokens(self, slot: Slot, token_ids: list[int]) -> int:
        mismatches = compress(count(), map(operator.ne, slot.token_ids, token_ids))
        length = next(mismatches, min(len(slot.token_ids), len(token_ids)))
        return length if self._can_truncate or length == len(slot.token_ids) else 0

    @staticmethod
    def _is_continuation(slot: Slot, prefix_length: int) -> bool:
        """Return True if taking over `slot` discards few tokens. A shared system prompt must not evict its chat."""
        return len(slot.token_ids) - prefix_length <= min(prefix_length, _MAX_DISCARDED_TOKENS)
