"""Derives from a manifest how a decoder-only language model is fed, for the generation engine and its workers."""

from collections.abc import Sequence
from dataclasses import dataclass

from autoparallel.errors import InputError
from autoparallel.formats.manifest import IOSpec, Manifest, get_io_layout
from autoparallel.formats.states import StateSpec
from autoparallel.sharding.factors import get_dim_axes, is_contiguous

_INDEX_TYPES = ("int32", "int64")


@dataclass(frozen=True)
class DecoderSpec:
    """The roles of a decoder's inputs and outputs.

    Attributes:
        token_ids: The input [batch, new tokens].
        logits: The output [batch, new tokens, vocabulary].
        attention_mask: The input [batch, cached and new tokens], if the model has one.
        position_ids: The input [..., batch, new tokens], if the model has one.
        constant_inputs: All other inputs except the states. They get the same value in every step.
        states: The caches and recurrent states.
        can_batch: Whether sequences of different lengths give their own results when they share a step.
        batch_shard_count: The number of shards into which the plan splits the batch.
        static_sizes: The sizes of the states' symbolic dims that are in fact constant, such as a head size.
    """

    token_ids: IOSpec
    logits: IOSpec
    attention_mask: IOSpec | None
    position_ids: IOSpec | None
    constant_inputs: tuple[IOSpec, ...]
    states: tuple[StateSpec, ...]
    can_batch: bool
    batch_shard_count: int
    static_sizes: dict[str, int]

    def bind_sizes(self, row_count: int, token_count: int, total_length: int) -> dict[str, int]:
        """Return the global size of each symbol but the caches' lengths, if each batch shard has `row_count` rows."""
        batch, new_tokens = map(str, _get_shape(self.token_ids))
        sizes = {str(_get_shape(self.attention_mask)[-1]): total_length} if self.attention_mask else {}
        return self.static_sizes | sizes | {batch: row_count * self.batch_shard_count, new_tokens: token_count}

    @property
    def vocabulary_size(self) -> int:
        return int(_get_shape(self.logits)[2])

    @property
    def max_length(self) -> int | None:
        """The length of the table of learned positions, if the model has one."""
        return self.position_ids.table_rows if self.position_ids else None

    @property
    def is_ragged(self) -> bool:
        """Whether attention stores each row from index 0. A batch is then padded on the right, and else on the left."""
        return any(state.storage != "dense" for state in self.states)

    @property
    def can_truncate(self) -> bool:
        """Whether cached tokens can be dropped again. A recurrent state has no entry per token."""
        return all(state.growing_axes for state in self.states)


def describe_decoder(manifest: Manifest) -> DecoderSpec:
    """Return the roles of the model's inputs and outputs. Raise InputError unless they are unambiguous."""
    states = manifest.states
    if not any(state.growing_axes for state in states):
        raise _build_error("it has no KV cache", "Export it with one, as the task text-generation-with-past does.")
    if manifest.has_undescribed_attention:
        raise _build_error("its manifest does not describe its attention", "Partition it again.")
    state_shapes = {state.input: state.shape or () for state in states}
    inputs = [spec for spec in manifest.inputs if spec.name not in state_shapes]
    indices = [spec for spec in inputs if spec.dtype in _INDEX_TYPES and len(_get_shape(spec)) > 1 and not spec.default]
    token_ids, logits = _find_tokens_and_logits(indices, manifest.outputs)
    indices.remove(token_ids)
    position_ids = _get_unique([spec for spec in indices if _get_shape(spec)[-2:] == token_ids.shape], "position ids")
    batch = _get_shape(token_ids)[:1]
    mask = _get_unique([spec for spec in indices if spec != position_ids and _get_shape(spec)[:-1] == batch], "mask")
    if position_ids and not mask:
        raise _build_error(f"it is unclear whether '{position_ids.name}' is a mask or the position ids")

    if attention := manifest.ragged_attention:
        is_all_ragged = all(state.storage != "dense" for state in states if state.growing_axes)
        handles_padding = is_all_ragged and attention.mask is not None and not attention.has_uniform_lengths
    else:
        handles_padding = position_ids is not None
    dims = (pair for spec in manifest.inputs for pair in zip(_get_shape(spec), state_shapes.get(spec.name, ())))
    decoder = DecoderSpec(
        token_ids,
        logits,
        mask,
        position_ids,
        constant_inputs=tuple(spec for spec in inputs if spec not in (token_ids, mask, position_ids)),
        states=states,
        can_batch=handles_padding and manifest.concurrency.dependent_rows is None,
        batch_shard_count=max(count_batch_shards(spec, manifest) for spec in manifest.inputs),
        static_sizes={symbol: size for symbol, size in dims if isinstance(symbol, str) and isinstance(size, int)},
    )
    _check_layouts(decoder, manifest)
    return decoder


def count_batch_shards(spec: IOSpec, manifest: Manifest) -> int:
    """Return the number of shards into which the batch dim of `spec` is split."""
    if (axis := spec.find_axis(manifest.concurrency.batch)) is None:
        return 1
    return manifest.mesh.get_group_size(get_dim_axes(get_io_layout(spec, manifest.mesh).dims[axis]))


def get_length_symbol(cache: StateSpec) -> str:
    """Return the name of the dim along which `cache` grows."""
    return str((cache.shape or ())[cache.growing_axes[0]])


def _find_tokens_and_logits(indices: Sequence[IOSpec], outputs: Sequence[IOSpec]) -> tuple[IOSpec, IOSpec]:
    """Return the input that indexes an embedding, and the widest output that has a score for each row of that."""
    pairs = [(lookup, output) for lookup in indices for output in outputs if _is_logits_of(output, lookup)]
    if not pairs:
        raise _build_error("it does not map token ids [batch, tokens] to logits [batch, tokens, vocabulary]")
    vocabulary_size = max(int(_get_shape(output)[2]) for _, output in pairs)
    pairs = [pair for pair in pairs if _get_shape(pair[1])[2] == vocabulary_size]
    # A small vocabulary may also fit in the table of positions.
    pairs = [pair for pair in pairs if pair[0].table_rows == vocabulary_size] or pairs
    if len(pairs) > 1:
        raise _build_error(f"it is unclear which of {_list_names([spec for pair in pairs for spec in pair])} to use")
    if isinstance(length := _get_shape(pairs[0][0])[1], int):
        raise _build_error(f"its token ids have the fixed length {length}", "Export it with a dynamic length.")
    return pairs[0]


def _check_layouts(decoder: DecoderSpec, manifest: Manifest) -> None:
    """Raise InputError unless each worker has all positions of its rows, in the same layout in every step."""
    specs, hint = {spec.name: spec for spec in (*manifest.inputs, *manifest.outputs)}, "Partition it without --shard."
    position_axes = [(spec, -1) for spec in (decoder.token_ids, decoder.attention_mask, decoder.position_ids) if spec]
    position_axes.append((decoder.logits, 1))
    for state in decoder.states:
        spec, output = specs[state.input], specs[state.output]
        dynamic_axes = {axis for axis, size in enumerate(state.shape or ()) if isinstance(size, str)}
        if not state.shape or len(state.growing_axes) > 1 or dynamic_axes - {state.batch_axis, *state.growing_axes}:
            raise _build_error(f"the shape of its state '{spec.name}' is not known")
        has_same_shards = spec.ranks == output.ranks and spec.layout == output.layout
        if not has_same_shards or count_batch_shards(spec, manifest) != decoder.batch_shard_count:
            raise _build_error(f"its state '{spec.name}' cannot stay on the ranks", hint)
        position_axes += [(spec, axis) for axis in state.growing_axes]
    for spec, axis in position_axes:
        if get_dim_axes(get_io_layout(spec, manifest.mesh).dims[axis]):
            raise _build_error(f"'{spec.name}' is split by position", "Partition it on dp, tp and pp, without --shard.")
    if not is_contiguous(get_io_layout(decoder.logits, manifest.mesh).dims[2]):
        raise _build_error(f"the shards of '{decoder.logits.name}' are not contiguous", hint)


def _is_logits_of(output: IOSpec, lookup: IOSpec) -> bool:
    """The embedding may be padded beyond the vocabulary, but it cannot be smaller."""
    *leading, size = _get_shape(output) or (None,)
    has_token_dims = len(leading) == 2 and tuple(leading) == lookup.shape
    return has_token_dims and isinstance(size, int) and size <= (lookup.table_rows or 0)


def _get_shape(spec: IOSpec) -> tuple[int | str, ...]:
    return spec.shape or ()


def _get_unique(candidates: Sequence[IOSpec], role: str) -> IOSpec | None:
    if len(candidates) > 1:
        raise _build_error(f"it is unclear which of {_list_names(candidates)} is its {role}")
    return candidates[0] if candidates else None


def _list_names(specs: Sequence[IOSpec]) -> str:
    return ", ".join(dict.fromkeys(repr(spec.name) for spec in specs))


def _build_error(reason: str, hint: str = "Use a Session for this model.") -> InputError:
    return InputError(f"The model cannot generate text: {reason}.\n{hint}")
