"""The assignment of plan nodes to pipeline stages."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import onnx_ir as ir

from autoparallel.plan.graph import NodeKind, PlanNode, Slot

type Subject = ir.Value | ir.Node | Slot


class Transfer(NamedTuple):
    """A tensor that one stage sends to another, in one layout."""

    value: ir.Value
    source: int
    target: int
    bytes: float  # of the largest shard
    repeats: float  # how often per step


@dataclass(frozen=True)
class Stages:
    """A node runs on one stage, or on every stage that needs it if recomputing is cheaper than sending."""

    nodes: Mapping[PlanNode, tuple[int, ...]]
    transfers: tuple[Transfer, ...]
    weight_bytes: tuple[float, ...]  # by stage: the maximum over its ranks

    @property
    def sends_backward(self) -> bool:
        """Whether some stage waits for a later one."""
        return any(transfer.target < transfer.source for transfer in self.transfers)

    def get_stages(self, subject: Subject) -> tuple[int, ...]:
        """Return the stages that produce a value, run a node or return a model output. Empty if no rank needs it."""
        return self._stages_by_subject.get(subject, ())

    @cached_property
    def _stages_by_subject(self) -> Mapping[Subject, tuple[int, ...]]:
        result: dict[Subject, tuple[int, ...]] = {}
        for node, stages in self.nodes.items():
            if node.op:
                result[node.op] = stages
            if node.kind is NodeKind.OUTPUT:
                slot, _ = node.slots[0]
                result[slot] = stages
            elif node.kind is not NodeKind.ANNOTATION:
                result.update((tensor.value, stages) for tensor in node.results.values())
        return result
