"""Converts tensor data from and to JSON text in chunks, so that no Python object exists for every number at once."""

import json
import re
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
import numpy as np

from autoparallel.formats.values import Array

MAX_DIM_COUNT = 64  # numpy's limit
_DECODE_CHUNK_BYTES = 1 << 16
_ENCODE_CHUNK_ELEMENTS = 4096  # `json` holds the GIL while it encodes a chunk
_BARE_CONSTANT = re.compile(rb'(?<!["-])(NaN|-?Infinity)')
_ALL_BUT_PUNCTUATION = bytes(set(range(256)) - set(b"[],"))
_FLOAT_DECODER = msgspec.json.Decoder(list[float | Literal["NaN", "Infinity", "-Infinity"]])
_DECODERS: dict[str, msgspec.json.Decoder[Any]] = {  # by numpy's dtype kind
    "b": msgspec.json.Decoder(list[bool]),
    "i": msgspec.json.Decoder(list[int]),
    "u": msgspec.json.Decoder(list[int]),
    "O": msgspec.json.Decoder(list[str]),
}


def encode_elements(elements: Array) -> Iterator[bytes]:
    """Yield the text between the brackets of a JSON array for the vector `elements`.

    RFC 8259 has no non-finite numbers, so they become the strings "NaN", "Infinity" and "-Infinity".
    """
    for start in range(0, elements.size, _ENCODE_CHUNK_ELEMENTS):
        chunk = elements[start : start + _ENCODE_CHUNK_ELEMENTS]
        text = json.dumps(chunk.tolist(), separators=(",", ":"))[1:-1].encode()
        if not elements.dtype.hasobject:
            text = _quote_constants(text)
        yield b"," + text if start else text


def decode_elements(text: bytes, dtype: np.dtype[Any]) -> Array:
    """Return the elements of the flat or nested JSON array `text` as a vector of `dtype`, in row-major order.

    `text` must be valid JSON apart from a bare NaN or Infinity. Raises ValueError or OverflowError for wrong elements.
    """
    structure = _mask_strings(text)
    if b"{" in structure:
        raise ValueError("data contains a JSON object")
    _check_rectangular(structure.translate(None, _ALL_BUT_PUNCTUATION))
    if not structure.strip(b"[], \t\r\n"):
        return np.empty(0, dtype)
    elements, element_count, start = np.empty(structure.count(b",") + 1, dtype), 0, 0
    while start < len(text):
        comma = structure.find(b",", start + _DECODE_CHUNK_BYTES)
        end = len(text) if comma < 0 else comma
        codes = _view_bytes(structure)[start:end]
        is_bracket = (codes == ord("[")) | (codes == ord("]"))
        try:
            chunk = _decode_chunk(_view_bytes(text)[start:end][~is_bracket].tobytes(), dtype)
        except msgspec.DecodeError as error:
            raise ValueError(f"in the flattened data from index {element_count}: {error}") from None
        elements[element_count : element_count + chunk.size] = chunk
        element_count, start = element_count + chunk.size, end + 1
    if element_count != elements.size:
        raise ValueError("data has nested arrays of different lengths")
    return elements


def replace_bare_constants(text: bytes) -> bytes:
    """Replace each NaN and Infinity outside strings by a number of the same length, so that offsets stay valid.

    Python's `json` and tritonclient write these tokens, and msgspec cannot skip them.
    """
    if b"NaN" not in text and b"Infinity" not in text:
        return text
    structure = _view_bytes(_mask_strings(text).replace(b"NaN", b"0.0").replace(b"Infinity", b"0.000000"))
    return np.where(structure == ord('"'), _view_bytes(text), structure).tobytes()


def _view_bytes(text: bytes) -> Array:
    return np.frombuffer(text, np.uint8)


def _mask_strings(text: bytes) -> bytes:
    """Return `text` with every byte of every JSON string replaced by a quotation mark."""
    if b'"' not in text:
        return text
    is_in_string = _view_bytes(text.replace(b"\\\\", b"__").replace(b'\\"', b"__")) == ord('"')
    np.logical_xor.accumulate(is_in_string, out=is_in_string)
    return np.where(is_in_string, np.uint8(ord('"')), _view_bytes(text)).tobytes()


def _check_rectangular(punctuation: bytes) -> None:
    """Raise ValueError unless the brackets and commas in `punctuation` form arrays of equal length at each depth."""
    depth = len(punctuation) - len(punctuation.lstrip(b"["))
    if depth > MAX_DIM_COUNT:
        raise ValueError(f"data is nested {depth} deep, and the limit is {MAX_DIM_COUNT}")
    item = b""
    for level in range(1, depth + 1):
        # The first array of each level ends at the first run of `level` closing brackets.
        array = punctuation[depth - level : punctuation.find(b"]" * level) + level]
        item_count = (len(array) - 1) // (len(item) + 1)
        if array != b"[%b%b]" % ((item + b",") * (item_count - 1), item):
            raise ValueError("data has nested arrays of different lengths")
        item = array
    if item != punctuation:
        raise ValueError("data has nested arrays of different lengths")


def _decode_chunk(text: bytes, dtype: np.dtype[Any]) -> Array:
    """Decode the comma-separated elements in `text`. numpy alone would truncate 1.5 to an integer and parse "1"."""
    if decoder := _DECODERS.get(dtype.kind):
        return np.array(decoder.decode(b"[%b]" % text), dtype)
    numbers = np.array(_FLOAT_DECODER.decode(b"[%b]" % _quote_constants(text)), np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = numbers.astype(dtype)
    if (has_overflowed := np.isinf(rounded) & np.isfinite(numbers)).any():
        raise OverflowError(f"{numbers[has_overflowed][0]} overflows {dtype}")
    return rounded


def _quote_constants(text: bytes) -> bytes:
    return _BARE_CONSTANT.sub(rb'"\1"', text) if b"N" in text or b"I" in text else text
