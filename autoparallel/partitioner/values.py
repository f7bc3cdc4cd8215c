"""Maps each tensor of the plan to a rank's local values, one per layout, and writes the reshards between them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from autoparallel.ir import TensorInfo
from autoparallel.partitioner.builder import Builder
from autoparallel.partitioner.builder.nodes import Operands, declare_type
from autoparallel.partitioner.meta import LAYOUT, PINNED, SOURCE, STAGES
from autoparallel.partitioner.resharding import lower_reshard_op
from autoparallel.plan import Plan, Slot, Tensor
from autoparallel.plan.reshards import Reshard
from autoparallel.sharding import ReshardOp, TensorDistAttr
from autoparallel.sharding.factors import get_dim_axes


class ReshardCause(NamedTuple):
    """The cause of a collective: it implements `step` of the reshard of the source `value` to `final_layout`."""

    value: ir.Value
    step: ReshardOp
    final_layout: TensorDistAttr


class LocalValues:
    """The local values of one rank. Each planned reshard is written when its result is first read.

    Attributes:
        source_graphs: The source graph of each graph that is written.
    """

    def __init__(self, plan: Plan, builder: Builder) -> None:
        self._plan, self._builder, self._facts = plan, builder, plan.program.facts
        self._produced: dict[Tensor, ir.Value] = {}
        self._resharded: dict[tuple[Tensor, int], dict[TensorDistAttr, ir.Value]] = {}
        """The result of each step of each reshard written so far, by (tensor, index of the reshard in the plan)."""
        self._symbols: dict[ir.Value, list[tuple[str, int]]] = defaultdict(list)
        self.source_graphs = {builder.main_block.graph: plan.program.main_block.graph}
        for symbol, (value, dim) in self._facts.symbol_origins.items():
            if self._facts.is_symbol_current(symbol) and symbol not in builder.sizes.inputs:
                self._symbols[value].append((symbol, dim))

    def get_local_info(self, value: ir.Value, layout: TensorDistAttr | None) -> TensorInfo:
        """Return the type of the source `value` and its local shape in `layout`."""
        info = self._facts.infos[value]
        shape = layout.get_local_shape(self._builder.rank) if layout and layout.split_axes else info.shape
        return TensorInfo(info.dtype, shape, container=info.container)

    def create_value(self, value: ir.Value) -> ir.Value:
        """Create the local value for an input or an initializer of a source block."""
        return self._annotate(ir.Value(name=value.name), value, self._plan.produced.get(value))

    def get_new_symbols(self, value: ir.Value) -> list[tuple[str, int]]:
        """Return (symbol, dim) for each symbol that first appears in the shape of `value`."""
        return self._symbols.get(value, [])

    def is_split(self, value: ir.Value, dim: int) -> bool:
        """Return True if `value` is produced with the major factor of `dim` split. A new symbol is a single factor."""
        return bool(self._plan.produced[value].dims[dim][0].axes)

    def define(self, value: ir.Value, local: ir.Value) -> None:
        """Record `local` as the source `value` in its produced layout.

        If `value` is annotated with another layout, write that reshard now: consumers see only the annotated layout.
        """
        plan = self._plan
        for symbol, dim in self.get_new_symbols(value):
            if not self.is_split(value, dim):
                self._builder.sizes.bind_to_dim(symbol, local, dim)
            elif plan.graph.produced[value].routed_dim == dim:
                # No rank knows the global row count, so each assumes that all ranks have as many rows as it has.
                shard_count = plan.mesh.get_group_size(get_dim_axes(plan.produced[value].dims[dim]))
                self._builder.sizes.bind_to_dim(symbol, local, dim, shard_count)
        produced, visible = plan.graph.produced[value], plan.graph.visible[value]
        self._produced[produced] = local
        annotated = self._produced[visible] = self._get_in_layout(produced, plan.values[value])
        if annotated is not local and local.name == value.name:  # the annotated value keeps the source name
            local.name, annotated.name = f"{value.name}/produced", value.name
        if value in plan.request.annotations:
            annotated.meta[PINNED] = True

    def define_results(self, node: ir.Node, results: Sequence[ir.Value], inputs: Operands = ()) -> None:
        """Record the local `results` of `node`. Each gets its source name unless it is in `inputs` or is shared."""
        for value, local in zip(node.outputs, results):
            if value.name:
                producer = local.producer()
                if producer and producer not in self._builder.shared_nodes and local not in inputs:
                    self._annotate(local, value, self._plan.produced[value]).name = value.name
                self.define(value, local)

    def make_block_output(self, local: ir.Value, value: ir.Value) -> ir.Value:
        """Return `local`, or a copy if it is shared, is already an output, or is not produced in the current block."""
        builder, producer = self._builder, local.producer()
        is_produced_here = producer and producer.graph is builder.block.graph and producer not in builder.shared_nodes
        if not is_produced_here or local.is_graph_output():
            builder.name_prefix = local.name or ""
            copy = builder.emit("Identity", local)
            copy.type, copy.shape = local.type, local.shape
            copy.meta.update(local.meta)
            local = copy
        local.type = local.type or value.type
        return local

    def tag_stages(self, local: ir.Value, value: ir.Value) -> ir.Value:
        """Mark `local` with the stages of `value`. The outputs of one If, Loop or Scan may be on different stages."""
        if stages := self._plan.get_stages(value):
            local.meta[STAGES] = stages
        return local

    def read(self, slot: Slot) -> ir.Value:
        """Return the local value of the operand `slot`, in the layout that its consumer requires."""
        node, position = self._plan.graph.reads[slot]
        return self._get_in_layout(node.tensors[position], self._plan.required[slot])

    def read_inputs(self, node: ir.Node) -> list[ir.Value | None]:
        """Return the local inputs of `node`, with None for each that is omitted or that its rule does not read."""
        slots = (Slot(node, position) for position in range(len(node.inputs)))
        return [self.read(slot) if slot in self._plan.required else None for slot in slots]

    def _get_in_layout(self, tensor: Tensor, layout: TensorDistAttr) -> ir.Value:
        """Return `tensor` in `layout`, from the first planned reshard in this or an enclosing block that yields it."""
        if layout == self._plan.sharded.get_produced_layout(tensor):
            return self._produced[tensor]
        enclosing = {self.source_graphs[block.graph]: block for block in self._builder.block.scope_chain}
        index, reshard = next(
            (index, reshard)
            for index, reshard in enumerate(self._plan.sharded.reshards[tensor])
            if reshard.block.graph in enclosing and reshard.produces(layout)
        )
        if (tensor, index) not in self._resharded:
            with self._builder.within(enclosing[reshard.block.graph]):
                self._resharded[tensor, index] = self._write_reshard(tensor, reshard)
        return self._resharded[tensor, index][layout]

    def _write_reshard(self, tensor: Tensor, reshard: Reshard) -> dict[TensorDistAttr, ir.Value]:
        builder, value = self._builder, tensor.value
        local, dtype = self._get_in_layout(tensor, reshard.source), self._facts.infos[value].dtype
        assert dtype is not None
        results = {}
        previous_prefix, builder.name_prefix = builder.name_prefix, value.name or ""
        with builder.assign_stages(self._plan.get_stages(value)):
            for step in reshard.steps:
                builder.cause = ReshardCause(value, step, reshard.target)
                previous, local = local, lower_reshard_op(builder, local, dtype, step)
                if local is not previous:
                    self._annotate(local, value, step.target)
                results[step.target] = local
        builder.name_prefix = previous_prefix
        return results

    def _annotate(self, local: ir.Value, value: ir.Value, layout: TensorDistAttr | None) -> ir.Value:
        if layout and layout.axes:
            local.meta[LAYOUT] = layout
        if self._plan.stages:
            local.meta[SOURCE] = value
        return declare_type(local, self.get_local_info(value, layout))
