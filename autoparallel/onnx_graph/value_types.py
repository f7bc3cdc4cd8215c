"""Queries and constructs the types of values in a protobuf graph."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, TypeProto, ValueInfoProto, helper

from autoparallel.formats.values import is_ml_dtype
from autoparallel.onnx_graph.traversal import get_subgraphs, walk_graphs

NO_TENSOR = -1  # the element type reported for a sequence, an optional or a map
_PACKED_TYPES = frozenset(
    map(TensorProto.DataType.Value, ("INT2", "UINT2", "INT4", "UINT4", "FLOAT4E2M1", "FLOAT6E2M3", "FLOAT6E3M2"))
)


def get_declared_types(graph: GraphProto) -> dict[str, TypeProto]:
    """Return the declared types in `graph` and its subgraphs, keeping only the dims that ONNX Runtime may enforce.

    Static dims enable its fusions. Shapes are dropped from subgraph inputs, control-flow outputs and graph outputs,
    because they are often valid for only one iteration or one branch.
    """
    types = {}
    shape_varies: set[str] = set()
    for block in _walk_standard_graphs(graph):
        for value in (*block.output, *block.value_info, *block.input):
            if has_element_type(value.type):
                types[value.name] = value.type
        for node in block.node:
            for body in () if node.domain else get_subgraphs(node):
                shape_varies.update(node.output, (value.name for value in body.input))
    shape_varies.update({value.name for value in graph.output} - {value.name for value in graph.input})
    return {name: (strip_shape if name in shape_varies else _strip_symbolic_dims)(types[name]) for name in types}


def _walk_standard_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """Skip subgraphs of non-standard ops, which keep their input and output names and so may shadow outer values."""
    yield graph
    for body in (body for node in graph.node if not node.domain for body in get_subgraphs(node)):
        yield from _walk_standard_graphs(body)


def walk_value_infos(graph: GraphProto) -> Iterator[ValueInfoProto]:
    """Yield the inputs, outputs and `value_info` entries of `graph` and of all nested subgraphs."""
    return (value for block in walk_graphs(graph) for value in (*block.input, *block.output, *block.value_info))


def has_element_type(value_type: TypeProto) -> bool:
    variant = value_type.WhichOneof("value")
    if variant in ("sequence_type", "optional_type"):
        return has_element_type(getattr(value_type, variant).elem_type)
    return bool(value_type.tensor_type.elem_type) if variant == "tensor_type" else variant is not None


def make_tensor_type(element_type: int) -> TypeProto:
    return helper.make_tensor_type_proto(element_type, None)


def strip_shape(value_type: TypeProto) -> TypeProto:
    match value_type.WhichOneof("value"):
        case "tensor_type":
            return make_tensor_type(value_type.tensor_type.elem_type)
        case "sequence_type":
            return helper.make_sequence_type_proto(strip_shape(value_type.sequence_type.elem_type))
        case "optional_type":
            return helper.make_optional_type_proto(strip_shape(value_type.optional_type.elem_type))
    return value_type


def _strip_symbolic_dims(value_type: TypeProto) -> TypeProto:
    if not value_type.tensor_type.HasField("shape"):
        return strip_shape(value_type)
    dims = [dim.dim_value if dim.dim_value > 0 else None for dim in value_type.tensor_type.shape.dim]
    return helper.make_tensor_type_proto(value_type.tensor_type.elem_type, dims)


def parse_type(text: str) -> TypeProto:
    """Parse a type in ONNX Runtime's notation, such as `seq(tensor(float))`."""
    constructor, _, argument = text.removesuffix(")").partition("(")
    match constructor:
        case "seq":
            return helper.make_sequence_type_proto(parse_type(argument))
        case "optional":
            return helper.make_optional_type_proto(parse_type(argument))
        case "map":
            key, _, value = argument.partition(",")
            return helper.make_map_type_proto(TensorProto.DataType.Value(key.upper()), parse_type(value))
    return make_tensor_type(TensorProto.DataType.Value(argument.upper()))


def get_dtype(value_type: TypeProto) -> np.dtype[Any]:
    return helper.tensor_dtype_to_np_dtype(value_type.tensor_type.elem_type)


def is_narrow_tensor(value_type: TypeProto) -> bool:
    return value_type.HasField("tensor_type") and is_ml_dtype(get_dtype(value_type))


def is_packed_tensor(value_type: TypeProto) -> bool:
    """Return True if ONNX Runtime bit-packs the elements of this type, to each of which numpy gives a whole byte."""
    return value_type.tensor_type.elem_type in _PACKED_TYPES


def get_element_types(graph: GraphProto) -> dict[str, int]:
    """Return the element type of each value in `graph` and its subgraphs that has a declared type."""
    types: dict[str, int] = {}
    for block in walk_graphs(graph):
        types |= {tensor.name: tensor.data_type for tensor in block.initializer}
        for value in (*block.value_info, *block.input, *block.output):
            if value.type.WhichOneof("value") not in (None, "tensor_type"):
                types[value.name] = NO_TENSOR
            elif value.type.tensor_type.elem_type:
                types[value.name] = value.type.tensor_type.elem_type
    return types


def get_payload(node: NodeProto) -> list[str]:
    """Return the names of the tensors that the communication node `node` sends or receives."""
    return [*node.input[:1], *(() if node.op_type == "Send" else node.output)]


def get_payload_type(node: NodeProto, types: Mapping[str, int]) -> int:
    """Return the element type that the communication node `node` transfers, or UNDEFINED if `types` lacks it."""
    return next((types[name] for name in get_payload(node) if name in types), TensorProto.UNDEFINED)
