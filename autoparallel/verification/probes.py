"""Adds probes to a model. A probe records each value of a tensor, and can substitute another for its consumers.

The records form a *trace*: a flat tensor that grows on each visit, and is an extra output of branches and loops.
"""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from autoparallel.formats.communication import DOMAIN
from autoparallel.ir import Block, TensorInfo
from autoparallel.ir.block import get_subgraphs, is_control_flow, new_graph
from autoparallel.ir.control_flow import LoopSignature, has_condition
from autoparallel.partitioner.builder.nodes import NodeWriter, declare_type

_INT64 = ir.DataType.INT64
_PREFIX = f"{DOMAIN}/probe"  # the name of all added nodes and values, until `finish` numbers them


def can_probe(block: Block) -> bool:
    """Return False inside a Scan, whose state cannot grow, or an unknown op, whose body has a fixed interface."""
    return all(ancestor.owner is None or _can_pass_traces(ancestor.owner) for ancestor in block.scope_chain)


def _can_pass_traces(node: ir.Node) -> bool:
    return is_control_flow(node) and (has_condition(node) or "body" not in node.attributes)


class ProbeInserter:
    """Modifies a model in place. The model is valid again after `finish`."""

    def __init__(self, model: ir.Model) -> None:
        self._graph, self._writer = model.graph, NodeWriter(model.opset_imports[""])
        self._writer.name_prefix = _PREFIX

    def add_probe(
        self, value: ir.Value, block: Block, dtype: ir.DataType, input_name: str, trace_name: str, shapes_name: str = ""
    ) -> None:
        """Add a probe on `value`, which is defined in `block`.

        Args:
            value: The value to record.
            block: The block that defines `value`.
            dtype: The type of `value`.
            input_name: The name of a new input: the trace to substitute for `value`, or an empty tensor.
            trace_name: The name of a new output, the trace of `value`.
            shapes_name: If given, the name of a new output, the trace of its shapes.
        """
        writer, uses = self._writer, value.uses()
        replacements = declare_type(ir.Value(name=input_name), TensorInfo(dtype, None))
        self._graph.inputs.append(replacements)

        def record(trace: ir.Value) -> ir.Value:
            extended = writer.emit("Concat", trace, writer.emit("Reshape", value, writer.constant([-1])), axis=0)
            start, stop = writer.emit("Shape", trace), writer.emit("Shape", extended)
            replaced = self._emit_substitute(value, dtype, replacements, start, stop)
            for consumer, index in uses:
                consumer.replace_input_with(index, replaced)
            if block.owner is not None:
                block.graph.outputs[:] = [replaced if output is value else output for output in block.outputs]
            return extended

        def record_shape(trace: ir.Value) -> ir.Value:
            return writer.emit("Concat", trace, writer.emit("Shape", value), axis=0)

        self._add_trace(trace_name, dtype, block, record)
        if shapes_name:
            self._add_trace(shapes_name, _INT64, block, record_shape)

    def add_visit_counter(self, bodies: Sequence[Block], name: str) -> None:
        """Add an output `name` with the number of times that each of `bodies` runs."""
        indices = {body.graph: index for index, body in enumerate(bodies)}
        self._add_output(self._emit_visit_counts(Block(self._graph), indices), name, _INT64)

    def finish(self) -> None:
        constants = Block(self._graph).captures
        nodes = [node for node in self._graph.all_nodes() if (node.name or "").startswith(_PREFIX)]
        values = (value for block in Block(self._graph).walk() for value in block.defined_values)
        added = [value for value in values if (value.name or "").startswith(_PREFIX)]
        for number, item in enumerate([*constants, *nodes, *added]):
            item.name = f"{_PREFIX}/{number}"  # type: ignore[attr-defined]
        for constant in constants:
            self._graph.initializers.add(constant)
        self._graph.sort()

    def _emit_substitute(
        self, value: ir.Value, dtype: ir.DataType, trace: ir.Value, start: ir.Value, stop: ir.Value
    ) -> ir.Value:
        """Return `trace[start:stop]` in the shape of `value`, or `value` if that range is empty or out of bounds."""
        writer = self._writer
        is_long_enough = writer.emit("Not", writer.emit("Less", writer.emit("Shape", trace), stop))
        is_valid = writer.emit("And", writer.emit("Less", start, stop), is_long_enough)

        def build_branch(emit_result: Callable[[], ir.Value]) -> ir.Graph:
            with writer.within(Block(graph := new_graph("probe"))):
                graph.outputs.append(declare_type(emit_result(), TensorInfo(dtype)))
            return graph

        substitute = build_branch(
            lambda: writer.emit("Reshape", writer.emit("Slice", trace, start, stop), writer.emit("Shape", value))
        )
        original = build_branch(lambda: writer.emit("Identity", value))
        result = writer.emit("If", is_valid, then_branch=substitute, else_branch=original)
        return declare_type(result, TensorInfo(dtype))

    def _add_trace(self, name: str, dtype: ir.DataType, block: Block, record: Callable[[ir.Value], ir.Value]) -> None:
        """Add the trace `name`. `record` emits nodes in `block` that append one visit to a trace."""
        writer, info = self._writer, TensorInfo(dtype)

        def thread_trace(outer: Block, inner: Sequence[Block], trace: ir.Value) -> ir.Value:
            with writer.within(outer):
                if not inner:
                    return declare_type(record(trace), info)
            body, owner = inner[0], inner[0].owner
            assert owner is not None
            if has_condition(owner):
                carried = declare_type(ir.Value(name=_PREFIX), info)
                after = thread_trace(body, inner[1:], carried)
                return declare_type(_add_carry(owner, trace, carried, after), info)
            for branch in outer.get_bodies(owner).values():
                with writer.within(branch):
                    is_probed = branch.graph is body.graph
                    result = thread_trace(body, inner[1:], trace) if is_probed else writer.emit("Identity", trace)
                branch.graph.outputs.append(declare_type(result, info))
            return declare_type(_add_result(owner), info)

        main, *bodies = reversed(list(block.scope_chain))
        self._add_output(thread_trace(main, bodies, writer.constant([], dtype)), name, dtype)

    def _emit_visit_counts(self, block: Block, indices: dict[ir.Graph, int]) -> ir.Value:
        writer, info = self._writer, TensorInfo(_INT64, (len(indices),))
        nodes = [node for node in block if is_control_flow(node)]
        with writer.within(block):
            total = writer.emit("Identity", writer.constant(np.arange(len(indices)) == indices.get(block.graph, -1)))
            for node in nodes:
                for body in block.get_bodies(node).values():
                    body.graph.outputs.append(self._emit_visit_counts(body, indices))
                visits = _add_result(node)
                if "body" in node.attributes:
                    _extend_scan_attributes(node)
                    rows = writer.emit("Concat", writer.constant(np.zeros((1, len(indices)))), visits, axis=0)
                    visits = writer.reduce("ReduceSum", rows, [0], keepdims=False)
                total = writer.emit("Add", total, visits)
        return declare_type(total, info)

    def _add_output(self, value: ir.Value, name: str, dtype: ir.DataType) -> None:
        value.name = name
        self._graph.outputs.append(declare_type(value, TensorInfo(dtype)))


def _add_result(node: ir.Node) -> ir.Value:
    node.resize_outputs(len(node.outputs) + 1)
    node.outputs[-1].name = _PREFIX
    return node.outputs[-1]


def _extend_scan_attributes(loop: ir.Node) -> None:
    for name in ("scan_output_axes", "scan_output_directions"):
        if entries := loop.attributes.get_ints(name):
            loop.attributes[name] = ir.AttrInt64s(name, [*entries, 0])


def _add_carry(loop: ir.Node, initial: ir.Value, current: ir.Value, updated: ir.Value) -> ir.Value:
    """Add a loop-carried value, and return its final value. The scan outputs shift by one index."""
    body, carry_count = get_subgraphs(loop)["body"], len(LoopSignature.from_node(loop).carries)
    loop.resize_inputs(carry_count + 3)
    loop.replace_input_with(carry_count + 2, initial)
    body.inputs.append(current)
    body.outputs.insert(carry_count + 1, updated)
    _add_result(loop)
    for index in range(len(loop.outputs) - 1, carry_count, -1):
        old, new = loop.outputs[index - 1], loop.outputs[index]
        new.name, new.type, new.shape = old.name, old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    final = loop.outputs[carry_count]
    final.name, final.shape = _PREFIX, None
    return final
