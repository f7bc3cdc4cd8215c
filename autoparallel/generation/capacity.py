"""Chooses the number of slots, their length and the length of a prompt's chunks, within the memory limit."""

import math
from dataclasses import dataclass, replace

from autoparallel.cluster.memory_limit import MemoryLimit
from autoparallel.errors import InputError, MemoryLimitError
from autoparallel.formats.decoder import DecoderSpec, get_length_symbol
from autoparallel.formats.manifest import Manifest
from autoparallel.formats.memory import MemoryProfile

_DEFAULT_SLOTS_PER_REPLICA = 8
_DEFAULT_LENGTH = 8192
_DEFAULT_CHUNK_LENGTH = 256
_PREFERRED_MIN_LENGTH = 2048  # slots are given up before the length falls below this
_MIN_LENGTH = 16


@dataclass(frozen=True)
class Capacity:
    slot_count: int  # on each replica
    max_length: int
    chunk_length: int


def choose_capacity(
    manifest: Manifest,
    decoder: DecoderSpec,
    replica_count: int,
    trained_length: int | None,
    max_sequences: int | None,
    max_length: int | None,
) -> Capacity:
    """Return the largest default capacity that fits. `max_sequences` and `max_length` are fixed, unless they are None.

    `trained_length` is the context length in the model's config, if it has one.
    """
    for name, value in {"max_sequences": max_sequences, "max_length": max_length}.items():
        if value is not None and (type(value) is not int or value < 1):
            raise InputError(f"{name} must be a positive integer, got {value!r}.")
    model_length = min(filter(None, [decoder.max_length, trained_length]), default=math.inf)
    if max_length and max_length > model_length:
        raise InputError(f"max_length must be at most the model's context length {model_length}, got {max_length}.")
    slot_count = math.ceil(max_sequences / replica_count) if max_sequences else _DEFAULT_SLOTS_PER_REPLICA
    capacity = Capacity(slot_count, max_length or int(min(model_length, _DEFAULT_LENGTH)), _DEFAULT_CHUNK_LENGTH)
    if manifest.memory is None:
        return capacity
    limit = MemoryLimit(manifest.memory, [])
    while True:
        if not limit.allows(_predict_peaks(manifest.memory, decoder, capacity, capacity.slot_count, 1)):
            smaller = _shrink_cache(capacity, max_sequences is None, max_length is None)
        elif not limit.allows(_predict_peaks(manifest.memory, decoder, capacity, 1, capacity.chunk_length)):
            smaller = replace(capacity, chunk_length=capacity.chunk_length // 2)
        else:
            return capacity
        if smaller is None or not smaller.chunk_length:
            raise MemoryLimitError(
                f"A cache of {capacity.slot_count} sequence(s) with {capacity.max_length} tokens each exceeds the "
                "memory limit.\nLower max_sequences or max_length, or partition with more devices or a higher limit."
            )
        capacity = smaller


def _shrink_cache(capacity: Capacity, may_drop_slots: bool, may_shorten: bool) -> Capacity | None:
    may_drop_slots &= capacity.slot_count > 1
    if may_shorten and capacity.max_length > (_PREFERRED_MIN_LENGTH if may_drop_slots else _MIN_LENGTH):
        return replace(capacity, max_length=capacity.max_length // 2)
    return replace(capacity, slot_count=capacity.slot_count - 1) if may_drop_slots else None


def _predict_peaks(
    memory: MemoryProfile, decoder: DecoderSpec, capacity: Capacity, row_count: int, token_count: int
) -> list[float]:
    """Return each stage's peak for a step of `row_count` full rows with `token_count` new tokens, plus the cache.

    The step is priced with copies of its rows, which is an upper bound for a cache that is updated in place.
    """
    length = capacity.max_length
    sizes = dict.fromkeys(memory.input_symbols, 1)
    sizes |= {get_length_symbol(state): length for state in decoder.states if state.growing_axes}
    step_peaks = memory.predict_inference_peaks(sizes | decoder.bind_sizes(row_count, token_count, length))
    io_bytes = memory.predict_io_bytes(sizes | decoder.bind_sizes(capacity.slot_count, 0, length))
    return [peak + size / 2 for peak, size in zip(step_peaks, io_bytes)]  # `io_bytes` counts each state twice
