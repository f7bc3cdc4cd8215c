"""Upgrades a rank program of format version 1 or 2, which encoded in names what is now in `metadata_props`."""

import re

from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from autoparallel.formats.communication import DOMAIN, TRANSFER_OPS
from autoparallel.formats.metadata import ASSUMPTION, PARTIAL, PROGRAM_VERSION, ROUNDING, WIRE_TYPE, Rounding
from autoparallel.onnx_graph.traversal import get_metadata, walk_graphs, walk_nodes
from autoparallel.onnx_graph.value_types import get_element_types, get_payload_type

_COMPRESSED_VALUE = re.compile(r"/half(\.\d+|/started)*$")
_ASSUMPTION_CHECK = re.compile(r"the plan assumes <<(.*?)>>", re.DOTALL)


def migrate_program(program: ModelProto) -> None:
    """Add the metadata of version 3 to `program` in place, unless it is of that version or a later one."""
    if get_metadata(program, PROGRAM_VERSION) is not None:
        return
    program.metadata_props.add(key=PROGRAM_VERSION, value="3")
    compressed_operands = _mark_compressed_exchanges(program.graph)
    for block in walk_graphs(program.graph):
        for node in block.node:
            if node.op_type == "Cast" and (rounding := _get_rounding(node, compressed_operands)):
                node.metadata_props.add(key=ROUNDING, value=rounding)
            elif node.op_type == "Reshape" and (match := _ASSUMPTION_CHECK.match(node.name)):
                node.metadata_props.add(key=ASSUMPTION, value=match[1])
        for value in (*block.input, *block.output):
            if value.doc_string == "partial":
                value.metadata_props.add(key=PARTIAL, value="true")


def _mark_compressed_exchanges(graph: GraphProto) -> set[str]:
    """Set `WIRE_TYPE` on each compressed communication node of `graph`, and return the names of their operands."""
    types, operands = get_element_types(graph), set[str]()
    for node in (node for node in walk_nodes(graph) if node.domain == DOMAIN and node.op_type in TRANSFER_OPS):
        if any(map(_COMPRESSED_VALUE.search, node.input if node.op_type == "Send" else node.output)):
            node.metadata_props.add(key=WIRE_TYPE, value=TensorProto.DataType.Name(get_payload_type(node, types)))
            operands.update(filter(_COMPRESSED_VALUE.search, node.input))
    return operands


def _get_rounding(cast: NodeProto, compressed_operands: set[str]) -> Rounding | None:
    if cast.output[0] in compressed_operands or "/rounded_master" in cast.output[0]:
        return Rounding.ALWAYS
    return Rounding.NEVER if "/added/Cast" in cast.name else None
