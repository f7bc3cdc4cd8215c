"""Lets a subgroup of ranks share each key/value head, if `tp` has more ranks than there are such heads.

A layout splits a factor only over complete axes. So `tp` is subdivided into two axes over the same ranks: an outer axis
that splits the key/value heads, and an inner axis that splits the query heads of each key/value head.
"""

import math

from autoparallel.completion.propagation import Region, SplitFactory, find_regions
from autoparallel.plan import Request
from autoparallel.planner.search.cache import SearchCache
from autoparallel.planner.search.weight_bound import is_head_split
from autoparallel.sharding import ProcessMesh
from autoparallel.sharding.roles import INNER_TENSOR, TENSOR


def build_subgroup_mesh(request: Request, cache: SearchCache) -> ProcessMesh | None:
    """Return the subdivided mesh, or None if there are enough heads, no subgroup size fits, or `tp` is annotated."""
    mesh, rank_count = request.mesh, request.mesh.sizes.get(TENSOR.name, 1)
    if rank_count < 4 or INNER_TENSOR.name in mesh.axes or TENSOR.name in request.annotated_axes:
        return None
    head_count = _count_key_value_heads(request, cache)
    subgroup_count = math.gcd(head_count, rank_count)
    if head_count >= rank_count or subgroup_count in (1, rank_count):
        return None
    subdivided = {TENSOR.name: subgroup_count, INNER_TENSOR.name: rank_count // subgroup_count}
    parts = (subdivided if axis == TENSOR.name else {axis: size} for axis, size in mesh.sizes.items())
    return ProcessMesh({axis: size for part in parts for axis, size in part.items()})


def _count_key_value_heads(request: Request, cache: SearchCache) -> int:
    """Return the size of the attention factor whose split shards the most weights, or 0 if there is none."""
    merged = cache.get_input(request).merged
    factory = SplitFactory(request.mesh, (TENSOR.name,), lambda node: node.open_signature)
    regions = find_regions(merged.nodes, merged.tensors, factory)
    by_heads = [region for region in regions if is_head_split(region, merged.attention.products)]

    def count_weights(region: Region) -> int:
        return sum(merged.nodes[node] for node, _ in region.splits if node.is_weight)

    if not by_heads:
        return 0
    best = max(by_heads, key=count_weights)
    layouts = (layout for _, strategy in best.splits for _, layout in strategy.split_factors)
    return min(request.sizes(factor.size) for layout in layouts for factor in layout if factor.axes)
