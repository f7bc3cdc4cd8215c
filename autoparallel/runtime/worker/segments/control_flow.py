"""Interprets If, Loop and Scan nodes whose bodies communicate. Where ONNX is ambiguous, it follows ONNX Runtime."""

from collections.abc import Callable, Sequence

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, TypeProto, ValueInfoProto

from autoparallel.errors import AutoParallelError, OperatorError
from autoparallel.formats.values import Array, Value
from autoparallel.onnx_graph.traversal import describe_node, get_attributes
from autoparallel.onnx_graph.value_types import get_dtype, make_tensor_type, strip_shape
from autoparallel.runtime.worker.segments.builder import Frame, SegmentBuilder

# Runs a block, or an op, on its arguments; captured values are in the frame. An omitted argument is None.
type BlockFunction = Callable[[Frame, Sequence[Value]], Sequence[Value]]
type BlockCompiler = Callable[[GraphProto], BlockFunction]


def compile_control_flow(node: NodeProto, compile_block: BlockCompiler, builder: SegmentBuilder) -> BlockFunction:
    if node.op_type not in _COMPILERS:
        raise AutoParallelError(f"{describe_node(node)} contains communication, which only If, Loop and Scan support")
    return _COMPILERS[node.op_type](node, compile_block, builder)


def _compile_if(node: NodeProto, compile_block: BlockCompiler, builder: SegmentBuilder) -> BlockFunction:
    attributes = get_attributes(node)
    then_branch, else_branch = compile_block(attributes["then_branch"]), compile_block(attributes["else_branch"])
    _set_result_types(node, attributes["then_branch"].output, builder)
    return lambda frame, arguments: (then_branch if arguments[0].item() else else_branch)(frame, ())


def _compile_loop(node: NodeProto, compile_block: BlockCompiler, builder: SegmentBuilder) -> BlockFunction:
    graph: GraphProto = get_attributes(node)["body"]
    carried_count = len(graph.input) - 2
    counters = [make_tensor_type(TensorProto.INT64), make_tensor_type(TensorProto.BOOL)]
    _set_argument_types(graph, counters + [builder.get_type(name) for name in node.input[2:]], builder)
    body = compile_block(graph)
    _set_result_types(node, graph.output[1:], builder)
    empty_outputs = [_make_empty_scan_output(value, 0, builder) for value in graph.output[1 + carried_count :]]
    # A body may declare its counter and its condition as scalars or as one-element vectors.
    counter_shape, condition_shape = ((1,) * len(value.type.tensor_type.shape.dim) for value in graph.input[:2])

    def run(frame: Frame, arguments: Sequence[Value]) -> list[Value]:
        limit, initial_condition = [*arguments, None][:2]
        max_iterations = np.inf if limit is None else limit.item()
        condition = np.full(condition_shape, initial_condition is None or initial_condition.item())
        carries = arguments[2:]
        rows: list[Sequence[Value]] = []
        while len(rows) < max_iterations and condition.item():
            condition, *results = body(frame, [np.full(counter_shape, len(rows), np.int64), condition, *carries])
            carries = results[:carried_count]
            rows.append(results[carried_count:])
        return [*carries, *(map(np.stack, zip(*rows)) if rows else empty_outputs)]

    return run


def _compile_scan(node: NodeProto, compile_block: BlockCompiler, builder: SegmentBuilder) -> BlockFunction:
    attributes = get_attributes(node)
    graph: GraphProto = attributes["body"]
    scan_input_count = attributes["num_scan_inputs"]
    carried_count = len(node.input) - scan_input_count
    _set_argument_types(graph, [builder.get_type(name) for name in node.input], builder)
    body = compile_block(graph)
    _set_result_types(node, graph.output, builder)

    def get_traversals(side: str, count: int) -> list[tuple[int, int]]:
        """Return the axis and the stride of each scan input or output."""
        axes, backwards = (attributes.get(f"scan_{side}_{suffix}", [0] * count) for suffix in ("axes", "directions"))
        return [(axis, -1 if backward else 1) for axis, backward in zip(axes, backwards)]

    input_traversals = get_traversals("input", scan_input_count)
    output_traversals = get_traversals("output", len(graph.output) - carried_count)
    scan_outputs = zip(graph.output[carried_count:], output_traversals)
    empty_outputs = [_make_empty_scan_output(value, axis, builder) for value, (axis, _) in scan_outputs]

    def run(frame: Frame, arguments: Sequence[Value]) -> list[Value]:
        carries, scan_inputs = arguments[:carried_count], arguments[carried_count:]
        sources = [np.moveaxis(x, axis, 0)[::stride] for x, (axis, stride) in zip(scan_inputs, input_traversals)]
        lengths = [len(source) for source in sources]
        if len(set(lengths)) > 1:
            raise OperatorError(f"the inputs of {describe_node(node)} differ in length: {lengths}")
        rows: list[Sequence[Value]] = []
        for iteration in range(lengths[0]):
            results = body(frame, [*carries, *(source[iteration, ...] for source in sources)])
            carries = results[:carried_count]
            rows.append(results[carried_count:])
        stacked = [np.stack(column[::stride], axis) for column, (axis, stride) in zip(zip(*rows), output_traversals)]
        return [*carries, *(stacked if rows else empty_outputs)]

    return run


_COMPILERS = {"If": _compile_if, "Loop": _compile_loop, "Scan": _compile_scan}


def _set_argument_types(body: GraphProto, types: Sequence[TypeProto], builder: SegmentBuilder) -> None:
    for value, value_type in zip(body.input, types):
        builder.types.setdefault(value.name, strip_shape(value_type))


def _set_result_types(node: NodeProto, sources: Sequence[ValueInfoProto], builder: SegmentBuilder) -> None:
    for name, source in zip(node.output, sources):
        builder.types.setdefault(name, strip_shape(builder.get_type(source.name)))


def _make_empty_scan_output(row: ValueInfoProto, axis: int, builder: SegmentBuilder) -> Array:
    """Return the scan output of zero iterations: the declared shape of `row`, with 0 for each dynamic dim."""
    dims = [max(dim.dim_value, 0) for dim in row.type.tensor_type.shape.dim]
    dims.insert(axis % (len(dims) + 1), 0)
    return np.empty(dims, get_dtype(builder.get_type(row.name)))
