"""Edits the source model for export: adds the separated weights, and switches to inference mode."""

from collections.abc import Sequence

import onnx

from autoparallel.formats.training import SeparatedWeight, TrainingSpec
from autoparallel.ir.tensor_protos import collect_named_tensors
from autoparallel.onnx_graph.evaluation import use_running_statistics
from autoparallel.onnx_graph.traversal import get_model_graphs, walk_model_nodes


def separate_weights(model: onnx.ModelProto, edits: Sequence[SeparatedWeight]) -> None:
    """Add an initializer to `model` for each of `edits`, with its source's value, and connect its consumers."""
    if not edits:
        return
    model.ir_version = max(model.ir_version, 4)  # before that, every initializer had to be an input
    tensors = {name: protos[0] for name, protos in collect_named_tensors(model).items()}
    nodes = [node for graph in get_model_graphs(model) for node in graph.node if node.output]
    for edit in edits:
        tensors[edit.name] = model.graph.initializer.add()
        tensors[edit.name].CopyFrom(tensors[edit.source])
        tensors[edit.name].name = edit.name
        for output, index in edit.consumers:
            for node in nodes:
                if node.output[0] == output and node.input[index : index + 1] == [edit.source]:
                    node.input[index] = edit.name
    replaced = {edit.name for edit in edits if not edit.consumers}
    for graph in get_model_graphs(model):
        for index in reversed(range(len(graph.node))):
            if replaced.intersection(graph.node[index].output):
                del graph.node[index]
        for index in reversed(range(len(graph.value_info))):
            if graph.value_info[index].name in replaced:
                del graph.value_info[index]


def set_inference_mode(model: onnx.ModelProto, training: TrainingSpec) -> None:
    """Disable Dropout in `model`, and make BatchNormalization use the running statistics that `training` updates.

    A Dropout whose mode depends on an input is left to the caller.
    """
    constants = {tensor.name for graph in get_model_graphs(model) for tensor in graph.initializer}
    if model.ir_version >= 4:
        constants -= {value.name for value in model.graph.input}
    for node in walk_model_nodes(model):
        if node.op_type in ("Constant", "Identity", "Cast", "Not") and constants.issuperset(node.input):
            constants.update(node.output)
        elif node.op_type == "Dropout" and not node.domain and constants.intersection(node.input[2:]):
            del node.input[2 if node.input[1] else 1 :]
    if any(weight.is_statistic for weight in training.weights):
        for graph in get_model_graphs(model):
            use_running_statistics(graph, training.untracked_batch_norms)
        for function in model.functions:
            use_running_statistics(function, training.untracked_batch_norms)
