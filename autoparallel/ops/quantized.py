"""Quantize and dequantize ops, and the elementwise, gather and pooling ops on quantized tensors."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from autoparallel.autodiff import ForwardCall, Gradients, SymbolicTensor, differentiates
from autoparallel.autodiff.registry import QUANTIZATION, freeze_operands
from autoparallel.ir import Op, TensorInfo, Unknown
from autoparallel.ir.inference import assume_broadcastable, assumes, infer_like_input, infer_op, register_shapes
from autoparallel.ir.op import CONTRIB_DOMAIN, normalize_axis
from autoparallel.ops.slicing import get_concat_assumptions, infer_concat_shapes
from autoparallel.partitioner import DistOpContext, register_dist_op
from autoparallel.partitioner.builder.nodes import declare_type
from autoparallel.partitioner.context import require_split
from autoparallel.rules import FactorKind, Signature, register_spmd_rule, signature
from autoparallel.rules.notation import format_dims, repeat_notation
from autoparallel.rules.traits import QuantizationRole, declare_traits
from autoparallel.sharding import Size
from autoparallel.sharding.sizes import broadcast_shapes, exact_quotient, with_size

PER_TENSOR = "*_, *_"
"""The notation for a per-tensor scale and zero point."""

_T = ir.DataType
_MAX_ROUNDING_ERROR = 0.501  # in quantization steps; a larger error means that the value saturated


def select_inputs(op: Op, *indices: int) -> Op:
    """Return `op` with only the inputs at `indices`, to drop the scales and zero points between its operands."""
    return replace(op, inputs=tuple(map(op.input, indices)))


def has_activation_input(node: ir.Node) -> bool:
    """Return True if input 0 is not a weight. This is `rounds_activations` for ops that quantize input 0."""
    return node.inputs[0] is not None and not node.inputs[0].is_initializer()


_declare_quantizer = partial(declare_traits, rounds_activations=has_activation_input)
for _domain in ("", CONTRIB_DOMAIN):
    _declare_quantizer("QuantizeLinear", domain=_domain, quantization_role=QuantizationRole.QUANTIZE)
    declare_traits("DequantizeLinear", domain=_domain, quantization_role=QuantizationRole.DEQUANTIZE)


@register_shapes("QuantizeLinear", domain=CONTRIB_DOMAIN)
def infer_quantize_shapes(op: Op) -> list[TensorInfo]:
    return [TensorInfo(op.input(2).dtype if op.has(2) else ir.DataType.UINT8, op.shape())]


@register_shapes("DequantizeLinear", domain=CONTRIB_DOMAIN)
def infer_dequantize_shapes(op: Op) -> list[TensorInfo]:
    return [TensorInfo(op.input(1).dtype, op.shape())]


@register_spmd_rule("QuantizeLinear", "DequantizeLinear", attributes="axis block_size output_dtype precision saturate")
@register_spmd_rule("QuantizeLinear", "DequantizeLinear", domain=CONTRIB_DOMAIN, attributes="axis")
def build_quantize_linear_rule(op: Op) -> Signature | str:
    """Scales are per tensor, per axis or per block. A shard boundary never falls inside a block."""
    if op.shape(1) in ((), (1,)):
        return f"*d, {PER_TENSOR} -> *d"
    axis, block = op.axis(1), op.attributes.get("block_size")
    if not block:
        return f"{format_dims(op.rank())}, d{axis}, d{axis} -> {format_dims(op.rank())}"
    has_full_blocks = exact_quotient(op.shape()[axis], block) is not None
    data, scales = (format_dims(op.rank(), {axis: dim if has_full_blocks else "_"}) for dim in ("(block _)", "block"))
    return signature(op, f"{data}, {scales}, {scales} -> {data}")


@register_dist_op("QuantizeLinear", "DequantizeLinear")
def lower_quantize_linear(context: DistOpContext) -> Sequence[ir.Value]:
    # ONNX Runtime treats a one-element scale vector as per-tensor, and then rejects block_size.
    return context.copy(block_size=None) if context.shape(1) == (1,) else context.copy()


_declare_quantizer("DynamicQuantizeLinear", quantization_role=QuantizationRole.DYNAMIC_QUANTIZE)


@register_spmd_rule("DynamicQuantizeLinear")
def build_dynamic_quantize_rule(op: Op) -> Signature:
    """The range is that of the global tensor, so even a batch split needs a collective of two numbers."""
    return signature(op, f"*d -> *d, {PER_TENSOR}", exchanges="*d", width=0)


def emit_dynamic_quantization(context: DistOpContext) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Return the outputs of DynamicQuantizeLinear for input 0. That kernel itself computes the scale and zero point."""
    build, x, attr = context.build, context.input(), context.dist_attr.attr(0)
    lengths, pair = build.get_guard_lengths(attr.dims), TensorInfo(_T.FLOAT, (2,))
    signs = build.constant([-1, 1], _T.FLOAT)

    def emit_range() -> list[ir.Value]:
        bounds = [build.unsqueeze(build.emit(f"Reduce{kind}", x, keepdims=0), [0]) for kind in ("Min", "Max")]
        return [build.emit("Mul", build.emit("Concat", *bounds, axis=0), signs)]

    # The range always includes 0, so an empty shard contributes 0.
    (local_range,) = build.unless_empty(lengths, emit_range, [pair])
    bounds = build.emit("Mul", build.all_reduce(declare_type(local_range, pair), pair, attr.split_axes, "max"), signs)
    _, scale, zero = build.emit_node("DynamicQuantizeLinear", [bounds], 3)
    info = TensorInfo(_T.UINT8, context.shape())
    (quantized,) = build.unless_empty(lengths, lambda: [build.emit("QuantizeLinear", x, scale, zero)], [info])
    return quantized, scale, zero


@register_dist_op("DynamicQuantizeLinear")
def lower_dynamic_quantize(context: DistOpContext) -> Sequence[ir.Value]:
    return emit_dynamic_quantization(context) if context.dist_attr.axes else context.copy()


freeze_operands("QuantizeLinear", "DequantizeLinear", operands={1: QUANTIZATION})
freeze_operands("QuantizeLinear", "DequantizeLinear", domain=CONTRIB_DOMAIN, operands={1: QUANTIZATION})
freeze_operands("GatherBlockQuantized", domain=CONTRIB_DOMAIN, operands={2: QUANTIZATION})


@differentiates("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")
@differentiates("QuantizeLinear", "DequantizeLinear", domain=CONTRIB_DOMAIN)
def differentiate_quantization(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    """The straight-through estimator: rounding is treated as Identity, and saturation as Clip."""
    if call.op.type == "DynamicQuantizeLinear":
        return [dy / call.output(1)]
    if call.op.type == "DequantizeLinear":
        return [dy * _align_to_input(call, call.input(1)) if call.needs_gradient(0) else None]
    scale, zero = _align_to_input(call, call.input(1)), call.optional_input(2)
    error = subtract_zero_point(call.output(), zero and _align_to_input(call, zero)) - call.input() / scale
    return [(dy / scale).where(error.op("Abs") < _MAX_ROUNDING_ERROR)]


def _align_to_input(call: ForwardCall, parameter: SymbolicTensor) -> SymbolicTensor:
    """Unsqueeze a scale or zero point so that it broadcasts to input 0."""
    call.reject(attributes=["block_size"])
    if parameter.shape in ((), (1,)):
        return parameter
    return parameter.unsqueeze(*range(1, call.op.rank() - call.op.axis(1)))


def subtract_zero_point(quantized: SymbolicTensor, zero: SymbolicTensor | None) -> SymbolicTensor:
    return quantized.cast(_T.FLOAT) - zero.cast(_T.FLOAT) if zero else quantized.cast(_T.FLOAT)


# The row count is read from the scales, because the table itself may be reshaped.
declare_traits("GatherBlockQuantized", domain=CONTRIB_DOMAIN, lookup_axis_attribute="gather_axis", tables={1: 2})


def _get_block_axes(op: Op) -> tuple[int, int]:
    """Return the gather axis and the quantization axis of a GatherBlockQuantized."""
    gathered, blocked = op.attributes.get("gather_axis", 0), op.attributes.get("quantize_axis", 1)
    return normalize_axis(gathered, op.rank()), normalize_axis(blocked, op.rank())


def _get_packing_factor(op: Op) -> int:
    """Return the number of values in each element of the table of a GatherBlockQuantized."""
    bits: int = op.attributes.get("bits", 4)
    return 8 // bits if op.input().dtype == ir.DataType.UINT8 else 1


@register_shapes("GatherBlockQuantized", domain=CONTRIB_DOMAIN)
def infer_gather_block_quantized_shapes(op: Op) -> list[TensorInfo]:
    axis, _ = _get_block_axes(op)
    table = with_size(op.shape(), op.rank() - 1, op.shape()[-1] * _get_packing_factor(op))
    return [TensorInfo(op.input(2).dtype, (*table[:axis], *op.shape(1), *table[axis + 1 :]))]


@register_spmd_rule(
    "GatherBlockQuantized", domain=CONTRIB_DOMAIN, attributes="bits block_size gather_axis quantize_axis"
)
def build_gather_block_quantized_rule(op: Op) -> Signature:
    """Like Gather. The block dim is split only if all blocks are full, and never within a byte of zero points."""
    gathered, blocked = _get_block_axes(op)
    block, packed = op.attributes.get("block_size", 128), _get_packing_factor(op)
    if not block or (packed > 1 and blocked != op.rank() - 1):
        raise Unknown("block_size is 0, or its packed table is not quantized along the last axis")
    indices = " ".join(f"i{index}" for index in range(op.rank(1)))
    blocks, row = op.shape(2)[blocked], "_" if gathered == blocked else "row"
    unit = packed if op.has(3) else 1
    groups = exact_quotient(blocks, unit) if blocks * block == op.shape()[blocked] * packed else None
    sizes: dict[str, Size] = {"block": groups} if groups and gathered != blocked else {}
    block_dim = {blocked: "(block _)" if sizes else "_"}
    table, result = (format_dims(op.rank(), block_dim | {gathered: dim}) for dim in (row, indices))
    text = f"{table}, {indices}, {table}, {table} -> {result}"
    return signature(op, text, sizes=sizes, reduces="row", contiguous="row", linear=(), moves=True)


@register_dist_op("GatherBlockQuantized", domain=CONTRIB_DOMAIN)
@require_split(FactorKind.REDUCED)
def lower_gather_block_quantized(context: DistOpContext) -> Sequence[ir.Value]:
    """The kernel returns zeros for an index out of range, so the rows of other ranks are mapped out of range."""
    build, op = context.build, context.op
    axis, _ = _get_block_axes(op)
    start, length, size = map(build.sizes.scalar, (*context.span("row"), op.shape()[axis]))
    global_rows, zero = build.cast(context.input(1), _T.INT64), build.constant(0)
    is_negative = build.emit("Less", global_rows, zero)
    wrapped = build.emit("Where", is_negative, build.emit("Add", global_rows, size), global_rows)
    rows = build.emit("Sub", wrapped, start)
    indices = build.emit("Where", build.emit("Less", rows, zero), length, rows)
    return context.copy([context.input(), indices, *context.inputs[2:]])


register_shapes("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax", domain=CONTRIB_DOMAIN)(infer_like_input)


@register_spmd_rule("QLinearSigmoid", "QLinearLeakyRelu", domain=CONTRIB_DOMAIN, attributes="alpha")
def build_qlinear_unary_rule(op: Op) -> str:
    return f"*d, {PER_TENSOR}, {PER_TENSOR} -> *d"


@register_shapes("QLinearAdd", "QLinearMul", domain=CONTRIB_DOMAIN)
def infer_qlinear_binary_shapes(op: Op) -> list[TensorInfo]:
    return [TensorInfo(op.input().dtype, broadcast_shapes([op.shape(0), op.shape(3)]))]


assumes("QLinearAdd", "QLinearMul", domain=CONTRIB_DOMAIN)(lambda op: assume_broadcastable(map(op.shape, (0, 3))))


@register_spmd_rule("QLinearAdd", "QLinearMul", domain=CONTRIB_DOMAIN)
def build_qlinear_binary_rule(op: Op) -> str:
    return f"*d, {PER_TENSOR}, *d, {PER_TENSOR}, {PER_TENSOR} -> *d"


@register_shapes("QLinearWhere", domain=CONTRIB_DOMAIN)
def infer_qlinear_where_shapes(op: Op) -> list[TensorInfo]:
    return [TensorInfo(op.input(1).dtype, broadcast_shapes(map(op.shape, (0, 1, 4))))]


assumes("QLinearWhere", domain=CONTRIB_DOMAIN)(lambda op: assume_broadcastable(map(op.shape, (0, 1, 4))))


@register_spmd_rule("QLinearWhere", domain=CONTRIB_DOMAIN)
def build_qlinear_where_rule(op: Op) -> str:
    return f"*d, *d, {PER_TENSOR}, *d, {PER_TENSOR}, {PER_TENSOR} -> *d"


@register_shapes("QLinearConcat", domain=CONTRIB_DOMAIN)
def infer_qlinear_concat_shapes(op: Op) -> list[TensorInfo]:
    return [TensorInfo(op.input(2).dtype, infer_concat_shapes(select_inputs(op, *range(2, len(op.inputs), 3)))[0])]


assumes("QLinearConcat", domain=CONTRIB_DOMAIN)(
    lambda op: get_concat_assumptions(select_inputs(op, *range(2, len(op.inputs), 3)))
)


@register_spmd_rule("QLinearConcat", domain=CONTRIB_DOMAIN, attributes="axis")
def build_qlinear_concat_rule(op: Op) -> str:
    operand = format_dims(op.rank(2), {op.axis(rank=op.rank(2)): "_"})
    return f"{PER_TENSOR}, {repeat_notation(op.inputs[2::3], f'{operand}, {PER_TENSOR}')} -> {operand}"


@register_spmd_rule("QLinearSoftmax", domain=CONTRIB_DOMAIN, attributes="axis opset")
def build_qlinear_softmax_rule(op: Op) -> str:
    if "axis" not in op.attributes:
        raise Unknown("it has no axis attribute")
    axes = [op.axis()] if op.attributes.get("opset", 0) >= 13 else range(op.axis(), op.rank())
    operand = format_dims(op.rank(), dict.fromkeys(axes, "_"))
    return f"{operand}, {PER_TENSOR}, {PER_TENSOR} -> {operand}"


_QLINEAR_POOLS = ("QLinearAveragePool", "QLinearGlobalAveragePool")
_POOL_ATTRIBUTES = "auto_pad ceil_mode channels_last count_include_pad kernel_shape pads strides"


@register_shapes(*_QLINEAR_POOLS, domain=CONTRIB_DOMAIN)
def infer_qlinear_pool_shapes(op: Op) -> list[TensorInfo]:
    channels_last = op.attributes.get("channels_last")
    batch, *rest = op.shape()
    image = TensorInfo(_T.FLOAT, (batch, rest[-1], *rest[:-1]) if channels_last else op.shape())
    attributes = tuple(item for item in op.attribute_items if item[0] != "channels_last")
    (pooled,) = infer_op(Op(op.type.removeprefix("QLinear"), "", 19, attributes, (image,), op.outputs))
    shape = pooled.shape
    return [TensorInfo(op.input().dtype, (shape[0], *shape[2:], shape[1]) if shape and channels_last else shape)]


@register_spmd_rule(*_QLINEAR_POOLS, domain=CONTRIB_DOMAIN, attributes=_POOL_ATTRIBUTES)
def build_qlinear_pool_rule(op: Op) -> str:
    operand = "b *_ c" if op.attributes.get("channels_last") else "b c *_"
    return f"{operand}, {PER_TENSOR}, {PER_TENSOR} -> {operand}"
