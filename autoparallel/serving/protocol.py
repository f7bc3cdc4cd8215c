"""Requests and responses of the Open Inference Protocol, with Triton's extension for binary tensors.

A body is a JSON header, followed by the little-endian data of the tensors that have a `binary_data_size`, in order.
"""

import json
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from numpy.lib.array_utils import byte_bounds

from autoparallel.errors import AutoParallelError, InputError
from autoparallel.formats.json_decoding import Natural
from autoparallel.formats.manifest import IOSpec
from autoparallel.formats.values import Array, Value, parse_dtype
from autoparallel.serving.json_tensors import MAX_DIM_COUNT, decode_elements, encode_elements, replace_bare_constants

HEADER_LENGTH = "Inference-Header-Content-Length"
_DTYPES = {
    "BOOL": "bool",
    **{f"{sign}INT{bits}": f"{sign.lower()}int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "BYTES": "string",
}
_DATATYPES = {dtype: datatype for datatype, dtype in _DTYPES.items()}
_STRING_LENGTH = struct.Struct("<I")
_MAX_TENSOR_COUNT = 16384
_MAX_EMPTY_EXTENT = 1 << 24  # the product of an empty tensor's nonzero dims, which the body's size does not bound
_NULL = msgspec.Raw(b"null")

type _Name = Annotated[str, msgspec.Meta(max_length=4096)]
type _Dim = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class _Parameters(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An unknown parameter of a tensor is refused, since the client may expect it to change the result."""

    content_type: Literal["np", "str"] = "np"  # MLServer's names for an array of numbers or of UTF-8 strings


class _InputParameters(_Parameters, frozen=True):
    binary_data_size: Natural | None = None


class _OutputParameters(_Parameters, frozen=True):
    binary_data: bool | None = None
    last_position: bool = False
    classification: int = 0


class _RequestParameters(msgspec.Struct, frozen=True):
    """Unknown parameters are ignored, as in Triton: its scheduling hints, and custom parameters such as a trace id."""

    binary_data_output: bool = False
    sequence_id: int | str = 0
    sequence_start: bool = False
    sequence_end: bool = False
    last_position: bool = False


class _Input(msgspec.Struct, frozen=True):
    name: _Name
    shape: msgspec.Raw
    datatype: _Name
    data: msgspec.Raw = _NULL
    parameters: _InputParameters = _InputParameters()


class _Output(msgspec.Struct, frozen=True):
    name: _Name
    parameters: _OutputParameters = _OutputParameters()


class _Header(msgspec.Struct, frozen=True):
    inputs: Annotated[list[_Input], msgspec.Meta(max_length=_MAX_TENSOR_COUNT)]
    outputs: Annotated[list[_Output], msgspec.Meta(max_length=_MAX_TENSOR_COUNT)] | None = None
    id: str | None = None
    parameters: _RequestParameters = _RequestParameters()


_HEADER_DECODER = msgspec.json.Decoder(_Header)
_SHAPE_DECODER = msgspec.json.Decoder(tuple[_Dim, ...])


@dataclass(frozen=True)
class InferenceRequest:
    id: str | None
    feeds: dict[str, Array]
    outputs: dict[str, bool]  # output name -> whether binary data is requested
    last_position: list[str]


def is_servable(spec: IOSpec) -> bool:
    """Return True if the protocol has a datatype for `spec`. It has none for containers, float8 or 4-bit types."""
    return spec.dtype in _DATATYPES


def build_tensor_metadata(spec: IOSpec) -> dict[str, Any]:
    """Return the metadata for `spec`. An unknown number of dims is reported as `[-1]`, since `[]` means a scalar."""
    shape = [-1] if spec.shape is None else [size if isinstance(size, int) else -1 for size in spec.shape]
    return {"name": spec.name, "datatype": _DATATYPES[str(spec.dtype)], "shape": shape}


def build_tensor_config(spec: IOSpec) -> dict[str, Any]:
    """Return the entry for `spec` in Triton's model configuration."""
    metadata = build_tensor_metadata(spec)
    data_type = "TYPE_STRING" if spec.dtype == "string" else f"TYPE_{metadata['datatype']}"
    return {"name": spec.name, "data_type": data_type, "dims": metadata["shape"], "is_shape_tensor": False}


def read_request(body: bytes, header_length: str | None, all_outputs: Sequence[str]) -> InferenceRequest:
    """Decode an inference request, in time and memory proportional to the length of `body`.

    `header_length` is the value of the HTTP header `HEADER_LENGTH`. `all_outputs` applies if the request names none.
    """
    try:
        end = len(body) if header_length is None else int(header_length)
        if not 0 <= end <= len(body):
            raise ValueError(f"its {HEADER_LENGTH} is {end}, and its body has {len(body)} bytes")
        header_text = replace_bare_constants(body[:end])
        header = _HEADER_DECODER.decode(header_text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The request cannot be read: {error}.") from error
    _check_supported(header)
    feeds, rest = {}, memoryview(body)[end:]
    for tensor in header.inputs:
        data_text = None if tensor.data == _NULL else body[_locate_view(tensor.data, header_text)]
        try:
            feeds[tensor.name], rest = _read_tensor(tensor, data_text, rest)
        except (ValueError, OverflowError, struct.error) as error:
            raise InputError(f"The input '{tensor.name}' cannot be read: {error}.") from error
    if rest:
        raise InputError(f"The request ends with {len(rest)} bytes that belong to no input.")
    requested = {output.name: output.parameters for output in header.outputs or map(_Output, all_outputs)}
    if not requested:
        raise InputError("The protocol has no datatype for any output of this model.")
    outputs = {
        name: header.parameters.binary_data_output if parameters.binary_data is None else parameters.binary_data
        for name, parameters in requested.items()
    }
    last_position = [name for name, parameters in requested.items() if parameters.last_position]
    return InferenceRequest(header.id, feeds, outputs, last_position)


def _check_supported(header: _Header) -> None:
    """Raise InputError if `header` repeats a tensor or asks for a feature of Triton that this server lacks."""
    for name in ("sequence_id", "sequence_start", "sequence_end"):
        if getattr(header.parameters, name):
            raise InputError(
                f"The parameter {name} is not supported: the server keeps no state between requests.\n"
                "Send the state as inputs of each request."
            )
    if header.parameters.last_position:
        raise InputError("last_position is a parameter of an output, and not of the request.")
    for output in header.outputs or ():
        if output.parameters.classification:
            raise InputError(f"The parameter classification of the output '{output.name}' is not supported.")
    for kind, tensors in (("input", header.inputs), ("output", header.outputs or ())):
        names = set[str]()
        for tensor in tensors:
            if tensor.name in names:
                raise InputError(f"The {kind} '{tensor.name}' is given twice.")
            names.add(tensor.name)


def _locate_view(view: msgspec.Raw, text: bytes) -> slice:
    """Return the range of `text` that `view` covers. A decoded Raw shares the memory of the decoder's input."""
    view_address, text_address = (byte_bounds(np.frombuffer(buffer, np.uint8))[0] for buffer in (view, text))
    return slice(view_address - text_address, view_address - text_address + len(view))


def write_response(model: str, request: InferenceRequest, results: Sequence[Value]) -> tuple[bytes, int | None]:
    """Encode `results`. Return the body, and the length of its JSON header if binary data follows that."""
    id_field = {} if request.id is None else {"id": request.id}
    header = [_encode_open_object({"model_name": model, "model_version": "1", **id_field}), b', "outputs": [']
    tensors, separator = [], b""
    for (name, is_binary), array in zip(request.outputs.items(), results):
        datatype = _DATATYPES.get("string" if array.dtype.hasobject else array.dtype.name)
        if datatype is None:
            raise AutoParallelError(f"The protocol has no type for the output '{name}', which is {array.dtype}.")
        header += [separator, _encode_open_object({"name": name, "datatype": datatype, "shape": array.shape})]
        if is_binary:
            tensors.append(_encode_binary(array))
            header.append(b', "parameters": {"binary_data_size": %d}}' % len(tensors[-1]))
        else:
            header += [b', "data": [', *encode_elements(array.ravel()), b"]}"]
        separator = b", "
    header.append(b"]}")
    return b"".join([*header, *tensors]), sum(map(len, header)) if tensors else None


def _encode_open_object(members: dict[str, Any]) -> bytes:
    """Encode `members` as a JSON object without its closing brace."""
    return json.dumps(members).removesuffix("}").encode()


def _read_tensor(tensor: _Input, data_text: bytes | None, rest: memoryview) -> tuple[Array, memoryview]:
    """Decode `tensor` from the JSON `data_text` or from the start of `rest`. Also return the remainder of `rest`."""
    if tensor.datatype not in _DTYPES:
        raise ValueError(f"there is no datatype {tensor.datatype!r}; there are {', '.join(_DTYPES)}")
    dtype, size = parse_dtype(_DTYPES[tensor.datatype]), tensor.parameters.binary_data_size
    shape = _decode_shape(bytes(tensor.shape))
    if size is None and data_text is not None:
        elements, size = decode_elements(data_text, dtype), 0
    elif size is None or data_text is not None:
        raise ValueError("it needs either data or a binary_data_size")
    elif size <= len(rest):
        elements = _decode_binary(rest[:size], dtype)
    else:
        raise ValueError(f"its binary_data_size is {size}, and {len(rest)} bytes are left")
    if elements.size != math.prod(shape):
        raise ValueError(f"it has {elements.size} elements, which do not match the shape {list(shape)}")
    return elements.reshape(shape), rest[size:]


def _decode_shape(text: bytes) -> tuple[int, ...]:
    if text.count(b",") >= MAX_DIM_COUNT:
        raise ValueError(f"its shape has more than {MAX_DIM_COUNT} dims")
    try:
        shape: tuple[int, ...] = _SHAPE_DECODER.decode(text)
    except msgspec.DecodeError as error:
        raise ValueError(f"in its shape: {error}") from None
    if 0 in shape and math.prod(filter(None, shape)) > _MAX_EMPTY_EXTENT:
        raise ValueError(f"the nonzero dims of the empty shape {list(shape)} exceed {_MAX_EMPTY_EXTENT:,} in all")
    return shape


def _decode_binary(data: memoryview, dtype: np.dtype[Any]) -> Array:
    if dtype.kind == "b":
        return np.frombuffer(data, np.uint8).astype(bool)
    if not dtype.hasobject:
        return np.frombuffer(data, dtype)
    strings, offset = [], 0
    while offset < len(data):
        (length,), start = _STRING_LENGTH.unpack_from(data, offset), offset + _STRING_LENGTH.size
        if (offset := start + length) > len(data):
            raise ValueError("its last string is truncated")
        strings.append(str(data[start:offset], "utf-8"))
    return np.array(strings, object)


def _encode_binary(array: Array) -> bytes:
    if not array.dtype.hasobject:
        return array.tobytes()
    return b"".join(_STRING_LENGTH.pack(len(text)) + text for text in map(str.encode, array.flat))
