"""`Partitioner`: traverses the source blocks and writes one block for each, following the plan."""

import onnx_ir as ir

from autoparallel.completion import DistContext
from autoparallel.formats.batching import Batching
from autoparallel.formats.communication import BARRIER, DOMAIN, SECTION
from autoparallel.ir import Block, TensorInfo
from autoparallel.ir.block import clone_body, is_control_flow
from autoparallel.partitioner.assumptions import AssumptionChecker, write_shape_check
from autoparallel.partitioner.builder import Builder
from autoparallel.partitioner.builder.nodes import declare_type
from autoparallel.partitioner.context import DistOpContext
from autoparallel.partitioner.control_flow import ControlFlowWriter
from autoparallel.partitioner.lowering import lower_op, lower_op_with_bodies
from autoparallel.partitioner.pipeline.stage_extraction import StageExtractor
from autoparallel.partitioner.program import RankProgram, finish_program
from autoparallel.partitioner.values import LocalValues
from autoparallel.partitioner.weights import WeightShardCache
from autoparallel.plan import Plan, Slot
from autoparallel.planner import get_plan
from autoparallel.sharding.roles import get_pipeline_group, get_stage, get_stage_count


class Partitioner:
    """Writes the program of each rank.

    Args:
        context: The model and its plan. If it is not complete yet, it is completed first.
    """

    def __init__(self, context: DistContext) -> None:
        self.context = context
        self._plan = get_plan(context)
        self._shards = WeightShardCache()
        self._extractors: dict[int, StageExtractor] = {}

    def partition(self, rank_id: int) -> RankProgram:
        """Write the program of one rank.

        Args:
            rank_id: The rank's number in the mesh.

        Returns:
            The rank's program, with its `main_block` and `startup_block`. No rank passes have run on it.
        """
        plan = get_plan(self.context)
        if plan.sharded is not self._plan.sharded:  # the context has a new plan
            self._plan, self._shards, self._extractors = plan, WeightShardCache(), {}
        if plan.stages is None:
            return _RankWriter(plan, rank_id, self._shards).write_program()
        # The ranks of a pipeline group are extracted from one all-stage program, written for the group's first rank.
        first_rank = get_pipeline_group(plan.mesh, rank_id)[0]
        if first_rank not in self._extractors:
            combined = _RankWriter(plan, first_rank, self._shards).write_program()
            self._extractors[first_rank] = StageExtractor(combined, plan)
        return self._extractors[first_rank].extract_stage(get_stage(plan.mesh, rank_id))


class _RankWriter:
    def __init__(self, plan: Plan, rank: int, shards: WeightShardCache) -> None:
        self._plan, self._shards, self._facts = plan, shards, plan.program.facts
        self._builder = Builder(plan.program.opset, plan.mesh, rank, self._facts.declared_names)
        self._values = LocalValues(plan, self._builder)
        self._assumptions = AssumptionChecker(plan, self._builder)
        self._control_flow = ControlFlowWriter(plan, self._builder, self._values, self._write_block)

    def write_program(self) -> RankProgram:
        source, graph = self._plan.program.main_block, self._builder.main_block.graph
        results = self._write_block(source)
        outputs: dict[ir.Value, ir.Value] = {}
        for value, local in zip(source.outputs, results):
            if value not in outputs:
                outputs[value] = local if value.is_graph_input() else self._values.make_block_output(local, value)
                outputs[value].name = value.name
            graph.outputs.append(outputs[value])
        batching = self._plan.batching
        required_symbols = batching.symbols if isinstance(batching, Batching) else ()
        return finish_program(self._builder, self._plan.program.model, required_symbols)

    def _write_block(self, source: Block) -> list[ir.Value]:
        """Write `source` into the current block, and return its outputs in the layouts that the plan requires."""
        plan, values, builder = self._plan, self._values, self._builder
        builder.block.graph.inputs.extend(map(values.create_value, source.inputs))
        for value, local in zip(source.inputs, builder.block.inputs):
            if source.owner:  # a model input has no stages: it is fed to every stage that reads it
                values.tag_stages(local, value)
            values.define(value, local)
        for value in source.graph.initializers.values():
            if value in plan.produced:
                local = values.create_value(value)
                local.const_value = self._shards.get_shard(value, plan.produced[value], builder.rank)
                values.define(value, local)
        section = None
        for node in source:
            if not source.owner and node.metadata_props.get(SECTION, section) != section:
                self._begin_section(section := node.metadata_props[SECTION])
            checks = self._assumptions.write(node, source)
            if node not in plan.graph.live_ops:
                continue
            if node in plan.ops:
                self._write_op(node, source, checks)
            elif is_control_flow(node):
                self._control_flow.write(node, source)
            else:
                self._write_passthrough_op(node)
        self._assumptions.write(source.graph, source)
        return [values.read(Slot(source.graph, index)) for index in range(len(source.outputs))]

    def _begin_section(self, name: str) -> None:
        builder = self._builder
        builder.name_prefix = name
        with builder.assign_stages(tuple(range(get_stage_count(self._plan.mesh))) if self._plan.stages else ()):
            (token,) = builder.emit_node(BARRIER, [builder.sizes.vector((0,))], 1, DOMAIN, section=name)
        declare_type(token, TensorInfo(ir.DataType.INT64, (1,)))

    def _write_op(self, node: ir.Node, block: Block, checks: list[ir.Value]) -> None:
        builder, inputs = self._builder, self._values.read_inputs(node)
        with builder.assign_stages(self._plan.get_stages(node)):
            inputs = self._assumptions.add_dependencies(checks, inputs)
        bodies = {name: self._copy_opaque_body(body) for name, body in block.get_bodies(node).items()}
        builder.set_name_prefix(node)
        builder.cause = node
        context = DistOpContext(
            main_block=builder.main_block,
            startup_block=builder.startup_block,
            work_block=builder.block,
            src_op=node,
            rank_id=builder.rank,
            op=self._facts.ops[node],
            dist_attr=self._plan.ops[node],
            inputs=inputs,
            build=builder,
        )
        with builder.assign_stages(self._plan.get_stages(node)):
            results = lower_op_with_bodies(context, bodies) if bodies else lower_op(context)
            results = [
                write_shape_check(builder, local, value, self._facts) if value in self._facts.unverified else local
                for local, value in zip(results, node.outputs)
            ]
        self._values.define_results(node, results, inputs)

    def _write_passthrough_op(self, node: ir.Node) -> None:
        """Copy an op such as a barrier, where each output has the layout and the stages of the corresponding input."""
        inputs = self._values.read_inputs(node)
        self._builder.set_name_prefix(node)
        results = self._builder.emit_node(node.op_type, inputs, len(node.outputs), node.domain, **node.attributes)
        self._values.define_results(node, list(map(self._values.tag_stages, results, node.outputs)))

    def _copy_opaque_body(self, body: Block) -> ir.Graph:
        """Copy the body of an op other than If, Loop and Scan. The values that it captures are replicated."""
        outer = {value: self._values.read(Slot(body.graph, index)) for index, value in enumerate(body.captures)}
        return clone_body(body.graph, outer.__getitem__)
