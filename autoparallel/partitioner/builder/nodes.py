"""`NodeWriter`, which writes standard ONNX nodes in the form that the model's opset requires."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike
from onnx_ir import DataType

from autoparallel.formats.communication import DOMAIN
from autoparallel.formats.metadata import ROUNDING, Rounding
from autoparallel.ir import Block, TensorInfo
from autoparallel.ir.block import new_graph
from autoparallel.partitioner.meta import CAUSE, STAGES
from autoparallel.sharding import Shape

type Operands = Sequence[ir.Value | None]

_WHERE_TYPES = (DataType.FLOAT, DataType.DOUBLE, DataType.FLOAT16, DataType.INT32, DataType.INT64, DataType.UINT8)
"""The element types for which ONNX Runtime has a Where kernel."""


class NodeWriter:
    """Appends nodes to a block.

    Until the program is finished, names need not be unique and constants belong to no graph.

    Attributes:
        opset: The model's version of the standard ONNX domain.
        block: The block that new nodes are appended to.
        name_prefix: The prefix of the names of new nodes and values.
        cause: The reason for new collectives, for the report. See `meta.CAUSE`.
        shared_nodes: The nodes that `memoize` wrote. They belong to no single source op.
    """

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.main_block = self.block = Block(new_graph("main"))
        self.startup_block = Block(new_graph("startup"), name="startup")
        self.name_prefix = "value"
        self.cause: object = None
        self.shared_nodes: set[ir.Node] = set()
        self._constants: dict[Hashable, ir.Value] = {}
        self._memoized: dict[tuple[ir.Graph, Hashable], ir.Value] = {}
        self._is_memoizing = False
        self._stages: tuple[int, ...] = ()

    @contextmanager
    def within(self, block: Block) -> Iterator[None]:
        """Return a context manager in which new nodes are appended to `block`.

        Args:
            block: The startup block, a body, or an enclosing block. Nodes appended to an enclosing block precede the
                op whose body is being written.
        """
        previous, self.block = self.block, block
        try:
            yield
        finally:
            self.block = previous

    @contextmanager
    def assign_stages(self, stages: tuple[int, ...]) -> Iterator[None]:
        """Return a context manager that assigns new nodes to `stages`. If empty, each consuming stage runs them."""
        previous, self._stages = self._stages, stages
        try:
            yield
        finally:
            self._stages = previous

    def set_name_prefix(self, source: ir.Node) -> None:
        """Use the name of the first named output of `source` as the prefix of new names."""
        self.name_prefix = next((value.name for value in source.outputs if value.name), source.op_type)

    def emit_node(
        self, op_type: str, inputs: Operands, output_count: int = 1, domain: str = "", /, **attributes: Any
    ) -> Sequence[ir.Value]:
        """Append a node of any domain, and return its outputs.

        Args:
            op_type: The type of the op.
            inputs: Its inputs, with None for an omitted one.
            output_count: The number of its outputs.
            domain: Its ONNX domain.
            **attributes: Its attributes. Those that are None are omitted.
        """
        attrs = [_make_attribute(name, value) for name, value in attributes.items() if value is not None]
        results = [ir.Value(name=f"{self.name_prefix}/{op_type}") for _ in range(output_count)]
        node = ir.Node(domain, op_type, inputs, attrs, outputs=results, name=f"{self.name_prefix}/{op_type}")
        self.block.graph.append(node)
        is_communication = domain == DOMAIN
        runs_wherever_read = self._is_memoizing and not is_communication
        for result in results:
            if self._stages and not runs_wherever_read:
                result.meta[STAGES] = self._stages
            if is_communication:
                result.meta[CAUSE] = self.cause
        if self._is_memoizing:
            self.shared_nodes.add(node)
        return results

    def emit(self, op_type: str, /, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """Append a standard ONNX op that has one output, and return that output.

        Args:
            op_type: The type of the op, which must be valid at `opset` with these inputs and attributes.
            *inputs: Its inputs, with None for an omitted one.
            **attributes: Its attributes. Those that are None are omitted.
        """
        return self.emit_node(op_type, inputs, **attributes)[0]

    def constant(self, elements: ArrayLike, dtype: ir.DataType = DataType.INT64) -> ir.Value:
        """Return a constant that any block can read. Equal constants are the same value.

        Args:
            elements: A scalar, a nested sequence or an array.
            dtype: The element type.
        """
        array = np.asarray(elements).astype(dtype.numpy())
        key = dtype, array.shape, array.tobytes()
        if key not in self._constants:
            value = ir.Value(name="constant", const_value=ir.Tensor(array, dtype))
            self._constants[key] = declare_type(value, TensorInfo(dtype, array.shape))
        return self._constants[key]

    def memoize(self, key: Hashable, prefix: str, write: Callable[[], ir.Value]) -> ir.Value:
        """Return the value for `key` in this block or an enclosing one, or else call `write` with the name `prefix`."""
        for block in self.block.scope_chain:
            if cached := self._memoized.get((block.graph, key)):
                return cached
        previous = self._is_memoizing, self.name_prefix
        self._is_memoizing, self.name_prefix = True, prefix
        value = self._memoized[self.block.graph, key] = write()
        self._is_memoizing, self.name_prefix = previous
        return value

    def cast(self, x: ir.Value, dtype: ir.DataType) -> ir.Value:
        """Return `x` cast to the element type `dtype`. No node is written if it already has that type."""
        if x.dtype == dtype:
            return x
        result = self.emit("Cast", x, to=dtype)
        self.block.graph[-1].metadata_props[ROUNDING] = Rounding.NEVER
        return result

    def unsqueeze(self, x: ir.Value, axes: Sequence[int]) -> ir.Value:
        """Return `x` with dims of size 1 inserted at `axes`."""
        return self._emit_with_axes("Unsqueeze", 13, x, axes)

    def squeeze(self, x: ir.Value, axes: Sequence[int]) -> ir.Value:
        """Return `x` without the dims at `axes`, which must have size 1."""
        return self._emit_with_axes("Squeeze", 13, x, axes)

    def reduce(self, op_type: str, x: ir.Value, axes: Sequence[int], keepdims: bool = True) -> ir.Value:
        """Return the local reduction of `x`.

        Args:
            op_type: A reduction op, such as "ReduceSum".
            x: The input.
            axes: The dims to reduce. If there are none, `x` is returned.
            keepdims: Whether the reduced dims stay in the result, with size 1.
        """
        return self._emit_with_axes(op_type, 13 if op_type == "ReduceSum" else 18, x, axes, keepdims=int(keepdims))

    def _emit_with_axes(
        self, op_type: str, min_opset: int, x: ir.Value, axes: Sequence[int], **attributes: int
    ) -> ir.Value:
        """Append an op that takes `axes` as an input from `min_opset` on, and as an attribute in earlier opsets."""
        if not axes:
            return x
        if self.opset >= min_opset:
            return self.emit(op_type, x, self.constant(axes), **attributes)
        return self.emit(op_type, x, axes=list(axes), **attributes)

    def split(self, x: ir.Value, axis: int, lengths: Sequence[int]) -> Sequence[ir.Value]:
        """Split `x` along the dim `axis` into parts of the given `lengths`, and return the parts."""
        if self.opset >= 13:
            return self.emit_node("Split", [x, self.constant(lengths)], len(lengths), axis=axis)
        return self.emit_node("Split", [x], len(lengths), axis=axis, split=list(lengths))

    def minimum(self, a: ir.Value, b: ir.Value) -> ir.Value:
        """Return the elementwise minimum of two integer tensors. Min accepts integers only from opset 12 on."""
        return self.emit("Min", a, b) if self.opset >= 12 else self.emit("Where", self.emit("Less", a, b), a, b)

    def maximum(self, a: ir.Value, b: ir.Value) -> ir.Value:
        """Return the elementwise maximum of two integer tensors. Max accepts integers only from opset 12 on."""
        return self.emit("Max", a, b) if self.opset >= 12 else self.emit("Where", self.emit("Less", a, b), b, a)

    def where(self, condition: ir.Value, a: ir.Value, b: ir.Value, dtype: ir.DataType) -> ir.Value:
        """Return the elements of `a` where `condition` is true, and those of `b` elsewhere.

        Args:
            condition: A boolean tensor.
            a: The first alternative.
            b: The second alternative.
            dtype: The element type of `a` and `b`. If ONNX Runtime has no Where for it, a wider type is used.
        """
        if dtype in _WHERE_TYPES:
            return self.emit("Where", condition, a, b)
        wide_type = DataType.FLOAT if dtype.is_floating_point() else DataType.INT64
        return self.cast(self.emit("Where", condition, self.cast(a, wide_type), self.cast(b, wide_type)), dtype)

    def constant_of_shape(self, shape: ir.Value, element: ArrayLike, dtype: ir.DataType) -> ir.Value:
        """Return a tensor of type `dtype` that is filled with `element`. `shape` is an int64 vector."""
        fill_type = dtype if dtype.numpy().isbuiltin == 1 else DataType.FLOAT  # bfloat16, int4 etc. need a Cast
        filled = self.emit("ConstantOfShape", shape, value=ir.Tensor(np.full(1, element, fill_type.numpy())))
        return filled if fill_type == dtype else self.cast(filled, dtype)


def _make_attribute(name: str, value: Any) -> ir.Attr:
    """Convert `value` to an attribute. Integer lists take a fast path, because `onnx_ir` is slow to classify them."""
    if isinstance(value, list | tuple) and value and all(type(entry) is int for entry in value):
        return ir.AttrInt64s(name, value)
    return ir.convenience.convert_attribute(name, value)


def declare_type(value: ir.Value, info: TensorInfo) -> ir.Value:
    """Set the type and the local shape of `value` from `info`, and return it. A dynamic dim is named by its size."""
    if info.container:
        value.type = info.container_type
    elif info.dtype:
        value.type = ir.TensorType(info.dtype)
        value.shape = None if info.shape is None else _make_shape(info.shape)
    return value


@lru_cache(4096)
def _make_shape(shape: Shape) -> ir.Shape:
    return ir.Shape([size if isinstance(size, int) else str(size) for size in shape], frozen=True)
