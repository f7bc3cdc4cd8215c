"""Builds ONNX nodes from Python expressions: `dy * (1 - y * y)` appends three nodes and infers their shapes."""

import copy
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from itertools import count, takewhile
from typing import Any

import numpy as np
import onnx_ir as ir

from autoparallel.ir import UNKNOWN_SIZE, Op, Program, TensorInfo, Unknown
from autoparallel.ir.block import new_graph
from autoparallel.ir.inference import infer_op
from autoparallel.ir.op import get_attribute_items, normalize_axis
from autoparallel.sharding import Shape, Size
from autoparallel.sharding.sizes import get_symbols, symbol

MIN_OPSET = 16
"""The first opset in which ScatterElements can add. A program must be upgraded to it before nodes are emitted."""

_AXES_INPUT_OPSET = 18  # from this opset on, all Reduce ops take `axes` as an input, as ReduceSum does


class GraphBuilder:
    """Appends nodes to one graph of a program. It does not update `program.facts`."""

    def __init__(self, program: Program) -> None:
        self.graph = self._main_graph = program.model.graph
        self.opsets = program.model.opset_imports
        self.infos = dict(program.facts.infos)
        self.metadata: Mapping[str, str] = {}
        """The metadata that is added to every new node."""
        self._prefix = "step"
        self._used_names = {value.name for value in self.infos}
        self._counter = count()
        self._constants: dict[Hashable, ir.Value] = {}
        self._inference_cache: dict[Op, list[TensorInfo]] = {}
        self._size_values = ChainMap[Size, ir.Value]()

    def create_child(self, body: ir.Graph) -> GraphBuilder:
        """Return a builder for `body`, a subgraph of a node that this builder will emit."""
        child = copy.copy(self)
        child.graph, child._size_values = body, self._size_values.new_child()
        return child

    @contextmanager
    def use_scope(self, prefix: str, metadata: Mapping[str, str] | None = None) -> Iterator[None]:
        """Within the context, start new names with `prefix` and add `metadata` to new nodes."""
        previous = self._prefix, self.metadata
        self._prefix, self.metadata = prefix, {**self.metadata, **(metadata or {})}
        try:
            yield
        finally:
            self._prefix, self.metadata = previous

    def wrap_value(self, value: ir.Value) -> SymbolicTensor:
        return SymbolicTensor(self, value)

    def make_unique_name(self, base_name: str) -> str:
        name = base_name
        while name in self._used_names:
            name = f"{base_name}_{next(self._counter)}"
        self._used_names.add(name)
        return name

    def new_value(self, hint: str, info: TensorInfo) -> ir.Value:
        value = ir.Value(name=self.make_unique_name(f"{self._prefix}/{hint}"))
        self.set_info(value, info)
        return value

    def set_info(self, value: ir.Value, info: TensorInfo) -> None:
        """Record the dtype and shape of `value`. Each size that could not be inferred gets a new symbol."""

        def resolve_size(size: Size) -> Size:
            return symbol(f"written{next(self._counter)}") if get_symbols(size) & get_symbols(UNKNOWN_SIZE) else size

        self.infos[value] = info._replace(shape=info.shape and tuple(map(resolve_size, info.shape)))
        value.dtype = info.dtype or value.dtype  # type: ignore[assignment]

    def get_op(self, node: ir.Node) -> Op:
        inputs = tuple(self.infos[value] if value else None for value in node.inputs)
        outputs = tuple(self.infos.get(value, TensorInfo()) if value.name else None for value in node.outputs)
        opset = self.opsets.get(node.domain, 1)
        return Op(node.op_type, node.domain, opset, get_attribute_items(node), inputs, outputs)

    def append(self, node: ir.Node) -> None:
        node.name = node.name or next((value.name for value in node.outputs if value.name), None)
        node.metadata_props.update(self.metadata)
        self.graph.append(node)

    def get_nodes_after(self, last: ir.Node | None) -> list[ir.Node]:
        """Return the nodes that follow `last`, or all nodes if `last` is None."""
        return list(takewhile(lambda node: node is not last, reversed(self.graph)))[::-1]

    def emit(self, op_type: str, *operands: SymbolicTensor | None, **attributes: Any) -> SymbolicTensor:
        return self.emit_node(op_type, operands, 1, **attributes)[0]

    def emit_node(
        self, op_type: str, operands: _Operands, output_count: int, domain: str = "", **attributes: Any
    ) -> list[SymbolicTensor]:
        """Append a node with `output_count` outputs and return them. Attributes that are None are omitted."""
        outputs = [self.new_value(op_type, TensorInfo()) for _ in range(output_count)]
        defined = {name: value for name, value in attributes.items() if value is not None}
        node = ir.node(op_type, _get_values(operands), defined, domain=domain, outputs=outputs)
        self.append(node)
        op = self.get_op(node)
        if op not in self._inference_cache:
            self._inference_cache[op] = infer_op(op)
        for value, info in zip(outputs, self._inference_cache[op]):
            self.set_info(value, info)
        return list(map(self.wrap_value, outputs))

    def add_input(self, hint: str, info: TensorInfo) -> SymbolicTensor:
        """Add an input to the current graph. `hint` is the base of its name."""
        value = self.new_value(hint, TensorInfo(info.dtype, info.shape))
        value.shape = None if info.shape is None else ir.Shape([None] * len(info.shape))
        self.graph.inputs.append(value)
        return self.wrap_value(value)

    def finish_body(self, tensors: Iterable[SymbolicTensor]) -> ir.Graph:
        """Make `tensors` the outputs of the current subgraph, and return it."""
        self.graph.outputs.extend(tensor.with_builder(self).op("Identity").value for tensor in tensors)
        return self.graph

    def emit_control_flow(
        self, op_type: str, operands: _Operands, infos: Sequence[TensorInfo], **attributes: Any
    ) -> list[SymbolicTensor]:
        """Append an If, Loop or Scan whose outputs have `infos`. Attributes that are empty lists are omitted."""
        results = [self.new_value(op_type, TensorInfo(info.dtype, info.shape)) for info in infos]
        nonempty = {name: value for name, value in attributes.items() if value != []}
        self.append(ir.node(op_type, _get_values(operands), nonempty, outputs=results))
        return list(map(self.wrap_value, results))

    def scan(
        self, step: ScanBody, initial: Sequence[SymbolicTensor], sequences: Sequence[SymbolicTensor], is_reversed: bool
    ) -> list[SymbolicTensor]:
        """Emit a Scan along dim 0 of `sequences`. Return the final states, then the stacked other results of `step`."""
        child = self.create_child(new_graph("body"))
        states = [child.add_input("state", state.info) for state in initial]
        slices = [child.add_input("slice", TensorInfo(sequence.dtype, sequence.shape[1:])) for sequence in sequences]
        results = step(states, slices)
        trip_count = sequences[0].shape[0]
        stacks = [TensorInfo(result.dtype, (trip_count, *result.shape)) for result in results[len(initial) :]]
        return self.emit_control_flow(
            "Scan",
            [*initial, *sequences],
            [*(state.info for state in initial), *stacks],
            body=child.finish_body(results),
            num_scan_inputs=len(sequences),
            scan_input_directions=[int(is_reversed)] * len(sequences),
            scan_output_directions=[int(is_reversed)] * len(stacks),
        )

    def constant(self, elements: Any, dtype: ir.DataType = ir.DataType.INT64) -> SymbolicTensor:
        array = np.asarray(elements).astype(dtype.numpy())
        key = dtype, array.shape, array.tobytes()
        if key not in self._constants:
            self._constants[key] = self.add_initializer(ir.Tensor(array, dtype), "constant").value
        return self.wrap_value(self._constants[key])

    def add_initializer(self, tensor: ir.TensorProtocol, hint: str) -> SymbolicTensor:
        """Add `tensor` to the main graph as an initializer. `hint` is the base of its name."""
        value = ir.Value(name=self.make_unique_name(hint), shape=ir.Shape(tensor.shape.numpy()), const_value=tensor)
        self.set_info(value, TensorInfo.from_tensor(tensor))
        self._main_graph.initializers.add(value)
        return self.wrap_value(value)

    def hoist(self, initializer: ir.Value) -> None:
        """Move a subgraph's `initializer` to the main graph. It is renamed only if another value has its name."""
        if initializer.graph is None or initializer.graph is self._main_graph:
            return
        name = initializer.name or ""
        del initializer.graph.initializers[name]
        if any(value.name == name for value in self.infos if value is not initializer):
            initializer.name = self.make_unique_name(name)
        self._main_graph.initializers.add(initializer)

    def get_dim(self, tensor: SymbolicTensor, axis: int) -> Dim:
        """Return the size of `tensor` along `axis`. A dynamic size is read with one Shape node per symbolic size."""
        size = tensor.shape[axis]
        if isinstance(size, int):
            return size
        if size not in self._size_values:
            start = normalize_axis(axis, tensor.rank)
            self._size_values[size] = self.emit("Shape", tensor, start=start, end=start + 1).value
        return self.wrap_value(self._size_values[size])

    def vector(self, dims: Iterable[Dim]) -> SymbolicTensor:
        """Return `dims` as an int64 vector."""
        dims = list(dims)
        if all(isinstance(dim, int) for dim in dims):
            return self.constant(dims)
        return self.concat([self.constant([dim]) if isinstance(dim, int) else dim for dim in dims], 0)

    def scalar(self, dim: Dim, dtype: ir.DataType = ir.DataType.INT64) -> SymbolicTensor:
        """Return `dim` as a scalar of `dtype`."""
        return self.constant(dim, dtype) if isinstance(dim, int) else dim.squeeze(0).cast(dtype)

    def range(self, stop: Dim, start: Dim = 0, step: int = 1) -> SymbolicTensor:
        return self.emit("Range", self.scalar(start), self.scalar(stop), self.constant(step))

    def full(self, dims: Iterable[Dim], fill_value: float, dtype: ir.DataType) -> SymbolicTensor:
        return self.emit("ConstantOfShape", self.vector(dims), value=ir.tensor(np.full(1, fill_value, dtype.numpy())))

    def concat(self, parts: Sequence[SymbolicTensor], axis: int) -> SymbolicTensor:
        return parts[0] if len(parts) == 1 else self.emit("Concat", *parts, axis=axis)

    def add_all(self, tensors: Iterable[SymbolicTensor | None]) -> SymbolicTensor:
        """Return the sum of `tensors`, skipping None. Chained Adds let each summand be freed as soon as it is added."""
        return reduce(SymbolicTensor.__add__, filter(None, tensors))


@dataclass(frozen=True)
class SymbolicTensor:
    """A graph value, with the builder that receives the nodes computed from it.

    A Python number used as an operand becomes a constant of this tensor's dtype.
    """

    builder: GraphBuilder
    value: ir.Value

    @property
    def info(self) -> TensorInfo:
        return self.builder.infos[self.value]

    @property
    def dtype(self) -> ir.DataType:
        if self.info.dtype is None:
            raise Unknown(f"the type of '{self.value.name}' is not known")
        return self.info.dtype

    @property
    def shape(self) -> Shape:
        """The symbolic shape, for comparisons at compile time. Use `dims` for sizes that enter computations."""
        if self.info.shape is None:
            raise Unknown(f"the shape of '{self.value.name}' is not known")
        return self.info.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    def dim(self, axis: int) -> Dim:
        """Return the size along `axis`, as an int if it is static and otherwise as a tensor."""
        return self.builder.get_dim(self, axis)

    @property
    def dims(self) -> list[Dim]:
        return [self.dim(axis) for axis in range(self.rank)]

    def count_elements(self, axes: Iterable[int]) -> Dim:
        """Return the product of the sizes along `axes`."""
        elements: Dim = 1
        for axis in axes:
            elements = self.dim(axis) if elements == 1 else elements * self.dim(axis)
        return elements

    def with_builder(self, builder: GraphBuilder) -> SymbolicTensor:
        return replace(self, builder=builder)

    def to_tensor(self, other: SymbolicTensor | float) -> SymbolicTensor:
        """Return `other` if it is a tensor, and otherwise a constant of this tensor's dtype."""
        return other if isinstance(other, SymbolicTensor) else self.builder.constant(other, self.dtype)

    def op(self, op_type: str, *others: SymbolicTensor | float | None, **attributes: Any) -> SymbolicTensor:
        """Emit `op_type` with this tensor as input 0 and `others` as the remaining inputs."""
        operands = (None if other is None else self.to_tensor(other) for other in others)
        return self.builder.emit(op_type, self, *operands, **attributes)

    def __add__(self, other: SymbolicTensor | float) -> SymbolicTensor:
        return self.op("Add", other)

    def __sub__(self, other: SymbolicTensor | float) -> SymbolicTensor:
        return self.op("Sub", other)

    def __rsub__(self, other: float) -> SymbolicTensor:
        return self.to_tensor(other) - self

    def __mul__(self, other: SymbolicTensor | float) -> SymbolicTensor:
        return self if other == 1 else self.op("Mul", other)

    def __truediv__(self, other: SymbolicTensor | float) -> SymbolicTensor:
        return self.op("Div", other)

    def __rtruediv__(self, other: float) -> SymbolicTensor:
        return self.to_tensor(other) / self

    __radd__, __rmul__ = __add__, __mul__
    __floordiv__, __rfloordiv__ = __truediv__, __rtruediv__  # Div truncates integer sizes

    def __neg__(self) -> SymbolicTensor:
        return self.op("Neg")

    def __matmul__(self, other: SymbolicTensor) -> SymbolicTensor:
        return self.op("MatMul", other)

    def __lt__(self, other: SymbolicTensor | float) -> SymbolicTensor:
        return self.op("Less", other)

    def __gt__(self, other: SymbolicTensor | float) -> SymbolicTensor:
        return self.op("Greater", other)

    def __and__(self, other: SymbolicTensor) -> SymbolicTensor:
        return self.op("And", other)

    def __or__(self, other: SymbolicTensor) -> SymbolicTensor:
        return self.op("Or", other)

    def __invert__(self) -> SymbolicTensor:
        return self.op("Not")

    def equals(self, other: SymbolicTensor | float) -> SymbolicTensor:
        return self.op("Equal", other)

    def where(self, condition: SymbolicTensor, otherwise: SymbolicTensor | float = 0) -> SymbolicTensor:
        """Return this tensor where `condition` is true, and `otherwise` elsewhere."""
        return self.builder.emit("Where", condition, self, self.to_tensor(otherwise))

    def masked_fill(self, condition: SymbolicTensor, fill_value: SymbolicTensor | float = 0) -> SymbolicTensor:
        """Return `fill_value` where `condition` is true, and this tensor elsewhere."""
        return self.builder.emit("Where", condition, self.to_tensor(fill_value), self)

    def cast(self, dtype: ir.DataType) -> SymbolicTensor:
        return self if self.dtype == dtype else self.op("Cast", to=int(dtype))

    def full_like(self, fill_value: float) -> SymbolicTensor:
        return self.builder.full(self.dims, fill_value, self.dtype)

    def reduce(self, kind: str, axes: Iterable[int], keepdims: bool = True) -> SymbolicTensor:
        """Emit the op `Reduce<kind>` over `axes`. Return `self` if `axes` is empty."""
        if not (axes := list(axes)):
            return self
        if kind == "Sum" or self.builder.opsets[""] >= _AXES_INPUT_OPSET:
            return self.op(f"Reduce{kind}", self.builder.constant(axes), keepdims=int(keepdims))
        return self.op(f"Reduce{kind}", axes=axes, keepdims=int(keepdims))

    def sum(self, axes: Iterable[int] | None = None, keepdims: bool = True) -> SymbolicTensor:
        """Sum over `axes`. If `axes` is None, sum all elements to a scalar."""
        return self.reduce("Sum", range(self.rank), False) if axes is None else self.reduce("Sum", axes, keepdims)

    def mean(self, axes: Iterable[int], keepdims: bool = True) -> SymbolicTensor:
        return self.reduce("Mean", axes, keepdims)

    def reshape(self, *dims: Dim) -> SymbolicTensor:
        return self.op("Reshape", self.builder.vector(dims), allowzero=1)

    def reshape_as(self, other: SymbolicTensor) -> SymbolicTensor:
        return self if self.shape == other.shape else self.reshape(*other.dims)

    def expand(self, *dims: Dim) -> SymbolicTensor:
        return self.op("Expand", self.builder.vector(dims))

    def expand_as(self, other: SymbolicTensor) -> SymbolicTensor:
        return self if self.shape == other.shape else self.expand(*other.dims)

    def transpose(self, *perm: int) -> SymbolicTensor:
        """Permute the dims. A preceding Transpose is merged into this one, so that inverse permutations cancel."""
        if list(perm) == sorted(perm):
            return self
        if original := self.get_transpose_source():
            source, source_perm = original
            return source.transpose(*(source_perm[axis] for axis in perm))
        return self.op("Transpose", perm=list(perm))

    def get_transpose_source(self) -> tuple[SymbolicTensor, Sequence[int]] | None:
        """If a Transpose in the current graph produces this tensor, return its input and its permutation."""
        node = self.value.producer()
        if node is None or node.op_type != "Transpose" or node.graph is not self.builder.graph or not node.inputs[0]:
            return None
        return self.builder.wrap_value(node.inputs[0]), node.attributes.get_ints("perm", range(self.rank)[::-1])

    def swapaxes(self, first: int = -2, second: int = -1) -> SymbolicTensor:
        perm = list(range(self.rank))
        perm[first], perm[second] = perm[second], perm[first]
        return self.transpose(*perm)

    def unsqueeze(self, *axes: int) -> SymbolicTensor:
        return self.op("Unsqueeze", self.builder.constant(axes)) if axes else self

    def squeeze(self, *axes: int) -> SymbolicTensor:
        return self.op("Squeeze", self.builder.constant(axes)) if axes else self

    def slice(self, axis: int, start: Dim, stop: Dim, step: int = 1) -> SymbolicTensor:
        return self.op("Slice", *(self.builder.vector([bound]) for bound in (start, stop, axis, step)))

    def split(self, axis: int, lengths: Sequence[Dim]) -> list[SymbolicTensor]:
        if len(lengths) == 1:
            return [self]
        return self.builder.emit_node("Split", [self, self.builder.vector(lengths)], len(lengths), axis=axis)

    def pad(self, widths: Mapping[int, tuple[Dim, Dim]]) -> SymbolicTensor:
        """Pad with zeros. `widths` maps an axis to the amounts before and after. A negative amount crops."""
        by_axis = {normalize_axis(axis, self.rank): pair for axis, pair in widths.items() if pair != (0, 0)}
        pads = (by_axis.get(axis, (0, 0))[end] for end in (0, 1) for axis in range(self.rank))
        return self.op("Pad", self.builder.vector(pads)) if by_axis else self

    def gather(self, indices: SymbolicTensor, axis: int = 0) -> SymbolicTensor:
        return self.op("Gather", indices, axis=axis)

    def scatter_add(self, positions: SymbolicTensor, axis: int, length: Dim) -> SymbolicTensor:
        """Add each slice along `axis` at its index in the vector `positions`, to zeros of `length` along that axis.

        This is the adjoint of `gather`.
        """
        axis, dims = normalize_axis(axis, self.rank), self.dims
        zeros = self.builder.full([*dims[:axis], length, *dims[axis + 1 :]], 0, self.dtype)
        indices = positions.unsqueeze(*range(1, self.rank - axis)).expand(*dims)
        return zeros.op("ScatterElements", indices, self, axis=axis, reduction="add")

    def to_matrix(self) -> SymbolicTensor:
        """Flatten all dims but the last."""
        return self if self.rank == 2 else self.op("Flatten", axis=self.rank - 1)

    def sum_to(self, operand: SymbolicTensor) -> SymbolicTensor:
        """Reduce this gradient to the shape of `operand`, by summing over the dims along which that was broadcast."""
        total = self.unsqueeze(*range(operand.rank - self.rank))
        total = total.sum(range(total.rank - operand.rank), keepdims=False)
        differing = [axis for axis in range(operand.rank) if total.shape[axis] != operand.shape[axis]]
        total = total.sum(axis for axis in differing if operand.shape[axis] == 1)
        for axis in differing:
            if operand.shape[axis] != 1 and total.shape[axis] != 1:
                total = total._sum_repeats(axis, operand.dim(axis))
        return total.expand_as(operand)

    def _sum_repeats(self, axis: int, length: Dim) -> SymbolicTensor:
        """Reduce `axis` to `length`, where only the run-time sizes determine whether it was broadcast from 1."""
        dims = self.dims
        if isinstance(length, int):  # a static length other than 1 cannot have been broadcast
            return self.reshape(*dims[:axis], length, *dims[axis + 1 :])
        repeats = dims[axis] // length.op("Max", 1)
        return self.reshape(*dims[:axis], repeats, length, *dims[axis + 1 :]).sum([axis], keepdims=False)


def _get_values(operands: _Operands) -> list[ir.Value | None]:
    return [operand.value if operand else None for operand in operands]


type _Operands = Sequence[SymbolicTensor | None]

type Dim = int | SymbolicTensor
"""A size that can enter computations: an int, or an int64 vector of one element."""

type ScanBody = Callable[[Sequence[SymbolicTensor], Sequence[SymbolicTensor]], Sequence[SymbolicTensor]]
"""Maps the states and one slice of each sequence to the next states, followed by the values to stack."""
