"""Builds one rank's inputs for a decoder's step, except for the states, from token ids and lengths."""

from collections.abc import Mapping, Sequence

import numpy as np

from autoparallel.formats.decoder import DecoderSpec, count_batch_shards
from autoparallel.formats.manifest import IOSpec, Manifest, get_io_layout
from autoparallel.formats.values import Array
from autoparallel.runtime.protocol.messages import DecoderRow, Values


class FeedBuilder:
    """The rows of a step are this rank's shard of a batch in which every shard has the same rows.

    `constants` has the global value of each of the decoder's `constant_inputs`.
    """

    def __init__(self, manifest: Manifest, decoder: DecoderSpec, rank: int, constants: Values) -> None:
        self._decoder, self._size_inputs = decoder, manifest.size_inputs
        self._repeat_counts = {
            spec.name: decoder.batch_shard_count // count_batch_shards(spec, manifest) for spec in manifest.inputs
        }
        self._constants: dict[str, Array] = {}
        self._constant_sizes: dict[str, int] = {}
        for spec in decoder.constant_inputs:
            value = constants[spec.name]
            self._constant_sizes |= zip(map(str, spec.shape or ()), value.shape)
            layout = get_io_layout(spec, manifest.mesh).bind(self._constant_sizes)
            self._constants[spec.name] = np.array(layout.get_shard(value, rank))

    def build_feeds(
        self, rows: Sequence[DecoderRow], token_count: int, total_length: int, cache_sizes: Mapping[str, int]
    ) -> dict[str, Array]:
        """`total_length` is that of the longest row after the step. `cache_sizes` has the caches' sizes, by symbol."""
        decoder, past_lengths = self._decoder, np.array([[row.past_length] for row in rows])
        sizes = {**self._constant_sizes, **cache_sizes, **decoder.bind_sizes(len(rows), token_count, total_length)}
        feeds = self._constants | {name: np.array([sizes[symbol]]) for symbol, name in self._size_inputs.items()}
        token_ids = np.array([row.token_ids or [0] * token_count for row in rows])
        feeds[decoder.token_ids.name] = self._convert_rows(decoder.token_ids, token_ids)
        if spec := decoder.position_ids:
            feeds[spec.name] = self._convert_rows(spec, past_lengths + np.arange(token_count))
        if spec := decoder.attention_mask:
            mask = np.arange(total_length) < past_lengths + token_count
            feeds[spec.name] = self._convert_rows(spec, mask if decoder.is_ragged else mask[:, ::-1])
        return feeds

    def _convert_rows(self, spec: IOSpec, rows: Array) -> Array:
        """Convert `rows` to the type of `spec`, and repeat them over its leading dims and over the batch shards."""
        repeats = (*map(int, (spec.shape or ())[:-2]), self._repeat_counts[spec.name], 1)
        return np.ascontiguousarray(rows if repeats == (1, 1) else np.tile(rows, repeats), spec.dtype)
