"""Computes symbolic sizes at run time, without communication. Each size is an int64 vector of one element."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from itertools import groupby

import onnx_ir as ir

from autoparallel.ir import Block, TensorInfo
from autoparallel.partitioner.builder.nodes import NodeWriter, declare_type
from autoparallel.sharding import Expr, Shape, Size
from autoparallel.sharding.sizes import Atom, get_symbols

SIZE_INFO = TensorInfo(ir.DataType.INT64, (1,))


class SizeWriter:
    """Converts symbolic sizes to tensors. A dist op gets it as `context.build.sizes`.

    Attributes:
        inputs: For each symbol in the model's inputs, the extra input that receives its global size. Any other symbol
            is read from the shape of the value in which it first appears.
    """

    def __init__(self, writer: NodeWriter, input_symbols: Iterable[str]) -> None:
        self._writer = writer
        self.inputs = {name: declare_type(ir.Value(name=f"{name}.size"), SIZE_INFO) for name in input_symbols}
        self._sources: dict[str, tuple[ir.Graph, Callable[[], ir.Value]]] = {}
        """For each symbol, the graph in which it becomes known, and a function that writes its value."""
        for name, value in self.inputs.items():
            self.bind(name, value)

    def bind(self, symbol: str, size: ir.Value) -> None:
        """Define `symbol` as the one-element vector `size`."""
        self._sources[symbol] = self._writer.block.graph, lambda: size

    def bind_to_dim(self, symbol: str, value: ir.Value, dim: int, multiple: int = 1) -> None:
        """Define `symbol` as `multiple` times the local size of `dim` of `value`."""
        writer = self._writer

        def read_size() -> ir.Value:
            vector_shape = None if value.shape is None else (len(value.shape),)
            shape = declare_type(writer.emit("Shape", value), SIZE_INFO._replace(shape=vector_shape))
            size = writer.emit("Gather", shape, writer.constant([dim]))
            return size if multiple == 1 else writer.emit("Mul", size, writer.constant([multiple]))

        self._sources[symbol] = writer.block.graph, read_size

    def bind_to_element(self, symbol: str, sizes: ir.Value, index: int) -> None:
        """Define `symbol` as the element at `index` of the vector `sizes`."""
        writer = self._writer
        self._sources[symbol] = writer.block.graph, lambda: writer.emit("Gather", sizes, writer.constant([index]))

    def vector(self, sizes: Shape) -> ir.Value:
        """Return an int64 vector that holds `sizes`, each of which is an integer or a symbolic expression."""
        writer = self._writer
        if all(isinstance(size, int) for size in sizes):
            return writer.constant(sizes)  # type: ignore[arg-type]
        with writer.within(self._get_hoisting_target(sizes)):
            return writer.memoize(sizes, "sizes", partial(self._write_vector, sizes))

    def scalar(self, size: Size) -> ir.Value:
        """Return an int64 scalar that holds `size`, an integer or a symbolic expression."""
        writer = self._writer
        if isinstance(size, int):
            return writer.constant(size)
        with writer.within(self._get_hoisting_target([size])):
            return writer.memoize(size, "sizes", lambda: writer.squeeze(self.vector((size,)), [0]))

    def write_chunk_lengths(self, size: Size, splits: Sequence[tuple[int, tuple[int, ...]]], stride: Size) -> ir.Value:
        """Return the length of each member's chunk when a group divides `size` entries of `stride` elements each.

        `splits` has one pair per mesh axis, outermost first: the axis's size, and each member's coordinate along it.
        The number of nodes does not grow with the group.
        """
        writer = self._writer

        def write() -> ir.Value:
            lengths = self.vector((size,))
            for count, indices in splits:
                # As in numpy.array_split, chunk i of n entries has (n + count - 1 - i) // count.
                numerators = writer.emit("Add", lengths, writer.constant([count - 1 - index for index in indices]))
                lengths = writer.emit("Div", numerators, writer.constant([count]))
            return lengths if stride == 1 else writer.emit("Mul", lengths, self.vector((stride,)))

        with writer.within(self._get_hoisting_target([size, stride])):
            return writer.memoize((size, tuple(splits), stride), "sizes", write)

    def _get_hoisting_target(self, sizes: Iterable[Size]) -> Block:
        """Return the block in which to compute `sizes`. They are hoisted out of loops in which they are invariant."""
        graphs = {self._sources[name][0] for size in sizes for name in get_symbols(size)}
        enclosing = self._writer.block.scope_chain
        return next(block for block in enclosing if block.graph in graphs or not block.is_loop_body)

    def _write_vector(self, sizes: Shape) -> ir.Value:
        writer = self._writer
        if len(sizes) > 1:
            parts: list[Shape] = []  # consecutive static sizes form one constant
            for is_static, group in groupby(sizes, lambda size: isinstance(size, int)):
                run = tuple(group)
                parts += [run] if is_static else [(size,) for size in run]
            return writer.emit("Concat", *map(self.vector, parts), axis=0)
        (size,) = sizes
        assert isinstance(size, Expr)
        terms = []
        for atoms, coefficient in size.terms.items():
            factors = [writer.memoize(atom, "sizes", partial(self._write_atom, atom)) for atom in atoms]
            if coefficient != 1 or not atoms:
                factors.append(writer.constant([coefficient]))
            terms.append(reduce(partial(writer.emit, "Mul"), factors))
        return reduce(partial(writer.emit, "Add"), terms)

    def _write_atom(self, atom: Atom) -> ir.Value:
        writer = self._writer
        if atom.function is None:
            return self._sources[atom.text][1]()
        a, b = (self.vector((argument,)) for argument in atom.arguments)
        match atom.function:
            case "div":
                return writer.emit("Div", a, b)
            case "min":
                return writer.minimum(a, b)
            case "max":
                return writer.maximum(a, b)
            case "last":
                return writer.emit("Where", writer.emit("Equal", b, writer.constant([0])), a, writer.minimum(a, b))
        assert atom.function == "broadcast"
        return writer.emit("Where", writer.emit("Equal", a, writer.constant([1])), b, a)
