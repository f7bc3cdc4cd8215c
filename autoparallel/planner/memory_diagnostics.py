"""Reports a plan that exceeds the memory limit, with hints on the memory, devices or prompt length that would fit."""

import shlex
from collections.abc import Iterable, Iterator
from dataclasses import replace

import onnx_ir as ir

from autoparallel.cluster.units import format_size
from autoparallel.errors import AutoParallelError
from autoparallel.plan import Plan, Request
from autoparallel.plan.sizes import PlanSizes
from autoparallel.planner.cost.memory import compute_footprints
from autoparallel.planner.memory_fitting import may_recompute
from autoparallel.planner.mesh_search import MeshSearch
from autoparallel.sharding.mesh import MAX_RANKS
from autoparallel.sharding.sizes import get_symbols, symbol


def check_memory_limit(plan: Plan, description: str, suggests_devices: bool, search: MeshSearch | None = None) -> Plan:
    """Return `plan` if it fits in memory or will be replanned with recomputation. Otherwise raise `AutoParallelError`.

    If only the estimates of data-dependent sizes exceed the limit, return the plan with a warning.

    Args:
        plan: The plan to check.
        description: Completes "the model does not fit" in the error message.
        suggests_devices: Whether the error message suggests a device count.
        search: A completed search to reuse for that suggestion.
    """
    prediction, mesh = plan.prediction, plan.mesh.as_requested
    if prediction.fits or may_recompute(plan.request):
        return plan
    peak, limit = max(zip(prediction.peak_bytes, prediction.memory_limits), key=lambda stage: stage[0] / stage[1])
    if _fits_with_sizes(plan, plan.sharded.sizes.without_estimates):
        warning = (
            f"The predicted peak is over the {format_size(limit)} that a rank has, but only because of sizes that "
            "depend on data and were guessed. The plan is the one that needs the least memory."
        )
        return replace(plan, warnings=(*plan.warnings, warning))
    lines = [
        f"the model does not fit {description}: a rank has {format_size(limit)}.",
        f"Of the plans tried, the minimum memory required is {format_size(peak)} for that rank, on {mesh}.",
        *(_suggest_device_count(plan.request, search) if suggests_devices else ()),
        *_suggest_chunk_size(plan),
    ]
    if sizes := _find_largest_workload(plan).inputs:
        dims = ", ".join(f"{name}={size}" for name, size in sizes.items())
        lines.append(f"That is for {dims}; --dim gives other sizes.")
    raise AutoParallelError("\n".join(lines))


def format_device_count(count: float) -> str:
    return "1 device" if count == 1 else f"{count:.0f} devices"


def _find_largest_workload(plan: Plan) -> PlanSizes:
    def compute_peak(sizes: PlanSizes) -> float:
        footprints = compute_footprints(plan.sharded.with_sizes(sizes), plan.request.cluster, plan.stages)
        return max(footprint.peak for footprint in footprints)

    return max((sizes for _, sizes in plan.sharded.sizes.workloads), key=compute_peak, default=plan.sharded.sizes)


def _fits_with_sizes(plan: Plan, sizes: PlanSizes) -> bool:
    prediction, sharded = plan.prediction, plan.sharded.with_sizes(sizes)
    footprints = compute_footprints(sharded, plan.request.cluster, plan.stages, prediction.micro_batches)
    return replace(prediction, footprints=footprints).fits


def _suggest_device_count(request: Request, search: MeshSearch | None) -> Iterator[str]:
    available = int(min(request.cluster.size, MAX_RANKS))
    search = search or MeshSearch(request.with_mesh(request.mesh.as_requested))
    if device_count := search.find_min_device_count(available):
        yield f"Of those tried, the minimum number of devices is {device_count}: give --devices {device_count}."
    elif available < MAX_RANKS:
        yield f"No plan was found that fits on the cluster's {format_device_count(available)}."
    else:
        yield "No number of devices that was tried is enough: more devices barely reduce the memory per rank."


def _suggest_chunk_size(plan: Plan) -> Iterator[str]:
    """Suggest feeding a long prompt in chunks, if the model has a cache. The last chunk needs the most memory."""
    request, sizes = plan.request, plan.sharded.sizes
    prompt_dims, cache_dims = _find_prompt_dims(request), _find_cache_dims(request)
    if len(prompt_dims) != 1 or not cache_dims or request.workloads:
        return
    (token_dim,) = prompt_dims
    length = sizes(symbol(token_dim))
    for chunk in (2**power for power in reversed(range((length - 1).bit_length()))):
        dims = {token_dim: chunk} | {name: sizes(symbol(name)) + length - chunk for name in sorted(cache_dims)}
        if _fits_with_sizes(plan, request.get_sizes(dims)):
            flags = " ".join(f"--dim {shlex.quote(f'{name}={size}')}" for name, size in dims.items())
            yield f"The prompt would fit in chunks of {chunk} tokens, one in each step. The last has {flags}."
            return


def _find_prompt_dims(request: Request) -> set[str]:
    """Return the dims that non-state inputs and outputs share. A dim of a state, such as the batch, is excluded."""
    main, states = request.program.main_block, request.states
    inputs, outputs = set(main.inputs) - states.keys(), set(main.outputs) - set(states.values())
    return (_collect_dims(request, inputs) & _collect_dims(request, outputs)) - _collect_dims(request, states)


def _find_cache_dims(request: Request) -> set[str]:
    """Return the dims of the states that grow in each step. A sliding window does not grow."""
    infos, states = request.program.facts.infos, request.states
    pairs = (pair for old, new in states.items() for pair in zip(infos[old].shape or (), infos[new].shape or ()))
    growing = {str(old) for old, new in pairs if old != new and not isinstance(new, int)}
    return growing & request.program.facts.declared_names.keys()


def _collect_dims(request: Request, values: Iterable[ir.Value]) -> set[str]:
    facts = request.program.facts
    names = {name for value in values for size in facts.infos[value].shape or () for name in get_symbols(size)}
    return names & facts.declared_names.keys()
