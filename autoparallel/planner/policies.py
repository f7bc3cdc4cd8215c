"""The constraints that each axis role puts on a plan. The search uses only these policies, so a role is one class."""

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from functools import partial

import onnx_ir as ir

from autoparallel.completion.propagation import NodeSplit, Region
from autoparallel.plan import NodeKind, PlanNode, Request
from autoparallel.plan.attention import is_projection
from autoparallel.plan.roles import ValueRole, find_batch_inputs
from autoparallel.plan.sharded import Strategies
from autoparallel.planner.cost.model import Cost, CostModel
from autoparallel.planner.search import weight_bound
from autoparallel.planner.search.memory_penalty import MemoryPenalty
from autoparallel.planner.search.merging import MergedGraph
from autoparallel.rules import FactorKind, OperatorDistAttr
from autoparallel.rules.traits import CostClass
from autoparallel.sharding import Size, roles
from autoparallel.sharding.roles import DATA, EXPERT, INNER_TENSOR, PIPELINE, TENSOR, AxisRole
from autoparallel.sharding.sizes import is_at_most

REPLICATED_STATE_COST = 0.9
"""The cost of leaving a state replicated, as a fraction of the time to gather it.

It is below 1 so that no state is split only to be gathered again. The value is untuned.
"""
ACTIVATION_RATIO_THRESHOLD = 32
"""Below this ratio of activation bytes to weight bytes, `tp` tries only the regions that split a weight.

The other regions then save memory but little time, and trying them doubles the planning time. The value is untuned.
"""


@dataclass(frozen=True)
class AxisSearch:
    """The input of a policy: the state of the search before it plans one axis."""

    request: Request
    axis: str
    merged: MergedGraph
    current: Strategies  # with the annotated splits, and those of the axes planned so far
    regions: Sequence[Region]  # all candidate splits along this axis
    costs: CostModel
    penalty: MemoryPenalty
    heuristics: bool  # if False, the search is exact and slow


type _OptionFilter = Callable[[PlanNode, list[OperatorDistAttr]], list[OperatorDistAttr]]


@dataclass(frozen=True)
class Constraints:
    """The output of a policy. `filter_options` filters a node's strategies, and `extra_cost` adds to their cost."""

    regions: Sequence[Region]  # nodes may take only the splits of these, and of the annotations
    filter_options: _OptionFilter = lambda node, options: options
    extra_cost: Callable[[PlanNode, OperatorDistAttr], Cost] = lambda node, strategy: Cost()
    weight_limit: float = math.inf  # bytes on a rank
    outputs_are_free: bool = False  # returning the outputs to the caller costs nothing
    notes: Sequence[str] = ()


class AxisPolicy:
    """The base class of all policies, and the policy of a free axis, which has no constraints."""

    planning_order = 3  # axes with a lower number are planned first
    is_searched = True  # the mesh search tries this axis

    def constrain(self, search: AxisSearch) -> Constraints:
        """Return the constraints on the search along `search.axis`."""
        return Constraints(search.regions)

    def accepts_size(self, request: Request, size: int) -> bool:
        """Return True if the mesh search should try this axis with `size` ranks for `request`."""
        return True


_FREE_AXIS_POLICY = AxisPolicy()
_POLICIES: dict[str, AxisPolicy] = {}


def register_policy[PolicyType: type[AxisPolicy]](role: AxisRole) -> Callable[[PolicyType], PolicyType]:
    """Return a class decorator that registers `role` with the decorated policy.

    The mesh search orders the axes of a mesh in registration order.
    """

    def register(policy: PolicyType) -> PolicyType:
        roles.register_role(role)
        _POLICIES[role.name] = policy()
        return policy

    return register


def get_policy(axis: str) -> AxisPolicy:
    return _POLICIES.get(axis, _FREE_AXIS_POLICY)


def list_searched_axes() -> list[str]:
    return [axis for axis, policy in _POLICIES.items() if policy.is_searched]


def sort_planning_axes(request: Request) -> list[str]:
    """Sort the sharding axes by `planning_order`. On a tie, an inter-host axis is first, to get the cheapest splits."""

    def get_sort_key(axis: str) -> tuple[int, bool]:
        return get_policy(axis).planning_order, not request.cluster.crosses_hosts(request.mesh, [axis])

    return sorted(roles.get_sharding_axes(request.mesh), key=get_sort_key)


@register_policy(PIPELINE)
class PipelinePolicy(AxisPolicy):
    """Splits no tensor. `planner.pipeline` cuts the stages after the other axes are planned."""

    def accepts_size(self, request: Request, size: int) -> bool:
        has_micro_batches = (request.micro_batches or 1) > 1
        return size > len(request.cuts) and (size > 1 or not has_micro_batches)


@register_policy(DATA)
class DataParallelPolicy(AxisPolicy):
    """Ops that compute on the batch must split it, even if that is slower at the planned sizes."""

    planning_order = 0

    def constrain(self, search: AxisSearch) -> Constraints:
        batch = search.request.batch
        if search.penalty.frees_batch_axes:
            return super().constrain(search)
        if batch is None:
            note = f"The model's inputs have no batch to split, so {search.axis} is planned as a free axis."
            return Constraints(search.regions, notes=[note])
        inputs = set(find_batch_inputs(search.request.program, search.request.roles))
        splits_batch = partial(_is_batch_split, batch, inputs)
        regions = [region for region in search.regions if any(map(splits_batch, region.splits))]
        # The caller must gather the batch in any case, so the cost of the outputs is ignored.
        step = search.request.program.training_step
        filter_options = partial(_filter_batch_options, search.axis, set(step.accumulated_nodes if step else ()))
        return Constraints(regions, filter_options, outputs_are_free=True)

    def accepts_size(self, request: Request, size: int) -> bool:
        return size == 1 or request.batch is not None or DATA.name in request.annotated_axes


def _is_batch_split(batch: Size, inputs: Container[ir.Value], split: NodeSplit) -> bool:
    """Return True if `split` splits the batch. A static `batch` must also be the leading dim of one of `inputs`."""
    ((factor, layout),) = split.strategy.split_factors
    if factor.size != batch or len(layout) > 1:
        return False
    if not isinstance(batch, int):
        return True
    if split.node.kind is not NodeKind.INPUT or split.node.tensors[0].value not in inputs:
        return False
    return bool(split.strategy.attr(0).dims[0][0].axes)


def _filter_batch_options(
    axis: str, gradient_ops: Container[ir.Node], node: PlanNode, options: list[OperatorDistAttr]
) -> list[OperatorDistAttr]:
    """Restrict a product or a reduction to the `options` that split it along `axis`, if there are any.

    `gradient_ops` (the loss and gradients of a training step) stay partial, so that `apply_zero` can choose when they
    are reduced.
    """
    if node.op in gradient_ops:
        return [option for option in options if axis in dict(option.partial)] or options
    splitting = [option for option in options if axis in option.axes and axis not in dict(option.partial)]
    is_row_wise = node.signature.moves or all(axis in option.get_axes(FactorKind.PASS_THROUGH) for option in splitting)
    must_split = node.kind is NodeKind.OP and (node.is_product or not is_row_wise)
    return splitting if splitting and must_split else options


@register_policy(EXPERT)
class ExpertParallelPolicy(DataParallelPolicy):
    """Splits the experts by their weights, and all other ops by the batch.

    The experts of a fused op are distributed over the ranks, and tokens are dispatched to them. An unfused export has
    separate weights for each expert, so each expert is sharded and runs on the gathered tokens.
    """

    planning_order = 1

    def constrain(self, search: AxisSearch) -> Constraints:
        experts = {node for node in search.merged.nodes if _is_expert(node)}
        if not experts:
            note = f"The model has no experts, so {search.axis} is planned as a free axis."
            return Constraints(search.regions, notes=[note])
        by_batch = super().constrain(search)
        by_experts = [inner for region in search.regions if (inner := _restrict_to_experts(region, experts))]

        def filter_options(node: PlanNode, options: list[OperatorDistAttr]) -> list[OperatorDistAttr]:
            if node not in experts:
                return options if _has_routed_rows(node) else by_batch.filter_options(node, options)
            splitting = [option for option in options if _has_split_weight(node, option, search.axis)]
            return [option for option in splitting if search.axis in option.dispatch_axes] or splitting or options

        regions = [*by_batch.regions, *by_experts, _build_dispatch_region(by_batch.regions, by_experts)]
        return replace(by_batch, regions=regions, filter_options=filter_options)

    def accepts_size(self, request: Request, size: int) -> bool:
        is_useful = bool(request.expert_ops) and request.batch is not None
        return size == 1 or is_useful or EXPERT.name in request.annotated_axes


def _has_routed_rows(node: PlanNode) -> bool:
    return any(tensor.routed_dim is not None for tensor in node.tensors.values())


def _is_expert(node: PlanNode) -> bool:
    is_routed_product = node.is_product and is_projection(node) and _has_routed_rows(node)
    return is_routed_product or node.traits.cost_class is CostClass.EXPERTS


def _has_split_weight(node: PlanNode, strategy: OperatorDistAttr, axis: str) -> bool:
    weights = (position for position, tensor in node.operands.items() if tensor.from_weights)
    return any(axis in strategy.attr(position).split_axes for position in weights)


def _restrict_to_experts(region: Region, experts: Container[PlanNode]) -> Region | None:
    """Return the part of `region` inside the experts, or None if it splits no expert weight."""
    if not any(node in experts and _has_split_weight(node, split, *split.axes) for node, split in region.splits):
        return None

    def is_inside(node: PlanNode) -> bool:
        return node in experts or _has_routed_rows(node) or all(tensor.from_weights for tensor in node.tensors.values())

    return Region(tuple(split for split in region.splits if is_inside(split.node)), ())


def _build_dispatch_region(by_batch: Sequence[Region], by_experts: Sequence[Region]) -> Region:
    """Return the region that splits fused ops by tokens and by experts at once."""
    token_splits = {node: strategy for region in by_batch for node, strategy in region.splits}
    splits = (split for region in by_experts for split in region.splits if split.node in token_splits)
    merged = ((node, token_splits[node].overlay(strategy)) for node, strategy in splits)
    dispatching = [NodeSplit(node, strategy) for node, strategy in merged if strategy and strategy.dispatch_axes]
    return Region(tuple(dispatching), ())


@register_policy(TENSOR)
class TensorParallelPolicy(AxisPolicy):
    """Limits a rank's weight bytes to the minimum plus `WEIGHT_SLACK`. States are split by heads, like the weights."""

    planning_order = 2

    def constrain(self, search: AxisSearch) -> Constraints:
        merged, current, shards = search.merged, search.current, search.costs.shards
        total = sum(weight_bound.count_weight_bytes(merged, current, shards).values())
        regions = search.regions
        min_bytes = weight_bound.compute_min_weight_bytes(merged, current, regions, shards)
        limit = min_bytes + weight_bound.WEIGHT_SLACK * total
        is_training = search.request.program.training_step is not None  # trying all regions takes ten times as long
        weights_dominate = is_training or _count_activation_bytes(search) < ACTIVATION_RATIO_THRESHOLD * total
        if search.heuristics and weights_dominate and not search.penalty.seconds_per_byte:
            regions = [region for region in regions if any(node.is_weight for node, _ in region.splits)] or regions
        return Constraints(regions, extra_cost=_build_state_cost(search, regions), weight_limit=limit)


@register_policy(INNER_TENSOR)
class InnerTensorParallelPolicy(TensorParallelPolicy):
    is_searched = False


def _count_activation_bytes(search: AxisSearch) -> float:
    """Return the bytes of all tensors that a step computes, except its new states."""
    counts = ((node, count) for node, count in search.merged.nodes.items() if node.op and not node.is_view)
    return sum(
        count * search.costs.shards.count_bytes(search.current[node], position)
        for node, count in counts
        for position, tensor in node.results.items()
        if not tensor.is_constant and not any(consumer.node.role is ValueRole.STATE for consumer in tensor.consumers)
    )


def _build_state_cost(search: AxisSearch, regions: Sequence[Region]) -> Callable[[PlanNode, OperatorDistAttr], Cost]:
    """Return a function that gives the extra cost of a state that is not split by heads.

    A state grows beyond its planned size, so the cost model alone underestimates the benefit of splitting it.
    """
    by_heads = {node: search.current[node].overlay(split) for node, split in _find_state_splits(search, regions)}

    def get_extra_cost(node: PlanNode, strategy: OperatorDistAttr) -> Cost:
        preferred = by_heads.get(node)
        if preferred is None or strategy == preferred:
            return Cost()
        itemsize = node.tensors[0].itemsize
        gather_cost = search.costs.estimate_reshard(preferred.attr(0), search.current[node].attr(0), itemsize)
        return Cost(REPLICATED_STATE_COST * gather_cost.seconds).scale(search.merged.nodes[node])

    return get_extra_cost


def _find_state_splits(search: AxisSearch, regions: Sequence[Region]) -> list[NodeSplit]:
    """Return the splits of states by heads that leave no shard empty.

    If no state is declared, any input whose region reaches an output also counts as a state.
    """
    is_declared = ValueRole.STATE in search.request.roles.values()
    splits = []
    for region in regions:
        nodes = [node for node, _ in region.splits]
        has_weight = any(node.is_weight for node in nodes)
        if (
            not has_weight
            or region.blocked
            or not weight_bound.preserves_heads(region, search.merged.attention.products)
        ):
            continue
        infers_states = not is_declared and any(node.kind is NodeKind.OUTPUT for node in nodes)
        for node, strategy in (split for split in region.splits if split.node.kind is NodeKind.INPUT):
            is_state = node.role is ValueRole.STATE or (infers_states and not node.is_weight)
            if is_state and _has_no_empty_shard(search.current[node].overlay(strategy)):
                splits.append(NodeSplit(node, strategy))
    return splits


def _has_no_empty_shard(strategy: OperatorDistAttr | None) -> bool:
    if strategy is None:
        return False
    factors = (factor for _, layout in strategy.split_factors for factor in layout if isinstance(factor.size, int))
    return all(is_at_most(strategy.mesh.get_group_size(axes), size) for size, axes in factors)
