"""Validates, shifts and counts the labels of a cross-entropy."""

import numpy as np

from autoparallel.errors import InputError
from autoparallel.formats.training import IGNORED_LABEL, LossSpec
from autoparallel.formats.values import Array


def shift_labels(labels: Array, axis: int) -> Array:
    """Return the label of position t + 1 at position t of `axis`. The last position is ignored."""
    shifted = np.full_like(labels, IGNORED_LABEL)
    np.moveaxis(shifted, axis, 0)[:-1] = np.moveaxis(labels, axis, 0)[1:]
    return shifted


def count_labels(labels: Array, class_count: int | None) -> int:
    """Return the number of labels that are not ignored. Raise InputError if one is not below `class_count`."""
    counted = labels[labels != IGNORED_LABEL]
    if (invalid := counted[(counted < 0) | (counted >= (class_count or np.inf))]).size:
        allowed = f"from 0 to {class_count - 1}" if class_count else "at least 0"
        raise InputError(f"The label {invalid[0]} is out of range: labels must be {allowed}, or {IGNORED_LABEL}.")
    return int(counted.size)


def check_labels_are_shifted(labels: Array, token_ids: Array, axis: int, loss: LossSpec) -> None:
    """Raise InputError if every counted label is the token at its own position of `axis`, and not the next token."""
    if labels.shape != token_ids.shape:
        return
    is_counted, next_ids = labels != IGNORED_LABEL, shift_labels(token_ids.astype(np.int64), axis)
    is_copy = (labels == token_ids)[is_counted].all()
    if is_copy and (labels != next_ids)[is_counted & (next_ids != IGNORED_LABEL)].any():
        raise InputError(
            f"The labels equal '{loss.decoder_input}', so {loss} would train this decoder to repeat its input.\n"
            f"Partition with --train causal-lm:{loss.output}, which shifts the labels by one position."
        )
