"""Extracts one stage's program from a program that was written for all stages, and adds its Sends and Recvs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from autoparallel.formats.batching import METADATA_KEY, Batching
from autoparallel.formats.communication import DOMAIN
from autoparallel.ir import Block
from autoparallel.ir.block import clone_body, get_subgraphs, is_control_flow, new_graph
from autoparallel.ir.control_flow import LoopSignature
from autoparallel.partitioner.builder.nodes import Operands
from autoparallel.partitioner.meta import REPLACED_RESULT
from autoparallel.partitioner.pipeline.liveness import Consumer, StageLiveness, get_producer_stages
from autoparallel.partitioner.program import RankProgram, assign_unique_names
from autoparallel.plan import Plan, Slot
from autoparallel.sharding.roles import get_pipeline_group


class StageExtractor:
    """Extracts the programs of one pipeline group from `combined`, the all-stage program of the group's first rank."""

    def __init__(self, combined: RankProgram, plan: Plan) -> None:
        source = plan.program.main_block
        self._combined, self._ranks = combined, get_pipeline_group(plan.mesh, combined.rank_id)
        self._output_stages = [plan.get_stages(Slot(source.graph, index)) for index in range(len(source.outputs))]
        self._liveness = StageLiveness(combined.main_block, self._output_stages)
        self._batching_sizes: dict[str, str] = {}  # the size inputs from which ranks count their micro-batches
        self._metadata: dict[str, str] = {}
        if isinstance(batching := plan.batching, Batching):
            self._batching_sizes = {symbol: combined.size_inputs[symbol] for symbol in sorted(batching.symbols)}
            self._metadata = {METADATA_KEY: replace(batching, size_inputs=self._batching_sizes).to_json()}

    def extract_stage(self, stage: int) -> RankProgram:
        combined, copier = self._combined, _StageCopier(self._liveness, self._ranks, stage)
        source = combined.main.graph
        size_names = self._batching_sizes.values()
        inputs = [value for value in source.inputs if copier.is_live(value) or value.name in size_names]
        outputs = [value for value, stages in zip(source.outputs, self._output_stages) if stage in stages]
        main = copier.copy_graph(source, inputs, outputs)
        assign_unique_names([Block(main)], [*main.inputs, *main.outputs])
        names = {value.name for value in inputs}
        startup = combined.startup.graph.clone()
        startup.outputs[:] = [value for value in startup.outputs if value.name in names]
        for node in startup.all_nodes():
            node.attributes.update(copier.translate_rank_attributes(node))

        def make_model(graph: ir.Graph) -> ir.Model:
            graph.opset_imports.update(source.opset_imports)
            return ir.Model(graph, ir_version=combined.main.ir_version, producer_name=combined.main.producer_name)

        sizes = {symbol: name for symbol, name in combined.size_inputs.items() if name in names}
        program = RankProgram(self._ranks[stage], make_model(main), make_model(startup), sizes)
        program.main.metadata_props.update(self._metadata)
        return program


class _StageCopier:
    def __init__(self, liveness: StageLiveness, ranks: Sequence[int], stage: int) -> None:
        self._liveness, self._ranks, self._stage = liveness, ranks, stage
        self._values: dict[ir.Value, ir.Value] = {}

    def is_live(self, subject: ir.Value | ir.Node) -> bool:
        return (subject, self._stage) in self._liveness.live

    def copy_graph(self, source: ir.Graph, inputs: Iterable[ir.Value], outputs: Iterable[ir.Value]) -> ir.Graph:
        graph = new_graph(source.name or "")
        graph.inputs.extend(map(self._copy_value, inputs))
        for node in source:
            self._write_transfers(node, graph)
            if self.is_live(node):
                graph.append(self._copy_control_flow(node) if is_control_flow(node) else self._copy_node(node))
        self._write_transfers(source, graph)
        graph.outputs.extend(map(self._copy_value, outputs))
        return graph

    def translate_rank_attributes(self, node: ir.Node) -> dict[str, ir.Attr]:
        """Return the attributes of `node` that contain ranks, translated from the first stage to this stage."""
        if node.domain != DOMAIN or node.op_type == "CreateGroup":
            return {}
        offset = self._ranks[self._stage] - self._ranks[0]
        attributes = (node.attributes[name] for name in ("group", "root") if name in node.attributes)
        return {attr.name: ir.Attr(attr.name, attr.type, np.add(attr.value, offset).tolist()) for attr in attributes}

    def _copy_value(self, value: ir.Value) -> ir.Value:
        if value not in self._values:
            copy = ir.Value(name=value.name, type=value.type, shape=value.shape, const_value=value.const_value)
            copy.meta.update(value.meta)
            self._values[value] = copy
        return self._values[value]

    def _copy_node(self, node: ir.Node) -> ir.Node:
        attributes = {**node.attributes, **self.translate_rank_attributes(node)}
        for name, body in get_subgraphs(node).items():
            attributes[name] = ir.AttrGraph(name, clone_body(body, self._copy_value))
        return self._make_node(node, node.inputs, attributes.values(), list(map(self._copy_value, node.outputs)))

    def _make_node(self, node: ir.Node, inputs: Operands, attrs: Iterable[ir.Attr], outputs: list[ir.Value]) -> ir.Node:
        copied_inputs = [value and self._copy_value(value) for value in inputs]
        copy = ir.Node(node.domain, node.op_type, copied_inputs, list(attrs), outputs=outputs, name=node.name)
        copy.metadata_props.update(node.metadata_props)
        return copy

    def _write_transfers(self, consumer: Consumer, graph: ir.Graph) -> None:
        for value, target in self._liveness.transfers.get(consumer, ()):
            source = get_producer_stages(value)[0]
            group = [ir.AttrInt64s("group", (self._ranks[source], self._ranks[target]))]
            if self._stage == source:
                token = _make_token(value, "Send")
                graph.append(ir.Node(DOMAIN, "Send", [self._copy_value(value)], group, outputs=[token]))
            elif self._stage == target:
                graph.append(ir.Node(DOMAIN, "Recv", [], group, outputs=[self._copy_value(value)]))

    def _copy_control_flow(self, node: ir.Node) -> ir.Node:
        """Copy an If, a Loop or a Scan with only the inputs and outputs that this stage needs."""
        live = _get_live_interface(node, self.is_live)
        outputs = [self._copy_value(node.outputs[index]) for index in live.results]
        attributes = list(live.attributes)
        for name, body in get_subgraphs(node).items():
            arguments = [body.inputs[index] for index in live.inputs if body.inputs]
            graph = self.copy_graph(body, arguments, [body.outputs[index] for index in live.body_outputs])
            if not outputs:  # the stage runs it only for its Sends, but ONNX requires a result
                graph.outputs.append(token := _make_token(node.outputs[0], "done"))
                graph.append(ir.Node("", "Constant", [], [ir.AttrTensor("value", _ZERO)], outputs=[token]))
            attributes.append(ir.AttrGraph(name, graph))
        inputs = [node.inputs[index] for index in live.inputs if index < len(node.inputs)]
        if not outputs:
            outputs.append(placeholder := ir.Value(name=f"{node.outputs[0].name}/done"))
            placeholder.meta[REPLACED_RESULT] = node.outputs[0].name
        return self._make_node(node, inputs, attributes, outputs)


_ZERO = ir.tensor(np.zeros((), np.int64))


class _LiveInterface(NamedTuple):
    """The indices of the inputs and outputs of an If, Loop or Scan that a stage needs, and its non-graph attributes."""

    inputs: list[int]
    body_outputs: list[int]
    results: list[int]
    attributes: list[ir.Attr]


def _make_token(value: ir.Value, suffix: str) -> ir.Value:
    return ir.Value(name=f"{value.name}/{suffix}", type=ir.TensorType(ir.DataType.INT64), shape=ir.Shape([]))


def _get_live_interface(node: ir.Node, is_live: Callable[[ir.Value], bool]) -> _LiveInterface:
    if node.op_type == "If":
        results = [index for index, value in enumerate(node.outputs) if is_live(value)]
        return _LiveInterface([0], results, results, [])
    signature, body = LoopSignature.from_node(node), get_subgraphs(node)["body"]
    scanned = {index: scan for index, scan in enumerate(signature.scanned) if is_live(body.inputs[scan.input_index])}
    stacked = {index: out for index, out in enumerate(signature.stacked) if is_live(node.outputs[out.output_index])}
    carries = [carry for carry in signature.carries if is_live(body.inputs[carry.input_index])]
    inputs = [carry.input_index for carry in carries] + [scan.input_index for scan in scanned.values()]
    body_outputs = [carry.body_output_index for carry in carries] + [out.body_output_index for out in stacked.values()]
    results = [carry.output_index for carry in carries] + [out.output_index for out in stacked.values()]
    if node.op_type == "Loop":  # every stage has its trip count and its condition
        return _LiveInterface([0, 1, *inputs], [0, *body_outputs], results, [])
    attributes = [ir.AttrInt64("num_scan_inputs", len(scanned))]
    for side, indices in (("input", list(scanned)), ("output", list(stacked))):
        for name in (f"scan_{side}_axes", f"scan_{side}_directions"):
            if indices and (entries := node.attributes.get_ints(name)):
                attributes.append(ir.AttrInt64s(name, [entries[index] for index in indices]))
    return _LiveInterface(inputs, body_outputs, results, attributes)
