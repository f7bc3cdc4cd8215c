"""The planner's entry points."""

from collections.abc import Callable

from autoparallel.completion import DistContext
from autoparallel.completion.annotations import build_annotated_strategies
from autoparallel.completion.partials import defer_reductions
from autoparallel.completion.propagation import complete_layouts
from autoparallel.errors import InputError
from autoparallel.plan import Plan, Request, ShardedGraph
from autoparallel.plan.graph_builder import build_graph
from autoparallel.planner.memory_diagnostics import check_memory_limit, format_device_count
from autoparallel.planner.memory_fitting import fit_stages, plan_within_memory
from autoparallel.planner.mesh_search import MeshSearch
from autoparallel.planner.search.cache import SearchCache
from autoparallel.sharding import ProcessMesh
from autoparallel.sharding.roles import get_role, has_role


def search_plan(request: Request, heuristics: bool = True) -> Plan:
    """Return the cheapest plan that satisfies the annotations, the axis policies and the memory limit.

    Without `heuristics` the search is exact, and slow.
    """
    _check_cluster_size(request)
    plan = plan_within_memory(request, SearchCache(heuristics), request.mesh.axes, first_fit=False)
    is_mesh_independent = all(map(has_role, request.annotated_axes))
    plan = check_memory_limit(plan, f"on the mesh {request.mesh}", is_mesh_independent)
    return plan.with_notes(*_suggest_axis_order(request))


def plan_mesh(request: Request, progress: Callable[[str], None] = lambda step: None) -> Plan:
    """Like `search_plan`, but also choose the mesh, among those with as many ranks as `request.mesh`."""
    _check_cluster_size(request)
    mesh_search, device_count = MeshSearch(request, progress), request.mesh.size
    plan = mesh_search.find_best_plan(device_count)
    return check_memory_limit(plan, f"on {format_device_count(device_count)}", True, mesh_search)


def propagate(request: Request) -> Plan:
    """Return the plan that follows from the annotations alone, without a search."""
    _check_cluster_size(request)
    graph, sizes = build_graph(request), request.sizes
    splits = complete_layouts(graph, build_annotated_strategies(graph, request.mesh), sizes)
    return plan_from_layouts(request, ShardedGraph(graph, request.mesh, sizes, defer_reductions(graph, splits, sizes)))


def complete(context: DistContext) -> DistContext:
    """Propagate the annotations of `context`, so that every value and op has a layout and a stage.

    Values that no annotation reaches are replicated. An existing plan is replaced.

    Args:
        context: The program, mesh and annotations. It is modified in place.

    Returns:
        `context`, whose `dist_attr` now returns the layout of any value.

    Raises:
        InputError: If an annotation or a cut is invalid, or the cluster has fewer devices than the mesh has ranks.
        AutoParallelError: If the plan exceeds the memory limit.
    """
    context.plan = None
    get_plan(context)
    return context


def get_plan(context: DistContext) -> Plan:
    """Return the plan of `context`, completing the context first if it has none."""
    if context.plan is None:
        context.plan = propagate(context.build_request())
    return context.plan


def plan_from_layouts(request: Request, sharded: ShardedGraph) -> Plan:
    """Return the plan with the layouts of `sharded`. Raise `AutoParallelError` if it exceeds the memory limit."""
    description = "with the layouts that follow from the annotations"
    return check_memory_limit(fit_stages(request, sharded), description, suggests_devices=False)


def _check_cluster_size(request: Request) -> None:
    if request.mesh.size > request.cluster.size:
        raise InputError(
            f"the cluster has {format_device_count(request.cluster.size)}, too few for {request.mesh.size} ranks.\n"
            "Use fewer ranks, or increase a device count in the cluster file."
        )


def _suggest_axis_order(request: Request) -> list[str]:
    """Return a note if the axes that communicate most use the links between hosts, and another order would not.

    The axes are not reordered automatically, because their order determines the rank numbers.
    """
    mesh, cluster = request.mesh, request.cluster
    weight_axes = [axis for axis in mesh.axes if get_role(axis).divides_weights]
    other_axes = [axis for axis in mesh.axes if axis not in weight_axes]
    reordered = ProcessMesh({axis: mesh.sizes[axis] for axis in (*other_axes, *weight_axes)})
    if not cluster.crosses_hosts(mesh, weight_axes) or cluster.crosses_hosts(reordered, weight_axes):
        return []
    axes = " and ".join(weight_axes)
    return [f"The groups of {axes}, which communicate most, span hosts. On the mesh {reordered} they would not."]
