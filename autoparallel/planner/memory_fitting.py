"""Plans on one mesh, within the memory limits of its devices.

The minimum-memory plans that are tried do not depend on the limit. So if an error reports the minimum memory required,
planning again with that limit succeeds.
"""

import math
import operator
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial

from autoparallel.plan import Plan, Request, ShardedGraph
from autoparallel.plan.attention import find_attention
from autoparallel.plan.prediction import Prediction
from autoparallel.planner.cost.time import compute_stage_speeds
from autoparallel.planner.pipeline import Capacity
from autoparallel.planner.prediction import finish_plan
from autoparallel.planner.search.cache import SearchCache
from autoparallel.planner.search.layouts import search_layouts
from autoparallel.planner.search.memory_penalty import MemoryPenalty
from autoparallel.planner.shared_heads import build_subgroup_mesh
from autoparallel.planner.zero import apply_zero
from autoparallel.sharding import ProcessMesh
from autoparallel.sharding.roles import INNER_TENSOR, TENSOR, get_sharding_axes

PENALTIES = (0.1, 0.5, 2, 10, 1000)
"""The memory penalties to try. With penalty p, a rank's peak memory costs p times the step time.

The last one makes time negligible. The values are untuned.
"""
SUBGROUP_TOLERANCE = 1.05
"""`tp` is subdivided unless that increases step time times peak memory by more than this factor. Untuned."""
UNLIMITED_BYTES = 2.0**50
"""Represents unlimited memory in arithmetic where infinity would give NaN."""


def plan_within_memory(request: Request, cache: SearchCache, memory_axes: Collection[str], first_fit: bool) -> Plan:
    """Return the fastest plan that fits in memory or, if none fits, the one with the lowest memory utilization.

    Args:
        request: The request, with the mesh to plan on.
        cache: The graphs that are shared between attempts.
        memory_axes: A memory penalty is tried only if the mesh splits tensors along one of these axes.
        first_fit: Return the first plan that fits, even if a faster one might fit too.
    """
    fastest, notes = _plan_with_penalty(request, cache, MemoryPenalty()), []
    if mesh := build_subgroup_mesh(request, cache):
        subgroup_request = request.with_mesh(mesh, keeps_stages=True)
        subdivided = _plan_with_penalty(subgroup_request, cache.subgroup_cache, MemoryPenalty())
        if _is_attention_split(subdivided) and _is_within_tolerance(subdivided.prediction, fastest.prediction):
            fastest, cache, notes = subdivided, cache.subgroup_cache, [_format_subgroup_note(mesh)]
            memory_axes = [*memory_axes, INNER_TENSOR.name] if TENSOR.name in memory_axes else memory_axes
    if fastest.prediction.fits or may_recompute(request):
        return fastest.with_notes(*notes)
    return _reduce_memory(fastest, cache, memory_axes, first_fit).with_notes(*notes)


def _plan_with_penalty(request: Request, cache: SearchCache, penalty: MemoryPenalty) -> Plan:
    sharded, notes = search_layouts(request, penalty, cache)
    plan = fit_stages(request, sharded)
    return replace(plan, notes=(*notes, *plan.notes))


def _reduce_memory(fastest: Plan, cache: SearchCache, memory_axes: Collection[str], first_fit: bool) -> Plan:
    attempt, tried = partial(_plan_with_penalty, fastest.request, cache), [fastest]
    for *lower_penalties, max_penalty in _build_penalty_series(fastest, memory_axes):
        smallest = attempt(max_penalty)
        tried.append(smallest)
        if smallest.prediction.fits:  # otherwise no lower penalty fits either
            candidates = () if first_fit else map(attempt, lower_penalties)
            selected = next((plan for plan in candidates if plan.prediction.fits), smallest)
            note = _format_slowdown_note(selected, fastest, max_penalty)
            return replace(selected, trades_time_for_memory=True).with_notes(note)
    return select_min_utilization(tried)


def _is_attention_split(plan: Plan) -> bool:
    """Return True if the ranks of a subgroup split the attention computation instead of replicating it."""
    strategies = (plan.sharded.strategies[node] for node in find_attention(plan.graph).products)
    factors = (factor for strategy in strategies for layout in strategy.layouts for factor in layout)
    split = [factor for factor in factors if INNER_TENSOR.name in factor.axes]
    return bool(split) and all(plan.mesh.get_group_size(axes) <= plan.sharded.sizes(size) for size, axes in split)


def _is_within_tolerance(candidate: Prediction, baseline: Prediction) -> bool:
    limit = SUBGROUP_TOLERANCE * baseline.step_seconds * baseline.max_peak_bytes
    return candidate.step_seconds * candidate.max_peak_bytes <= limit


def _format_subgroup_note(mesh: ProcessMesh) -> str:
    return (
        f"There are more ranks than key and value heads, so {mesh.sizes[INNER_TENSOR.name]} ranks share each shard "
        f"of those heads. Layouts use the axes {mesh}; pass that as --mesh to use them in --shard."
    )


def _build_penalty_series(fastest: Plan, memory_axes: Collection[str]) -> list[list[MemoryPenalty]]:
    """Return the series of increasing penalties to try, in order.

    The first series only penalizes memory. The second also lets the batch axes split weights.
    """
    request, prediction = fastest.request, fastest.prediction
    axes = {axis for axis in get_sharding_axes(request.mesh) if axis in memory_axes}
    batch_axes = axes.intersection(request.batch_axes) if request.batch is not None else set()
    seconds_per_byte = prediction.step_seconds / prediction.max_peak_bytes
    activations = max(footprint.activations for footprint in prediction.footprints)
    penalties = [MemoryPenalty(penalty * seconds_per_byte, activations) for penalty in PENALTIES]
    series = [penalties] if axes - batch_axes else []
    if batch_axes:
        series.append([penalty._replace(frees_batch_axes=True) for penalty in penalties])
    return series


def _format_slowdown_note(plan: Plan, fastest: Plan, penalty: MemoryPenalty) -> str:
    axes = " and ".join(plan.request.batch_axes)
    axes_text = f"{axes} splits more than the batch, and " if penalty.frees_batch_axes else ""
    ratio = plan.prediction.step_seconds / fastest.prediction.step_seconds
    return f"To fit the memory, {axes_text}the plan splits more tensors: a step takes {ratio:.2f} times as long."


def select_min_utilization(plans: Iterable[Plan]) -> Plan:
    """Return the plan with the lowest memory utilization."""
    return min(plans, key=lambda plan: plan.prediction.memory_utilization)


def may_recompute(request: Request) -> bool:
    """Return True if `request` is a training step that is replanned with recomputation when it does not fit."""
    return request.program.training_step is not None and request.program.training_step.may_recompute


def fit_stages(request: Request, sharded: ShardedGraph) -> Plan:
    """Return the plan with the layouts of `sharded`. A training step gets the lowest ZeRO stage that fits in memory.

    Gradient accumulation needs memory. If only steps above the planned sizes use it, it is disabled as a last resort.
    """
    step = request.program.training_step
    if step is None:
        return _cut_to_fit(request, sharded)
    has_replicas = request.mesh.get_group_size(request.batch_axes) > 1
    zero_stages, must_accumulate = step.zero_stages if has_replicas else (0,), request.max_micro_batches != 1
    candidates = [(stage, must_accumulate or step.may_add_micro_batches) for stage in zero_stages]
    if (0, True) in candidates and not must_accumulate:  # in higher stages, accumulation takes no more memory
        candidates.append((0, False))
    tried: list[Plan] = []
    for stage, accumulates in candidates:
        tried.append(replace(_cut_to_fit(request, apply_zero(request, sharded, stage, accumulates)), zero=stage))
        if tried[-1].prediction.fits:
            break
    return select_min_utilization(tried)


def _cut_to_fit(request: Request, sharded: ShardedGraph) -> Plan:
    """Cut the stages by the request's objective or, if that exceeds the memory, under a weight limit per stage."""
    memory = [min(device.memory, UNLIMITED_BYTES) for device in request.cluster.get_stage_devices(request.mesh)]
    speeds = compute_stage_speeds(sharded, request.cluster)

    def plan_with_limits(weight_limits: Sequence[float]) -> Plan:
        stages = zip(memory, speeds, weight_limits)
        capacities = [Capacity(size / max(memory), speed, limit) for size, speed, limit in stages]
        return finish_plan(request, sharded, capacities)

    balanced = plan_with_limits([math.inf] * len(memory))
    if balanced.stages is None or balanced.prediction.fits:
        return balanced
    non_weight_bytes = list(map(operator.sub, balanced.prediction.peak_bytes, balanced.stages.weight_bytes))
    limited = plan_with_limits([size - used for size, used in zip(memory, non_weight_bytes)])
    if not limited.prediction.fits:
        # No cut satisfies negative limits, so the cut with the smallest excess is chosen. That balances the peaks of
        # the stages, independently of the memory limit.
        limited = plan_with_limits([size - max(memory) - used for size, used in zip(memory, non_weight_bytes)])
    return select_min_utilization([balanced, limited])
