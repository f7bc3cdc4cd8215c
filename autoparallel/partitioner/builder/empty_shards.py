"""Guards that prevent kernels from running on shards that are empty at run time.

Consecutive nodes that need the same shards to be non-empty form a *run*. Each run is wrapped in one If, the empty-shard
guard, whose else branch fills the run's outputs with a constant.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from autoparallel.formats.communication import BARRIER
from autoparallel.ir import Block
from autoparallel.ir.block import new_graph
from autoparallel.partitioner.builder.nodes import NodeWriter
from autoparallel.partitioner.meta import STAGES
from autoparallel.rules.traits import QuantizationRole, get_traits


class FillValue(NamedTuple):
    """The constant tensor that replaces a result whose computation is skipped."""

    shape: ir.Value
    element: float
    dtype: ir.DataType


@dataclass
class EmptyShardGuards:
    """The guards that a program needs.

    Attributes:
        conditions: For each guarded node, the condition under which it runs.
        fills: For each output of guarded nodes, the constant that replaces it if they are skipped.
    """

    conditions: dict[ir.Node, ir.Value] = field(default_factory=dict)
    fills: dict[ir.Value, FillValue] = field(default_factory=dict)

    def apply(self, writer: NodeWriter) -> None:
        """Wrap each run in an If. The program must be complete, to tell which outputs are read outside their run."""
        if not self.conditions:
            return
        for block in list(writer.main_block.walk()):
            run: list[ir.Node] = []
            run_outputs: set[ir.Value] = set()
            for node in list(block):
                if run and self._must_end_run(run, run_outputs, node, block):
                    block.graph.insert_before(node, self._wrap_run(run, block, writer))
                    run, run_outputs = [], set()
                if node in self.conditions:
                    run.append(node)
                    run_outputs.update(node.outputs)
            if run:
                block.graph.extend(self._wrap_run(run, block, writer))

    def _must_end_run(self, run: list[ir.Node], run_outputs: set[ir.Value], node: ir.Node, block: Block) -> bool:
        """Return True if `run` must end before `node`. If not, a guarded node joins it and others precede the If."""
        if node not in self.conditions:
            return node.op_type == BARRIER or not run_outputs.isdisjoint(block.get_used_values(node))
        has_same_condition = self.conditions[node] is self.conditions[run[0]]
        stays_on_its_stages = _get_stages(node) <= _get_stages(run[-1])  # nothing may be sent inside a guard
        return not (has_same_condition and stays_on_its_stages)

    def _wrap_run(self, run: list[ir.Node], block: Block, writer: NodeWriter) -> list[ir.Node]:
        """Remove `run` from `block`, and return the nodes that replace it."""
        then_graph, else_graph, members = new_graph("work"), new_graph("skip"), set(run)
        block.graph.remove(run)
        results = []
        for value in (value for node in run for value in node.outputs if value in self.fills):
            if (result := _replace_external_uses(value, members, block)) is None:
                continue
            writer.name_prefix = value.name or ""
            value.name = f"{value.name}/work"
            with writer.within(Block(else_graph)):
                filled = writer.constant_of_shape(*self.fills[value])
            filled.type, filled.shape = value.type, value.shape
            else_graph.outputs.append(filled)
            then_graph.outputs.append(value)
            results.append(result)
        then_graph.extend([*_copy_dequantize_nodes(run), *run])
        return _make_guard(self.conditions[run[0]], then_graph, else_graph, results) if results else []


def _replace_external_uses(value: ir.Value, run: set[ir.Node], block: Block) -> ir.Value | None:
    """Replace `value` with a new value in all uses outside `run`, and return that, or None if there is no such use."""
    uses = [use for use in value.uses() if use.node not in run]
    if not uses and not value.is_graph_output():
        return None
    result = ir.Value(name=value.name, type=value.type, shape=value.shape)
    result.meta.update(value.meta)
    for consumer, position in uses:
        consumer.replace_input_with(position, result)
    if value.is_graph_output():
        block.graph.outputs[:] = [result if output is value else output for output in block.outputs]
    return result


def _make_guard(
    condition: ir.Value, then_graph: ir.Graph, else_graph: ir.Graph, results: list[ir.Value]
) -> list[ir.Node]:
    unpacked = [_unpack_output(index, result, (then_graph, else_graph)) for index, result in enumerate(results)]
    branches = [ir.AttrGraph("then_branch", then_graph), ir.AttrGraph("else_branch", else_graph)]
    nodes = [ir.Node("", "If", [condition], branches, outputs=unpacked)]
    for wide, result in zip(unpacked, results):
        if wide is not result:
            nodes.append(ir.node("Cast", [wide], {"to": result.dtype}, outputs=[result]))
    return nodes


def _copy_dequantize_nodes(run: list[ir.Node]) -> list[ir.Node]:
    """Return copies of the nodes that dequantize the run's weights, and make the run read the copies.

    ONNX Runtime fuses such a node with its consumer only if both are in the same graph.
    """
    copies = []
    for node in run:
        for position, value in enumerate(node.inputs):
            source = value and value.producer()
            if not value or not source or get_traits(source).quantization_role is not QuantizationRole.DEQUANTIZE:
                continue
            if all(operand is None or operand.const_value is not None for operand in source.inputs):
                weight = ir.val(f"{value.name}/work", type=value.type, shape=value.shape)
                copy = ir.Node(source.domain, source.op_type, source.inputs, source.attributes, outputs=[weight])
                copies.append(copy)
                node.replace_input_with(position, weight)
    return copies


def _unpack_output(index: int, result: ir.Value, branches: tuple[ir.Graph, ir.Graph]) -> ir.Value:
    """Return the If's output for `result`. ONNX Runtime's If cannot return packed integers, so it returns int8."""
    if result.dtype is None or not result.dtype.is_integer() or result.dtype.bitwidth >= 8:
        return result
    *inner, outer = (ir.val(f"{result.name}/unpacked", ir.DataType.INT8, result.shape) for _ in range(3))
    for graph, wide in zip(branches, inner):
        graph.append(ir.node("Cast", [graph.outputs[index]], {"to": ir.DataType.INT8}, outputs=[wide]))
        graph.outputs[index] = wide
    return outer


def _get_stages(node: ir.Node) -> set[int]:
    return set(node.outputs[0].meta.get(STAGES, ()))
