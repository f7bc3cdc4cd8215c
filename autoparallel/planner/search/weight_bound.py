"""Computes the minimum weight bytes per rank along one axis, if no attention head and no vector is split."""

from collections.abc import Container, Sequence

from autoparallel.completion.propagation import NodeSplit, Region
from autoparallel.plan import PlanNode
from autoparallel.plan.attention import is_projection
from autoparallel.plan.sharded import ShardSizes, Strategies
from autoparallel.planner.search.merging import MergedGraph
from autoparallel.sharding.factors import get_dim_axes

WEIGHT_SLACK = 0.03
"""The fraction of all weight bytes that a rank may store above the minimum. Untuned; the manual states it."""


def compute_min_weight_bytes(
    merged: MergedGraph, current: Strategies, regions: Sequence[Region], shards: ShardSizes
) -> float:
    """Return the minimum weight bytes of the largest rank, if `regions` are applied to the `current` strategies."""
    byte_counts = count_weight_bytes(merged, current, shards)

    def compute_savings(region: Region) -> dict[PlanNode, float]:
        """Return the bytes that `region` saves for each weight matrix."""
        splits = {node: current[node].overlay(split) for node, split in region.splits if _is_matrix(node)}
        shard_bytes = {node: shards.count_bytes(split or current[node], 0) for node, split in splits.items()}
        return {node: byte_counts[node] - size * merged.nodes[node] for node, size in shard_bytes.items()}

    # The projections of one attention are split together, by the head factor that saves the most bytes.
    products = merged.attention.products
    attention = [region for region in regions if _reaches_attention(region, products)]
    splittable = (region for region in attention if not _is_fully_split(region, current))
    by_heads = [compute_savings(region) for region in splittable if is_head_split(region, products)]
    saved: dict[PlanNode, float] = {}
    for group in sorted(by_heads, key=lambda candidate: -sum(candidate.values())):
        if saved.keys().isdisjoint(group):
            saved.update(group)
    # Any other matrix takes the best split that its consumers accept.
    projections = {node for region in attention for node in compute_savings(region)}
    for region in regions:
        blocked = {consumer.node.tensors[consumer.position].producer for consumer in region.blocked}
        for node, saving in compute_savings(region).items():
            if node not in projections and node not in blocked:
                saved[node] = max(saved.get(node, 0), saving)
    return sum(size - saved.get(node, 0) for node, size in byte_counts.items())


def _is_fully_split(region: Region, current: Strategies) -> bool:
    """Return True if earlier axes have left each rank a single entry of a factor that `region` would split."""
    for node, split in region.splits:
        for existing, added in zip(current[node].layouts, split.layouts):
            (size, axes), *minor = existing
            if axes and not minor and get_dim_axes(added) and size == split.mesh.get_group_size(axes):
                return True
    return False


def count_weight_bytes(merged: MergedGraph, current: Strategies, shards: ShardSizes) -> dict[PlanNode, float]:
    """Return, for each merged weight, the bytes per rank of all weights that it represents."""
    weights = (node for node in merged.nodes if node.is_model_weight)
    return {node: shards.count_bytes(current[node], 0) * merged.nodes[node] for node in weights}


def is_head_split(region: Region, attention: Container[PlanNode]) -> bool:
    """Return True if `region` splits the `attention` products by heads, and only projections block it."""
    is_candidate = _reaches_attention(region, attention) and _is_bounded_by_projections(region, attention)
    return is_candidate and preserves_heads(region, attention)


def preserves_heads(region: Region, attention: Container[PlanNode]) -> bool:
    """Return True if the split passes from the queries to the result of attention. A split within a head does not."""

    def passes_through(split: NodeSplit) -> bool:
        queries, result = split.strategy.attr(0), split.strategy.attr(len(split.strategy.inputs))
        return bool(queries.split_axes or is_projection(split.node)) and bool(result.split_axes)

    return all(passes_through(split) for split in region.splits if split.node in attention)


def _is_matrix(node: PlanNode) -> bool:
    weight = node.signature.tensors[0] if node.is_model_weight else None
    return weight is not None and sum(size != 1 for size in weight.shape) > 1


def _is_bounded_by_projections(region: Region, attention: Container[PlanNode]) -> bool:
    """Return True if only projections block `region`. A quantized one does if a head ends inside a quantization block.

    A fused attention that `region` splits may also block it, if an operand comes from a differently packed tensor.
    """
    split = {node for node, _ in region.splits if node.traits.attention}
    others = ((node, position) for node, position in region.blocked if node not in split)
    return all(position == 0 and node.is_product and node not in attention for node, position in others)


def _reaches_attention(region: Region, attention: Container[PlanNode]) -> bool:
    """Return True if `region` reaches queries, keys or values. The input of their projection does not count."""
    split_nodes = (node for node, _ in region.splits)
    blocking_nodes = (node for node, _ in region.blocked if not is_projection(node))
    return any(node in attention for node in (*split_nodes, *blocking_nodes))
