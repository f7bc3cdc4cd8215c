"""Plans the reshards from the layout in which each tensor is produced to the layouts that its consumers require.

A reshard is hoisted out of loops, but never out of a branch. Later consumers in its block, or in a nested block, reuse
the result of any of its steps.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import onnx_ir as ir

from autoparallel.errors import InputError
from autoparallel.ir import Block
from autoparallel.plan.graph import Tensor
from autoparallel.sharding import ReshardOp, TensorDistAttr, find_reshard_path, get_reshard_cost

if TYPE_CHECKING:
    from autoparallel.plan.sharded import ShardedGraph


class Reshard(NamedTuple):
    block: Block
    steps: tuple[ReshardOp, ...]

    @property
    def source(self) -> TensorDistAttr:
        return self.steps[0].source

    @property
    def target(self) -> TensorDistAttr:
        return self.steps[-1].target

    def produces(self, layout: TensorDistAttr) -> bool:
        """Return True if any step produces `layout`."""
        return any(step.target == layout for step in self.steps)


class _Requirement(NamedTuple):
    block: Block  # the block that would contain the reshard
    layout: TensorDistAttr


def plan_reshards(sharded: ShardedGraph) -> Mapping[Tensor, tuple[Reshard, ...]]:
    """Return the reshards of each tensor that needs any. Raise `InputError` if one would move routed rows."""
    reshards = {}
    for tensor in sharded.graph.tensors:
        produced = sharded.get_produced_layout(tensor)
        if any(sharded.get_required_layout(consumer) != produced for consumer in tensor.consumers):
            requirements = list(_iter_requirements(sharded, sharded.graph.visible[tensor.value]))
            planner = _ReshardPlanner(tensor.defining_graph, produced, requirements)
            for requirement in _iter_requirements(sharded, tensor):
                planner.add_reshard(requirement)
            reshards[tensor] = tuple(planner.reshards)
            steps = (step for reshard in reshards[tensor] for step in reshard.steps)
            if any(changes_routed_dim(tensor, produced, step.target) for step in steps):
                raise InputError(f"the routed rows of '{tensor.value.name}' cannot be resharded")
    return reshards


def changes_routed_dim(tensor: Tensor, source: TensorDistAttr, target: TensorDistAttr) -> bool:
    return tensor.routed_dim is not None and source.dims[tensor.routed_dim] != target.dims[tensor.routed_dim]


def _iter_requirements(sharded: ShardedGraph, tensor: Tensor) -> Iterator[_Requirement]:
    for consumer in tensor.consumers:
        block = consumer.node.get_operand_block(consumer.position).get_hoisting_target(tensor.defining_graph)
        yield _Requirement(block, sharded.get_required_layout(consumer))


class _ReshardPlanner:
    """Collects the reshards of one tensor. `requirements` covers all consumers of its value, including later ones."""

    def __init__(self, defining_graph: ir.Graph, produced: TensorDistAttr, requirements: list[_Requirement]) -> None:
        self.reshards: list[Reshard] = []
        self._requirements = requirements
        self._layouts: dict[ir.Graph, list[TensorDistAttr]] = defaultdict(list, {defining_graph: [produced]})

    def add_reshard(self, requirement: _Requirement) -> None:
        """Add a reshard from the cheapest available layout to the required one, unless that is already available."""
        available = [layout for block in requirement.block.scope_chain for layout in self._layouts[block.graph]]
        if requirement.layout in available:
            return
        nearest = min(available, key=lambda layout: get_reshard_cost(layout, requirement.layout))
        if _needs_communication(nearest, requirement.layout) and (superset := self._find_superset(requirement)):
            self.add_reshard(superset)
            self.add_reshard(requirement)
            return
        steps = find_reshard_path(nearest, requirement.layout)
        self.reshards.append(Reshard(requirement.block, steps))
        self._layouts[requirement.block.graph] += (step.target for step in steps)

    def _find_superset(self, requirement: _Requirement) -> _Requirement | None:
        """Return another requirement of the same block from which `requirement` is reachable without communication.

        If one consumer needs a partial sum replicated and another needs it split, an all-reduce and a slice serve both.
        """
        for other in self._requirements:
            is_in_same_block = other.block.graph is requirement.block.graph and other.layout != requirement.layout
            if is_in_same_block and not _needs_communication(other.layout, requirement.layout):
                return other
        return None


def _needs_communication(source: TensorDistAttr, target: TensorDistAttr) -> bool:
    return any(step.is_collective for step in find_reshard_path(source, target))
