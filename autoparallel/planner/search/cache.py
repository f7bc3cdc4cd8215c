"""Builds and merges the graph once for all meshes and memory penalties that a search tries."""

from functools import cached_property
from typing import NamedTuple

from autoparallel.completion.annotations import build_annotated_strategies
from autoparallel.ir.block import is_loop
from autoparallel.plan import PlanGraph, Request
from autoparallel.plan.graph_builder import build_graph
from autoparallel.plan.sharded import Strategies, build_replicated_strategies
from autoparallel.planner.search.canonical_sizes import SizeCanonicalizer
from autoparallel.planner.search.merging import MergedGraph, merge_equivalent_nodes


class SearchInput(NamedTuple):
    graph: PlanGraph
    merged: MergedGraph
    strategies: Strategies  # only annotated values are split
    canonicalizer: SizeCanonicalizer  # for the search, which works on `merged`


class SearchCache:
    """A cache for requests that differ only in their mesh. Without `heuristics` the search is exact, and slow."""

    def __init__(self, heuristics: bool = True) -> None:
        self.heuristics = heuristics
        self._cached: tuple[Request, SearchInput] | None = None

    @cached_property
    def subgroup_cache(self) -> SearchCache:
        """A separate cache for subdivided meshes, because the factors of some rules depend on the axis sizes."""
        return SearchCache(self.heuristics)

    def get_input(self, request: Request) -> SearchInput:
        if self._cached is not None:
            cached_request, cached = self._cached
            if request is cached_request:
                return cached
            if not request.annotations and _has_same_trip_counts(cached.graph, cached_request, request):
                return cached._replace(strategies=build_replicated_strategies(cached.graph, request.mesh))
        graph = build_graph(request)
        strategies = build_annotated_strategies(graph, request.mesh)
        canonicalizer = SizeCanonicalizer(request.program.facts, graph)
        canonical = {strategy: canonicalizer.canonicalize(strategy) for strategy in set(strategies.values())}
        renamed = {node: canonical[strategy] for node, strategy in strategies.items()}
        merged = merge_equivalent_nodes(graph, renamed, self.heuristics)
        self._cached = request, SearchInput(graph, merged, strategies, canonicalizer)
        return self._cached[1]


def _has_same_trip_counts(graph: PlanGraph, first: Request, second: Request) -> bool:
    """Return False if trip counts may differ: they can depend on the default batch size, which grows with the mesh."""
    return first.sizes.inputs == second.sizes.inputs or not any(map(is_loop, graph.live_ops))
