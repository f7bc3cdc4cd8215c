"""Turns a run of compute nodes into one ONNX Runtime session."""

from collections.abc import Callable, Sequence
from pathlib import Path

import onnxruntime as ort
from onnx import ModelProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper

from autoparallel.errors import AutoParallelError
from autoparallel.formats.communication import DOMAIN
from autoparallel.formats.values import Value
from autoparallel.onnx_graph import value_types
from autoparallel.onnx_graph.ort_workarounds import apply_subgraph_workarounds
from autoparallel.onnx_graph.traversal import get_subgraphs, walk_initializers
from autoparallel.runtime.worker.io_cast import IOCastAdapter
from autoparallel.runtime.worker.ort_sessions import OrtSessionFactory
from autoparallel.runtime.worker.segments.constants import ConstantTable
from autoparallel.runtime.worker.segments.shared_weights import WeightPacker

# The live values of one run, by name.
type Frame = dict[str, Value]
type StepFunction = Callable[[Frame], None]


def _make_step_function(session: ort.InferenceSession, adapter: IOCastAdapter) -> StepFunction:
    fetched = list(adapter.outputs.values())

    def run_step(frame: Frame) -> None:
        for name, value in zip(adapter.outputs, adapter.fetch_outputs(session, adapter.build_feed(frame), fetched)):
            frame[name] = adapter.restore_output(name, value)

    return run_step


class SegmentBuilder:
    """Builds a program's segments in execution order, and takes undeclared types from each session's inference."""

    def __init__(self, program: ModelProto, factory: OrtSessionFactory, temp_directory: Path | None) -> None:
        self.constants = ConstantTable(program.graph)
        self.types = value_types.get_declared_types(program.graph)
        self._factory = factory
        self._packer = WeightPacker(factory, temp_directory) if temp_directory and factory.provider.is_cpu else None
        self._header = ModelProto(
            ir_version=max(program.ir_version, 4),
            opset_import=[opset for opset in program.opset_import if opset.domain != DOMAIN],
            functions=program.functions,
        )

    def get_type(self, name: str) -> TypeProto:
        if name not in self.types:
            raise AutoParallelError(f"the value '{name}' is undefined or has no type")
        return self.types[name]

    def evaluate(self, name: str) -> Value:
        """Return the value of the constant `name`, for a consumer that is not a segment."""
        tensor = self.constants.tensors.get(name)
        if tensor is None:
            frame: Frame = {}
            self.build([], [name], [name])(frame)
            return frame[name]
        self.types.setdefault(name, value_types.make_tensor_type(tensor.data_type))
        copy = TensorProto()  # reading external data fills in the tensor
        copy.CopyFrom(tensor)
        return numpy_helper.to_array(copy, str(self._factory.data_directory or ""))

    def build(self, nodes: Sequence[NodeProto], consumed: Sequence[str], outputs: Sequence[str]) -> StepFunction:
        """Return a function that runs `nodes` on the values `consumed` of a frame, and stores `outputs` in it."""
        inputs = [name for name in consumed if name not in self.constants]
        tensors, constant_nodes = self.constants.get_dependencies(name for name in consumed if name in self.constants)
        output_types = self._get_output_types(outputs)

        model = ModelProto()
        model.CopyFrom(self._header)
        graph = model.graph
        graph.name = "segment"
        for name in tensors:
            graph.initializer.append(self.constants.tensors[name])
            graph.initializer[-1].name = name
        graph.input.extend(helper.make_value_info(name, self.get_type(name)) for name in inputs)
        for name in self.constants.find_unfusable_weights(nodes):  # an initializer that is also an input is not folded
            weight = self.constants.tensors[name]
            graph.input.append(helper.make_tensor_value_info(name, weight.data_type, weight.dims))
        graph.node.extend([*constant_nodes, *nodes])
        apply_subgraph_workarounds(graph)
        for name in outputs:
            graph.output.add(name=name, type=output_types.get(name))
        adapter = IOCastAdapter.adapt_graph(graph)

        if self._packer and any(map(self.constants.is_shared_weight, [*tensors, *_get_subgraph_initializers(nodes)])):
            session = self._packer.create_session(model)
        else:
            session = self._factory.create_session(model)
        for name, output in zip(outputs, session.get_outputs()):
            if name not in self.types:
                self.types[name] = value_types.parse_type(output.type)
        if self._get_output_types(outputs) != output_types:
            return self.build(nodes, consumed, outputs)
        return _make_step_function(session, adapter)

    def _get_output_types(self, outputs: Sequence[str]) -> dict[str, TypeProto]:
        """Return the types for `IOCastAdapter`: all known ones if numpy lacks one of them, and otherwise none."""
        types = {name: value_types.strip_shape(self.types[name]) for name in outputs if name in self.types}
        return types if any(map(value_types.is_narrow_tensor, types.values())) else {}


def _get_subgraph_initializers(nodes: Sequence[NodeProto]) -> list[str]:
    return [tensor.name for node in nodes for body in get_subgraphs(node) for tensor in walk_initializers(body)]
