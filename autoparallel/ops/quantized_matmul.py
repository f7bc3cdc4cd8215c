"""Matrix products of quantized operands. Partial sums are all-reduced before they are requantized."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from autoparallel.autodiff import ForwardCall, SymbolicTensor, decomposes
from autoparallel.autodiff.registry import QUANTIZATION, freeze_operands
from autoparallel.ir import Op, TensorInfo, Unknown
from autoparallel.ir.inference import assumes, register_shapes
from autoparallel.ir.op import CONTRIB_DOMAIN
from autoparallel.ops.matmul import format_gemm_dims, format_matmul_dims, get_matmul_assumptions, infer_matmul_shapes
from autoparallel.ops.quantized import (
    PER_TENSOR,
    emit_dynamic_quantization,
    has_activation_input,
    select_inputs,
    subtract_zero_point,
)
from autoparallel.partitioner import DistOpContext, register_dist_op
from autoparallel.partitioner.builder.nodes import declare_type
from autoparallel.partitioner.context import require_split
from autoparallel.rules import FactorKind, Signature, register_spmd_rule, signature
from autoparallel.rules.traits import QuantizationRole, declare_traits
from autoparallel.sharding import Shape
from autoparallel.sharding.sizes import evaluate

ACCUMULATOR_BYTES = 4

_T = ir.DataType

declare_traits("MatMulInteger", quantization_role=QuantizationRole.INTEGER_PRODUCT)

declare_traits("DynamicQuantizeMatMul", domain=CONTRIB_DOMAIN, rounds_activations=has_activation_input)

declare_traits(
    "MatMulNBits", domain=CONTRIB_DOMAIN, rounds_activations=lambda node: node.attributes.get_int("accuracy_level") == 4
)


def _format_per_tensor(op: Op, *indices: int) -> str:
    """Return the notation for the scales and zero points at `indices`, which must be scalars."""
    if any(op.has(index) and op.shape(index) not in ((), (1,)) for index in indices):
        raise Unknown("only the right operand may have per-column scales or zero points")
    return ", ".join(["*_"] * len(indices))


def _format_per_column(op: Op, *indices: int) -> str:
    """Return the notation for the scales and zero points of the right operand, which may be per column."""
    return ", ".join("*b _ n" if op.has(index) and op.rank(index) > 1 else "n" for index in indices)


def _format_operands(op: Op, right: int) -> tuple[str, str, str]:
    if op.rank(right) < 2:
        raise Unknown("its right operand is not a matrix")
    return format_matmul_dims(op.rank(0), op.rank(right))


register_shapes("MatMulInteger")(infer_matmul_shapes)


@register_spmd_rule("MatMulInteger")
def build_matmul_integer_rule(op: Op) -> Signature:
    left, right, result = _format_operands(op, 1)
    zero_points = f"{_format_per_tensor(op, 2)}, {_format_per_column(op, 3)}"
    return signature(op, f"{left}, {right}, {zero_points} -> {result}", reduces="k", flops=2)


@register_shapes("QLinearMatMul")
def infer_qlinear_matmul_shapes(op: Op) -> list[Shape]:
    return infer_matmul_shapes(select_inputs(op, 0, 3))


assumes("QLinearMatMul")(lambda op: get_matmul_assumptions(select_inputs(op, 0, 3)))


@register_spmd_rule("QLinearMatMul")
def build_qlinear_matmul_rule(op: Op) -> Signature:
    left, right, result = _format_operands(op, 3)
    left, right = f"{left}, {_format_per_tensor(op, 1, 2)}", f"{right}, {_format_per_column(op, 4, 5)}"
    text = f"{left}, {right}, {_format_per_tensor(op, 6, 7)} -> {result}"
    return signature(op, text, exchanges="k", width=ACCUMULATOR_BYTES * op.result_shape()[-1], flops=2)


@register_shapes("QGemm", domain=CONTRIB_DOMAIN)
def infer_qgemm_shapes(op: Op) -> list[TensorInfo]:
    rows = op.shape(0)[1 if op.attributes.get("transA") else 0]
    columns = op.shape(3)[0 if op.attributes.get("transB") else 1]
    return [TensorInfo(op.input(8).dtype if op.has(8) else _T.FLOAT, (rows, columns))]


@register_spmd_rule("QGemm", domain=CONTRIB_DOMAIN, attributes="alpha transA transB")
def build_qgemm_rule(op: Op) -> Signature:
    left, right = format_gemm_dims(op)
    text = f"{left}, {_format_per_tensor(op, 1, 2)}, {right}, n, n, m n, {PER_TENSOR} -> m n"
    return signature(op, text, exchanges="k", width=ACCUMULATOR_BYTES * op.result_shape()[-1], flops=2)


@register_dist_op("QLinearMatMul")
@register_dist_op("QGemm", domain=CONTRIB_DOMAIN)
@require_split("k")
def lower_requantized_matmul(context: DistOpContext) -> Sequence[ir.Value]:
    """Repeat the kernel's steps in the same order, with an all-reduce inserted, so that the output is bit-identical."""
    build, attributes = context.build, context.op.attributes
    a, a_scale, a_zero, b, b_scale, b_zero, *rest = context.inputs
    bias, y_scale, y_zero = (*rest, None, None, None)[:3] if context.op.type == "QGemm" else (None, *rest)

    def multiply() -> list[ir.Value]:
        flags = attributes.get("transA"), attributes.get("transB")
        sides = (build.emit("Transpose", x) if flag else x for x, flag in zip((a, b), flags))
        return [build.emit("MatMulInteger", *sides, a_zero, b_zero)]

    def requantize() -> list[ir.Value]:
        alpha = build.constant(attributes.get("alpha", 1), _T.FLOAT)
        left, right, result = (x and build.cast(x, _T.FLOAT) for x in (a_scale, b_scale, y_scale))
        scale = build.emit("Mul", build.emit("Mul", alpha, left), right)
        sums = build.emit("Cast", build.emit("Add", total, bias) if bias else total, to=_T.FLOAT)
        if result is None:
            return [build.emit("Mul", sums, scale)]
        scaled = build.emit("Mul", sums, build.emit("Div", scale, result))
        return [build.emit("QuantizeLinear", scaled, build.constant(1, _T.FLOAT), y_zero)]

    info = TensorInfo(_T.INT32, context.result_shape())
    (partial_sums,) = build.unless_empty(build.get_guard_lengths(context.dist_attr.layouts), multiply, [info])
    total = build.all_reduce(declare_type(partial_sums, info), info, context.axes("k"))
    lengths = build.get_guard_lengths(context.dist_attr.attr(len(context.inputs)).dims)
    return build.unless_empty(lengths, requantize, context.results)


@register_shapes("DynamicQuantizeMatMul", "MatMulIntegerToFloat", domain=CONTRIB_DOMAIN)
def infer_matmul_to_float_shapes(op: Op) -> list[TensorInfo]:
    return [TensorInfo(op.input(2).dtype, infer_matmul_shapes(op)[0])]


@register_spmd_rule("MatMulIntegerToFloat", domain=CONTRIB_DOMAIN)
def build_matmul_integer_to_float_rule(op: Op) -> Signature:
    left, right, result = _format_operands(op, 1)
    scales, zeros = (f"{_format_per_tensor(op, index)}, {_format_per_column(op, index + 1)}" for index in (2, 4))
    return signature(op, f"{left}, {right}, {scales}, {zeros}, n -> {result}", reduces="k", addends=[6], flops=2)


@register_spmd_rule("DynamicQuantizeMatMul", domain=CONTRIB_DOMAIN)
def build_dynamic_quantize_matmul_rule(op: Op) -> Signature:
    """Splitting the left operand needs a collective for its range. Splitting `k` needs a second one for the sum."""
    if op.rank(1) != 2:
        raise Unknown(f"its right operand must have rank 2, got rank {op.rank(1)}")
    text = f"*m k, k n, {_format_per_column(op, 2, 3)}, n -> *m n"
    return signature(op, text, exchanges="*m k", flops=2)


@register_dist_op("DynamicQuantizeMatMul", domain=CONTRIB_DOMAIN)
@require_split(FactorKind.EXCHANGED)
def lower_dynamic_quantize_matmul(context: DistOpContext) -> Sequence[ir.Value]:
    build, reduced_axes = context.build, context.axes("k")
    weight, weight_scale, weight_zero, bias = (*context.inputs, None, None)[1:5]
    x, scale, zero = emit_dynamic_quantization(context)
    operands = [x, weight, scale, weight_scale, zero, weight_zero, None if reduced_axes else bias]
    info, lengths = TensorInfo(_T.FLOAT, context.result_shape()), build.get_guard_lengths(context.dist_attr.layouts)
    multiply = partial(build.emit_node, "MatMulIntegerToFloat", operands, 1, CONTRIB_DOMAIN)
    (local,) = build.unless_empty(lengths, multiply, [info])
    total = build.all_reduce(declare_type(local, info), info, reduced_axes)
    return [build.emit("Add", total, bias) if reduced_axes and bias else total]


def _has_packed_zero_points(op: Op) -> bool:
    """Return True if a MatMulNBits stores several zero points per byte."""
    return op.has(3) and op.input(3).dtype == ir.DataType.UINT8 and op.attributes.get("bits", 4) < 8


@register_shapes("MatMulNBits", domain=CONTRIB_DOMAIN)
def infer_matmul_nbits_shapes(op: Op) -> list[TensorInfo]:
    return [TensorInfo(op.input().dtype, (*op.shape()[:-1], op.attributes["N"]))]


def _may_have_empty_weight(op: Op) -> bool:
    """Return True if the weight may have a dim of 0. That marks an omitted projection, which outputs its bias or 0."""
    return not all(isinstance(size, int) and size for size in op.shape(1))


@register_spmd_rule("MatMulNBits", domain=CONTRIB_DOMAIN, attributes="K N accuracy_level bits block_size")
def build_matmul_nbits_rule(op: Op) -> Signature:
    """K is split between blocks, if the last block is full. Packed zero points are replicated, and sliced locally."""
    if _may_have_empty_weight(op):
        return signature(op, "*m _, *_, *_, *_, *_, *_ -> *m _")
    if op.has(4):
        raise Unknown("its rule does not support g_idx")
    if op.rank(1) != 3:
        raise Unknown("its weight does not have the shape (columns, blocks, bytes)")
    _, blocks, _ = op.shape(1)
    block, depth = ("block", "(block k)") if blocks * op.attributes["block_size"] == op.shape()[-1] else ("_", "k")

    def format_per_block(index: int, dim: str) -> str:
        return f"(n {dim})" if op.has(index) and op.rank(index) == 1 else f"n {dim}"

    zeros = format_per_block(3, "_" if _has_packed_zero_points(op) else block)
    text = f"*m {depth}, n {block} _, {format_per_block(2, block)}, {zeros}, -, n -> *m n"
    return signature(op, text, reduces="block", addends=[5], flops=2)


@register_dist_op("MatMulNBits", domain=CONTRIB_DOMAIN)
def lower_matmul_nbits(context: DistOpContext) -> Sequence[ir.Value]:
    if _may_have_empty_weight(context.op):
        return context.copy()
    inputs, splits_blocks = list(context.inputs), context.dist_attr.get_axes(FactorKind.REDUCED)
    if splits_blocks and _has_packed_zero_points(context.op):
        inputs[3] = _repack_zero_points(context)
    depth = context.shape()[-1] if splits_blocks else context.op.attributes["K"]
    return context.copy(inputs, K=depth, N=context.shape(1)[0])


def _repack_zero_points(context: DistOpContext) -> ir.Value:
    """Repack the zero points of the local blocks, since a shard may start inside a byte. Constants fold at load."""
    build, bits, local_blocks = context.build, context.op.attributes.get("bits", 4), context.get_indices("block")
    per_byte, multipliers = 8 // bits, 2 ** np.arange(0, 8, bits)
    local_blocks = np.pad(local_blocks, (0, -len(local_blocks) % per_byte)).reshape(-1, per_byte)

    def make_int32(numbers: np.ndarray | int) -> ir.Value:
        return build.constant(numbers, _T.INT32)

    packed = build.emit("Reshape", context.input(3), build.constant([evaluate(context.shape(1)[0], {}), -1, 1]))
    digits = build.emit("Div", build.emit("Cast", packed, to=_T.INT32), make_int32(multipliers))
    unpacked = build.emit("Flatten", build.emit("Mod", digits, make_int32(2**bits)))
    selected = build.emit("Gather", unpacked, make_int32(local_blocks), axis=1)
    shifted = build.emit("Mul", selected, make_int32(multipliers))
    return build.emit("Cast", build.reduce("ReduceSum", shifted, [2], keepdims=False), to=_T.UINT8)


freeze_operands("QLinearMatMul", operands=dict.fromkeys((1, 4, 6), QUANTIZATION))
freeze_operands("QGemm", domain=CONTRIB_DOMAIN, operands=dict.fromkeys((1, 4, 7), QUANTIZATION))
freeze_operands("DynamicQuantizeMatMul", domain=CONTRIB_DOMAIN, operands={2: QUANTIZATION})
freeze_operands("MatMulIntegerToFloat", domain=CONTRIB_DOMAIN, operands=dict.fromkeys((2, 3), QUANTIZATION))
freeze_operands("MatMulNBits", domain=CONTRIB_DOMAIN, operands=dict.fromkeys((2, 3), QUANTIZATION))


@decomposes("MatMulInteger")
def decompose_matmul_integer(call: ForwardCall) -> list[SymbolicTensor]:
    a, b = (subtract_zero_point(call.input(index), call.optional_input(index + 2)) for index in (0, 1))
    return [a @ b]


@decomposes("DynamicQuantizeMatMul", "MatMulIntegerToFloat", domain=CONTRIB_DOMAIN)
def decompose_matmul_to_float(call: ForwardCall) -> list[SymbolicTensor]:
    if call.op.type == "DynamicQuantizeMatMul":
        a, scale, zero, bias = call.input(), call.input(2), call.optional_input(3), call.optional_input(4)
    else:
        a = subtract_zero_point(call.input(), call.optional_input(4)) * call.input(2)
        scale, zero, bias = call.input(3), call.optional_input(5), call.optional_input(6)
    return [call.builder.add_all([a @ (subtract_zero_point(call.input(1), zero) * scale), bias])]


@decomposes("MatMulNBits", domain=CONTRIB_DOMAIN)
def decompose_matmul_nbits(call: ForwardCall) -> list[SymbolicTensor]:
    if call.op.has(4) or _may_have_empty_weight(call.op):
        raise Unknown("g_idx and an empty weight are not supported")
    x, packed, scales = (call.input(index) for index in range(3))
    bits, columns, block = call.attribute("bits", 4), call.attribute("N"), call.attribute("block_size")
    blocks = -(-call.attribute("K") // block)
    digits = call.builder.constant(np.arange(256)[:, None] >> np.arange(0, 8, bits) & 2**bits - 1, x.dtype)

    def unpack(numbers: SymbolicTensor) -> SymbolicTensor:
        return digits.gather(numbers.cast(_T.INT32))

    zeros = call.optional_input(3) or x.to_tensor(2 ** (bits - 1))
    if zeros.dtype == _T.UINT8:
        zeros = unpack(zeros).reshape(columns, -1).slice(1, 0, blocks)
    zeros, scales = (tensor.reshape(columns, blocks, 1) if tensor.rank else tensor for tensor in (zeros, scales))
    weight = ((unpack(packed).reshape(columns, blocks, block) - zeros) * scales).reshape(columns, blocks * block)
    weight = weight if x.shape[-1] == blocks * block else weight.slice(1, 0, x.dim(-1))
    y = x.to_matrix().op("Gemm", weight, *filter(None, [call.optional_input(5)]), transB=1)
    return [y.reshape_as(call.output())]
