"""Proves which requests may run concurrently or be batched, from the plan and the rank programs.

A replica runs one request as its shard of a batch in which every replica has the same rows. That gives the request's
results if the rows are independent and the replica does not communicate with the others.
"""

import math
from collections.abc import Iterator, Sequence

from autoparallel.formats.communication import DOMAIN, TRANSFER_OPS
from autoparallel.formats.concurrency import Concurrency
from autoparallel.formats.manifest import IOSpec, get_io_layout
from autoparallel.partitioner import RankProgram
from autoparallel.plan import Plan
from autoparallel.planner.pipeline.rows import DependentRowsError, find_batch_dims
from autoparallel.sharding import Expr, ProcessMesh
from autoparallel.sharding.factors import get_dim_axes
from autoparallel.sharding.roles import get_sharding_axes


def prove_concurrency(
    plan: Plan, programs: Sequence[RankProgram], inputs: Sequence[IOSpec], outputs: Sequence[IOSpec]
) -> Concurrency:
    """Return the concurrency that the plan allows, with the reason for each restriction."""
    mesh = plan.mesh
    batch = str(plan.request.batch) if isinstance(plan.request.batch, Expr) else None
    dependent_rows = _find_row_dependency(plan, [*inputs, *outputs])
    crossed = _find_crossed_axes(mesh, programs)
    restrictions = [f"{crossed[axis]} crosses the axis {axis}" for axis in get_sharding_axes(mesh) if axis in crossed]
    stages_overlap = not (plan.stages and plan.stages.sends_backward)
    if not stages_overlap:
        restrictions.append("a stage waits for a later one, which --objective throughput avoids where no loop does it")

    used_axes = {axis for strategy in plan.sharded.strategies.values() for axis in strategy.axes}
    replica_axes = [axis for axis in get_sharding_axes(mesh) if axis not in crossed]
    if sharding_axes := [axis for axis in replica_axes if axis in used_axes]:
        conflicts = _find_layout_conflicts(mesh, sharding_axes, str(batch), inputs, outputs)
        conflict = dependent_rows or next(conflicts, None)
        if conflict:
            restrictions.append(f"each request needs all ranks along {' and '.join(sharding_axes)}, since {conflict}")
            replica_axes = [axis for axis in replica_axes if axis not in used_axes]
            sharding_axes = []
    has_memory_limit = min(plan.prediction.memory_limits) < math.inf
    max_rows = math.ceil(plan.request.rows / mesh.get_group_size(sharding_axes)) if has_memory_limit else None
    return Concurrency(batch, dependent_rows, tuple(replica_axes), stages_overlap, max_rows, tuple(restrictions))


def _find_row_dependency(plan: Plan, specs: Sequence[IOSpec]) -> str | None:
    batch = plan.request.batch
    if not isinstance(batch, Expr):
        return "the model's inputs have no batch of dynamic size"
    try:
        batch_dims = find_batch_dims(plan.program.facts, plan.graph, batch)
    except DependentRowsError as error:
        return f"the rows of the batch are not known to be independent: {error}"
    dims = {tensor.value.name: dim for tensor, dim in batch_dims.items()}
    for spec in specs:
        if spec.shape is None:
            return f"'{spec.name}' is not a tensor of known shape"
        if spec.find_axis(str(batch)) != dims.get(spec.name):
            return f"the shape of '{spec.name}' does not show where its rows are"
    return None


def _find_crossed_axes(mesh: ProcessMesh, programs: Sequence[RankProgram]) -> dict[str, str]:
    """Map each mesh axis along which ranks communicate in a step to the type of one such op."""
    nodes = (node for program in programs for block in program.main_block.walk() for node in block)
    exchanges = (node for node in nodes if node.domain == DOMAIN and node.op_type in TRANSFER_OPS)
    groups = {tuple(node.attributes["group"].as_ints()): node.op_type for node in exchanges}
    crossed: dict[str, str] = {}
    for group, op_type in groups.items():
        coordinates = list(map(mesh.get_coordinates, group))
        crossed |= {axis: op_type for axis in mesh.axes if len({coordinate[axis] for coordinate in coordinates}) > 1}
    return crossed


def _find_layout_conflicts(
    mesh: ProcessMesh, axes: Sequence[str], batch: str, inputs: Sequence[IOSpec], outputs: Sequence[IOSpec]
) -> Iterator[str]:
    """Yield each reason why `axes` are not the outermost axes of the batch dims alone. Inputs may be replicated."""
    axis_orders = set()
    for spec, may_be_replicated in [*((spec, True) for spec in inputs), *((spec, False) for spec in outputs)]:
        batch_dim = spec.find_axis(batch)
        for index, dim in enumerate(get_io_layout(spec, mesh).dims):
            dim_mesh_axes = get_dim_axes(dim)
            if index != batch_dim and not set(axes).isdisjoint(dim_mesh_axes):
                yield f"they split more of '{spec.name}' than its rows"
            elif index == batch_dim and (dim_mesh_axes or not may_be_replicated):
                axis_orders.add(leading := dim_mesh_axes[: len(axes)])
                if set(leading) != set(axes) or len(axis_orders) > 1:
                    yield f"the rows of '{spec.name}' are not divided among them"
    if not axis_orders:
        yield "they do not divide the rows of any input or output"
