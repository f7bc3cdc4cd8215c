"""Overlaps the reduction of gradients across replicas with the backward pass."""

from collections.abc import Hashable, Iterator
from itertools import pairwise, takewhile

import onnx_ir as ir

import autoparallel as ap
from autoparallel.pass_api import Phase

from .communication import MatchedCollective, get_group, match_collectives
from .editing import estimate_output_bytes, move_after, split_successors, try_merge_all_reduces
from .steps import find_micro_batch_terms, find_phase_barrier, get_training_step

REDUCTIONS = ("AllReduce", "ReduceScatter")


@ap.register_pass("bucket_gradients")
class BucketGradients(ap.Pass):
    """Merge small gradients into one AllReduce per bucket, which starts when full and is awaited when the next starts.

    Gradients that are accumulated over micro-batches before their reduction are unchanged.
    """

    def __init__(self, bucket_bytes: int = 1024 * 1024) -> None:
        """A tensor of at least `bucket_bytes` is reduced alone, which avoids a copy. The default was not tuned."""
        self.bucket_bytes = bucket_bytes

    def run(self, parts: ap.Parts) -> bool:
        step = get_training_step(parts.context.program)
        terms = (term for program in parts for term in find_micro_batch_terms(program.main.graph, step))
        reduction_nodes = {node for term in terms for node in _find_reduction(term)}
        reductions = [nodes for nodes in match_collectives(parts) if reduction_nodes.issuperset(nodes.values())]
        buckets = self._fill_buckets(reductions)
        bucket_nodes = {node for bucket in buckets for node in bucket.values()}
        for program in parts:
            graph = program.main.graph
            ordered = [node for node in graph if node in bucket_nodes]
            for node, next_node in pairwise([*ordered, find_phase_barrier(Phase.REDUCE, graph)]):
                _make_async_until(node, next_node)
        return bool(buckets)

    def _fill_buckets(self, reductions: list[MatchedCollective]) -> list[MatchedCollective]:
        closed_buckets: list[MatchedCollective] = []
        open_buckets: dict[Hashable, MatchedCollective] = {}
        for collective in reductions:
            first = next(iter(collective.values()))
            if first.op_type != "AllReduce" or estimate_output_bytes(first) >= self.bucket_bytes:
                closed_buckets.append(collective)
                continue
            key = get_group(first), first.outputs[0].dtype
            bucket = open_buckets.get(key, {})
            merged = try_merge_all_reduces(bucket, collective, self.bucket_bytes)
            if bucket and not merged:
                closed_buckets.append(bucket)
            open_buckets[key] = merged or collective
        return [*closed_buckets, *open_buckets.values()]


def _find_reduction(term: ir.Value) -> Iterator[ir.Node]:
    """Yield the collective that produces `term`, looking through Identity and Reshape nodes."""
    node = term.producer()
    while node and node.op_type in ("Identity", "Reshape") and node.inputs[0] and len(node.inputs[0].uses()) == 1:
        node = node.inputs[0].producer()
    if node and node.op_type in REDUCTIONS and ap.communicates(node):
        yield node


def _make_async_until(collective: ir.Node, next_node: ir.Node) -> None:
    """Make `collective` asynchronous, and delay its consumers until `next_node`. The first consumer waits for it."""
    independent, dependent = split_successors(collective, next_node)
    if overlapped := list(takewhile(lambda node: node is not next_node, independent)):
        collective.attributes.add(ir.AttrInt64("sync_op", 0))
        move_after(overlapped[-1], dependent)
