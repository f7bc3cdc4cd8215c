"""Elementwise ops with NumPy broadcasting."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import reduce

import numpy as np
import onnx_ir as ir

from autoparallel.autodiff import ForwardCall, Gradients, SymbolicTensor, differentiates
from autoparallel.autodiff.registry import ARITHMETIC, freeze_operands
from autoparallel.ir import Op, TensorInfo, Unknown
from autoparallel.ir.inference import get_contents_array, get_flat_contents, register_contents, register_shapes
from autoparallel.ir.inference.assumptions import Assumption, assume_broadcastable, assumes
from autoparallel.ir.op import MAX_TRACKED_FLOATS
from autoparallel.partitioner import DistOpContext, register_dist_op
from autoparallel.rules import Signature, register_spmd_rule, signature
from autoparallel.rules.notation import repeat_notation
from autoparallel.rules.traits import Primitive, declare_traits
from autoparallel.sharding import Array, Shape, Size
from autoparallel.sharding.sizes import broadcast_shapes, is_at_most, maximum, minimum, quotient

_ARITHMETIC_OPS = ("Add", "Sub", "Mul", "Div", "Mod", "Pow")
_LOGICAL_OPS = ("And", "Or", "Xor", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor")
_COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
BROADCASTING_OPS = [*_ARITHMETIC_OPS, *_LOGICAL_OPS, *_COMPARISONS, "Min", "Max", "Sum", "Mean", "Where"]

ATTRIBUTES = "alpha approximate beta direction fmod"

_NUMPY_FLOATS = (ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE)


@register_shapes(*BROADCASTING_OPS, "PRelu")
def infer_elementwise_shapes(op: Op) -> list[Shape]:
    """Unlike the standard, ONNX Runtime's PRelu also broadcasts its input to the shape of its slope."""
    return [broadcast_shapes(map(op.shape, range(len(op.inputs))))]


@assumes(*BROADCASTING_OPS, "PRelu")
def get_elementwise_assumptions(op: Op) -> Iterator[Assumption]:
    return assume_broadcastable(map(op.shape, range(len(op.inputs))))


@register_spmd_rule(*BROADCASTING_OPS, "Neg", "Clip", "PRelu", "GeGLU", "SwiGLU", attributes=ATTRIBUTES)
def build_elementwise_rule(op: Op) -> Signature:
    return signature(op, f"{repeat_notation(op.inputs, '*d')} -> *d", linear=_get_linear_inputs(op))


def _get_linear_inputs(op: Op) -> list[list[int]]:
    """Return the linear input groups. Partial sums of mixed sign would give NaN if scaled by inf or divided by 0."""
    match op.type:
        case "Add" | "Sub" | "Sum" | "Mean" | "Neg":
            return [list(range(len(op.inputs)))]
        case "Mul":
            return [[term] for term in (0, 1) if all(map(math.isfinite, op.input(1 - term).floats or ()))]
        case "Div" if all(op.input(1).floats or [0]):
            return [[0]]
    return []


freeze_operands("Sub", "Div", "Mod", "Pow", operands={1: ARITHMETIC})
freeze_operands("Min", "Max", *_COMPARISONS, operands=dict.fromkeys((0, 1), ARITHMETIC))
freeze_operands("Clip", operands=dict.fromkeys((1, 2), ARITHMETIC))
freeze_operands("CastLike", operands={1: ARITHMETIC})


@differentiates("Add", "Sum")
def differentiate_sum(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    return [dy] * len(call.node.inputs)


@differentiates("Mean")
def differentiate_mean(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    return differentiate_sum(call, dy / len(call.node.inputs))


@differentiates("Sub")
def differentiate_sub(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    return dy, -dy


@differentiates("Mul")
def differentiate_mul(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    a, b = call.inputs
    return dy * b, dy * a


@differentiates("Div")
def differentiate_div(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    d_dividend = dy / call.input(1)
    return d_dividend, -(d_dividend * call.output())


@differentiates("Mod")
def differentiate_mod(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    a, b = call.inputs
    return dy, dy * ((call.output() - a) / b).op("Round")


@differentiates("Pow")
def differentiate_pow(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    base, exponent = call.input(), call.input(1).cast(dy.dtype)
    match None if call.needs_gradient(1) else call.op.input(1).floats or call.op.input(1).contents:
        case (2,):
            return [dy * base * 2]
        case (3,):
            return [dy * (base * base) * 3]
    # A root at 0 gets gradient 0, the subgradient of the norm in which it usually appears.
    has_zero_slope = exponent.equals(0) | (base.equals(0) & (exponent < 1))
    base_slope = (exponent * base.op("Pow", exponent - 1)).masked_fill(has_zero_slope)
    return dy * base_slope, dy * (call.output() * base.op("Log")).masked_fill(base.equals(0))


@differentiates("Min", "Max")
def differentiate_min_max(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    """Tied inputs share the gradient equally, as in PyTorch."""
    masks = [operand.equals(call.output()).cast(dy.dtype) for operand in call.inputs]
    share = dy / call.builder.add_all(masks)
    return [share * mask for mask in masks]


@differentiates("Where")
def differentiate_where(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    return None, dy.where(call.input()), dy.masked_fill(call.input())


@differentiates("Clip")
def differentiate_clip(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    x, y, low = call.input(), call.output(), call.optional_input(1)
    is_below = low and (x < y) & y.equals(low)
    clipped = dy.masked_fill(x.equals(y))
    dx, d_low = dy.where(x.equals(y)), is_below and dy.where(is_below)
    return dx, d_low, clipped.masked_fill(is_below) if is_below else clipped


@differentiates("PRelu")
def differentiate_prelu(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    x, slope = call.inputs
    return dy.where(x > 0, dy * slope), (dy * x).masked_fill(x > 0)


@differentiates("Identity", "Cast", "CastLike")
def differentiate_copy(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    """CastLike reads only the dtype of input 1, so that input's gradient is 0."""
    return dy, call.input(1).full_like(0) if call.needs_gradient(1) else None


@differentiates("Neg")
def differentiate_negation(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    return [-dy]


declare_traits("Add", primitive=Primitive.ADD)

declare_traits("Mul", primitive=Primitive.MULTIPLY)

declare_traits("Sub", mask_operands=[1])

declare_traits("Where", moved_operands=[1, 2], mask_operands=[0])

# Exporters compute shapes with the following ops, so they are also evaluated on symbolic sizes.


def _resolve_comparison(is_proven: bool, is_disproven: bool) -> int:
    if is_proven == is_disproven:
        raise Unknown("the comparison depends on run-time sizes")
    return int(is_proven)


def _evaluate_less(a: Size, b: Size) -> int:
    return _resolve_comparison(is_at_most(a + 1, b), is_at_most(b, a))


def _evaluate_equal(a: Size, b: Size) -> int:
    return _resolve_comparison(a == b, is_at_most(a + 1, b) or is_at_most(b + 1, a))


def _evaluate_div(a: Size, b: Size) -> Size:
    if b == 0:
        raise Unknown("it divides by zero")
    return quotient(a, b)


def _evaluate_mod(a: Size, b: Size) -> Size:
    if not (is_at_most(0, a) and is_at_most(1, b)):
        raise Unknown("the sign of the remainder depends on fmod")
    return a - quotient(a, b) * b


_SYMBOLIC_BINARY_OPS: dict[str, Callable[[Size, Size], Size]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _evaluate_div,
    "Mod": _evaluate_mod,
    "Min": minimum,
    "Max": maximum,
    "Equal": _evaluate_equal,
    "Less": _evaluate_less,
    "Greater": lambda a, b: _evaluate_less(b, a),
}


@register_contents(*_SYMBOLIC_BINARY_OPS)
def compute_binary_contents(op: Op) -> Array:
    evaluate = np.frompyfunc(_SYMBOLIC_BINARY_OPS[op.type], 2, 1)
    return np.asarray(reduce(evaluate, (get_contents_array(op, i) for i in range(len(op.inputs)))))


@register_contents("Neg")
def compute_negate_contents(op: Op) -> Array:
    return -get_contents_array(op)


@register_contents("Where")
def compute_where_contents(op: Op) -> Array:
    return np.where(get_contents_array(op, 0).astype(bool), get_contents_array(op, 1), get_contents_array(op, 2))


@register_spmd_rule("Identity")
def build_identity_rule(op: Op) -> Signature:
    return signature(op, "*d -> *d", moves=True)


register_contents("Identity")(get_flat_contents)

declare_traits("Identity", view=True, primitive=Primitive.COPY, moved_operands=[0])


@register_shapes("Cast")
def infer_cast_shapes(op: Op) -> list[TensorInfo]:
    """Also propagate small float constants, because a float16 model casts the scales of Resize."""
    x, dtype = op.input(), ir.DataType(op.attributes["to"])
    numbers = x.floats or x.contents
    if numbers is None or dtype not in _NUMPY_FLOATS or not all(isinstance(number, int | float) for number in numbers):
        return [TensorInfo(dtype, x.shape)]
    with np.errstate(over="ignore"):
        floats = tuple(map(float, np.array(numbers).astype(dtype.numpy())))
    return [TensorInfo(dtype, x.shape, floats=floats if len(floats) <= MAX_TRACKED_FLOATS and op.rank() <= 1 else None)]


@register_shapes("Identity")
def infer_identity_shapes(op: Op) -> list[TensorInfo]:
    return [op.input()]


@register_contents("Cast")
def compute_cast_contents(op: Op) -> Array:
    if op.attributes["to"] == ir.DataType.BOOL:
        return np.asarray(np.frompyfunc(lambda element: 1 - _evaluate_equal(element, 0), 1, 1)(get_contents_array(op)))
    return get_contents_array(op)


@register_spmd_rule("Cast", attributes="to saturate round_mode")
def build_cast_rule(op: Op) -> Signature:
    # Exporters often cast a value to its own dtype.
    is_identity = op.attributes.get("to") == op.input().dtype
    return signature(op, "*d -> *d", moves=is_identity)


declare_traits("Cast", primitive=Primitive.CAST, moved_operands=[0])


@register_spmd_rule("BitCast", attributes="to")
def build_bit_cast_rule(op: Op) -> str:
    return "*d -> *d"


@register_spmd_rule("CastLike", attributes="saturate round_mode")
def build_cast_like_rule(op: Op) -> str:
    return "*d, - -> *d" if op.input(1).dtype else "*d, *_ -> *d"


@register_dist_op("CastLike")
def lower_cast_like(context: DistOpContext) -> Sequence[ir.Value]:
    if context.inputs[1] is not None:
        return context.copy()
    return [context.build.emit("Cast", context.input(), to=context.op.input(1).dtype, **context.op.attributes)]
