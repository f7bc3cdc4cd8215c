"""The values that programs compute, and their serialization as JSON plus raw bytes for other processes."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
# As in ONNX Runtime: an array, a list for a sequence, a dict for a map, None for an empty optional.
type Value = Any

_ALIGNMENT = 64


@lru_cache(64)
def parse_dtype(name: str) -> np.dtype[Any]:
    """Return the dtype called `name`: a type of numpy or ml_dtypes, or "string". Raise TypeError if it is unknown."""
    try:
        return np.dtype(object if name == "string" else name)
    except TypeError:
        import ml_dtypes  # imported lazily: it is slow to import and seldom needed

        return np.dtype(getattr(ml_dtypes, name, name))


def is_ml_dtype(dtype: np.dtype[Any]) -> bool:
    """Return True if `dtype` is from ml_dtypes: bfloat16, and the types of at most 8 bits that numpy lacks."""
    return dtype.type.__module__ == "ml_dtypes"


class SerializedValue:
    """A value, split into a JSON-compatible `description` and `size` bytes that hold its numeric arrays."""

    def __init__(self, value: Value) -> None:
        self.size = 0
        self._arrays: list[tuple[int, Array]] = []
        self.description = self._describe_value(value)

    def write(self, buffer: Any) -> list[Array]:
        """Copy the numeric arrays into `buffer`, and return the copies as views of it."""
        copies = [np.ndarray(array.shape, array.dtype, buffer, offset) for offset, array in self._arrays]
        for copy, (_, array) in zip(copies, self._arrays):
            copy[...] = array
        return copies

    def _describe_value(self, value: Value) -> list[Any]:
        if not isinstance(value, np.ndarray):
            if isinstance(value, list):
                return ["list", [self._describe_value(item) for item in value]]
            if isinstance(value, Mapping):
                return ["dict", [[key, self._describe_value(item)] for key, item in value.items()]]
            if not isinstance(value, np.generic):
                return ["plain", value]
        array = np.asarray(value)
        if array.dtype.kind in "OU":
            return ["strings", array.shape, array.ravel().tolist()]
        offset = self.size
        self._arrays.append((offset, array))
        self.size += -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT
        return ["array", array.shape, _format_dtype(array.dtype), offset]


@lru_cache(64)
def _format_dtype(dtype: np.dtype[Any]) -> str:
    return dtype.name if is_ml_dtype(dtype) else dtype.str


def deserialize_value(description: list[Any], buffer: Any) -> Value:
    """Rebuild a value from the `description` of a `SerializedValue`. Its numeric arrays are views of `buffer`."""
    match description:
        case ["array", shape, dtype, offset]:
            return np.ndarray(shape, parse_dtype(dtype), buffer, offset)
        case ["strings", shape, items]:
            return np.array(items, object).reshape(shape)
        case ["list", items]:
            return [deserialize_value(item, buffer) for item in items]
        case ["dict", items]:
            return {key: deserialize_value(item, buffer) for key, item in items}
    return description[1]
