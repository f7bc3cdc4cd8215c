"""Assigns layouts to the gradients, optimizer state and update of a training step, given those of the weights.

ZeRO shards these along the batch axes. Stage 1 shards the optimizer state and the update, stage 2 also the gradients as
soon as they are computed, and stage 3 also the weights.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cache

import onnx_ir as ir

from autoparallel.ir.training_step import TrainableParameter, TrainingStepInfo
from autoparallel.plan import NodeKind, PlanNode, Request, ShardedGraph
from autoparallel.rules import OperatorDistAttr, Signature
from autoparallel.sharding import Factor, TensorDistAttr
from autoparallel.sharding.factors import get_dim_axes


def apply_zero(request: Request, sharded: ShardedGraph, stage: int, accumulates: bool) -> ShardedGraph:
    """Return `sharded` with the layouts of ZeRO `stage`. `accumulates` enables gradient accumulation."""
    step = request.program.training_step
    assert step is not None
    assigner = _ZeroAssigner(request, sharded)
    for parameter in step.parameters:
        assigner.assign_parameter(parameter, stage)
    assigner.assign_scalars(step)
    return replace(sharded, strategies=assigner.strategies, zero_stage=stage, accumulates=accumulates)


class _ZeroAssigner:
    def __init__(self, request: Request, sharded: ShardedGraph) -> None:
        self._request, self._graph = request, sharded.graph
        self._axes = tuple(axis for axis in request.batch_axes if request.mesh.sizes[axis] > 1)
        self._nodes = {node.op: node for node in sharded.graph.nodes if node.op}
        self._outputs = {node.tensors[0].value: node for node in sharded.graph.nodes if node.kind is NodeKind.OUTPUT}
        self._infer_strategy = cache(_infer_strategy)
        self.strategies = dict(sharded.strategies)

    def assign_parameter(self, parameter: TrainableParameter, stage: int) -> None:
        weight = self._get_layout(parameter.weight)
        zero_layout = _shard_over_axes(weight, self._axes) if stage else weight
        for old, new in parameter.states.items():
            keeps_layout = old is parameter.weight and (stage < 3 or old in self._request.annotations)
            nodes = [self._graph.produced[old].producer, self._outputs[new]]
            self._set_layout(nodes, weight if keeps_layout else zero_layout)
        self._set_layout(self._get_nodes(parameter.weight_copies), self._get_layout(parameter.weight))
        # The gradient term of each micro-batch is reduced immediately only if that saves memory.
        unreduced = {axis for term in parameter.gradient_terms for axis in self._get_layout(term.inputs[0]).partial}
        partial_layout = weight.with_partial(tuple(unreduced.intersection(self._axes) - weight.axes), "sum")
        is_summed_first = self._request.max_micro_batches != 1 or len(parameter.gradient_terms) > 1
        term_layout = partial_layout if is_summed_first and stage < 2 else zero_layout
        self._set_layout(self._get_nodes([*parameter.gradient_terms, *parameter.gradient_sums[:-1]]), term_layout)
        self._set_layout(self._get_nodes([parameter.gradient_sums[-1], *parameter.update_nodes]), zero_layout)
        self._copy_operand_layouts(parameter.norm_nodes)

    def assign_scalars(self, step: TrainingStepInfo) -> None:
        """Assign layouts so that the loss and the gradient norm are each reduced once, over all axes together."""
        self._copy_operand_layouts([step.loss])
        squares = [parameter.norm_nodes[-1].outputs[0] for parameter in step.parameters if parameter.norm_nodes]
        partial_axes = {axis for square in squares for axis in self._get_layout(square).partial}
        *additions, norm = step.norm_nodes
        self._set_layout(self._get_nodes(additions), TensorDistAttr(self._request.mesh, (), tuple(partial_axes)))
        # The caller needs the norm and the loss before the update, so the copies that output them are not partial.
        copies = self._get_nodes([norm, *step.loss.outputs[0].consumers()])
        self._set_layout(copies, TensorDistAttr(self._request.mesh, ()))

    def _get_nodes(self, ops: Iterable[ir.Node]) -> list[PlanNode]:
        return [self._nodes[op] for op in ops if op in self._nodes]

    def _get_layout(self, value: ir.Value | None) -> TensorDistAttr:
        assert value is not None
        source = self._graph.produced[value].source
        return self.strategies[source.node].attr(source.position)

    def _set_layout(self, nodes: Iterable[PlanNode], layout: TensorDistAttr) -> None:
        for node in nodes:
            if node.annotation is None:
                self.strategies[node] = self._infer_strategy(node.signature, layout)

    def _copy_operand_layouts(self, ops: Iterable[ir.Node]) -> None:
        for node in self._get_nodes(ops):
            self._set_layout([node], self._get_layout(node.tensors[0].value))


def _infer_strategy(signature: Signature, layout: TensorDistAttr) -> OperatorDistAttr:
    """Return the strategy in which tensor 0 has `layout`, as far as `signature` allows."""
    strategy = OperatorDistAttr.replicated(signature, layout.mesh).with_tensor_layout(0, layout)
    return strategy.with_input_partials(dict.fromkeys(range(len(signature.inputs)), layout))


def _shard_over_axes(layout: TensorDistAttr, axes: tuple[str, ...]) -> TensorDistAttr:
    """Add `axes` to the dim of `layout` that they split most evenly. A vector is too small to justify a collective."""
    axes = tuple(axis for axis in axes if axis not in layout.axes)
    sizes = [size if isinstance(size, int) else 0 for size in layout.shape]
    if not axes or sum(size > 1 for size in sizes) < 2:
        return layout

    def with_axes(index: int) -> TensorDistAttr:
        major, *minor = layout.dims[index]
        return layout.with_dim(index, (Factor(major.size, (*major.axes, *axes)), *minor))

    def get_shard_size(index: int) -> tuple[int, bool]:
        lengths = [size for size in with_axes(index).get_local_shape(0) if isinstance(size, int)]
        return math.prod(lengths), bool(get_dim_axes(layout.dims[index]))

    return with_axes(min(range(len(sizes)), key=get_shard_size))
