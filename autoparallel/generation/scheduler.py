"""Decides what each step computes, for the sequences that share one cache. It does no I/O."""

from dataclasses import dataclass, field

from autoparallel.errors import AutoParallelError
from autoparallel.generation.sequence import Sequence
from autoparallel.generation.slot_allocator import Slot, SlotAllocator
from autoparallel.runtime import messages

_MAX_FAILURES = 3


@dataclass(frozen=True)
class SchedulerConfig:
    """The size of a cache, and what the model allows.

    Attributes:
        slot_count: The number of sequences in the cache.
        chunk_length: The maximum number of a prompt's tokens in one step.
        can_batch: Whether a step may have several rows.
        can_truncate: Whether cached tokens can be dropped, which partial prefixes and drafts need.
        needs_adjacent_slots: Whether the rows of a step must be consecutive slots. Gaps are filled with idle rows.
    """

    slot_count: int
    chunk_length: int
    can_batch: bool = True
    can_truncate: bool = True
    needs_adjacent_slots: bool = False


@dataclass
class Batch:
    """One step. `sequences` has the sequence of each of `rows` that is not idle, by slot index."""

    rows: list[messages.DecoderRow] = field(default_factory=list)
    sequences: dict[int, Sequence] = field(default_factory=dict)
    copies: list[messages.SlotCopy] = field(default_factory=list)


class Scheduler:
    """Alternates between a chunk of the oldest prompt and a decoding step of all sequences whose prompts are cached.

    A sequence gets its slot only when its prompt's turn comes, so it can reuse a prefix that an earlier one computed.
    Each batch must be completed or failed before the next is scheduled.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        self._config = config
        self.allocator = SlotAllocator(config.slot_count, config.can_truncate)
        self.sequences: list[Sequence] = []  # in the order of arrival
        self._slots: dict[Sequence, Slot] = {}
        self._was_prefill = False

    @property
    def has_free_slot(self) -> bool:
        return len(self.sequences) < self._config.slot_count

    def add_sequence(self, sequence: Sequence) -> None:
        """Accept `sequence`. It requires `has_free_slot`."""
        self.sequences.append(sequence)

    def remove_finished(self) -> None:
        for sequence in [sequence for sequence in self.sequences if sequence.is_finished]:
            self.sequences.remove(sequence)
            if slot := self._slots.pop(sequence, None):
                self.allocator.release(slot)

    def schedule_batch(self) -> Batch:
        """Return the next step. There must be at least one sequence."""
        decoding = list(filter(self._is_decoding, self.sequences))
        prefilling = next((sequence for sequence in self.sequences if sequence not in decoding), None)
        if prefilling and not (decoding and self._was_prefill):
            self._was_prefill = True
            return self._schedule_prefill(prefilling)
        self._was_prefill = False
        if not self._config.can_batch:  # the sequences take turns
            decoding = decoding[:1]
            self.sequences.append(self.sequences.pop(self.sequences.index(decoding[0])))
        return self._schedule_decoding(decoding)

    def complete_batch(self, batch: Batch, tokens: list[messages.SampledToken | None]) -> None:
        """Record that the workers have run `batch`, and have chosen `tokens` for its rules."""
        remaining_tokens = iter(tokens)
        for row in batch.rows:
            if sequence := batch.sequences.get(row.slot):
                draft = list(row.token_ids[len(sequence.token_ids) - row.past_length :])
                if row.rules:
                    sequence.accept_tokens([next(remaining_tokens) for _ in row.rules], draft)
                # A rejected draft is in the cache too, but the next step overwrites it.
                cached_ids = self.allocator.slots[row.slot].token_ids
                stop = row.past_length + len(row.token_ids)
                cached_ids += sequence.token_ids[
                    row.past_length : min(stop, len(sequence.token_ids) - 1) if draft else stop
                ]

    def reset_cache(self, batch: Batch, error: AutoParallelError | None) -> None:
        """Forget the cache after `batch` has failed. The sequences are then computed again from their token ids.

        Each failure counts against the sequences of `batch`, unless `error` is None because another job caused it.
        """
        self.allocator, self._slots = SlotAllocator(self._config.slot_count, self._config.can_truncate), {}
        for sequence in batch.sequences.values() if error else ():
            sequence.failure_count += 1
            if error and sequence.failure_count >= _MAX_FAILURES:
                sequence.fail(error)

    def _is_decoding(self, sequence: Sequence) -> bool:
        """A sequence whose step has failed runs alone until its next token, so that it cannot fail the others again."""
        slot = self._slots.get(sequence)
        return slot is not None and len(slot.token_ids) == len(sequence.token_ids) - 1 and not sequence.failure_count

    def _schedule_prefill(self, sequence: Sequence) -> Batch:
        copy = None
        if sequence not in self._slots:
            self._slots[sequence], copy = self.allocator.allocate(sequence.token_ids)
            if not sequence.has_output:
                sequence.cached_token_count = len(self._slots[sequence].token_ids)
        slot = self._slots[sequence]
        start = len(slot.token_ids)
        chunk = sequence.token_ids[start : start + self._config.chunk_length]
        rules = sequence.build_rules([]) if start + len(chunk) == len(sequence.token_ids) else []
        row = messages.DecoderRow(slot.index, start, chunk, rules)
        return Batch([row], {slot.index: sequence}, [copy] if copy else [])

    def _schedule_decoding(self, sequences: list[Sequence]) -> Batch:
        batch = Batch(sequences={self._slots[sequence].index: sequence for sequence in sequences})
        may_draft = len(self.sequences) == 1 and self._config.can_truncate
        for slot in self.allocator.slots[min(batch.sequences) : max(batch.sequences) + 1]:
            if sequence := batch.sequences.get(slot.index):
                draft = sequence.propose_draft()[: self._config.chunk_length - 1] if may_draft else []
                token_ids, rules = [sequence.token_ids[-1], *draft], sequence.build_rules(draft)
                batch.rows.append(messages.DecoderRow(slot.index, len(slot.token_ids), token_ids, rules))
            elif self._config.needs_adjacent_slots:
                batch.rows.append(messages.DecoderRow(slot.index, len(slot.token_ids), [], []))
        return batch
