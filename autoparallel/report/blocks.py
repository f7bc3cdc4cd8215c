"""Indexes the blocks of a plan, and maps each block of a rank program to its source block."""

import onnx_ir as ir

from autoparallel.formats import plan_record
from autoparallel.ir import Block
from autoparallel.ir.block import get_node_name
from autoparallel.partitioner.meta import REPLACED_RESULT
from autoparallel.plan import Plan


class BlockTable:
    def __init__(self, plan: Plan) -> None:
        self._main, self._repeats = plan.program.main_block, plan.graph.repeats
        self._indices: dict[ir.Graph, int] = {}
        self._sources: dict[ir.Graph, Block] = {}
        self.rows = [plan_record.BlockRow(0, "", "", "main", 1)]

    def get_index(self, block: Block) -> int:
        """Return the index of `block` in `rows`, adding a row for it if necessary."""
        if block.parent is None or block.owner is None:
            return 0
        if block.graph not in self._indices:
            owner, parent = block.owner, self.get_index(block.parent)
            self._indices[block.graph] = len(self.rows)
            runs = float(self._repeats[block.graph])
            self.rows.append(plan_record.BlockRow(parent, owner.op_type, get_node_name(owner), block.name, runs))
        return self._indices[block.graph]

    def find_source(self, rank_block: Block) -> Block:
        """Return the source block of `rank_block`.

        A rank program may omit entire ops, but it keeps the names of an op's results or of the values in its bodies.
        """
        if rank_block.parent is None or rank_block.owner is None:
            return self._main
        if rank_block.graph not in self._sources:
            source_parent = self.find_source(rank_block.parent)
            results, inner_names = _get_result_names(rank_block), _get_inner_names(rank_block)

            def count_shared_names(body: Block) -> tuple[int, int]:
                return len(results & _get_result_names(body)), len(inner_names & _get_inner_names(body))

            owners = (node for node in source_parent if node.op_type == rank_block.owner.op_type)
            siblings = (body for node in owners for body in source_parent.get_bodies(node).values())
            bodies = (body for body in siblings if body.name == rank_block.name and body.graph in self._repeats)
            self._sources[rank_block.graph] = max(bodies, key=count_shared_names, default=source_parent)
        return self._sources[rank_block.graph]


def _get_result_names(body: Block) -> set[str]:
    """Return the result names of the op that owns `body`. A placeholder result has the name that it replaces."""
    results = body.owner.outputs if body.owner else ()
    return {value.meta.get(REPLACED_RESULT, value.name) for value in results if value.name}


def _get_inner_names(body: Block) -> set[str]:
    return {value.name for value in body.defined_values if value.name}
