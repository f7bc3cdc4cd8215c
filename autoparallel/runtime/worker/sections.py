"""Splits a rank's program into separately runnable models, at the barriers that begin its sections."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from onnx import GraphProto, ModelProto, NodeProto, TypeProto, helper

from autoparallel.errors import AutoParallelError
from autoparallel.onnx_graph.traversal import describe_node, get_consumed_names, get_section, has_communication
from autoparallel.onnx_graph.value_types import get_declared_types, strip_shape
from autoparallel.runtime.worker.seeds import is_random_op


@dataclass
class _Part:
    nodes: list[NodeProto] = field(default_factory=list)
    inputs: dict[str, None] = field(default_factory=dict)
    outputs: dict[str, None] = field(default_factory=dict)


def split_sections(main: ModelProto, section_groups: Sequence[Collection[str]]) -> list[ModelProto]:
    """Return one model per group of section names. A value that crosses groups becomes an output and an input."""
    graph, parts = main.graph, [_Part() for _ in section_groups]
    current = parts[0]
    for node in graph.node:
        if section := get_section(node):
            current = next(part for part, names in zip(parts, section_groups) if section in names)
        else:
            current.nodes.append(node)
    producers = {name: (part, node) for part in parts for node in part.nodes for name in node.output if name}
    types, graph_inputs = get_declared_types(graph), {value.name for value in graph.input}
    for value in graph.output:
        producers[value.name][0].outputs[value.name] = None
    for part in parts:
        _resolve_operands(part, producers, types, graph_inputs)
    return [_build_model(main, part, types) for part in parts]


def _resolve_operands(
    part: _Part, producers: dict[str, tuple[_Part, NodeProto]], types: Collection[str], graph_inputs: Collection[str]
) -> None:
    """Connect `part` to the producers of its operands. An untyped value, such as a shard size, is recomputed."""
    recomputed: list[NodeProto] = []
    defined = {name for node in part.nodes for name in node.output}

    def resolve(name: str) -> None:
        if name in graph_inputs:
            part.inputs[name] = None
        if name in defined or name not in producers:
            return
        producer, node = producers[name]
        if name in types:
            part.inputs[name] = producer.outputs[name] = None
            return
        if has_communication(node) or is_random_op(node):
            raise AutoParallelError(f"a later section consumes '{name}' of {describe_node(node)}, which is untyped")
        defined.update(node.output)
        for operand in get_consumed_names(node):
            resolve(operand)
        recomputed.append(node)

    for name in [name for node in part.nodes for name in get_consumed_names(node)]:
        resolve(name)
    part.inputs = dict.fromkeys(name for name in part.inputs if name not in defined)
    part.nodes = recomputed + part.nodes


def _build_model(main: ModelProto, part: _Part, types: dict[str, TypeProto]) -> ModelProto:
    consumed = {name for node in part.nodes for name in get_consumed_names(node)}
    intermediates = {name for node in part.nodes for name in node.output} - part.outputs.keys()
    graph = GraphProto(
        name=main.graph.name,
        node=part.nodes,
        input=[helper.make_value_info(name, types[name]) for name in part.inputs],
        output=[helper.make_value_info(name, strip_shape(types[name])) for name in part.outputs],
        initializer=[tensor for tensor in main.graph.initializer if tensor.name in consumed],
        value_info=[value for value in main.graph.value_info if value.name in intermediates],
    )
    return ModelProto(ir_version=main.ir_version, opset_import=main.opset_import, graph=graph)
