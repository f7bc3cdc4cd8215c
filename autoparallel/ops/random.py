"""Random ops. With a seed, they generate exactly the same numbers as the unsplit model."""

from collections.abc import Sequence

import onnx_ir as ir

from autoparallel.autodiff import ForwardCall, Gradients, SymbolicTensor, differentiates, register_zero_gradient
from autoparallel.autodiff.registry import ARITHMETIC, freeze_operands
from autoparallel.ir import Op, TensorInfo
from autoparallel.partitioner import DistOpContext, register_dist_op
from autoparallel.rules import Signature, register_spmd_rule, signature
from autoparallel.rules.traits import declare_traits, is_random
from autoparallel.sharding.factors import get_dim_axes, get_dim_span

RANDOM_OPS = ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")

declare_traits(*RANDOM_OPS, random=True)

declare_traits("Dropout", random=True, random_switch=2)


def _build_random_signature(op: Op, text: str) -> Signature:
    """A seeded op generates the global tensor and slices it. No rank may skip it, or its generator would lag behind."""
    factors = "*d" if "seed" in op.attributes and is_random(op) else ""
    return signature(op, text, exchanges=factors, contiguous=factors, rounds=0)


@register_spmd_rule("RandomNormal", "RandomUniform", attributes="dtype high low mean scale seed shape")
def build_random_rule(op: Op) -> Signature:
    return signature(op, " -> *d", creates="*d", contiguous="*d" if "seed" in op.attributes else "")


@register_spmd_rule("RandomNormalLike", "RandomUniformLike", "Bernoulli", attributes="dtype high low mean scale seed")
def build_random_like_rule(op: Op) -> Signature:
    return _build_random_signature(op, "*d -> *d")


@register_spmd_rule("Multinomial", attributes="dtype sample_size seed")
def build_multinomial_rule(op: Op) -> Signature:
    return _build_random_signature(op, "*d _ -> *d _")


@register_spmd_rule("Dropout", attributes="ratio seed")
def build_dropout_rule(op: Op) -> Signature:
    return _build_random_signature(op, "*d, *_, *_ -> *d, *d")


@register_dist_op(*RANDOM_OPS, "Dropout")
def lower_random(context: DistOpContext) -> Sequence[ir.Value]:
    build, op = context.build, context.op
    if op.inputs and not context.exchanges:
        return context.copy()
    if "seed" not in op.attributes:
        return context.copy(shape=ir.Attr("shape", ir.AttributeType.INTS, context.result_shape()))
    layouts = context.dist_attr.attr(len(op.inputs)).dims
    spans = (get_dim_span(layout, build.mesh, context.rank_id) for layout in layouts)
    windows = {dim: (start, start + length) for dim, (start, length) in enumerate(spans) if get_dim_axes(layouts[dim])}
    inputs = list(context.inputs)
    if inputs:
        shape = list(context.shape())
        for dim, (start, stop) in windows.items():
            before, after = (
                build.fill_with_identity(op.input()._replace(shape=(*shape[:dim], gap, *shape[dim + 1 :])))
                for gap in (start, op.shape()[dim] - stop)
            )
            inputs[0], shape[dim] = build.emit("Concat", before, inputs[0], after, axis=dim), op.shape()[dim]
    return [build.slice(output, windows) if output.name else output for output in context.copy(inputs)]


register_zero_gradient(*RANDOM_OPS)
freeze_operands("Dropout", operands={1: ARITHMETIC})


@differentiates("Dropout")
def differentiate_dropout(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    if not is_random(call.op):
        return [dy]
    ratio = (call.optional_input(1) or dy.to_tensor(0.5)).cast(dy.dtype).where(call.input(2))
    return [(dy / (1 - ratio)).where(call.require_output(1, TensorInfo(ir.DataType.BOOL, dy.shape)))]
