"""Parses a model file without loading its weights, which become external data that points into the file itself.

Protobuf can parse only complete messages. So this module skips large `raw_data` fields by their lengths, and passes the
remaining bytes to protobuf.
"""

from mmap import mmap

import onnx
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError

MODEL_FILE_LOCATION = "<the model's file>"
"""The external-data location of a tensor whose data is in the model file."""
MIN_LAZY_BYTES = 2**14
"""Shorter fields are parsed normally."""

_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
_TENSOR_CONTAINERS = {f"onnx.{kind}Proto" for kind in ("Function", "Graph", "Node", "Attribute", "Tensor")}
_MAX_DEPTH = 100  # protobuf's limit; it reports deeper nesting itself


def parse_without_weights(data: mmap | bytes) -> onnx.ModelProto:
    return onnx.load_model_from_string(_strip_weights(data, 0, len(data), onnx.ModelProto.DESCRIPTOR, 0))


def _strip_weights(data: mmap | bytes, position: int, end: int, descriptor: Descriptor, depth: int) -> bytes:
    """Return the message in `data[position:end]`, with each large `raw_data` replaced by a reference to it."""
    parts, copied_to, external_data = [], position, None
    while position < end:
        field_start = position
        tag, tag_end = _decode_varint(data, position, end)
        start, position = _find_payload(data, tag & 7, tag_end, end)
        if position - start < MIN_LAZY_BYTES or not (field := descriptor.fields_by_number.get(tag >> 3)):
            continue
        if field.full_name == "onnx.TensorProto.raw_data":
            parts.append(data[copied_to:field_start])
            copied_to = position
            external_data = {"location": MODEL_FILE_LOCATION, "offset": start, "length": position - start}
        elif field.message_type and field.message_type.full_name in _TENSOR_CONTAINERS and depth < _MAX_DEPTH:
            inner = _strip_weights(data, start, position, field.message_type, depth + 1)
            parts += data[copied_to:tag_end], _encode_varint(len(inner)), inner
            copied_to = position
    stripped = b"".join([*parts, data[copied_to:end]])
    return _serialize_as_external(onnx.TensorProto.FromString(stripped), external_data) if external_data else stripped


def _serialize_as_external(tensor: onnx.TensorProto, external_data: dict[str, object]) -> bytes:
    if tensor.data_location != tensor.EXTERNAL:
        tensor.data_location = tensor.EXTERNAL
        del tensor.external_data[:]
        for key, value in external_data.items():
            tensor.external_data.add(key=key, value=str(value))
    return bytes(tensor.SerializeToString())


def _find_payload(data: mmap | bytes, wire_type: int, start: int, end: int) -> tuple[int, int]:
    """Return the start and the end of the value of a field whose tag ends at `start`."""
    if wire_type == _VARINT:
        return start, _decode_varint(data, start, end)[1]
    length = _FIXED_BYTES.get(wire_type)
    if wire_type == _DELIMITED:
        length, start = _decode_varint(data, start, end)
    if length is None or start + length > end:
        raise DecodeError("a field is malformed or truncated")
    return start, start + length


def _decode_varint(data: mmap | bytes, start: int, end: int) -> tuple[int, int]:
    """Return the varint at `start`, and the position after it."""
    number = 0
    for position in range(start, min(start + 10, end)):
        number |= (data[position] & 0x7F) << 7 * (position - start)
        if data[position] < 0x80:
            return number, position + 1
    raise DecodeError("a varint is malformed or truncated")


def _encode_varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _encode_varint(number >> 7)
