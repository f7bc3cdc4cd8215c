"""`Op` and `TensorInfo`: immutable descriptions of a node and its values, for shape inference and SPMD rules."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import onnx_ir as ir

from autoparallel.ir.maps import deserialize_type
from autoparallel.sharding import Shape
from autoparallel.sharding.sizes import get_symbols

MAX_TRACKED_ELEMENTS = 64
"""Inference tracks the elements of integer tensors up to this size, in order to follow shape arithmetic."""

MAX_TRACKED_FLOATS = 8
"""Inference tracks the elements of floating-point constants up to this size."""

DATA_MISSING = "absent"
"""The key in a tensor's `meta` that is set if its external data file is missing."""

CONTRIB_DOMAIN = "com.microsoft"
"""The domain of ONNX Runtime's contrib ops."""

INDEX_TYPES = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)


class TensorInfo(NamedTuple):
    """What is known about a value at compile time. Each field is None if it is unknown or does not apply.

    Attributes:
        dtype: The element type.
        shape: The size of each dim, as an integer or a symbolic expression. It is global in rules and shape functions,
            and local in a dist op's calls of the builder.
        contents: The flattened elements of a small int64, int32 or bool tensor.
        floats: The flattened elements of a small floating-point constant.
        container: The serialized TypeProto of a sequence, an optional or a map.
    """

    dtype: ir.DataType | None = None
    shape: Shape | None = None
    contents: Shape | None = None
    floats: tuple[float, ...] | None = None
    container: bytes | None = None

    @classmethod
    def from_tensor(cls, tensor: ir.TensorProtocol) -> TensorInfo:
        """Return the type and the shape of the constant `tensor`, and its elements if it is small."""
        shape = tuple(tensor.shape.numpy())
        if isinstance(tensor, ir.LazyTensor) and DATA_MISSING in tensor.meta:
            return cls(tensor.dtype, shape)
        if tensor.size <= MAX_TRACKED_ELEMENTS and tensor.dtype in INDEX_TYPES:
            return cls(tensor.dtype, shape, tuple(map(int, tensor.numpy().flat)))
        if tensor.size <= MAX_TRACKED_FLOATS and len(shape) <= 1 and tensor.dtype.is_floating_point():
            return cls(tensor.dtype, shape, floats=tuple(map(float, tensor.numpy().flat)))
        return cls(tensor.dtype, shape)

    @property
    def container_type(self) -> ir.TypeProtocol | None:
        """`container` as an `onnx_ir` type."""
        return deserialize_type(self.container or b"")

    @property
    def itemsize(self) -> float:
        """The bytes per element. It is taken to be 8 for strings and for unknown types."""
        return 8 if self.dtype in (None, ir.DataType.STRING) else self.dtype.bitwidth / 8


class Unknown(Exception):
    """Raised if a property of an op is not known at compile time. A rule that raises it makes the op run replicated."""


@dataclass(frozen=True)
class Op:
    """The description of a node that shape functions and SPMD rules receive. All its shapes are global.

    Equivalent nodes have equal ops, so results that are derived from an op can be cached.

    Attributes:
        type: The op type, such as "MatMul".
        domain: The ONNX domain, which is "" for standard ops.
        opset: The model's version of that domain.
        attribute_items: (name, type, value) for each attribute. See `attributes`.
        inputs: What is known about each input, or None if an optional input is omitted.
        outputs: The same for each output.
    """

    type: str
    domain: str
    opset: int
    attribute_items: tuple[tuple[str, ir.AttributeType, Any], ...]
    inputs: tuple[TensorInfo | None, ...]
    outputs: tuple[TensorInfo | None, ...]

    @cached_property
    def attributes(self) -> Mapping[str, Any]:
        """The attribute values by name. Lists become tuples, and a tensor becomes its `TensorInfo`."""
        return {name: value for name, _, value in self.attribute_items}

    @cached_property
    def introduces_symbols(self) -> bool:
        """True if some size of an output is known only after the op has run."""

        return not collect_symbols(self.outputs) <= collect_symbols(self.inputs)

    def has(self, index: int) -> bool:
        """Return True if the input at `index` is present."""
        return index < len(self.inputs) and self.inputs[index] is not None

    def input(self, index: int = 0) -> TensorInfo:
        """Return what is known about the input at `index`.

        Raises:
            Unknown: If the input is omitted.
        """
        info = self.inputs[index] if self.has(index) else None
        if info is None:
            raise Unknown(f"it has no input {index}")
        return info

    def shape(self, index: int = 0) -> Shape:
        """Return the global shape of the input at `index`.

        Raises:
            Unknown: If the input is omitted or its number of dims is unknown.
        """
        if (shape := self.input(index).shape) is None:
            raise Unknown(f"the shape of its input {index} is not known")
        return shape

    def result_shape(self, index: int = 0) -> Shape:
        """Return the global shape of the output at `index`.

        Raises:
            Unknown: If the output is omitted or its number of dims is unknown.
        """
        info = self.outputs[index]
        if info is None or info.shape is None:
            raise Unknown(f"the shape of its output {index} is not known")
        return info.shape

    def rank(self, index: int = 0) -> int:
        """Return the number of dims of the input at `index`.

        Raises:
            Unknown: If the input is omitted or that number is unknown.
        """
        return len(self.shape(index))

    def contents(self, index: int) -> Shape:
        """Return the flattened elements of the small integer input at `index`, as integers or symbolic sizes.

        Raises:
            Unknown: If the input is omitted or its elements depend on data.
        """
        if (contents := self.input(index).contents) is None:
            raise Unknown(f"its input {index} depends on data")
        return contents

    def ints(self, index: int, attribute: str = "") -> tuple[int, ...] | None:
        """Return the elements of a constant integer input, or None if it is omitted.

        Args:
            index: The index of the input.
            attribute: The attribute that holds the same values in older opsets. It is used if the node has it.

        Raises:
            Unknown: If the elements are not constant.
        """
        if attribute in self.attributes:
            value = self.attributes[attribute]
            return value if isinstance(value, tuple) else (value,)
        if not self.has(index):
            return None
        numbers = tuple(entry for entry in self.contents(index) if isinstance(entry, int))
        if numbers != self.contents(index):
            raise Unknown(f"its input {index} is not constant")
        return numbers

    def axis(self, default: int = 0, rank: int | None = None) -> int:
        """Return the attribute `axis` as a non-negative index.

        Args:
            default: The value to use if the node has no such attribute.
            rank: The number of dims that the axis refers to. The default is that of the first input.

        Raises:
            Unknown: If the axis is out of range, or the number of dims is unknown.
        """
        return normalize_axis(self.attributes.get("axis", default), self.rank() if rank is None else rank)


def collect_symbols(infos: Iterable[TensorInfo | None]) -> frozenset[str]:
    """Return the names of all symbols in the shapes and the contents of `infos`."""
    sizes = (size for info in infos if info for size in (*(info.shape or ()), *(info.contents or ())))
    return frozenset().union(*map(get_symbols, sizes))


def normalize_axis(axis: int, rank: int) -> int:
    """Return `axis` as a non-negative index into `rank` dims. Raise Unknown if it is out of range."""
    if not -rank <= axis < rank:
        raise Unknown(f"it has no axis {axis}")
    return axis % rank


def get_attribute_items(node: ir.Node) -> tuple[tuple[str, ir.AttributeType, Any], ...]:
    """Return (name, type, hashable value) for each attribute of `node`. The value is None for graphs and the like."""
    items = []
    for name, attribute in node.attributes.items():
        value = attribute.value
        if attribute.type == ir.AttributeType.TENSOR:
            value = TensorInfo.from_tensor(value)
        elif attribute.type in (ir.AttributeType.INTS, ir.AttributeType.FLOATS, ir.AttributeType.STRINGS):
            value = tuple(value)
        elif not isinstance(value, int | float | str | bytes):
            value = None
        items.append((name, attribute.type, value))
    return tuple(items)
