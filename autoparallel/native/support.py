"""Decides which tensors the op library can transfer, in which type, and over which transport."""

from dataclasses import dataclass

from onnx import ModelProto, NodeProto, TensorProto

from autoparallel.formats.communication import DOMAIN, TRANSFER_OPS
from autoparallel.onnx_graph import traversal, value_types
from autoparallel.sharding import ProcessMesh
from autoparallel.sharding.roles import get_pipeline_group

_MAX_DIMS = 16


def _parse_types(names: str) -> frozenset[int]:
    return frozenset(map(TensorProto.DataType.Value, names.split()))


_HALF_TYPES = _parse_types("FLOAT16 BFLOAT16")
_NCCL_SUM_TYPES = _HALF_TYPES | _parse_types("FLOAT DOUBLE INT8 UINT8 INT32 UINT32")
_HOST_TYPES = _parse_types("INT64 BOOL")  # sizes and conditions, which stay on the host
NATIVE_TYPES = _NCCL_SUM_TYPES | _HOST_TYPES | _parse_types("INT16 UINT16 UINT64")
_FLOAT8_TYPES = _parse_types("FLOAT8E4M3FN FLOAT8E4M3FNUZ FLOAT8E5M2 FLOAT8E5M2FNUZ")
_PACKED_INTEGERS = _parse_types("INT4 UINT4 INT2 UINT2")
_SUPPORTED_TYPES = NATIVE_TYPES | _FLOAT8_TYPES | _PACKED_INTEGERS


def _is_reduction(node: NodeProto) -> bool:
    return node.op_type in ("AllReduce", "ReduceScatter")


@dataclass(frozen=True)
class NcclPolicy:
    """Decides which of a rank's communication uses NCCL. The rest uses MPI."""

    pipeline_ranks: tuple[int, ...]  # this rank, and its counterparts in the other stages

    @classmethod
    def from_backend(cls, backend: str, mesh: ProcessMesh, rank: int) -> NcclPolicy | None:
        return cls(get_pipeline_group(mesh, rank)) if backend == "nccl" else None

    def is_supported(self, node: NodeProto, element_type: int) -> bool:
        attributes = traversal.get_attributes(node)
        if _is_reduction(node):  # NCCL does not specify how max and min treat NaN
            return attributes.get("op", b"sum") == b"sum" and element_type in _NCCL_SUM_TYPES
        # An NCCL send blocks until it is received. Pipeline stages agree on the order of their messages, but in a
        # halo exchange all ranks send first.
        may_deadlock = node.op_type in ("Send", "Recv") and not set(attributes["group"]) <= set(self.pipeline_ranks)
        return element_type in _SUPPORTED_TYPES - _HOST_TYPES and not may_deadlock


def get_wire_type(node: NodeProto, element_type: int, on_device: bool) -> int:
    """Return the element type in which `node` transfers tensors of `element_type`."""
    if element_type in _PACKED_INTEGERS:
        return TensorProto.INT8
    if element_type in _FLOAT8_TYPES and _is_reduction(node):
        return TensorProto.FLOAT
    # MPI cannot sum half precision, so each member would receive every term. Above four members, float32 is smaller.
    is_wide_all_reduce = node.op_type == "AllReduce" and len(traversal.get_attributes(node)["group"]) > 4
    return TensorProto.FLOAT if element_type in _HALF_TYPES and is_wide_all_reduce and not on_device else element_type


def get_unsupported_reason(main: ModelProto) -> str | None:
    """Return why the op library cannot run the program `main`, or None if it can."""
    types, infos = value_types.get_element_types(main.graph), value_types.walk_value_infos(main.graph)
    exceeds_max_dims = {value.name for value in infos if len(value.type.tensor_type.shape.dim) > _MAX_DIMS}
    for node in traversal.walk_nodes(main.graph):
        if node.domain != DOMAIN:
            if node.op_type not in ("If", "Loop", "Scan") and traversal.has_communication(node):
                return f"{traversal.describe_node(node)} contains communication"
        elif not traversal.is_barrier(node):
            if not exceeds_max_dims.isdisjoint(value_types.get_payload(node)):
                return f"{traversal.describe_node(node)} moves a tensor of more than {_MAX_DIMS} dims"
            if reason := _get_node_unsupported_reason(node, value_types.get_payload_type(node, types)):
                return f"{traversal.describe_node(node)} {reason}"
    return None


def _get_node_unsupported_reason(node: NodeProto, element_type: int) -> str | None:
    if node.op_type not in TRANSFER_OPS:
        return "is not an op of the library"
    if element_type == value_types.NO_TENSOR:
        return "moves a value that is not a tensor"
    if element_type == TensorProto.UNDEFINED:
        return None if any(node.input[:1]) else "has a result of no declared type"
    if element_type not in _SUPPORTED_TYPES:
        return f"moves a tensor of {TensorProto.DataType.Name(element_type).lower()}"
    attributes = traversal.get_attributes(node)
    if node.op_type == "AllToAll" and attributes["split_axis"] == attributes["concat_axis"]:
        return "splits and concatenates along one axis"
    return None
