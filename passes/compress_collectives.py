"""Sends float32 tensors in half precision. This changes the results, so it is not a default pass."""

from typing import Literal

import onnx_ir as ir

import autoparallel as ap
from autoparallel.pass_api import ROUNDING, WIRE_TYPE, Phase, Rounding

from .communication import match_collectives
from .editing import create_value_like, estimate_element_count, iterate_after, replace_uses
from .steps import find_phase_barrier

MIN_ELEMENTS = 256
"""Smaller tensors are latency-bound, and are often statistics or conditions that must stay exact. Not tuned."""


@ap.register_pass("compress_collectives")
class CompressCollectives(ap.Pass):
    """Send `dtype`. float16 has 11 significant bits and overflows past 65504; bfloat16 has 8 and float32's range."""

    def __init__(self, dtype: Literal["float16", "bfloat16"] = "float16") -> None:
        if dtype not in ("float16", "bfloat16"):
            raise ap.AutoParallelError(f"compress_collectives: dtype must be float16 or bfloat16, got {dtype!r}")
        self.dtype = ir.DataType[dtype.upper()]

    def run(self, parts: ap.Parts) -> bool:
        if "overlap_communication" in parts.applied_passes:
            raise ap.AutoParallelError("compress_collectives must run before overlap_communication")
        if self.dtype == ir.DataType.BFLOAT16 and parts[0].main.opset_imports[""] < 13:
            raise ap.AutoParallelError("bfloat16 needs a model of opset 13 or later")
        changed, update_nodes = False, _get_update_nodes(parts)
        for collective in (nodes for nodes in match_collectives(parts) if update_nodes.isdisjoint(nodes.values())):
            tensors = [value for node in collective.values() if node.op_type != "Send" for value in node.outputs]
            is_float32 = bool(tensors) and tensors[0].dtype == ir.DataType.FLOAT
            if is_float32 and max(map(estimate_element_count, tensors)) >= MIN_ELEMENTS:
                for node in collective.values():
                    self._compress(node)
                changed = True
        return changed

    def _compress(self, node: ir.Node) -> None:
        graph, half_type = node.graph, ir.TensorType(self.dtype)
        assert graph is not None
        node.metadata_props[WIRE_TYPE] = self.dtype.name
        for index, value in enumerate(node.inputs if node.op_type == "AllReduce" else node.inputs[:1]):
            assert value is not None
            compressed = ir.Value(name=f"{value.name}/half", type=half_type, shape=value.shape)
            cast = ir.node("Cast", [value], {"to": self.dtype}, outputs=[compressed])
            cast.metadata_props[ROUNDING] = Rounding.ALWAYS.value
            graph.insert_before(node, cast)
            node.replace_input_with(index, compressed)
        for value in node.outputs if node.op_type != "Send" else ():
            upcast = ir.node("Cast", [value], {"to": ir.DataType.FLOAT}, outputs=[create_value_like(value)])
            graph.insert_after(node, upcast)
            replace_uses([value], upcast.outputs, excluded_node=upcast)
            value.name, value.type = f"{value.name}/half", half_type


def _get_update_nodes(parts: ap.Parts) -> set[ir.Node]:
    """Return the nodes of a training step's update phase, where rounding would undo small changes to the weights."""
    nodes: set[ir.Node] = set()
    for program in parts if parts.context.program.training_step else ():
        graph = program.main.graph
        nodes.update(iterate_after(find_phase_barrier(Phase.UPDATE, graph), graph))
    return nodes
