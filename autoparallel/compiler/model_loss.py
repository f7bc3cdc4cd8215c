"""Prepares a loss that the model itself computes for a step with several micro-batches."""

from collections.abc import Container
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from autoparallel.compiler.training_step import PreparedModel
from autoparallel.compiler.training_step.batch_reductions import BatchReductions, InseparableLossError
from autoparallel.compiler.training_step.partial_loss import is_statistic_constant, write_partial_loss
from autoparallel.compiler.training_summary import find_batched_inputs
from autoparallel.plan import Request
from autoparallel.plan.graph_builder import build_graph
from autoparallel.planner.pipeline.rows import DependentRowsError, find_batch_dims
from autoparallel.sharding import Expr


def separate_model_loss(forward: Request, prepared: PreparedModel) -> PreparedModel:
    """Rewrite the loss of `forward.program` as a sum over micro-batches, or record in the result why that fails."""
    is_constant = partial(is_statistic_constant, trained=prepared.trained, frozen=prepared.frozen)
    try:
        batched_inputs = find_batched_inputs(forward, None)
        reductions = BatchReductions(forward.program, forward.batch or 1, batched_inputs, is_constant)
    except InseparableLossError as error:
        return replace(prepared, loss=replace(prepared.loss, inseparable_reason=str(error)))
    reason = find_row_dependency(forward, reductions.sources)
    partial_loss = write_partial_loss(forward.program, reductions)
    return replace(prepared, loss=replace(prepared.loss, partial=partial_loss, inseparable_reason=reason))


def find_row_dependency(forward: Request, ignored_nodes: Container[ir.Node | None] = ()) -> str | None:
    """Return why the rows of a dynamic batch may depend on each other, apart from in `ignored_nodes`, or None."""
    if isinstance(forward.batch, Expr):
        graph = build_graph(forward)
        nodes = tuple(node for node in graph.nodes if node.op not in ignored_nodes)
        try:
            find_batch_dims(forward.program.facts, replace(graph, nodes=nodes), forward.batch, allows_random=True)
        except DependentRowsError as error:
            return f"the rows of the batch are not known to be independent: {error}"
    return None
