"""`Plan`: the layouts, stages and predicted cost of a request."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import onnx_ir as ir

from autoparallel.formats.batching import Batching
from autoparallel.ir import Program
from autoparallel.plan.graph import PlanGraph, Slot
from autoparallel.plan.prediction import Prediction
from autoparallel.plan.request import Request
from autoparallel.plan.sharded import ShardedGraph
from autoparallel.plan.stages import Stages, Subject
from autoparallel.rules import OperatorDistAttr
from autoparallel.sharding import ProcessMesh, TensorDistAttr

NO_PIPELINE = "there is no pipeline"
"""The `batching` of a plan with a single stage."""


@dataclass(frozen=True, eq=False)
class Plan:
    request: Request
    sharded: ShardedGraph
    stages: Stages | None  # None without a pipeline
    batching: Batching | str  # how a step is split into micro-batches, or the reason why it is not
    prediction: Prediction
    notes: tuple[str, ...] = ()  # shown in the summary
    warnings: tuple[str, ...] = ()
    trades_time_for_memory: bool = False  # faster layouts exceeded the memory limit
    zero: int = 0  # the ZeRO stage of a training step
    ranking: tuple[Prediction, ...] = ()  # the planned meshes of a mesh search that fit in memory, best first

    @property
    def program(self) -> Program:
        return self.request.program

    @property
    def mesh(self) -> ProcessMesh:
        return self.request.mesh

    @property
    def graph(self) -> PlanGraph:
        return self.sharded.graph

    def with_notes(self, *notes: str) -> Plan:
        """Return a copy with `notes` appended."""
        return replace(self, notes=(*self.notes, *notes))

    def get_stages(self, subject: Subject) -> tuple[int, ...]:
        """Return the stages of a value, a node or a model output. The result is empty without a pipeline."""
        return self.stages.get_stages(subject) if self.stages else ()

    # The layouts of `sharded`, keyed by the source program's nodes and values.

    @cached_property
    def ops(self) -> Mapping[ir.Node, OperatorDistAttr]:
        return {node.op: self.sharded.strategies[node] for node in self.graph.nodes if node.op}

    @cached_property
    def produced(self) -> Mapping[ir.Value, TensorDistAttr]:
        return {value: self.sharded.get_produced_layout(tensor) for value, tensor in self.graph.produced.items()}

    @cached_property
    def values(self) -> Mapping[ir.Value, TensorDistAttr]:
        """The layout that each value's consumers start from: the annotated layout, or else the produced one."""
        return {value: self.sharded.get_produced_layout(tensor) for value, tensor in self.graph.visible.items()}

    @cached_property
    def required(self) -> Mapping[Slot, TensorDistAttr]:
        return {slot: self.sharded.get_required_layout(consumer) for slot, consumer in self.graph.reads.items()}
