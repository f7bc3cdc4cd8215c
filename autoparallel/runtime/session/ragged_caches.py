"""The constraints on joining and truncating a state whose caches store each row's tokens from index 0."""

from collections.abc import Sequence
from dataclasses import dataclass

from autoparallel.errors import InputError
from autoparallel.formats.manifest import IOSpec, Manifest
from autoparallel.formats.model_io import Shapes
from autoparallel.formats.ragged import RaggedAttention
from autoparallel.formats.states import StateSpec
from autoparallel.formats.values import Array
from autoparallel.runtime.session.model import Model

_LENGTH_AXIS = 2


@dataclass(frozen=True)
class RaggedCaches:
    attention: RaggedAttention
    growing_dims: Sequence[str]  # the dynamic lengths of the caches that do not slide
    sliding_caches: Sequence[IOSpec]
    other_inputs: Sequence[IOSpec]  # the other tied inputs, such as a recurrent state

    @classmethod
    def from_manifest(cls, manifest: Manifest, states: Sequence[StateSpec]) -> RaggedCaches | None:
        """Return None if all `states` have dense storage."""
        attention, storages = manifest.ragged_attention, {state.input: state.storage for state in states}
        ragged, sliding, others = (
            [spec for spec in manifest.inputs if storages.get(spec.name) == storage]
            for storage in ("ragged", "sliding", "dense")
        )
        if attention is None or not (ragged or sliding):
            return None
        lengths = set(map(_get_length_dim, ragged)) - set(map(_get_length_dim, sliding))
        return cls(attention, sorted(size for size in lengths if isinstance(size, str)), sliding, others)

    def get_padding_side(self, dim: str, requested_side: str | None) -> str | None:
        """Return the side on which the stored tensors are padded along `dim`."""
        self.check_is_not_sliding(dim)
        if dim in self.growing_dims and self.attention.has_uniform_lengths:
            raise InputError(
                f"State.join: the states differ in the dim '{dim}', but the model's attention derives the positions "
                "of all rows from one length.\nJoin only states of equal length."
            )
        if dim not in self.growing_dims or requested_side != "left":
            return requested_side
        for spec in self.other_inputs:
            if spec.find_axis(dim) is not None:
                raise InputError(
                    f"State.join: input '{spec.name}' shares the dim '{dim}' with caches that support only right "
                    "padding.\nGive pad='right'."
                )
        return "right"

    def check_is_not_sliding(self, dim: str) -> None:
        if dim in map(_get_length_dim, self.sliding_caches):
            raise InputError(f"The dim '{dim}' is the capacity of a sliding-window cache, and cannot be resized.")

    def check_ignores_padding(self, has_past: bool) -> None:
        """Raise InputError if padding among a step's new tokens would corrupt the state."""
        if affected := [*self.other_inputs, *(self.sliding_caches if has_past else ())]:
            raise InputError(
                f"State.run: the mask marks new tokens as padding, which would enter the state '{affected[0].name}'.\n"
                "Run rows of different lengths in separate states, and join those."
            )

    def count_leading_tokens(self, mask: Array | None, start: int) -> int:
        """Return how many tokens each row has before position `start`. Raise InputError if they cannot be dropped."""
        if start == 0:
            return 0
        if mask is None:
            raise InputError(f"State.truncate: start must be 0 if the rows' padding is unknown, got {start}.")
        counts = set(mask[:, :start].sum(1).tolist())
        if len(counts) > 1 or (any(counts) and self.attention.has_implicit_positions):
            raise InputError(
                f"State.truncate: start={start} would drop tokens, but the model's attention derives a token's "
                "position from the length of its row.\nDrop only padding, or run the remaining tokens in a new state."
            )
        return max(counts, default=0)

    def check_can_drop_tokens(self, shapes: Shapes, mask: Array | None, offset: int) -> None:
        """Raise InputError if a tied input would keep the effect of dropped tokens, the first `offset` among them."""
        for spec in self.other_inputs:
            if not any(isinstance(size, str) for size in (spec.shape or ())[1:]):
                raise InputError(f"State.truncate: input '{spec.name}' has no positions, so no token can be removed.")
        for spec in self.sliding_caches:
            capacity = (shapes[spec.name] or ())[_LENGTH_AXIS]
            if mask is None or offset or mask.sum(1).max(initial=0) > capacity:
                raise InputError(
                    f"State.truncate: the sliding-window cache '{spec.name}' can drop only its last tokens, "
                    f"and only while no row exceeds its capacity of {capacity}."
                )


def check_attention_is_described(model: Model, operation: str) -> None:
    """Raise InputError if `operation` needs the `ragged_attention` record that the manifest of `model` lacks."""
    if model.manifest.has_undescribed_attention:
        raise InputError(
            f"{operation} needs a description of the model's GroupQueryAttention, which {model.directory} lacks.\n"
            "Partition the model again."
        )


def _get_length_dim(spec: IOSpec) -> int | str | None:
    return spec.shape[_LENGTH_AXIS] if spec.shape else None
