"""Explains why an op or a weight is replicated, and suggests annotations that would change a plan.

An annotated value always gets its layout, and everything else is replanned. So a hint guarantees only that layout.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import pairwise

import onnx_ir as ir

from autoparallel.errors import InputError
from autoparallel.plan import Endpoint, NodeKind, Plan, PlanNode, Tensor
from autoparallel.report.labels import is_reported_weight
from autoparallel.rules import FactorKind
from autoparallel.sharding import Annotation, Factor, ProcessMesh, TensorDistAttr
from autoparallel.sharding.factors import get_dim_axes
from autoparallel.sharding.roles import INNER_TENSOR, TENSOR, get_batch_axes, get_role, get_sharding_axes

type Hint = tuple[str, str, str]
"""A value's name, a suggested layout for it, and a description of the effect."""
_SUBDIVIDED_AXES = (TENSOR.name, INNER_TENSOR.name)


@dataclass(frozen=True)
class Invocation:
    """The properties of the user's call that the report needs and the plan does not record."""

    searched: bool = True
    names: Mapping[str, int] = field(default_factory=dict)  # how many values had each name before the passes ran
    axes: tuple[str, ...] = ()  # the mesh axes that the call accepts in a layout


class HintGenerator:
    def __init__(self, plan: Plan, invocation: Invocation) -> None:
        self._plan, self._sharded, self._invocation = plan, plan.sharded, invocation
        # A search splits the batch over these axes regardless of annotations.
        self._batch_axes = get_batch_axes(plan.mesh) if invocation.searched and plan.request.batch is not None else ()
        self._get_origins = cache(self._find_origins)
        # A flag is added to the user's command, whose mesh lacks `tp_inner` if the planner has subdivided `tp`.
        self._is_subdivided = INNER_TENSOR.name in plan.mesh.axes and INNER_TENSOR.name not in invocation.axes
        self._command_mesh = plan.mesh.as_requested if self._is_subdivided else plan.mesh

    def _get_plan_axes(self, axis: str) -> tuple[str, ...]:
        """Return the plan's axes that form one axis of the command's mesh with `axis`. The first has its name."""
        return _SUBDIVIDED_AXES if self._is_subdivided and axis in _SUBDIVIDED_AXES else (axis,)

    def explain_replication(self, node: PlanNode) -> tuple[str, list[Hint]] | None:
        """Return the reason and hints for an op without a rule or a replicated weight, and None for any other node."""
        if node.op and node.signature.unsupported_reason:
            return node.signature.unsupported_reason, []
        axes = get_sharding_axes(self._plan.mesh)
        if not is_reported_weight(node) or self._sharded.strategies[node].axes or not axes:
            return None
        best_axis = max(reversed(axes), key=lambda axis: (get_role(axis).divides_weights, axis not in self._batch_axes))
        return self._explain_replicated_weight(node.tensors[0], best_axis)

    def _explain_replicated_weight(self, weight: Tensor, axis: str) -> tuple[str, list[Hint]]:
        if axis in self._batch_axes:
            return f"{axis} splits the batch, not the weights", []
        is_annotated = weight.producer.annotation is not None
        consumers = [consumer for consumer, _ in weight.consumers if consumer.op]
        op_types = " and ".join(dict.fromkeys(node.op.op_type for node in consumers if node.op)) or "its reader"
        if unsupported_reason := next(filter(None, (node.signature.unsupported_reason for node in consumers)), None):
            return f"{op_types} runs replicated: {unsupported_reason}", []
        if (dim := self._find_split_dim(weight, axis, FactorKind.PASS_THROUGH, FactorKind.REDUCED)) is None:
            return "it is annotated so" if is_annotated else f"{op_types} needs it whole", []
        if is_annotated:
            reason = "it is annotated so"
        elif any(axis in self._sharded.get_layout(consumer).partial for consumer in weight.consumers):
            reason = f"it is added to a partial sum, by one rank along {axis}"
        elif not self._invocation.searched:
            reason = "no annotation reaches it"
        else:
            reason = f"a split over {axis} would save too little for what it costs"
        axes = self._get_plan_axes(axis)
        split = _with_split(self._sharded.get_produced_layout(weight), dim, axes)
        return reason, self._build_hints(weight, split, f"splits its dim {dim} over {axes[0]}")

    def suggest_for_reshard(self, tensor: Tensor, consumer: Endpoint, axis: str) -> list[Hint]:
        """Return hints that would remove the reshard of `tensor` along `axis` for `consumer`."""
        produced, required = self._sharded.get_produced_layout(tensor), self._sharded.get_layout(consumer)
        if consumer.node.annotation and not produced.partial:
            return self._build_hints(tensor, produced, "leaves it as it is made")
        if tensor.producer.annotation and not required.partial:
            return self._build_hints(tensor, required, "gives it the layout that this reader needs")
        origin = self._get_origins(axis).get(tensor)
        if origin and origin.from_weights and axis in produced.partial:
            dim = self._find_split_dim(origin, axis, FactorKind.PASS_THROUGH)
            is_contraction_split = self._find_split_dim(origin, axis, FactorKind.REDUCED, split=True) is not None
            if dim is not None and is_contraction_split:
                axes = self._get_plan_axes(axis)
                effect = f"splits its dim {dim} over {axes[0]}, and not the one that is summed over"
                unsplit = _without_axes(self._sharded.get_produced_layout(origin), axes)
                return self._build_hints(origin, _with_split(unsplit, dim, axes), effect)
        return self.suggest_for_split(tensor, axis)

    def suggest_for_split(self, tensor: Tensor, axis: str) -> list[Hint]:
        """Return hints that would keep `tensor` replicated along `axis`."""
        if axis in self._batch_axes or (origin := self._get_origins(axis).get(tensor)) is None:
            return []
        axes = self._get_plan_axes(axis)
        effect = f"keeps it whole along {axes[0]}; the split starts there"
        return self._build_hints(origin, _without_axes(self._sharded.get_produced_layout(origin), axes), effect)

    def _find_origins(self, axis: str) -> Mapping[Tensor, Tensor]:
        """Map each tensor to the nearest weight, input or annotated value whose split along `axis` it inherits."""
        sharded = self._sharded
        order = {tensor: index for index, tensor in enumerate(sharded.graph.tensors)}
        origins: dict[Tensor, Tensor] = {}

        def get_precedence(operand: Tensor) -> tuple[bool, bool, int]:
            """Prefer a matrix to a bias, then a weight to an activation, then the latest operand."""
            return len(sharded.get_produced_layout(origins[operand]).dims) > 1, operand.from_weights, order[operand]

        for tensor in (tensor for tensor in order if axis in sharded.get_produced_layout(tensor).axes):
            node, strategy = tensor.producer, sharded.strategies[tensor.producer]
            split = (operand for position, operand in node.operands.items() if axis in strategy.attr(position).axes)
            if node.kind in (NodeKind.INITIALIZER, NodeKind.INPUT, NodeKind.ANNOTATION):
                origins[tensor] = tensor
            elif operands := [operand for operand in split if operand in origins]:
                origins[tensor] = origins[max(operands, key=get_precedence)]
        return origins

    def _find_split_dim(self, weight: Tensor, axis: str, *kinds: FactorKind, split: bool = False) -> int | None:
        """Return the longest dim whose kind is in `kinds` for all consumers.

        The dim must be replicated or, if `split` is True, split over `axis`.
        """

        def is_allowed(consumer: Endpoint, dim: int) -> bool:
            signature = consumer.node.signature
            operand = signature.tensors[consumer.position]
            major_factors = operand.dims[dim][:1] if operand else ()
            return operand is not None and all(signature.factors[index].kind in kinds for index in major_factors)

        layout = self._sharded.get_produced_layout(weight)
        min_size = self._plan.mesh.get_group_size(self._get_plan_axes(axis))
        dims = [
            (size, dim)
            for dim, (size, dim_layout) in enumerate(zip(map(self._sharded.sizes, layout.shape), layout.dims))
            if size >= min_size and (axis in get_dim_axes(dim_layout) if split else not get_dim_axes(dim_layout))
            if all(is_allowed(consumer, dim) for consumer in weight.consumers)
        ]
        return max(dims)[1] if dims else None

    def _build_hints(self, tensor: Tensor, layout: TensorDistAttr, effect: str) -> list[Hint]:
        """Return the hint to give `layout` to `tensor`, or an empty list if the user could not apply it.

        That is the case if a pass generated the name, or if `layout` is invalid for the command's mesh or for another
        value of that name.
        """
        name, plan = tensor.value.name or "", self._plan
        command_layout = _merge_subdivided_axes(layout, self._command_mesh) if self._is_subdivided else layout
        if command_layout is None or not command_layout.axes.issubset(self._invocation.axes):
            return []
        values, layout_text = self._values_by_name[name], str(command_layout)
        if self._invocation.names.get(name) != len(values):
            return []
        for info in (plan.program.facts.infos[value] for value in values):
            if not info.shape or info.dtype == ir.DataType.STRING:
                return []
            try:
                Annotation.parse(layout_text, self._command_mesh, info.shape)
            except InputError:
                return []
        if tensor.value in plan.request.annotations:
            effect = f"in place of its annotation, {effect}"
        return [(name, layout_text, effect)]

    @cached_property
    def _values_by_name(self) -> Mapping[str, list[ir.Value]]:
        values = defaultdict(list)
        for value in self._plan.program.values():
            values[value.name or ""].append(value)
        return values


def _with_split(layout: TensorDistAttr, dim: int, axes: tuple[str, ...]) -> TensorDistAttr:
    return layout.with_dim(dim, (Factor(layout.shape[dim], axes),))


def _without_axes(layout: TensorDistAttr, axes: tuple[str, ...]) -> TensorDistAttr:
    return layout.restrict(layout.axes.difference(axes))


def _merge_subdivided_axes(layout: TensorDistAttr, mesh: ProcessMesh) -> TensorDistAttr | None:
    """Return `layout` on `mesh`, with `tp` for `tp+tp_inner`. Return None if it uses the two axes in any other way."""
    adjacent_axes = (pair for dim in layout.dims for factor in dim for pair in pairwise(factor.axes))
    if layout.axes.intersection(_SUBDIVIDED_AXES) and _SUBDIVIDED_AXES not in adjacent_axes:
        return None
    merged = layout.restrict(layout.axes - {INNER_TENSOR.name})
    return TensorDistAttr.parse(str(merged), mesh, layout.shape)
