"""Support for ONNX map types, which `onnx_ir` lacks. It sees an opaque type whose name encodes the map type."""

from collections.abc import Iterator
from copy import deepcopy

import onnx
import onnx_ir as ir

from autoparallel.onnx_graph.traversal import get_model_graphs

_DOMAIN = "ai.autoparallel.map"


def from_proto(model: onnx.ModelProto) -> ir.Model:
    """Convert `model` as `onnx_ir.from_proto` does, but accept map types."""
    if any(_get_element_type(value_type).HasField("map_type") for value_type in _iter_non_tensor_types(model)):
        model = deepcopy(model)
        for value_type in _iter_non_tensor_types(model):
            _encode_map(value_type)
    return ir.from_proto(model)


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """Convert `model` as `onnx_ir.to_proto` does, and restore its map types."""
    proto: onnx.ModelProto = ir.to_proto(model)
    for value_type in _iter_non_tensor_types(proto):
        _decode_map(value_type)
    return proto


def deserialize_type(data: bytes) -> ir.TypeProtocol | None:
    _encode_map(value_type := onnx.TypeProto.FromString(data))
    return ir.serde.deserialize_type_proto_for_type(value_type)


def serialize_type(value_type: ir.TypeProtocol) -> bytes:
    _decode_map(proto := ir.serde.serialize_type(value_type))
    return bytes(proto.SerializeToString())


def _iter_non_tensor_types(model: onnx.ModelProto) -> Iterator[onnx.TypeProto]:
    declarations = [function.value_info for function in model.functions]
    for graph in get_model_graphs(model):
        declarations += graph.input, graph.output, graph.value_info
    return (value.type for values in declarations for value in values if not value.type.HasField("tensor_type"))


def _get_element_type(value_type: onnx.TypeProto) -> onnx.TypeProto:
    while (which := value_type.WhichOneof("value")) in ("sequence_type", "optional_type"):
        value_type = getattr(value_type, which).elem_type
    return value_type


def _encode_map(value_type: onnx.TypeProto) -> None:
    if (inner := _get_element_type(value_type)).HasField("map_type"):
        encoded = inner.map_type.SerializeToString().hex()
        inner.opaque_type.domain, inner.opaque_type.name = _DOMAIN, encoded


def _decode_map(value_type: onnx.TypeProto) -> None:
    if (inner := _get_element_type(value_type)).opaque_type.domain == _DOMAIN:
        inner.map_type.CopyFrom(onnx.TypeProto.Map.FromString(bytes.fromhex(inner.opaque_type.name)))
