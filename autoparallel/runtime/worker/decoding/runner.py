"""Runs a decoder's steps on one rank: feeds the model, updates the cache, and chooses tokens."""

from collections.abc import Sequence
from functools import lru_cache, partial

from autoparallel.formats.decoder import DecoderSpec, describe_decoder, get_length_symbol
from autoparallel.formats.manifest import Manifest, get_io_layout
from autoparallel.formats.states import StateSpec
from autoparallel.formats.values import Array, parse_dtype
from autoparallel.runtime.collectives.group import ProcessGroup
from autoparallel.runtime.protocol.messages import CreateDecoder, DecoderRow, RunDecoder, SampledTokens, Values
from autoparallel.runtime.worker.decoding.feeds import FeedBuilder
from autoparallel.runtime.worker.decoding.sampling import Sampler
from autoparallel.runtime.worker.decoding.slot_cache import StateBuffer
from autoparallel.runtime.worker.io_binding import BoundBuffers
from autoparallel.runtime.worker.model_runner import ModelRunner
from autoparallel.sharding import ProcessMesh
from autoparallel.sharding.factors import get_dim_axes, get_dim_span
from autoparallel.sharding.sizes import evaluate

_MAX_BINDINGS = 256


class DecoderRunner:
    """Owns the cache that `command` describes. `constants` has the values of the decoder's `constant_inputs`."""

    def __init__(
        self, model: ModelRunner, manifest: Manifest, world: ProcessGroup, command: CreateDecoder, constants: Values
    ) -> None:
        decoder, inputs = describe_decoder(manifest), {spec.name: spec for spec in manifest.inputs}
        self._model, self._max_length, self._logits_name = model, command.max_length, decoder.logits.name
        self._feed_builder = FeedBuilder(manifest, decoder, world.rank, constants)
        self._sampler = _create_sampler(decoder, manifest.mesh, world) if world.rank in decoder.logits.ranks else None
        # A CPU rank computes float16 as float32, so attention would get a converted copy of the entire buffer.
        ragged_inputs = (state.input for state in decoder.states if state.storage != "dense" and model.can_bind)
        self._in_place_inputs = {name for name in ragged_inputs if inputs[name].dtype == "float32"}
        # Including the caches of other stages, whose size this rank's program may read.
        self._caches_by_symbol = {get_length_symbol(state): state for state in decoder.states if state.growing_axes}
        sizes = decoder.bind_sizes(command.slot_count, 0, 0) | dict.fromkeys(self._caches_by_symbol, command.max_length)
        self._buffers: list[StateBuffer] = []
        for state in (state for state in decoder.states if world.rank in inputs[state.input].ranks):
            spec = inputs[state.input]
            shape = [evaluate(size, sizes) for size in get_io_layout(spec, manifest.mesh).get_local_shape(world.rank)]
            shape[state.batch_axis or 0] = command.slot_count  # even if the model's batch size is static
            self._buffers.append(StateBuffer(state, shape, parse_dtype(str(spec.dtype))))
        self._copied_buffers = [buffer for buffer in self._buffers if buffer.spec.input not in self._in_place_inputs]
        in_place_buffers = [buffer for buffer in self._buffers if buffer.spec.input in self._in_place_inputs]
        # A bound method would form a reference cycle, which keeps the cache allocated after this runner is replaced.
        self._get_binding = lru_cache(_MAX_BINDINGS)(partial(_bind_slots, model, in_place_buffers))

    def run_step(self, command: RunDecoder) -> SampledTokens:
        for copy in command.copies:
            for buffer in self._buffers:
                buffer.copy_slot(copy)
        rules = [rule for row in command.rows for rule in row.rules]
        if not (rules and self._sampler):
            self._run_model(command.rows, [])
            return SampledTokens(())
        logits = self._run_model(command.rows, [self._logits_name])[self._logits_name]
        positions = (
            (index, position) for index, row in enumerate(command.rows) for position in range(-len(row.rules), 0)
        )
        return SampledTokens(self._sampler.sample([logits[position] for position in positions], rules))

    def _run_model(self, rows: Sequence[DecoderRow], outputs: list[str]) -> dict[str, Array]:
        token_count = max(len(row.token_ids) for row in rows)
        total_length = max(row.past_length for row in rows) + token_count
        widths = {
            symbol: self._get_width(state, token_count, total_length)
            for symbol, state in self._caches_by_symbol.items()
        }
        feeds = self._feed_builder.build_feeds(rows, token_count, total_length, widths)
        for buffer in self._copied_buffers:
            feeds[buffer.spec.input] = buffer.read_rows(rows, self._get_width(buffer.spec, token_count, total_length))
        fetches = outputs + [buffer.spec.output for buffer in self._copied_buffers]
        results = self._model.run_unsplit(feeds, fetches, self._get_binding(rows[0].slot, len(rows)))
        for buffer in self._copied_buffers:
            buffer.write_rows(rows, results[buffer.spec.output], total_length)
        return results

    def _get_width(self, cache: StateSpec, token_count: int, total_length: int) -> int:
        """Return the number of positions of `cache` that the model gets. A ragged one has room for the new tokens.

        A sliding one gets the full buffer, so that it never evicts.
        """
        if cache.storage == "sliding" or cache.input in self._in_place_inputs:
            return self._max_length
        return total_length - token_count if cache.storage == "dense" else total_length


def _bind_slots(model: ModelRunner, buffers: Sequence[StateBuffer], first_slot: int, count: int) -> BoundBuffers | None:
    slots = slice(first_slot, first_slot + count)
    arrays = {(buffer.spec.input, buffer.spec.output): buffer.array[slots] for buffer in buffers}
    return model.bind_buffers(arrays) if arrays else None


def _create_sampler(decoder: DecoderSpec, mesh: ProcessMesh, world: ProcessGroup) -> Sampler:
    vocabulary = get_io_layout(decoder.logits, mesh).dims[2]
    group = world.new_group(mesh.get_group(world.rank, get_dim_axes(vocabulary)))
    assert group is not None
    offset, _ = get_dim_span(vocabulary, mesh, world.rank)
    return Sampler(group, evaluate(offset, {}), decoder.vocabulary_size)
