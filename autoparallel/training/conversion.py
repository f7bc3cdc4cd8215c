"""Converts training data to the types of the model's inputs, unless a value would be lost."""

import warnings
from contextlib import suppress

import numpy as np

from autoparallel.errors import InputError
from autoparallel.formats.manifest import IOSpec
from autoparallel.formats.model_io import convert_feed
from autoparallel.formats.values import Array, Value, parse_dtype


def convert_input(spec: IOSpec, value: Value) -> Value:
    """Return `value` in the type of the input `spec`.

    Floats may be rounded to a narrower float type, but may not overflow. Every other conversion must be exact.
    """
    if spec.dtype in (None, "string"):
        return convert_feed(spec, value)
    if isinstance(value, list | tuple | int | float | np.generic):
        with suppress(ValueError):  # `convert_feed` reports a ragged list
            value = np.asarray(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.dtype.name != spec.dtype:
        value = _convert_array(spec.name, value, parse_dtype(str(spec.dtype)))
    return convert_feed(spec, value)


def _convert_array(name: str, array: Array, dtype: np.dtype) -> Array:
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        converted = array.astype(dtype)
        if array.dtype.kind == "f" and "float" in dtype.name:
            is_lost = np.isfinite(array) & ~np.isfinite(converted)
        else:
            is_lost = (converted != array) | (converted.astype(array.dtype) != array)
    if is_lost.any():
        raise InputError(
            f"The input '{name}' is {array.dtype}, but the model takes {dtype}, "
            f"which cannot represent its value {array[is_lost][0]}."
        )
    return converted
