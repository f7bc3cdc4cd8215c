"""The initial strategies for planning: annotated values are split as requested, and everything else is replicated."""

from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

from autoparallel.completion.propagation import NodeSplit, SplitFactory, find_regions
from autoparallel.errors import InputError
from autoparallel.plan import NodeKind, PlanGraph, PlanNode
from autoparallel.plan.sharded import build_replicated_strategies
from autoparallel.rules import FactorKind, OperatorDistAttr
from autoparallel.sharding import DimLayout, ProcessMesh
from autoparallel.sharding.factors import get_dim_axes

type _WeightDim = tuple[PlanNode, int]


def build_annotated_strategies(graph: PlanGraph, mesh: ProcessMesh) -> dict[PlanNode, OperatorDistAttr]:
    """Return a strategy for each node of `graph` that splits only what the node's annotation requests."""
    strategies = build_replicated_strategies(graph, mesh)
    best_layouts: dict[tuple[str, ...], dict[_WeightDim, DimLayout]] = {}  # by mesh axes, computed on demand
    for node in graph.nodes:
        operand = node.signature.tensors[0] if node.annotation else None
        if node.annotation is None or operand is None:
            continue
        layouts = list(strategies[node].layouts)
        for dim, ((factor,), layout) in enumerate(zip(operand.dims, node.annotation.dims)):
            if layout is None:
                continue
            axes = get_dim_axes(layout)
            if axes and node.open_signature.factors[factor].kind == FactorKind.REPLICATED:
                raise InputError(f"'{node.tensors[0].value.name}' cannot be split: it holds strings")
            # `_,tp` on a fused QKV weight names the axis, but not which factor of the dim it splits.
            is_factor_open = node.kind is NodeKind.INITIALIZER and dim in node.annotation.unfactored_dims
            if axes and is_factor_open:
                if axes not in best_layouts:
                    best_layouts[axes] = _find_best_layouts(graph, mesh, axes)
                layout = best_layouts[axes].get((node, dim), layout)
            layouts[factor] = layout
        strategies[node] = replace(strategies[node], layouts=tuple(layouts))
    return strategies


class _LayoutScore(NamedTuple):
    """The sort key for the layouts of a weight's dim. Greater is better.

    Attributes:
        avoids_partial_scores: Whether no product of two activations has its contracted dim split. This ranks first:
            a split inside the heads may reach more nodes, through the rotary tables, but makes attention scores
            partial.
        node_count: The number of nodes that the split reaches without a reshard.
        simplicity: The negated number of factors.
    """

    avoids_partial_scores: bool
    node_count: int
    simplicity: int


def _find_best_layouts(graph: PlanGraph, mesh: ProcessMesh, axes: tuple[str, ...]) -> dict[_WeightDim, DimLayout]:
    """Return, for each dim of each weight, the split over `axes` that has the highest `_LayoutScore`."""
    best: dict[_WeightDim, tuple[_LayoutScore, DimLayout]] = {}
    for region in find_regions(graph.nodes, graph.tensors, SplitFactory(mesh, axes, attrgetter("open_signature"))):
        avoids_partial_scores = not any(map(_is_activation_contraction, region.splits))
        for node, strategy in (split for split in region.splits if split.node.kind is NodeKind.INITIALIZER):
            for dim, layout in enumerate(strategy.attr(0).dims):
                score = _LayoutScore(avoids_partial_scores, len(region.splits), -len(layout))
                if get_dim_axes(layout) and ((node, dim) not in best or score > best[node, dim][0]):
                    best[node, dim] = score, layout
    return {dim: layout for dim, (_, layout) in best.items()}


def _is_activation_contraction(split: NodeSplit) -> bool:
    """Return True if `split` splits the contracted dim of a product of two activations."""
    has_weight = any(tensor.is_constant for tensor in split.node.operands.values())
    return split.node.is_product and bool(split.strategy.get_axes(FactorKind.REDUCED)) and not has_weight
