"""Adds reshards to the 0-1 program, with one variable for each pair of a produced and a required layout."""

from collections import defaultdict
from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass

from autoparallel.plan import Endpoint, NodeKind, PlanNode, Tensor
from autoparallel.plan.reshards import changes_routed_dim
from autoparallel.plan.sharded import Strategies
from autoparallel.planner.cost.model import Cost, CostModel
from autoparallel.planner.search.memory_penalty import MemoryCosts
from autoparallel.planner.search.solver import Problem
from autoparallel.rules import OperatorDistAttr
from autoparallel.sharding import TensorDistAttr

WEIGHT_TRANSFER_COST = Cost(1, 1000)
"""The cost of sending a weight through a collective, which only annotations can force. It exceeds any real cost."""

type _VariablesByLayout = Mapping[TensorDistAttr, list[int]]
type Choices = Mapping[PlanNode, Mapping[OperatorDistAttr, int]]
"""Each node's options, with their variables."""


@dataclass(frozen=True)
class ReshardVariables:
    problem: Problem
    choices: Choices
    current: Strategies
    costs: CostModel
    memory: MemoryCosts
    heuristics: bool
    has_annotations: bool
    pinned: Container[Endpoint]  # attention scores and caches: they go through a collective only as a last resort

    def add(self, tensor: Tensor, count: int) -> None:
        """Add the variables and constraints of `tensor`, which represents `count` tensors of the unmerged graph."""
        produced = self._group_by_layout(tensor.source)
        shared: dict[Hashable, int] = {}  # consumers in one block share the cost of the same collective
        for consumer, repeats in tensor.consumers.items():
            required = self._group_by_layout(consumer)
            by_source, by_target = defaultdict(list), defaultdict(list)
            for source, target in self._list_layout_pairs(tensor, consumer, produced, required):
                cost = self._compute_cost(tensor, source, target, repeats * count)
                if cost is None:
                    continue
                if cost.collectives and tensor.source in self.pinned:
                    pair = self.problem.add_variable(cost, is_last_resort=True)
                elif cost.collectives and len(tensor.consumers) > 1:
                    key = source, target, repeats, consumer.node.block.get_hoisting_target(tensor.defining_graph).graph
                    if key not in shared:
                        shared[key] = self.problem.add_variable(cost)
                    pair = self.problem.add_variable(Cost())
                    self.problem.require_at_most([pair], [shared[key]])
                else:
                    pair = self.problem.add_variable(cost)
                by_source[source].append(pair)
                by_target[target].append(pair)
            # Exactly the pair of the two chosen layouts is 1.
            for layouts, pairs in ((produced, by_source), (required, by_target)):
                for layout, variables in layouts.items():
                    self.problem.require_equal_sums(variables, pairs[layout])

    def _group_by_layout(self, endpoint: Endpoint) -> _VariablesByLayout:
        variables = defaultdict(list)
        for strategy, variable in self.choices[endpoint.node].items():
            variables[strategy.attr(endpoint.position)].append(variable)
        return dict(variables)

    def _list_layout_pairs(
        self, tensor: Tensor, consumer: Endpoint, produced: _VariablesByLayout, required: _VariablesByLayout
    ) -> list[tuple[TensorDistAttr, TensorDistAttr]]:
        """Return the (produced, required) layout pairs that need a variable."""
        may_prune = self.heuristics and not self.has_annotations and len(tensor.consumers) == 1
        kept = required if may_prune and self._is_unary_of_same_size(consumer) else {}  # layouts that are not resharded
        pairs = [(source, target) for source in produced for target in ([source] if source in kept else required)]
        if consumer.node is tensor.producer:  # a merged node reads itself, so both layouts must be of one strategy
            return [(source, target) for source, target in pairs if set(produced[source]) & set(required[target])]
        return pairs

    def _is_unary_of_same_size(self, consumer: Endpoint) -> bool:
        """Return True if a reshard costs the same before `consumer` as after it, so that one variable suffices."""
        node = consumer.node
        if consumer.position != 0 or node.kind is not NodeKind.OP or node.is_product or len(node.results) != 1:
            return False
        operand, *others, result = map(self.costs.shards.count_elements, map(self.current[node].attr, node.tensors))
        return operand == result and all(elements == 1 for elements in others)

    def _compute_cost(self, tensor: Tensor, source: TensorDistAttr, target: TensorDistAttr, runs: float) -> Cost | None:
        """Return the cost per step of resharding `tensor` from `source` to `target`, or None if that is not allowed."""
        if changes_routed_dim(tensor, source, target):
            return None
        cost = self.costs.estimate_reshard(source, target, tensor.itemsize)
        if tensor.from_weights and cost.collectives:
            return WEIGHT_TRANSFER_COST.scale(runs) if self.has_annotations else None
        allocates = source != target and not tensor.is_constant
        return cost.scale(runs).add(self.memory.estimate_reshard(tensor, target) if allocates else Cost())
