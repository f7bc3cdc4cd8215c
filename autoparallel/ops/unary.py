"""Unary elementwise ops, such as activations."""

import math
from collections.abc import Callable, Sequence

from autoparallel.autodiff import ForwardCall, Gradients, SymbolicTensor, differentiates, register_zero_gradient
from autoparallel.autodiff.registry import ARITHMETIC, freeze_operands
from autoparallel.ir import Op, Unknown
from autoparallel.ir.inference import infer_like_input, register_shapes
from autoparallel.ir.op import CONTRIB_DOMAIN
from autoparallel.rules import register_spmd_rule

STEP_OPS = ("BitwiseNot", "Ceil", "Floor", "IsInf", "IsNaN", "Not", "Round", "Sign")  # piecewise constant

_ATTRIBUTES = "alpha approximate beta bias detect_negative detect_positive gamma lambd"
_SELU_ALPHA, _SELU_GAMMA = 1.6732632423543772, 1.0507009873554805
_GELU_CUBIC_COEFFICIENT = 0.044715


def _compute_swish_derivative(x: SymbolicTensor, alpha: float) -> SymbolicTensor:
    scaled = x * alpha
    gate = scaled.op("Sigmoid")
    return gate * (1 + scaled * (1 - gate))


def _compute_mish_derivative(x: SymbolicTensor) -> SymbolicTensor:
    gate = x.op("Softplus").op("Tanh")
    return gate + x * x.op("Sigmoid") * (1 - gate * gate)


def _compute_gelu_derivative(x: SymbolicTensor, use_tanh: bool) -> SymbolicTensor:
    square = x * x
    if not use_tanh:
        density = (square * -0.5).op("Exp") * (1 / math.sqrt(2 * math.pi))
        return (x * math.sqrt(0.5)).op("Erf") * 0.5 + 0.5 + x * density
    scale = math.sqrt(2 / math.pi)
    gate = (x * (square * (scale * _GELU_CUBIC_COEFFICIENT) + scale)).op("Tanh")
    inner_slope = square * (1.5 * scale * _GELU_CUBIC_COEFFICIENT) + 0.5 * scale
    return (gate + 1) * (x * inner_slope * (1 - gate) + 0.5)


def _compute_selu_derivative(x: SymbolicTensor, y: SymbolicTensor, call: ForwardCall) -> SymbolicTensor:
    alpha: float = call.attribute("alpha", _SELU_ALPHA)
    gamma: float = call.attribute("gamma", _SELU_GAMMA)
    return (y + gamma * alpha).masked_fill(x > 0, gamma)


type Derivative = Callable[[SymbolicTensor, SymbolicTensor, ForwardCall], SymbolicTensor]
"""Returns dy/dx, given x and y = f(x)."""

UNARY_DERIVATIVES: dict[str, Derivative] = {
    "Abs": lambda x, y, call: x.op("Sign"),
    "Acos": lambda x, y, call: -1 / (1 - x * x).op("Sqrt"),
    "Acosh": lambda x, y, call: 1 / (x * x - 1).op("Sqrt"),
    "Asin": lambda x, y, call: 1 / (1 - x * x).op("Sqrt"),
    "Asinh": lambda x, y, call: 1 / (x * x + 1).op("Sqrt"),
    "Atan": lambda x, y, call: 1 / (x * x + 1),
    "Atanh": lambda x, y, call: 1 / (1 - x * x),
    "Celu": lambda x, y, call: (y / call.attribute("alpha", 1.0) + 1).masked_fill(x > 0, 1),
    "Cos": lambda x, y, call: -x.op("Sin"),
    "Cosh": lambda x, y, call: x.op("Sinh"),
    "Elu": lambda x, y, call: (y + call.attribute("alpha", 1.0)).masked_fill(x > 0, 1),
    "Erf": lambda x, y, call: (-(x * x)).op("Exp") * (2 / math.sqrt(math.pi)),
    "Exp": lambda x, y, call: y,
    "Expm1": lambda x, y, call: x.op("Exp"),
    "Gelu": lambda x, y, call: _compute_gelu_derivative(x, call.attribute("approximate") == "tanh"),
    "HardSigmoid": lambda x, y, call: ((y > 0) & (y < 1)).cast(y.dtype) * call.attribute("alpha", 0.2),
    "HardSwish": lambda x, y, call: (x / 3 + 0.5).where(x < 3, 1).where(x > -3),
    "LeakyRelu": lambda x, y, call: x.to_tensor(1).where(x > 0, call.attribute("alpha", 0.01)),
    "Log": lambda x, y, call: 1 / x,
    "Log1p": lambda x, y, call: 1 / (x + 1),
    "Mish": lambda x, y, call: _compute_mish_derivative(x),
    "Reciprocal": lambda x, y, call: -(y * y),
    "Relu": lambda x, y, call: (y > 0).cast(y.dtype),
    "Selu": _compute_selu_derivative,
    "Shrink": lambda x, y, call: (x.op("Abs") > call.attribute("lambd", 0.5)).cast(x.dtype),
    "Sigmoid": lambda x, y, call: y * (1 - y),
    "Sin": lambda x, y, call: x.op("Cos"),
    "Sinh": lambda x, y, call: x.op("Cosh"),
    "Softplus": lambda x, y, call: 1 / ((-x).op("Exp") + 1),  # ONNX Runtime's Sigmoid is 0 below about -18
    "Softsign": lambda x, y, call: (1 - y.op("Abs")).op("Pow", 2),
    "Sqrt": lambda x, y, call: (0.5 / y).masked_fill(y.equals(0)),  # at 0, the subgradient of a decomposed norm
    "Swish": lambda x, y, call: _compute_swish_derivative(x, call.attribute("alpha", 1.0)),
    "Tan": lambda x, y, call: y * y + 1,
    "Tanh": lambda x, y, call: 1 - y * y,
    "ThresholdedRelu": lambda x, y, call: (x > call.attribute("alpha", 1.0)).cast(x.dtype),
}


@register_spmd_rule(*STEP_OPS, *UNARY_DERIVATIVES, attributes=_ATTRIBUTES)
def build_unary_rule(op: Op) -> str:
    return "*d -> *d"


register_zero_gradient(*STEP_OPS)
freeze_operands("Sqrt", operands={0: ARITHMETIC})


@differentiates(*UNARY_DERIVATIVES)
def differentiate_unary(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    return [dy * UNARY_DERIVATIVES[call.op.type](call.input(), call.output(), call)]


def apply_activation(x: SymbolicTensor, name: str | None, parameters: Sequence[float | None] = ()) -> SymbolicTensor:
    """Apply the activation `name` of a fused op. `parameters` are its alpha and beta, or the bounds of a Clip."""
    if not name:
        return x
    if name == "Clip":
        return x.op(name, *parameters)
    if name not in ("HardSigmoid", "LeakyRelu", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"):
        raise Unknown(f"the activation {name} is not supported")
    return x.op(name, **dict(zip(("alpha", "beta"), parameters)))


def apply_silu(x: SymbolicTensor) -> SymbolicTensor:
    return x * x.op("Sigmoid")


def apply_gelu(x: SymbolicTensor, use_tanh: bool) -> SymbolicTensor:
    """Emit GELU from basic ops, because the standard Gelu op requires opset 20."""
    if use_tanh:
        inner = (x * (x * x * _GELU_CUBIC_COEFFICIENT + 1) * math.sqrt(2 / math.pi)).op("Tanh")
    else:
        inner = (x * math.sqrt(0.5)).op("Erf")
    return x * (inner + 1) * 0.5


register_shapes("Gelu", "FastGelu", "BiasGelu", "QuickGelu", domain=CONTRIB_DOMAIN)(infer_like_input)


@register_spmd_rule("Gelu", "FastGelu", "BiasGelu", "QuickGelu", domain=CONTRIB_DOMAIN, attributes="alpha")
def build_gelu_rule(op: Op) -> str:
    return "*d, *d -> *d"


@differentiates("Gelu", "FastGelu", "BiasGelu", "QuickGelu", domain=CONTRIB_DOMAIN)
def differentiate_gelu(call: ForwardCall, dy: SymbolicTensor) -> Gradients:
    x = call.builder.add_all((call.input(), call.optional_input(1)))
    if call.op.type == "QuickGelu":
        return [dy * _compute_swish_derivative(x, call.attribute("alpha", 1.702))]
    return [dy * _compute_gelu_derivative(x, call.op.type == "FastGelu")] * 2
