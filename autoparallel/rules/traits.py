"""Properties that an op declares in addition to its shapes and rule.

The planner and `verify` query these traits instead of matching op types.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import onnx_ir as ir

from autoparallel.ir import Op
from autoparallel.ir.registry import OpRegistry

ALL_OPERANDS = range(2**31)


class CostClass(Enum):
    """Selects the cost model of an op."""

    GENERAL = auto()
    CONVOLUTION = auto()  # has its own throughput, and the CPU provider reorders its weight at load
    EXPERTS = auto()  # a token reads the weights of only `Signature.width` experts


class QuantizationRole(Enum):
    """The role of an op in quantized arithmetic.

    ONNX Runtime fuses these ops with their neighbors, so they must be on the same pipeline stage.
    """

    QUANTIZE = auto()  # quantizes with a scale that is an input
    DYNAMIC_QUANTIZE = auto()  # quantizes by the range of its input, and also outputs the scale
    DEQUANTIZE = auto()
    INTEGER_PRODUCT = auto()  # outputs integer accumulators that still have to be scaled


class Primitive(Enum):
    """The basic ops of the exporter patterns that the compiler recognizes, such as the row indices of a mask."""

    COPY = auto()
    CAST = auto()
    TRANSPOSE = auto()
    BROADCAST = auto()
    CONCATENATE = auto()
    ADD = auto()
    MULTIPLY = auto()
    RANGE = auto()
    LOOKUP = auto()  # gathers slices along one axis
    TUPLE_LOOKUP = auto()  # gathers by index tuples
    NONZERO = auto()
    SPLIT = auto()
    SOFTMAX = auto()


@dataclass(frozen=True)
class Traits:
    """The traits of one op type. An operand is identified by its input index."""

    view: bool = False  # the output is input 0's memory with another shape
    random: bool = False
    random_switch: int | None = None  # the op is deterministic if this input is absent or 0
    attention: bool = False
    states: Mapping[int, int] = field(default_factory=dict)  # maps each new-state output to its old-state input
    lengths_operand: int | None = None  # optional input with the length of each row of `ragged_operands`
    ragged_operands: Sequence[int] = ()  # the keys and values, whose rows start at index 0
    appends_by_length: bool = False  # new tokens are written so that they end at `lengths_operand`
    quantization_role: QuantizationRole | None = None
    cost_class: CostClass = CostClass.GENERAL
    primitive: Primitive | None = None
    addressed_dims: Callable[[Op], tuple[int, ...]] | None = None
    """Returns the dims of input 0 that input 1 indexes. With several, input 1's last dim has one index for each."""
    lookup_axis_attribute: str | None = None  # for a table lookup, it names the axis of input 0 that input 1 indexes
    takes_shape: bool = False  # size inputs determine the output shape, but not the output elements
    operand_lengths: Callable[[Op], Mapping[int, int]] | None = None
    """Returns, by input index, the vector lengths that ONNX Runtime must know to load the node."""

    # `verify` uses the remaining traits to infer the role of each graph input and the tolerance of each output.
    moved_operands: Container[int] = ()  # inputs whose elements are copied unchanged to the outputs
    tables: Mapping[int, int] = field(default_factory=dict)  # maps each index input to the input that it indexes
    mask_operands: Container[int] = ()
    cache_operands: Container[int] = ()  # the sequence length is their second-to-last dim
    contracted_size: Callable[[ir.Node, list[int]], tuple[int, int]] | None = None
    """Given the shape of input 1, returns the contracted dim of input 0 and its required size."""
    rounds_activations: Callable[[ir.Node], bool] | None = None
    """Returns True if the node computes on 8-bit activations."""
    has_quantized_input: bool = False  # input 0 holds activations that are already quantized to 8 bits


_DEFAULT_TRAITS = Traits()
_TRAITS = OpRegistry[Traits]("set of traits")


def declare_traits(*op_types: str, domain: str = "", **traits: Any) -> None:
    """Register the traits of `op_types`. The keywords in `traits` are fields of `Traits`."""
    _TRAITS.add_all(domain, op_types, Traits(**traits))


def get_traits(node: ir.Node | Op | None) -> Traits:
    """Return the traits of `node`, or the defaults if it is None or its op type declares none."""
    if node is None:
        return _DEFAULT_TRAITS
    return _TRAITS.get(node.domain, node.type if isinstance(node, Op) else node.op_type) or _DEFAULT_TRAITS


def is_random(op: Op) -> bool:
    """Return True if `op`, with its current inputs, generates random numbers."""
    traits = get_traits(op)
    if traits.random_switch is None:
        return traits.random
    return op.has(traits.random_switch) and op.input(traits.random_switch).contents != (0,)
