"""Finds the values that other values are computed from, across subgraph boundaries."""

from collections.abc import Container, Iterable

import onnx_ir as ir

from autoparallel.ir import Program
from autoparallel.ir.block import is_control_flow, is_loop
from autoparallel.ir.control_flow import has_condition, iter_body_input_sources, iter_output_sources


class UpstreamFinder:
    def __init__(self, program: Program) -> None:
        self._blocks = {block.graph: block for block in program.blocks}

    def find(self, values: Iterable[ir.Value | None], ends: Container[ir.Value] = ()) -> list[ir.Value]:
        """Return `values` and all values upstream of them, nearest first. It stops at `ends`, and omits them."""
        upstream = list(dict.fromkeys(filter(None, values)))
        seen = set(upstream)
        for value in upstream:
            for source in self._get_sources(value):
                if source is not None and source not in seen and source not in ends:
                    seen.add(source)
                    upstream.append(source)
        return upstream

    def _get_sources(self, value: ir.Value) -> Iterable[ir.Value | None]:
        node, block = value.producer(), self._blocks.get(value.graph) if value.graph else None
        if node is not None and block is not None:
            return iter_output_sources(node, value) if is_control_flow(node) else block.get_used_values(node)
        if block is not None and block.owner is not None and is_loop(block.owner) and value in block.inputs:
            is_counter = has_condition(block.owner) and value in block.inputs[:2]
            return block.owner.inputs[:2] if is_counter else iter_body_input_sources(block.owner, value)
        return ()
