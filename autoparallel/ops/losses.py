"""The loss ops. Each label is scored by the rank that holds its class, and contributes 0 on all other ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir

from autoparallel.autodiff import ForwardCall, SymbolicTensor, decomposes
from autoparallel.autodiff.registry import freeze_operands
from autoparallel.ir import Op, TensorInfo
from autoparallel.ir.inference import Assumption, assumes, equal
from autoparallel.ops.indexing import localize_indices
from autoparallel.ops.normalization import emit_log_softmax
from autoparallel.partitioner import DistOpContext, register_dist_op
from autoparallel.partitioner.context import require_split
from autoparallel.partitioner.reductions import REDUCTIONS, DimReducer
from autoparallel.rules import FactorKind, Signature, register_spmd_rule, signature


@assumes("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def get_loss_assumptions(op: Op) -> Iterator[Assumption]:
    """ONNX Runtime also accepts fewer labels than scores, and then returns one loss per label."""
    for labels, losses in zip(op.shape(1), op.result_shape()):
        yield from equal(labels, losses, "that {op} has a label for each of its scores")


@register_spmd_rule("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", attributes="ignore_index reduction")
def build_loss_rule(op: Op) -> Signature:
    result, exchanged = ("n *d", "c") if op.attributes.get("reduction") == "none" else ("", "n c *d")
    rounds = 3 if op.type == "SoftmaxCrossEntropyLoss" else 1
    return signature(op, f"n c *d, n *d, c -> {result}, n c *d", exchanges=exchanged, contiguous="c", rounds=rounds)


@register_dist_op("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
@require_split(FactorKind.EXCHANGED)
def lower_loss(context: DistOpContext) -> Sequence[ir.Value]:
    build, op, dtype = context.build, context.op, context.dtype()
    reducer = DimReducer.from_context(context, [1])
    scores = reducer.upcast(context.input(), dtype)
    scores = emit_log_softmax(reducer, scores) if op.type == "SoftmaxCrossEntropyLoss" else scores
    lengths = build.get_guard_lengths(reducer.layouts)
    infos = [reducer.reduced_info] * 2
    losses, weights = build.unless_empty(lengths, lambda: _emit_label_losses(context, reducer, scores), infos)

    reduction, all_dims = op.attributes.get("reduction", "mean"), replace(reducer, dims=tuple(range(op.rank())))
    if reduction == "none":
        result = build.squeeze(build.all_reduce(losses, reducer.reduced_info, reducer.axes), [1])
    elif reduction == "sum":
        result = build.squeeze(all_dims.reduce(REDUCTIONS["Sum"], losses), all_dims.dims)
    else:
        pair = TensorInfo(reducer.dtype, (2,))
        sums = all_dims.reduce_locally(lambda: _stack_sums(all_dims, losses, weights), pair)
        sums = build.all_reduce(sums, pair, all_dims.axes)
        total, weight = (build.emit("Gather", sums, build.constant(index)) for index in (0, 1))
        # For zero labels, ONNX Runtime returns 0 for an unweighted mean and NaN for a weighted one.
        is_unweighted = not op.has(2) and "ignore_index" not in op.attributes
        divisor = build.emit("Max", weight, reducer.make_constant(1)) if is_unweighted else weight
        result = build.emit("Div", total, divisor)
    return [reducer.downcast(value, dtype) for value in (result, scores)[: len(op.outputs)]]


def _emit_label_losses(context: DistOpContext, reducer: DimReducer, scores: ir.Value) -> list[ir.Value]:
    """Return the weighted loss and the weight of each label."""
    build, emit = context.build, context.build.emit
    labels = build.unsqueeze(build.cast(context.input(1), ir.DataType.INT64), [1])
    ignored = None
    if "ignore_index" in context.op.attributes:
        ignored = emit("Equal", labels, build.constant(context.op.attributes["ignore_index"]))
        labels = emit("Where", ignored, build.constant(0), labels)
    labels, is_counted = localize_indices(context, labels, "c")
    is_counted = emit("And", is_counted, emit("Not", ignored)) if ignored else is_counted
    weight = reducer.make_constant(1)
    if context.op.has(2):
        weight = emit("Gather", reducer.upcast(context.input(2), context.dtype(2)), labels)
    weighted = emit("Mul", emit("Neg", emit("GatherElements", scores, labels, axis=1)), weight)
    return [emit("Where", is_counted, value, reducer.make_constant(0)) for value in (weighted, weight)]


def _stack_sums(reducer: DimReducer, *values: ir.Value) -> ir.Value:
    """Return the sums of `values` as one vector, so that they need only one collective."""
    build = reducer.builder
    sums = (build.reduce("ReduceSum", value, reducer.dims, keepdims=False) for value in values)
    return build.emit("Concat", *(build.unsqueeze(total, [0]) for total in sums), axis=0)


freeze_operands("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", operands={2: "weights of classes"})


@decomposes("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def decompose_loss(call: ForwardCall) -> list[SymbolicTensor]:
    scores, labels = call.input(), call.input(1)
    if call.op.type == "SoftmaxCrossEntropyLoss":
        scores = scores.op("LogSoftmax", axis=1)
    is_ignored = labels.equals(call.attribute("ignore_index", -1))
    labels = labels.masked_fill(is_ignored)
    weights = (call.input(2).gather(labels) if call.op.has(2) else scores.to_tensor(1)).masked_fill(is_ignored)
    losses = -scores.op("GatherElements", labels.unsqueeze(1), axis=1).squeeze(1) * weights
    reduction = call.attribute("reduction", "mean")
    result = losses if reduction == "none" else losses.sum()
    return [result / weights.sum() if reduction == "mean" else result, scores]
