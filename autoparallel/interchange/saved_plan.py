"""Saves a complete plan in a model's metadata, and restores it.

Only layouts that the SPMD rules allow are restored, so corrupt metadata cannot cause wrong results.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from autoparallel.cluster import Cluster
from autoparallel.completion import DistContext
from autoparallel.completion.annotations import build_annotated_strategies
from autoparallel.errors import InputError
from autoparallel.formats.saved_plan import VERSION, PlanByName, PlanByPosition, SavedPlan
from autoparallel.ir import Program
from autoparallel.plan import Plan, PlanGraph, PlanNode, Request, ShardedGraph
from autoparallel.plan.graph_builder import build_graph
from autoparallel.plan.sharded import Strategies
from autoparallel.rules import OperatorDistAttr
from autoparallel.rules.inference import extend_strategy
from autoparallel.sharding import TensorDistAttr
from autoparallel.sharding.roles import get_intra_stage_axes, get_stage_count


def build_saved_plan(plan: Plan) -> PlanByName:
    request, strategies = plan.request, plan.sharded.strategies
    values, nodes = _index_values(plan.program), _index_nodes(plan.graph)
    return PlanByName(
        version=VERSION,
        mesh=str(plan.mesh),
        ir_version=plan.program.model.ir_version,
        dims=dict(request.dims),
        objective=request.objective,
        cuts=list(request.cuts),
        pins=[(*name, request.annotations[value]) for name, value in values.items() if value in request.annotations],
        roles={value.name or "": role.value for value, role in request.roles.items()},
        nodes={name: _format_layouts(strategies[node]) for name, node in nodes.items() if strategies[node].axes},
    )


def restore_context(saved: SavedPlan, program: Program, cluster: Cluster) -> DistContext:
    """Return the context that `saved` was planned for. The source passes must not have run on `program`."""
    context = DistContext(program, saved.mesh, saved.dims, objective=saved.objective, cluster=cluster)
    values = _index_values(program)
    for block, name, layout in saved.pins:
        if (block, name) not in values:
            raise InputError(f"the model no longer has the value '{name}'")
        context.annotations[values[block, name]] = layout
    program.pinned.update(context.annotations)
    for name in saved.cuts:
        context.cut(name)
    for name, role in saved.roles.items() if isinstance(saved, PlanByName) else ():
        context.declare(name, role)
    for node in program.model.graph.all_nodes():
        for stage in (entry.pipeline_stage for entry in node.device_configurations):
            if stage is not None and 0 <= stage < get_stage_count(context.mesh):
                context.node_stages[node] = stage
    return context


def restore_layouts(saved: SavedPlan, request: Request) -> ShardedGraph:
    graph = build_graph(request, with_routing=isinstance(saved, PlanByName))
    annotated = build_annotated_strategies(graph, request.mesh)
    if isinstance(saved, PlanByName):
        restored = _restore_by_name(saved, graph, annotated)
    else:
        restored = _restore_by_position(saved, graph, annotated)
    allowed = set(get_intra_stage_axes(request.mesh))
    if any(not strategy.axes <= allowed for strategy in restored.values()):
        raise InputError("it splits a tensor over the axis of the pipeline's stages")
    return ShardedGraph(graph, request.mesh, request.sizes, {**annotated, **restored})


def _index_values(program: Program) -> dict[tuple[str, str], ir.Value]:
    return {(block.path, value.name or ""): value for block in program.blocks for value in block.defined_values}


def _index_nodes(graph: PlanGraph) -> dict[str, PlanNode]:
    """Return the nodes by their stored names. Only duplicates, as in two Loops with the same name, depend on order."""
    nodes = {}
    seen: Counter[str] = Counter()
    for node in graph.nodes:
        value = next((tensor.value.name for tensor in (node.results or node.tensors).values()), "")
        name = f"{node.block.path} > {node.kind.name.lower()} {value}"
        seen[name] += 1
        nodes[name if seen[name] == 1 else f"{name} #{seen[name]}"] = node
    return nodes


def _format_layouts(strategy: OperatorDistAttr) -> list[str | None]:
    return [None if layout is None else str(layout) for layout in strategy.tensors]


def _restore_by_name(saved: PlanByName, graph: PlanGraph, annotated: Strategies) -> Strategies:
    nodes, restored = _index_nodes(graph), {}
    for name, texts in saved.nodes.items():
        if name not in nodes:
            raise InputError(f"the model no longer has '{name}'")
        restored[nodes[name]] = strategy = _apply_layouts(annotated[nodes[name]], texts)
        if _format_layouts(strategy) != texts:
            raise InputError(f"the rule of '{name}' does not allow its saved layouts")
    return restored


def _apply_layouts(initial: OperatorDistAttr, texts: Sequence[str | None]) -> OperatorDistAttr:
    """Return `initial` with as many of the input and output layouts in `texts` as its rule allows."""
    layouts: Mapping[int, TensorDistAttr] = {
        index: TensorDistAttr.parse(text, initial.mesh, tensor.shape)
        for index, (text, tensor) in enumerate(zip(texts, initial.signature.tensors))
        if tensor and text is not None
    }
    return extend_strategy(initial, layouts).with_input_partials(layouts)


def _restore_by_position(saved: PlanByPosition, graph: PlanGraph, annotated: Strategies) -> Strategies:
    """Restore a version 1 plan, which depends on the order of the graph's nodes and of each rule's factors."""
    if len(saved.sites) != len(graph.nodes):
        raise InputError(f"it is for a graph of {len(saved.sites)} nodes, and this one has {len(graph.nodes)}")
    restored = {}
    for (name, node), entry in zip(_index_nodes(graph).items(), saved.sites):
        try:
            restored[node] = _apply_factor_layouts(annotated[node], *entry)
        except InputError:
            raise InputError(f"the rule of '{name}' no longer allows its saved layouts") from None
    return restored


def _apply_factor_layouts(
    initial: OperatorDistAttr, layouts: str, partial: list[tuple[str, int]], reduction: str
) -> OperatorDistAttr:
    signature, mesh = initial.signature, initial.mesh
    entries = layouts.split(",")
    if not partial and set(entries) <= {"_", ""}:  # fully replicated, whatever factors its rule had in version 1
        return initial
    # Factors added to a rule after version 1, such as the cache length of attention, come last.
    sizes = tuple(factor.size for factor in signature.factors[: len(entries)])
    strategy: OperatorDistAttr | None = initial
    for index, layout in enumerate(TensorDistAttr.parse(layouts, mesh, sizes).dims):
        strategy = strategy and strategy.with_layout(index, layout)
    for axis, group in partial:
        exists = axis in mesh.axes and 0 <= group < len(signature.linear)
        strategy = strategy.with_partial(axis, group, reduction) if strategy and exists else None
    if strategy is None:
        raise InputError("a rule does not allow a saved layout")
    return strategy
