"""Ops that create tensors from sizes, or return the sizes of tensors."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from autoparallel.autodiff import register_zero_gradient
from autoparallel.ir import Op, Unknown
from autoparallel.ir.inference import make_size_array, make_unknown_shape, register_contents, register_shapes
from autoparallel.ops.slicing import count_range
from autoparallel.partitioner import DistOpContext, register_dist_op
from autoparallel.rules import Signature, register_spmd_rule, signature
from autoparallel.rules.traits import Primitive, declare_traits
from autoparallel.sharding import Array, Shape
from autoparallel.sharding.sizes import product

WINDOWS = ("BlackmanWindow", "HammingWindow", "HannWindow")


@register_shapes("ConstantOfShape")
def infer_constant_of_shape_shapes(op: Op) -> list[Shape]:
    target = op.input(0).contents
    return [make_unknown_shape(op, 0) if target is None else target]


@register_contents("ConstantOfShape")
def compute_constant_of_shape_contents(op: Op) -> Array:
    return np.array(op.attributes["value"].contents[0], object)


@register_spmd_rule("ConstantOfShape", attributes="value")
def build_constant_of_shape_rule(op: Op) -> Signature:
    op.contents(0)
    return signature(op, "- -> *d", creates="*d")


@register_dist_op("ConstantOfShape")
def lower_constant_of_shape(context: DistOpContext) -> Sequence[ir.Value]:
    return context.copy([context.build.sizes.vector(context.result_shape())])


declare_traits("ConstantOfShape", takes_shape=True)


@register_shapes("Range")
def infer_range_shapes(op: Op) -> list[Shape]:
    (start,), (limit,), (step,) = op.contents(0), op.contents(1), op.contents(2)
    if not isinstance(step, int):
        raise Unknown("the step is not constant")
    return [(count_range(start, limit, step),)]


declare_traits("Range", primitive=Primitive.RANGE)


@register_spmd_rule("Range", "Constant", attributes="value value_float value_floats value_int value_ints stash_type")
@register_spmd_rule(*WINDOWS, "MelWeightMatrix", attributes="alpha beta output_datatype periodic")
def build_generator_rule(op: Op) -> Signature:
    """These ops are cheap, so every rank computes the full output and slices it."""
    return Signature.replicated(op)


register_zero_gradient("Shape", "Size", "EyeLike")


@register_contents("Shape")
def compute_shape_contents(op: Op) -> Array:
    return make_size_array(op.shape()[op.attributes.get("start", 0) : op.attributes.get("end")])


@register_contents("Size")
def compute_size_contents(op: Op) -> Array:
    return np.array(product(op.shape()), object)


@register_spmd_rule("Shape", "Size", attributes="start end")
def build_shape_rule(op: Op) -> str:
    op.shape()
    return "- -> *_"


@register_dist_op("Shape")
def lower_shape(context: DistOpContext) -> Sequence[ir.Value]:
    op = context.op
    return [context.build.sizes.vector(op.shape()[op.attributes.get("start", 0) : op.attributes.get("end")])]


@register_dist_op("Size")
def lower_size(context: DistOpContext) -> Sequence[ir.Value]:
    return [context.build.sizes.scalar(product(context.op.shape()))]


@register_spmd_rule("EyeLike", attributes="dtype k")
def build_eye_like_rule(op: Op) -> Signature:
    op.shape()
    return signature(op, "- -> m n", creates="m n", contiguous="m n")


@register_dist_op("EyeLike")
def lower_eye_like(context: DistOpContext) -> Sequence[ir.Value]:
    build, op, (result,) = context.build, context.op, context.results
    assert result and result.dtype
    (top, height), (left, width) = context.span("m"), context.span("n")
    first = top + op.attributes.get("k", 0)
    diagonal = build.unsqueeze(build.range(first, first + height), [1])
    return [build.cast(build.emit("Equal", diagonal, build.range(left, left + width)), result.dtype)]
