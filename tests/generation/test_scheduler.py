"""Drives the scheduler against a mock model, whose next token depends on all that its cache holds."""

import random

import pytest

from autoparallel.errors import AutoParallelError
from autoparallel.generation import SamplingParams
from autoparallel.generation.scheduler import Scheduler, SchedulerConfig
from autoparallel.generation.sequence import Sequence
from autoparallel.runtime import messages

MAX_LENGTH = 60


def hash_tokens(token_ids):
    return hash(tuple(token_ids)) % 3  # few distinct tokens, so that drafts occur and sometimes match


class MockWorkers:
    def __init__(self, config, predict=hash_tokens):
        self.scheduler, self._config, self._predict = Scheduler(config), config, predict
        self._slots, self.batches = [[] for _ in range(config.slot_count)], []

    def add_request(self, prompt, max_tokens):
        chunks = []
        sequence = Sequence(prompt, SamplingParams(max_tokens=max_tokens), chunks.append, MAX_LENGTH)
        self.scheduler.add_sequence(sequence)
        return sequence, chunks

    def run_step(self):
        self.batches.append(batch := self.scheduler.schedule_batch())
        self._check_batch(batch)
        for source, destination, length in batch.copies:
            self._slots[destination] = self._slots[source][:length]
        tokens = []
        for row in batch.rows:
            cached = self._slots[row.slot]
            assert row.past_length <= len(cached)
            assert self._config.can_truncate or not row.token_ids or row.past_length in (0, len(cached))
            if row.token_ids:
                cached[row.past_length :] = row.token_ids
            tokens += [self._predict(cached[: len(cached) - n]) for n in reversed(range(len(row.rules)))]
        self.scheduler.complete_batch(batch, list(map(messages.SampledToken, tokens)))
        self.scheduler.remove_finished()

    def lose_cache(self, error=None):
        self.scheduler.reset_cache(self.scheduler.schedule_batch(), error)
        self.scheduler.remove_finished()
        self._slots = [[] for _ in self._slots]

    def run_all(self):
        while self.scheduler.sequences:
            self.run_step()

    def _check_batch(self, batch):
        slots, longest = [row.slot for row in batch.rows], max(len(row.token_ids) for row in batch.rows)
        assert len(slots) == 1 or (self._config.can_batch and longest == 1)
        assert longest <= self._config.chunk_length
        assert all(row.past_length + longest <= MAX_LENGTH for row in batch.rows)
        assert not self._config.needs_adjacent_slots or slots == list(range(slots[0], slots[-1] + 1))


@pytest.mark.parametrize("seed", range(16))
def test_each_sequence_gets_its_own_tokens(seed):
    rng = random.Random(seed)
    config = SchedulerConfig(rng.randint(1, 5), rng.randint(1, 9), *(bool(seed >> bit & 1) for bit in range(3)))
    workers, requests, histories = MockWorkers(config), [], [[]]
    for _ in range(600):
        if workers.scheduler.has_free_slot and (rng.random() < 0.1 or not workers.scheduler.sequences):
            history = rng.choice(histories[-6:])
            prompt = history[: rng.choice([rng.randrange(40), 40])] + rng.choices(range(3), k=rng.randint(1, 9))
            sequence, chunks = workers.add_request(prompt, rng.randint(1, 30))
            requests.append((prompt, chunks))
            histories.append(sequence.token_ids)
        elif rng.random() < 0.01:
            rng.choice(workers.scheduler.sequences).cancel()
            workers.scheduler.remove_finished()
        else:
            workers.lose_cache() if rng.random() < 0.01 else workers.run_step()
    workers.run_all()
    assert sum(bool(chunks and chunks[-1].finish_reason) for _, chunks in requests) > 5
    for prompt, chunks in requests:
        token_ids = prompt + [chunk.token_ids[0] for chunk in chunks]
        assert token_ids[len(prompt) :] == [hash_tokens(token_ids[:n]) for n in range(len(prompt), len(token_ids))]


def test_shared_prefix_is_computed_once_and_chunks_alternate_with_decoding():
    workers, system_prompt = MockWorkers(SchedulerConfig(2, 8)), list(range(10, 26))
    workers.add_request([*system_prompt, 3], 20)
    second, _ = workers.add_request(system_prompt + [4] * 12, 2)
    workers.run_all()
    assert second.cached_token_count == len(system_prompt)
    step_lengths = [[len(row.token_ids) for row in batch.rows] for batch in workers.batches]
    assert step_lengths[:7] == [[8], [8], [1], [8], [1], [4], [1, 1]]


def test_next_turn_reuses_its_slot_while_other_conversations_keep_theirs():
    workers = MockWorkers(SchedulerConfig(2, 64))
    sequences = [workers.add_request([9, 9, 9, token_id], 12)[0] for token_id in (7, 8)]
    workers.run_all()
    for previous in sequences:
        sequence, _ = workers.add_request([*previous.token_ids, 5], 2)
        workers.run_all()
        assert sequence.cached_token_count == len(previous.token_ids) - 1


def test_drafts_save_steps_on_repeated_text():
    workers = MockWorkers(SchedulerConfig(1, 64), predict=lambda token_ids: (token_ids[-1] + 1) % 20)
    sequence, _ = workers.add_request([*range(20), 0, 1], 30)
    workers.run_all()
    assert sequence.token_ids == [n % 20 for n in range(52)]
    assert len(workers.batches) < 8


def test_sequence_that_keeps_failing_does_not_fail_its_batch():
    workers, error = MockWorkers(SchedulerConfig(2, 64)), AutoParallelError("failed")
    (_, failing_chunks), (_, other_chunks) = workers.add_request([1, 2], 9), workers.add_request([2, 2], 9)
    for _ in range(3):
        workers.run_step()
    for _ in range(3):
        workers.lose_cache(error)
    workers.run_all()
    assert failing_chunks[-1] is error
    assert other_chunks[-1].finish_reason == "length"
