"""Removes redundant collectives: duplicates, gathers that are sliced back to the local shard, and unused ones."""

from collections.abc import Hashable

import onnx_ir as ir

import autoparallel as ap
from autoparallel.pass_api import BARRIER, DOMAIN

from .communication import MatchedCollective, get_group, is_ordered, match_collectives


@ap.register_pass("cancel_collectives")
class CancelCollectives(ap.Pass):
    """Redirect consumers to an equal value that the rank already has, then remove collectives that no member uses."""

    def run(self, parts: ap.Parts) -> bool:
        pinned = {value for program in parts for value in program.pinned}
        changed = any([_bypass_redundant_nodes(program.main_block, program.rank_id, {}, pinned) for program in parts])  # noqa: C419
        while unused := [nodes for nodes in match_collectives(parts) if _is_unused(nodes, pinned)]:
            for node in (node for nodes in unused for node in nodes.values()):
                assert node.graph is not None
                node.graph.remove(node, safe=True)
            for program in parts:
                program.main_block.remove_dead_nodes(pinned, is_ordered)
            changed = True
        return changed


def _is_unused(collective: MatchedCollective, pinned: set[ir.Value]) -> bool:
    results = (value for node in collective.values() for value in node.outputs)
    return not any(value.uses() or value.is_graph_output() or value in pinned for value in results)


def _bypass_redundant_nodes(
    block: ap.Block, rank: int, known_results: dict[Hashable, ir.Value], pinned: set[ir.Value]
) -> bool:
    """Return True if a value was replaced. `known_results` has the preceding collectives of this and outer blocks."""
    changed = False
    for node in block:
        for body in block.get_bodies(node).values():
            changed |= _bypass_redundant_nodes(body, rank, dict(known_results), pinned)
        result = equivalent = node.outputs[0]
        if node.domain == DOMAIN and node.inputs and len(node.outputs) == 1 and node.op_type not in ("Send", BARRIER):
            attributes = tuple((name, str(attribute.value)) for name, attribute in sorted(node.attributes.items()))
            equivalent = known_results.setdefault((node.op_type, tuple(node.inputs), attributes), result)
        elif node.op_type == "Slice" and not node.domain and node.inputs[0] not in pinned:
            equivalent = _find_local_shard(node, rank) or result
        if equivalent is not result and result not in pinned and not result.is_graph_output():
            result.replace_all_uses_with(equivalent)
            if not node.domain:
                block.graph.remove(node, safe=True)
            changed = True
    return changed


def _find_local_shard(slice_node: ir.Node, rank: int) -> ir.Value | None:
    """Return this rank's input of an AllGather, if `slice_node` extracts exactly that shard from its result."""
    gather = slice_node.inputs[0].producer() if slice_node.inputs[0] else None
    if gather is None or (gather.domain, gather.op_type) != (DOMAIN, "AllGather"):
        return None
    sizes, *bounds = (_get_constant_ints(value) for value in (gather.inputs[1], *slice_node.inputs[1:]))
    if sizes is None:
        return None
    member_index = get_group(gather).index(rank)
    shard_bounds = [[sum(sizes[:member_index])], [sum(sizes[: member_index + 1])], [gather.attributes.get_int("axis")]]
    return gather.inputs[0] if bounds == shard_bounds else None


def _get_constant_ints(value: ir.Value | None) -> list[int] | None:
    return None if value is None or value.const_value is None else list(value.const_value.numpy().flat)
