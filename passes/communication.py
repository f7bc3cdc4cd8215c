"""Classifies communication nodes, and matches them across ranks."""

from collections import Counter, defaultdict
from collections.abc import Hashable

import onnx_ir as ir

import autoparallel as ap
from autoparallel.pass_api import BARRIER, DOMAIN

type MatchedCollective = dict[int, ir.Node]
"""The nodes of one collective, or a Send and its Recv, by rank."""


def is_ordered(node: ir.Node) -> bool:
    """Return True if no pass may remove `node` or swap it with another ordered node."""
    return ap.communicates(node) or is_barrier(node)


def is_barrier(node: ir.Node) -> bool:
    """Return True if `node` is a barrier or has one in a subgraph. No pass moves a node across it."""
    bodies = (attr.value for attr in node.attributes.values() if attr.type == ir.AttributeType.GRAPH)
    return (node.domain, node.op_type) == (DOMAIN, BARRIER) or any(any(map(is_barrier, body)) for body in bodies)


def get_group(node: ir.Node) -> tuple[int, ...]:
    return tuple(node.attributes.get_ints("group", ()))


def match_collectives(parts: ap.Parts) -> list[MatchedCollective]:
    """Match the n-th collective of each group across its members, and likewise the n-th Send with its Recv."""
    matches: dict[Hashable, MatchedCollective] = defaultdict(dict)
    for program in parts:
        counts: Counter[Hashable] = Counter()
        for node in program.main.graph.all_nodes():
            if node.domain == DOMAIN and get_group(node):
                channel = get_group(node), node.op_type in ("Send", "Recv")
                counts[channel] += 1
                matches[channel, counts[channel]][program.rank_id] = node
    return list(matches.values())
