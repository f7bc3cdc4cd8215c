"""The planner's input: a program, a mesh, a cluster and the user's constraints."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import onnx_ir as ir

from autoparallel.cluster import Cluster
from autoparallel.errors import InputError
from autoparallel.ir import Program
from autoparallel.plan.frozen_dict import FrozenDict
from autoparallel.plan.roles import ValueRole, infer_batch_size
from autoparallel.plan.sizes import PlanSizes, Workload
from autoparallel.plan.states import find_states
from autoparallel.rules.traits import CostClass, Primitive, get_traits
from autoparallel.sharding import Annotation, ProcessMesh, Size
from autoparallel.sharding.roles import get_batch_axes, get_expert_axes, get_role, get_stage_count
from autoparallel.sharding.sizes import Expr

MICRO_BATCHES_PER_STAGE = 4
"""The default for a training step. The pipeline is then idle for less than a fifth of the time."""
_MESH_INDEPENDENT_PROPERTIES = ("batch", "states", "expert_ops")
"""Cached properties that traverse the program. They are copied, so that a mesh search does not recompute them."""


@dataclass(frozen=True, eq=False)
class Request:
    """The mappings are keyed by `ir.Value` and not by name, because the branches of an If may reuse names."""

    program: Program
    mesh: ProcessMesh
    cluster: Cluster
    dims: Mapping[str, int]
    objective: str
    micro_batches: int | None
    annotations: Mapping[ir.Value, str]  # layouts, kept as text so that they can be parsed for another mesh
    roles: Mapping[ir.Value, ValueRole]
    ties: Mapping[ir.Value, ir.Value]  # for an input, the output that feeds it in the next step
    workloads: tuple[Workload, ...]  # each with the sizes in which it differs from `dims`
    cuts: Mapping[str, tuple[ir.Value, ...]]  # by name: the values after which a stage ends
    node_stages: Mapping[ir.Node, int]  # the stages that the model's own annotations assign

    def with_mesh(self, mesh: ProcessMesh, keeps_stages: bool = False) -> Request:
        """Return this request on `mesh`. Unless `keeps_stages` is set, drop `node_stages`, which depends on `pp`."""
        request = replace(self, mesh=mesh, node_stages=self.node_stages if keeps_stages else FrozenDict())
        vars(request).update({name: getattr(self, name) for name in _MESH_INDEPENDENT_PROPERTIES})
        return request

    @cached_property
    def batch(self) -> Size | None:
        return infer_batch_size(self.program, self.roles)

    @cached_property
    def states(self) -> Mapping[ir.Value, ir.Value]:
        """The output of each state input: the declared ties, and the recognized states with no other tie or role."""
        tied = {*self.ties, *self.ties.values()}
        recognized = find_states(self.program).items()
        untied = ((old, new) for old, new in recognized if tied.isdisjoint((old, new)))
        inferred = {old: new for old, new in untied if self.roles.get(old) in (None, ValueRole.STATE)}
        return inferred | dict(self.ties)

    def get_role(self, value: ir.Value) -> ValueRole | None:
        return ValueRole.STATE if value in self.states else self.roles.get(value)

    @cached_property
    def sizes(self) -> PlanSizes:
        return self.get_sizes({})

    def get_batch_sizes(self, row_count: int) -> PlanSizes:
        """Return the sizes for a batch of `row_count` rows. A static batch keeps its size."""
        is_dynamic = str(self.batch) in self.program.facts.declared_names
        return self.get_sizes({str(self.batch): row_count}) if is_dynamic else self.sizes

    def get_sizes(self, overrides: Mapping[str, int]) -> PlanSizes:
        """Return the planned sizes, with the dims in `overrides` replaced."""
        if not self.workloads:
            return self._build_sizes({**self.dims, **overrides})
        sizes = [(weight, self._build_sizes({**self.dims, **dims, **overrides})) for weight, dims in self.workloads]
        return PlanSizes.from_workloads(sizes)

    @cached_property
    def expert_ops(self) -> Sequence[ir.Node]:
        """The fused mixture-of-experts ops."""
        nodes = self.program.model.graph.all_nodes()
        return [node for node in nodes if get_traits(node).cost_class is CostClass.EXPERTS]

    @cached_property
    def batch_axes(self) -> tuple[str, ...]:
        """The axes that split the batch. In a model without experts, the expert axis is a free axis instead."""
        axes, expert_axes = get_batch_axes(self.mesh), get_expert_axes(self.mesh)
        if expert_axes and not self.expert_ops and not any(map(_is_row_selection, self.program.facts.ops)):
            return tuple(axis for axis in axes if axis not in expert_axes)
        return axes

    @property
    def rows(self) -> int:
        """The batch size of one step, or its weighted mean over the workloads."""
        workloads = self.sizes.workloads or [(1, self.sizes)]
        return max(round(sum(fraction * sizes(self.batch or 1) for fraction, sizes in workloads)), 1)

    @property
    def max_micro_batches(self) -> int | None:
        """The maximum for a training step. None if the model's batch is static: the step's rows then determine it."""
        step, stages = self.program.training_step, get_stage_count(self.mesh)
        assert step is not None
        if step.micro_batches or not isinstance(self.batch, Expr):
            return step.micro_batches
        return MICRO_BATCHES_PER_STAGE * stages if stages > 1 else 1

    @property
    def annotated_axes(self) -> set[str]:
        mesh = ProcessMesh(dict.fromkeys(self.mesh.axes, 2))  # parsing drops an axis of size 1 from a layout
        layouts = (parse_annotation(self.program, mesh, value, text) for value, text in self.annotations.items())
        return {axis for layout in layouts for axis in layout.axes}

    def _build_sizes(self, dims: Mapping[str, int]) -> PlanSizes:
        """Return the sizes for `dims`. The batch defaults to one row per data-parallel replica and micro-batch."""
        step = self.program.training_step
        replicas = self.mesh.get_group_size(self.batch_axes) * ((step and step.micro_batches) or 1)
        return PlanSizes(self.program.facts, dims, defaults={**self.fixed_state_dims, str(self.batch): replicas})

    @cached_property
    def fixed_state_dims(self) -> dict[str, int]:
        """The symbolic dims of state inputs that are static in the output, such as a cache's head size."""
        infos = self.program.facts.infos
        pairs = (zip(infos[old].shape or (), infos[new].shape or ()) for old, new in self.states.items())
        return {str(old): new for dims in pairs for old, new in dims if isinstance(new, int) and old != new}


def _is_row_selection(node: ir.Node) -> bool:
    return get_traits(node).primitive is Primitive.NONZERO


def parse_annotation(program: Program, mesh: ProcessMesh, value: ir.Value, text: str) -> Annotation:
    """Parse `text` as the layout of `value`. Raise `InputError` if it is invalid, partial, or uses a pipeline axis."""
    shape = program.facts.infos[value].shape
    if shape is None:
        raise InputError(f"'{value.name}' cannot be given a layout: its number of dims is unknown")
    try:
        annotation = Annotation.parse(text, mesh, shape)
    except InputError as error:
        raise InputError(f"for '{value.name}', {error}") from None
    if annotation.partial:
        raise InputError(f"'{value.name}' cannot be annotated as partial, got the layout '{text}'")
    for axis in annotation.axes:
        if get_role(axis).is_pipeline:
            raise InputError(f"'{value.name}' cannot be split over {axis}, whose ranks run different layers")
    return annotation
