"""The gradient registry. An op registers a gradient function, or a decomposition into differentiable ops."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import onnx_ir as ir

from autoparallel.autodiff.builder import GraphBuilder, SymbolicTensor
from autoparallel.ir import Op, TensorInfo, Unknown
from autoparallel.ir.registry import OpRegistry

type Gradients = Sequence[SymbolicTensor | None]
"""One gradient per input; the list may end early. A needed gradient that is missing is an error.
The tape reduces each gradient to the shape of its input, so gradient functions need not undo broadcasting."""


def get_cotangent_dtype(dtype: ir.DataType) -> ir.DataType:
    """Return the dtype of the cotangent of a `dtype` value. It is at least float32, so no loss scaling is needed."""
    return dtype if dtype == ir.DataType.DOUBLE else ir.DataType.FLOAT


@dataclass(frozen=True)
class ForwardCall:
    """A forward node, as passed to its gradient function. Float tensors are cast to the dtype of their cotangents."""

    node: ir.Node
    builder: GraphBuilder
    active: Container[ir.Value] = ()

    @cached_property
    def op(self) -> Op:
        return self.builder.get_op(self.node)

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.op.attributes.get(name, default)

    def needs_gradient(self, index: int) -> bool:
        """Return True if input `index` needs a gradient. Checking is optional, since dead nodes are removed later."""
        return self.op.has(index) and self.node.inputs[index] in self.active

    def reject(self, *, inputs: Iterable[int] = (), attributes: Iterable[str] = ()) -> None:
        """Raise `Unknown` if the node has any of the optional `inputs`, or a positive value for any of `attributes`."""
        for index in filter(self.op.has, inputs):
            raise Unknown(f"input {index} is not supported")
        for name in attributes:
            if self.attribute(name, 0) > 0:
                raise Unknown(f"the attribute {name} is not supported")

    def input(self, index: int = 0) -> SymbolicTensor:
        self.op.input(index)  # raises if the input is absent
        return self._upcast(self.node.inputs[index])

    def optional_input(self, index: int) -> SymbolicTensor | None:
        return self.input(index) if self.op.has(index) else None

    @property
    def inputs(self) -> list[SymbolicTensor]:
        return [self.input(index) for index in range(len(self.node.inputs))]

    def output(self, index: int = 0) -> SymbolicTensor:
        return self._upcast(self.node.outputs[index])

    def require_output(self, index: int, info: TensorInfo) -> SymbolicTensor:
        """Return the optional output `index`. If the node omits it, add it with `info`."""
        self.node.resize_outputs(max(len(self.node.outputs), index + 1))
        if not (value := self.node.outputs[index]).name or value not in self.builder.infos:
            value.name = self.builder.make_unique_name(f"{self.node.outputs[0].name}/{index}")
            self.builder.set_info(value, info)
        return self.output(index)

    def _upcast(self, value: ir.Value | None) -> SymbolicTensor:
        assert value is not None
        tensor = self.builder.wrap_value(value)
        return tensor.cast(get_cotangent_dtype(tensor.dtype)) if tensor.dtype.is_floating_point() else tensor


type Decomposition = Callable[[ForwardCall], Sequence[SymbolicTensor | None]]


class GradientRule(NamedTuple):
    """A gradient function or a decomposition. If both are None, the op's gradient is zero."""

    gradient: Callable[..., Gradients] | None = None
    decomposition: Decomposition | None = None
    all_results: bool = False


GRADIENT_RULES = OpRegistry[GradientRule]("gradient")
FROZEN_OPERANDS = OpRegistry[Mapping[int, str]]("list of frozen operands")

# Categories of operands that are not trainable parameters, as the summary of a training step prints them.
ARITHMETIC = "constants of the arithmetic"
MASKS = "masks"
QUANTIZATION = "quantization scales"
ROTATIONS = "tables of rotations or positions"


def differentiates[F: Callable[..., Gradients]](
    *op_types: str, domain: str = "", all_results: bool = False
) -> Callable[[F], F]:
    """Return a decorator that registers `function(call, dy)`, where `dy` is the cotangent of output 0.

    With `all_results`, the function receives one cotangent per output, or None for an output on which the loss
    does not depend. It must raise `Unknown` for a form of the op that it does not support.
    """
    return GRADIENT_RULES.make_decorator(domain, op_types, partial(GradientRule, all_results=all_results))


def decomposes[F: Callable[..., Gradients]](*op_types: str, domain: str = "") -> Callable[[F], F]:
    """Return a decorator that registers `function(call)`, which computes the op's outputs from simpler ops.

    The function returns None for an output that it omits. The forward pass keeps the original op. The backward
    pass differentiates the decomposition, and runs only the nodes of it that it needs.
    """
    return GRADIENT_RULES.make_decorator(domain, op_types, lambda function: GradientRule(decomposition=function))


def register_zero_gradient(*op_types: str, domain: str = "") -> None:
    """Register a zero gradient: for step functions such as Floor, and ops that read only a shape or dtype."""
    GRADIENT_RULES.add_all(domain, op_types, GradientRule())


def freeze_operands(*op_types: str, operands: Mapping[int, str], domain: str = "") -> None:
    """Freeze by default any weight that is consumed only as one of these inputs.

    `operands` maps an input index to its category, such as `MASKS`.
    """
    FROZEN_OPERANDS.add_all(domain, op_types, operands)


def has_zero_gradient(node: ir.Node) -> bool:
    return GRADIENT_RULES.get(node.domain, node.op_type) == GradientRule()
