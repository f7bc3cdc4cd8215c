"""The source model in a training output directory. It supplies the initial weights, and the graph of the export."""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from autoparallel.formats.manifest import Manifest
from autoparallel.formats.training import SOURCE_DATA, SOURCE_FILE, AdapterSpec, TrainingSpec, WeightSpec
from autoparallel.formats.values import Array
from autoparallel.ir.external import make_tensor_reader
from autoparallel.ir.tensor_protos import collect_named_tensors, iter_tensors
from autoparallel.onnx_graph.traversal import get_model_graphs
from autoparallel.training.export_target import ExportTargets
from autoparallel.training.graph_edits import separate_weights, set_inference_mode
from autoparallel.training.model_files import convert_weight, write_model

MAX_EMBEDDED_BYTES = 64 * 2**20
"""A larger model is exported with an external data file, so that it is never entirely in memory."""

type WeightReader = Callable[[WeightSpec], Array]


class StoredSource:
    def __init__(self, directory: Path, manifest: Manifest, training: TrainingSpec) -> None:
        for name in (SOURCE_FILE, SOURCE_DATA):
            manifest.check_file(directory, name, "Copy the whole directory, or partition again.")
        self._targets, self._training = ExportTargets(directory, manifest), training
        self._proto = onnx.load(directory / SOURCE_FILE, load_external_data=False)
        separate_weights(self._proto, training.separated)
        self._read_tensor = make_tensor_reader(directory / SOURCE_FILE)
        self._tensors = collect_named_tensors(self._proto)
        self._weights = {weight.name: weight for weight in training.weights}
        self._has_external_data = manifest.files[SOURCE_DATA].bytes >= MAX_EMBEDDED_BYTES

    def get_initial_value(self, weight: WeightSpec) -> Array:
        """Return the value of `weight` before training.

        As in the LoRA reference code, a down matrix is random and an up matrix is 0. The name is the seed.
        """
        if any(adapter.down == weight.name for adapter in self._training.adapters):
            bound, rng = 1 / math.sqrt(weight.shape[0]), np.random.default_rng(zlib.crc32(weight.name.encode()))
            return rng.uniform(-bound, bound, weight.shape).astype(weight.dtype)
        if self._training.adapters and not weight.is_statistic:
            return np.zeros(weight.shape, weight.dtype)
        return self._read_tensor(self._tensors[weight.name][0]).numpy()

    def export(self, target: Path, read_weight: WeightReader) -> None:
        """Write the model to `target`, with the trained values that `read_weight` returns."""
        self._targets.check_target(target)
        self._targets.write_companions(target)
        model = deepcopy(self._proto)
        set_inference_mode(model, self._training)
        model_file = self._targets.get_model_file(target)
        write_model(model_file, model, self._iterate_new_tensors(model, read_weight), self._has_external_data)
        self._targets.record_export(model_file)

    def _iterate_new_tensors(
        self, model: onnx.ModelProto, read_weight: WeightReader
    ) -> Iterator[tuple[onnx.TensorProto, Array]]:
        """Yield each tensor of `model` that has changed or has external data, with its value, one at a time."""
        merged_adapters = {adapter.merges_into: adapter for adapter in self._training.adapters if adapter.merges_into}
        _add_adapters(model, [adapter for adapter in self._training.adapters if not adapter.merges_into], self._weights)
        ties = {tie.name: tie for tie in self._training.tied if tie.source in self._weights}
        unchanged = {id(proto): proto for proto in iter_tensors(model) if proto.external_data}
        for name, protos in collect_named_tensors(model).items():
            if name in self._weights:
                array = read_weight(self._weights[name])
            elif name in ties:
                original = read_weight(self._weights[ties[name].source])
                array = original.T if ties[name].is_transposed else original
            elif adapter := merged_adapters.get(name):
                down, up = read_weight(self._weights[adapter.down]), read_weight(self._weights[adapter.up])
                delta = down * adapter.scale @ up
                array = self._read_tensor(protos[0]).numpy() + (delta.T if adapter.is_transposed else delta)
            else:
                continue
            for proto in protos:
                unchanged.pop(id(proto), None)
                yield proto, convert_weight(name, array, proto.data_type)
        yield from ((proto, self._read_tensor(proto).numpy()) for proto in unchanged.values())


def _add_adapters(model: onnx.ModelProto, adapters: list[AdapterSpec], weights: Mapping[str, WeightSpec]) -> None:
    """Insert nodes for `adapters`, which cannot be merged into weights. Their matrices get their values later."""
    if adapters:
        model.ir_version = max(model.ir_version, 4)  # before that, every initializer had to be an input
    by_result = {adapter.result: adapter for adapter in adapters}
    for name in dict.fromkeys(name for adapter in adapters for name in (adapter.down, adapter.up)):
        model.graph.initializer.add(name=name, data_type=onnx.TensorProto.FLOAT, dims=weights[name].shape)
    for graph in get_model_graphs(model):
        for index in reversed(range(len(graph.node))):
            outputs = graph.node[index].output
            if outputs and (adapter := by_result.get(outputs[0])):
                outputs[0] = f"{adapter.result}/frozen"
                for node in reversed(_build_adapter_nodes(adapter)):
                    graph.node.insert(index + 1, node)


def _build_adapter_nodes(adapter: AdapterSpec) -> list[onnx.NodeProto]:
    frozen, upcast, low_rank, scale, scaled, delta, rounded = (
        f"{adapter.result}/{suffix}" for suffix in ["frozen", "wide", "thin", "scale", "scaled", "added", "rounded"]
    )
    return [
        helper.make_node("Cast", [adapter.operand], [upcast], to=onnx.TensorProto.FLOAT),
        helper.make_node("MatMul", [upcast, adapter.down], [low_rank]),
        helper.make_node("Constant", [], [scale], value=numpy_helper.from_array(np.array(adapter.scale, np.float32))),
        helper.make_node("Mul", [low_rank, scale], [scaled]),
        helper.make_node("MatMul", [scaled, adapter.up], [delta]),
        helper.make_node("Cast", [delta], [rounded], to=adapter.element_type),
        helper.make_node("Add", [frozen, rounded], [adapter.result]),
    ]
