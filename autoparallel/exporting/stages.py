"""Converts a pipeline to standard ONNX models: each Send becomes a stage's output, and each Recv an input."""

from collections import defaultdict, deque
from itertools import count

import onnx_ir as ir
from onnx import ModelProto

from autoparallel.errors import InputError
from autoparallel.exporting.inputs import add_global_inputs
from autoparallel.exporting.program_editor import ProgramEditor
from autoparallel.exporting.source import ExportSource
from autoparallel.formats.communication import DOMAIN
from autoparallel.formats.manifest import Manifest
from autoparallel.ir import Block, TensorInfo, maps
from autoparallel.ir.barriers import remove_barriers
from autoparallel.ir.block import describe_node
from autoparallel.partitioner.builder.nodes import declare_type
from autoparallel.sharding.roles import PIPELINE

_RANK_EXPORT_HINT = "export without --stages"


def build_stage_programs(source: ExportSource) -> list[ModelProto]:
    manifest, mesh = source.manifest, source.manifest.mesh
    if mesh.sizes.get(PIPELINE.name) != mesh.size:
        raise InputError(
            f"--stages needs a mesh of {PIPELINE.name} alone, but {source.directory} is for {mesh}.\n"
            f"Partition with --mesh {PIPELINE.name}={mesh.size}, or {_RANK_EXPORT_HINT}."
        )
    models = (remove_barriers(maps.from_proto(main)) for main in source.mains)
    editors = [ProgramEditor(model, mesh, stage) for stage, model in enumerate(models)]
    for editor in editors:
        _check_messages(editor.builder.main_block)
    messages = _MessageNames(manifest)
    return [_build_stage(editor, manifest, messages) for editor in editors]


def _check_messages(main: Block) -> None:
    for block in main.walk():
        for node in (node for node in block if node.domain == DOMAIN):
            if node.op_type not in ("Send", "Recv"):
                raise InputError(f"A stage file cannot hold {describe_node(node)}; {_RANK_EXPORT_HINT}.")
            sender, receiver = _get_endpoints(node)
            if block.owner is not None:
                raise InputError(
                    f"The {describe_node(block.owner)} runs through stages {sender} and {receiver}, "
                    "so they cannot run one after another.\n"
                    f"Partition with a --cut outside it, if there is work outside it, or {_RANK_EXPORT_HINT}."
                )
            if receiver < sender:
                value = node.inputs[0] if node.inputs else node.outputs[0]
                raise InputError(
                    f"Stage {sender} sends '{value and value.name}' back to stage {receiver}, as for a tied embedding "
                    "that is held once, so they cannot run one after another.\n"
                    f"Partition with --objective throughput or a --cut, or {_RANK_EXPORT_HINT}."
                )


def _get_endpoints(message: ir.Node) -> tuple[int, int]:
    sender, receiver = message.attributes["group"].as_ints()
    return sender, receiver


class _MessageNames:
    """The names of the values sent and not yet received. Between two stages, the n-th Send matches the n-th Recv."""

    def __init__(self, manifest: Manifest) -> None:
        self.pending: dict[tuple[int, int], deque[str]] = defaultdict(deque)
        self._used_names = {spec.name for spec in (*manifest.inputs, *manifest.outputs)}

    def reserve_name(self, base_name: str) -> str:
        """Return a name that no other input or output of any stage file has."""
        candidates = (f"{base_name}.{number}" if number else base_name for number in count())
        name = next(name for name in candidates if name not in self._used_names)
        self._used_names.add(name)
        return name


def _build_stage(editor: ProgramEditor, manifest: Manifest, messages: _MessageNames) -> ModelProto:
    graph, stage = editor.graph, editor.builder.rank
    output_names = [spec.name for spec in manifest.outputs if min(spec.ranks) == stage]
    inputs = add_global_inputs(editor, manifest, output_names)
    for name in dict.fromkeys(output_names):
        graph.outputs.append(inputs.get(name) or _copy_if_received(editor, editor.results[name]))
    for node in [node for node in graph if node.domain == DOMAIN]:
        if node.op_type == "Send":
            messages.pending[_get_endpoints(node)].append(_convert_send(editor, node, messages))
        else:
            _convert_recv(editor, node, messages.pending[_get_endpoints(node)].popleft())
        graph.remove(node, safe=True)
    if not graph.outputs:
        graph.outputs.append(_emit_empty_output(editor, messages.reserve_name(f"stage{stage}.done")))
    del editor.model.opset_imports[DOMAIN]
    return editor.finish()


def _emit_empty_output(editor: ProgramEditor, name: str) -> ir.Value:
    """Return a placeholder output. ONNX requires one, and a stage has no nodes if the model has too few layers."""
    value = editor.builder.emit("Identity", editor.builder.constant([]))
    declare_type(value, TensorInfo(ir.DataType.INT64, (0,)))
    value.name = name
    return value


def _copy_if_received(editor: ProgramEditor, result: ir.Value) -> ir.Value:
    """Return `result`, or a copy if a Recv produces it, because that value is about to become an input."""
    producer = result.producer()
    if producer is None or producer.domain != DOMAIN:
        return result
    copy = editor.builder.emit("Identity", result)
    copy.name, copy.type, copy.shape = result.name, result.type, result.shape
    return copy


def _convert_send(editor: ProgramEditor, send: ir.Node, messages: _MessageNames) -> str:
    (value,) = send.inputs
    assert value is not None
    if not value.is_graph_input() and not value.is_graph_output():
        value.name = messages.reserve_name(value.name or "value")
        editor.graph.outputs.append(value)
    return value.name or ""


def _convert_recv(editor: ProgramEditor, receive: ir.Node, name: str) -> None:
    (received,) = receive.outputs
    value = next((value for value in editor.graph.inputs if value.name == name), None)
    if value is None:
        editor.graph.inputs.append(value := ir.Value(name=name, type=received.type, shape=received.shape))
    received.replace_all_uses_with(value)
