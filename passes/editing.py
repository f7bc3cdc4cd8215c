"""Graph edits shared by the passes on collectives."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import dropwhile, islice

import onnx_ir as ir

import autoparallel as ap

from .communication import MatchedCollective, is_barrier

DYNAMIC_SIZE = 128
"""The size assumed for a dynamic dim when a pass estimates the size of a tensor. Not tuned."""


def estimate_element_count(value: ir.Value) -> int:
    return math.prod(size if isinstance(size, int) else DYNAMIC_SIZE for size in value.shape or ())


def create_value_like(value: ir.Value, suffix: str = "") -> ir.Value:
    copy = ir.Value(name=f"{value.name}{suffix}", type=value.type, shape=value.shape)
    copy.meta.update(value.meta)
    return copy


def replace_uses(
    old_values: Iterable[ir.Value], new_values: Iterable[ir.Value], excluded_node: ir.Node | None = None
) -> None:
    """Replace each of `old_values` in all graph outputs and consumers, except in `excluded_node`."""
    for old, new in zip(old_values, new_values, strict=True):
        for consumer, index in old.uses():
            if consumer is not excluded_node:
                consumer.replace_input_with(index, new)
        if old.is_graph_output() and old.graph is not None:
            outputs = old.graph.outputs
            outputs[:] = [new if output is old else output for output in outputs]


def iterate_after(node: ir.Node, nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
    return islice(dropwhile(lambda other: other is not node, nodes), 1, None)


def split_successors(node: ir.Node, last: ir.Node | None = None) -> tuple[list[ir.Node], list[ir.Node]]:
    """Return the nodes after the collective `node` in two lists: those independent of its results, and the others.

    The lists end before the first barrier or dependent communication node, and at the latest with `last`.
    """
    assert node.graph is not None
    block, dependent_values = ap.Block(node.graph), set(node.outputs)
    independent: list[ir.Node] = []
    dependent: list[ir.Node] = []
    for successor in iterate_after(node, node.graph):
        is_dependent = not dependent_values.isdisjoint(block.get_used_values(successor))
        if is_barrier(successor) or (is_dependent and ap.communicates(successor)):
            break
        if is_dependent:
            dependent.append(successor)
            dependent_values.update(successor.outputs)
        else:
            independent.append(successor)
        if successor is last:
            break
    return independent, dependent


def move_after(anchor: ir.Node, nodes: Sequence[ir.Node]) -> None:
    assert anchor.graph is not None
    anchor.graph.remove(nodes)
    anchor.graph.insert_after(anchor, nodes)


def estimate_output_bytes(node: ir.Node) -> float:
    return sum(estimate_element_count(value) * value.dtype.itemsize for value in node.outputs if value.dtype)


def try_merge_all_reduces(bucket: MatchedCollective, added: MatchedCollective, max_bytes: int) -> MatchedCollective:
    """Merge `added` into `bucket` on all ranks. Return {} if `added` depends on it, or both exceed `max_bytes`."""
    for rank, node in bucket.items():
        total_bytes = estimate_output_bytes(node) + estimate_output_bytes(added[rank])
        if total_bytes > max_bytes or added[rank] not in split_successors(node, added[rank])[0]:
            return {}
    return {rank: _merge_nodes(node, added[rank]) for rank, node in bucket.items()}


def _merge_nodes(first: ir.Node, second: ir.Node) -> ir.Node:
    """Replace two AllReduce nodes with one, at the position of `second`, and return it."""
    graph = second.graph
    assert graph is not None
    _, dependent = split_successors(first, second)
    move_after(second, dependent)
    results = [*first.outputs, *second.outputs]
    inputs, attributes = [*first.inputs, *second.inputs], second.attributes.values()
    outputs = list(map(create_value_like, results))
    merged_node = ir.Node(second.domain, second.op_type, inputs, attributes, outputs=outputs, name=second.name)
    merged_node.metadata_props.update(second.metadata_props)
    graph.insert_before(second, merged_node)
    replace_uses(results, merged_node.outputs)
    graph.remove([first, second], safe=True)
    return merged_node
