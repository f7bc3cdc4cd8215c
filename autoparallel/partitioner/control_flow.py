"""Writes an If, a Loop or a Scan for one rank, with one block for each of its bodies."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from autoparallel.ir import Block
from autoparallel.ir.block import new_graph
from autoparallel.ir.schemas import communicates
from autoparallel.partitioner.builder import Builder
from autoparallel.partitioner.builder.nodes import declare_type
from autoparallel.partitioner.builder.sizes import SIZE_INFO
from autoparallel.partitioner.determinism import is_identical_on_all_ranks
from autoparallel.partitioner.pipeline.liveness import get_producer_stages
from autoparallel.partitioner.scan import ScanAxisAdapter
from autoparallel.partitioner.values import LocalValues
from autoparallel.plan import Plan, Slot

type _Inputs = list[ir.Value | None]


class _BranchDim(NamedTuple):
    """A split dim of an If's output whose size depends on the branch. Each branch also returns the global size."""

    symbol: str
    output_index: int
    dim: int


class ControlFlowWriter:
    """Writes control-flow nodes. `write_block` must copy a source block into the current one and return its outputs."""

    def __init__(
        self, plan: Plan, builder: Builder, values: LocalValues, write_block: Callable[[Block], list[ir.Value]]
    ) -> None:
        self._plan, self._builder, self._values, self._write_block = plan, builder, values, write_block

    def write(self, node: ir.Node, block: Block) -> None:
        write = {"If": self._write_if, "Loop": self._write_loop, "Scan": self._write_scan}[node.op_type]
        self._values.define_results(node, write(node, self._values.read_inputs(node), block.get_bodies(node)))

    def _write_if(self, node: ir.Node, inputs: _Inputs, sources: Mapping[str, Block]) -> list[ir.Value]:
        dims = [
            _BranchDim(symbol, index, dim)
            for index, value in enumerate(node.outputs)
            for symbol, dim in self._values.get_new_symbols(value)
            if self._values.is_split(value, dim)
        ]
        bodies = {name: self._write_body(node, source, dims) for name, source in sources.items()}
        self._synchronize_inputs(node, inputs, 1, bodies.values())  # the condition
        outputs = self._write_node(node, inputs, bodies, extra_outputs=len(dims))
        results, sizes = outputs[: len(node.outputs)], outputs[len(node.outputs) :]
        for dim, size in zip(dims, sizes):
            self._values.tag_stages(declare_type(size, SIZE_INFO), node.outputs[dim.output_index])
            self._builder.sizes.bind(dim.symbol, size)
        return results

    def _write_loop(self, node: ir.Node, inputs: _Inputs, sources: Mapping[str, Block]) -> list[ir.Value]:
        body = self._write_body(node, sources["body"])
        self._synchronize_inputs(node, inputs, 2, [body])  # the trip count and the first condition
        return self._write_node(node, inputs, {"body": body})

    def _write_scan(self, node: ir.Node, inputs: _Inputs, sources: Mapping[str, Block]) -> list[ir.Value]:
        body = self._write_body(node, sources["body"])
        self._builder.set_name_prefix(node)
        adapter = ScanAxisAdapter(node, self._plan, self._builder, self._values)
        attributes = adapter.prepare_inputs(inputs, body)
        return adapter.restore_results(self._write_node(node, inputs, {"body": body}, **attributes))

    def _write_node(
        self, source: ir.Node, inputs: _Inputs, bodies: Mapping[str, Block], extra_outputs: int = 0, **overrides: Any
    ) -> list[ir.Value]:
        self._builder.set_name_prefix(source)
        attributes = {**source.attributes, **{name: body.graph for name, body in bodies.items()}, **overrides}
        count = len(source.outputs) + extra_outputs
        outputs = self._builder.emit_node(source.op_type, inputs, count, source.domain, **attributes)
        for local, value in zip(outputs, source.outputs):
            self._values.tag_stages(local, value)
        return list(outputs)

    def _write_body(self, node: ir.Node, source: Block, branch_dims: Sequence[_BranchDim] = ()) -> Block:
        builder = self._builder
        target = Block(new_graph(source.name), builder.block, node, source.name)
        self._values.source_graphs[target.graph] = source.graph
        with builder.within(target):
            results = self._write_block(source)
            if node.op_type == "Loop":
                results[0] = self._synchronize(source.outputs[0], results[0], [target])
            for value, local in zip(source.outputs, results):
                target.graph.outputs.append(self._values.make_block_output(local, value))
            for _, index, dim in branch_dims:
                size = builder.sizes.vector((self._plan.required[Slot(source.graph, index)].shape[dim],))
                target.graph.outputs.append(declare_type(builder.emit("Identity", size), SIZE_INFO))
        return target

    def _synchronize_inputs(self, node: ir.Node, inputs: _Inputs, count: int, bodies: Iterable[Block]) -> None:
        """Synchronize, in place, the first `count` of `inputs`, which decide whether and how often a body runs."""
        for position, (value, local) in enumerate(zip(node.inputs[:count], inputs)):
            if value and local:
                inputs[position] = self._synchronize(value, local, bodies)

    def _synchronize(self, value: ir.Value, local: ir.Value, bodies: Iterable[Block]) -> ir.Value:
        """Return a copy of the condition or trip count `local` that is equal on all ranks that communicate in `bodies`.

        Ranks that took different paths would deadlock. If they could round `value` differently, one rank broadcasts it.
        """
        plan, builder = self._plan, self._builder
        has_collectives = any(communicates(node) for body in bodies for node in body)
        may_communicate = has_collectives or plan.stages is not None  # Sends and Recvs are only added later
        if not may_communicate or is_identical_on_all_ranks(plan, value):
            return local
        builder.name_prefix = value.name or ""
        info, deciding_stage = self._values.get_local_info(value, None), plan.get_stages(value)[:1]
        with builder.assign_stages(deciding_stage):
            if has_collectives:
                builder.cause = value
                local = builder.broadcast(local, info, plan.mesh.axes)
            if plan.stages and len(get_producer_stages(local)) != 1:
                # Only the deciding stage produces this copy, so stage extraction sends it to the others.
                local = declare_type(builder.emit("Identity", local), info)
        return local
