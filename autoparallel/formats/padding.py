"""Converts padded batches for attention ops that take row lengths instead of a mask.

Such an op reads only the sum of a mask's row, and expects the row's tokens before its padding. `align_tokens` reorders
a step's new tokens accordingly, and `AlignedFeeds.restore_outputs` puts the outputs back in the caller's order.
"""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from autoparallel.errors import InputError
from autoparallel.formats.assumptions import AssumptionError
from autoparallel.formats.manifest import IOSpec, Manifest
from autoparallel.formats.model_io import convert_feed
from autoparallel.formats.ragged import RaggedAttention
from autoparallel.formats.values import Array, Value

_MAX_TOKEN_TENSOR_RANK = 3  # a cache has four dims
_MAX_ROW_LENGTH = 2**24  # no mask is allocated for a larger length, which is an invalid feed


@dataclass(frozen=True)
class AlignedFeeds:
    """The arguments of a step in which each row's new tokens precede its padding."""

    feeds: Mapping[str, Value]
    last_position: Collection[str]  # the outputs that the ranks slice; `restore_outputs` slices the others
    mask: Array | None = None  # the caller's mask, as bool [batch, total length]
    is_token: Array | None = None  # bool [batch, new tokens] in the caller's order; None if none is padding
    token_axes: Mapping[str, int] = field(default_factory=dict)  # by output
    gathered_outputs: Collection[str] = ()  # outputs for which only each row's last token is requested

    @property
    def has_past(self) -> bool:
        return self.mask is not None and self.is_token is not None and self.mask.shape != self.is_token.shape

    @property
    def differs_from_unaligned(self) -> bool:
        """Whether the model computes other values for the caller's feeds than for `feeds`."""
        return self.is_token is not None and (self.has_past or not _is_right_padded(self.is_token).all())

    def restore_outputs(self, names: Sequence[str], outputs: Sequence[Value]) -> list[Value]:
        """Return `outputs`, which have the `names`, with their tokens in the caller's order."""
        if self.is_token is None:
            return list(outputs)
        last_indices = np.maximum(self.is_token.sum(1, keepdims=True) - 1, 0)
        inverse_order = np.argsort(_sort_tokens(self.is_token), axis=1)
        restored = list(outputs)
        for index, name in enumerate(names):
            if name in self.gathered_outputs:
                restored[index] = _take_tokens(outputs[index], last_indices, self.token_axes[name])
            elif name in self.token_axes and not _is_right_padded(self.is_token).all():
                restored[index] = _take_tokens(outputs[index], inverse_order, self.token_axes[name])
        return restored


def align_tokens(
    manifest: Manifest, feeds: Mapping[str, Value], last_position: Collection[str], past_lengths: Array | None = None
) -> AlignedFeeds:
    """Move the padding among a step's new tokens to the end of each row. Invalid feeds are returned unchanged.

    Args:
        manifest: The model's manifest. Without `ragged_attention`, nothing changes.
        feeds: The caller's inputs.
        last_position: The outputs of which only the last position is requested.
        past_lengths: The number of cached tokens in each row, if it is known.
    """
    attention, unchanged = manifest.ragged_attention, AlignedFeeds(feeds, last_position)
    if attention is None:
        return unchanged
    fed_mask = feeds.get(attention.mask or "")
    if isinstance(fed_mask, np.ndarray) and fed_mask.all():  # the common case skips the scan of all specs
        return AlignedFeeds(feeds, last_position, np.ones(fed_mask.shape, bool))
    specs = {spec.name: spec for spec in manifest.inputs if spec.name in feeds}
    input_axes = _find_token_axes(attention, specs.values())
    arrays = {name: convert_feed(specs[name], feeds[name]) for name in input_axes}
    shapes = {arrays[name].shape[axis - 1 : axis + 1] for name, axis in input_axes.items()}
    if len(shapes) != 1 or len(shape := shapes.pop()) != 2:
        return unchanged
    row_count, token_count = shape
    mask = _read_mask(attention, specs, feeds, token_count)
    if mask is None or mask.ndim != 2 or len(mask) != row_count or mask.shape[1] < token_count:
        return unchanged
    if past_lengths is not None and len(past_lengths) != row_count:
        return unchanged
    is_token = _find_new_tokens(mask, token_count, past_lengths if attention.mask else None)
    if is_token.all() and not attention.has_bias:
        return AlignedFeeds(feeds, last_position, mask)

    aligned = dict(feeds)
    if not _is_right_padded(is_token).all():
        _check_can_reorder(attention, specs.values(), input_axes)
        order = _sort_tokens(is_token)
        aligned |= {name: _take_tokens(arrays[name], order, axis) for name, axis in input_axes.items()}
    if attention.mask:
        # With a past or a sliding cache, the op appends all new tokens, and it never accepts a row of length 0.
        # The padding that it stores is then beyond the row's length in the next step.
        appends_padding = mask.shape[1] > token_count or _fits_sliding_caches(attention, feeds, token_count)
        lengths = np.maximum(mask.sum(1) + ((~is_token).sum(1) if appends_padding else 0), 1)
        dtype = convert_feed(specs[attention.mask], feeds[attention.mask]).dtype
        aligned[attention.mask] = (np.arange(mask.shape[1]) < lengths[:, None]).astype(dtype)
    if is_token.all():
        return AlignedFeeds(aligned, last_position, mask)
    output_axes = _find_token_axes(attention, manifest.outputs)
    logits = {spec.name for spec in manifest.outputs if output_axes.get(spec.name) == 1 and len(spec.shape or ()) == 3}
    sliced_on_ranks = [name for name in last_position if name not in logits]
    return AlignedFeeds(aligned, sliced_on_ranks, mask, is_token, output_axes, logits & set(last_position))


def align_request(manifest: Manifest, feeds: Mapping[str, Value], last_position: Collection[str]) -> AlignedFeeds:
    """As `align_tokens`, for a stateless request. Without `last_position` it must match ONNX Runtime."""
    aligned = align_tokens(manifest, feeds, last_position)
    if (attention := manifest.ragged_attention) and attention.replaces_mask and aligned.mask is not None:
        axes = _find_token_axes(attention, [spec for spec in manifest.inputs if spec.name in feeds])
        for token_count in {size for name, axis in axes.items() for size in np.shape(feeds[name])[axis : axis + 1]}:
            _check_fused_mask(aligned.mask, token_count, can_reorder=bool(last_position))
    elif aligned.differs_from_unaligned and not last_position:
        warnings.warn(
            "The model's attention supports only right padding, so it attends to this batch's padding, as it does in "
            "ONNX Runtime. Pad on the right, or use Session.tie or last_position, which reorder the tokens.",
            stacklevel=4,
        )
    return aligned if last_position else AlignedFeeds(feeds, last_position)


def pad_mask(mask: Array, width: int, side: str | None) -> Array:
    """Return `mask` with at least `width` columns. New columns are False, on the right unless `side` is left."""
    missing = max(width - mask.shape[1], 0)
    return np.pad(mask, ((0, 0), (missing, 0) if side == "left" else (0, missing)))


def _check_fused_mask(mask: Array, token_count: int, can_reorder: bool) -> None:
    """Raise AssumptionError unless fused attention gives the source model's results for all tokens in `mask`.

    With `can_reorder`, `align_tokens` moves the padding among the new tokens, but never that among the cached ones.
    """
    if mask.ndim != 2:
        return
    past_width = max(mask.shape[1] - token_count, 0)
    has_past, is_token = past_width > 0, mask[:, past_width:]
    is_partly_padded = is_token.any(1) != is_token.all(1)
    if not _is_right_padded(mask[:, :past_width]).all():
        problem = "a row of the mask has padding before a cached token"
    elif not (can_reorder or _is_right_padded(mask).all()):
        problem = "a row of the mask has padding before a token"
    elif has_past and (is_partly_padded & _is_right_padded(mask)).any():  # such a row is read as a length
        problem = "the mask marks some of a row's new tokens as padding after cached tokens"
    elif has_past and token_count > 1 and len(mask) > 1:
        problem = f"each of {len(mask)} rows has {token_count} new tokens after cached tokens"
    else:
        return
    raise AssumptionError(
        f"The pass fuse_attention does not support this step: {problem}.\n"
        "Use Session.tie for padded rows, run the rows separately, or partition the model without the pass."
    )


def _read_mask(
    attention: RaggedAttention, specs: Mapping[str, IOSpec], feeds: Mapping[str, Value], token_count: int
) -> Array | None:
    if attention.mask and attention.mask in specs:
        mask: Array = convert_feed(specs[attention.mask], feeds[attention.mask]) != 0
        return mask
    if attention.last_indices and attention.last_indices in specs:
        lengths = convert_feed(specs[attention.last_indices], feeds[attention.last_indices]).reshape(-1, 1) + 1
        if lengths.max(initial=0) <= _MAX_ROW_LENGTH:
            return np.asarray(np.arange(lengths.max(initial=token_count)) < lengths)
    return None


def _fits_sliding_caches(attention: RaggedAttention, feeds: Mapping[str, Value], token_count: int) -> bool:
    """Return True if sliding caches are fed, and a prompt of `token_count` tokens evicts no entry from any."""
    shapes = [np.shape(feeds.get(name, ())) for name in attention.sliding_caches]
    return bool(shapes) and all(len(shape) > 2 and shape[-2] >= token_count for shape in shapes)


def _find_new_tokens(mask: Array, token_count: int, past_lengths: Array | None) -> Array:
    """Return a mask of the new tokens that are not padding.

    A row of `mask` has one of two forms. In that of transformers, its last columns describe the new tokens. In that of
    onnxruntime-genai, it is right-padded to the row's length after the step, and all new tokens count.
    """
    past_width = mask.shape[1] - token_count
    if not past_width:
        return mask
    is_length_only = _is_right_padded(mask)
    if past_lengths is not None:
        extends_cache = mask[:, :past_width].sum(1) == past_lengths
        if len(invalid_rows := np.flatnonzero(~extends_cache & ~is_length_only)):
            row = invalid_rows[0]
            raise InputError(
                f"Row {row} of the mask has {mask[row, :past_width].sum()} cached tokens, but the state has "
                f"{past_lengths[row]}. The model's attention reads only a row's length, so a mask cannot hide a token."
            )
        is_length_only &= ~extends_cache
    return np.where(is_length_only[:, None], True, mask[:, past_width:])


def _find_token_axes(attention: RaggedAttention, specs: Collection[IOSpec]) -> dict[str, int]:
    """Return the axis of the new tokens for each tensor that has one. The batch axis precedes it."""
    return {
        spec.name: axis
        for spec in specs
        if spec.shape and len(spec.shape) <= _MAX_TOKEN_TENSOR_RANK
        for axis in range(1, len(spec.shape))
        if spec.shape[axis - 1 : axis + 1] == attention.query_dims
    }


def _check_can_reorder(attention: RaggedAttention, specs: Collection[IOSpec], token_axes: Collection[str]) -> None:
    token_dim = attention.query_dims[1]
    for spec in specs:
        if isinstance(token_dim, str) and spec.find_axis(token_dim) is not None and spec.name not in token_axes:
            raise InputError(
                f"The model's attention supports only right padding, and input '{spec.name}' cannot be reordered "
                f"by row.\nPad '{attention.mask}' and the tokens on the right."
            )


def _is_right_padded(mask: Array) -> Array:
    return np.asarray((mask[:, :-1] >= mask[:, 1:]).all(1))


def _sort_tokens(is_token: Array) -> Array:
    return np.argsort(~is_token, axis=1, kind="stable")


def _take_tokens(array: Array, indices: Array, axis: int) -> Array:
    """Gather `indices` of the shape [batch, tokens] along `axis`."""
    selection: tuple[Any, ...] = (*[slice(None)] * (axis - 1), np.arange(len(indices))[:, None], indices)
    return np.asarray(array[selection])
