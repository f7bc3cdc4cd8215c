"""Passes tensors of the types that numpy lacks into and out of a session, which `InferenceSession.run` cannot do.

bfloat16 and the 8-bit floats are bound as they are. Two cases are cast to float32 instead, which is exact: types of
fewer than 8 bits, which ONNX Runtime packs and numpy does not, and the outputs of a session that cannot use an
IOBinding because it has a string, a sequence, a map or an optional among its inputs or outputs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import GraphProto, TensorProto, TypeProto, ValueInfoProto, helper

from autoparallel.formats.communication import DOMAIN
from autoparallel.formats.values import Value
from autoparallel.onnx_graph.value_types import get_dtype, is_narrow_tensor, is_packed_tensor
from autoparallel.runtime.worker.io_binding import run_with_binding, to_ort_value


@dataclass(frozen=True)
class IOCastAdapter:
    """`inputs` and `outputs` map names in the program to names in the session. The other fields use the former."""

    inputs: dict[str, str] = field(default_factory=dict)
    outputs: dict[str, str] = field(default_factory=dict)
    bound_inputs: set[str] = field(default_factory=set)
    bound_outputs: set[str] = field(default_factory=set)
    cast_outputs: dict[str, np.dtype[Any]] = field(default_factory=dict)

    @property
    def is_identity(self) -> bool:
        """Whether all inputs and outputs pass through unchanged."""
        is_renamed = any(name != session_name for name, session_name in self.inputs.items())
        return not (is_renamed or self.bound_inputs or self.bound_outputs or self.cast_outputs)

    @classmethod
    def adapt_graph(cls, graph: GraphProto) -> IOCastAdapter:
        """Adapt the inputs and outputs of `graph` in place. An output of no declared type rules out an IOBinding."""
        weights = {tensor.name for tensor in graph.initializer}
        supports_binding = all(_is_numeric_tensor(value.type) for value in (*graph.input, *graph.output))
        adapter = cls()
        for value in graph.input:
            if value.name not in weights:
                adapter._adapt_input(graph, value)
        for value in graph.output:
            adapter._adapt_output(graph, value, supports_binding)
        return adapter

    def _adapt_input(self, graph: GraphProto, value: ValueInfoProto) -> None:
        name, element_type = value.name, value.type.tensor_type.elem_type
        if is_packed_tensor(value.type):
            value.name, value.type.tensor_type.elem_type = f"{name}/{DOMAIN}/fed", TensorProto.FLOAT
            graph.node.insert(0, helper.make_node("Cast", [value.name], [name], to=element_type))
        elif is_narrow_tensor(value.type):
            self.bound_inputs.add(name)
        self.inputs[name] = value.name

    def _adapt_output(self, graph: GraphProto, value: ValueInfoProto, supports_binding: bool) -> None:
        name, fetched_name = value.name, f"{value.name}/{DOMAIN}/fetched"
        if is_narrow_tensor(value.type):
            if is_packed_tensor(value.type) or not supports_binding:
                self.cast_outputs[name] = get_dtype(value.type)
                value.name, value.type.tensor_type.elem_type = fetched_name, TensorProto.FLOAT
                graph.node.append(helper.make_node("Cast", [name], [fetched_name], to=TensorProto.FLOAT))
            else:
                self.bound_outputs.add(name)
        self.outputs[name] = value.name

    def build_feed(self, values: Mapping[str, Value]) -> dict[str, Value]:
        """Build the session's feed from `values`, which are keyed by names in the program."""
        feed = {}
        for name, session_name in self.inputs.items():
            value = values[name]
            if session_name != name:
                value = value.astype(np.float32)
            elif name in self.bound_inputs and not isinstance(value, ort.OrtValue):
                value = to_ort_value(value)
            feed[session_name] = value
        return feed

    def restore_output(self, name: str, value: Value) -> Value:
        """Restore the declared type of the output `name`."""
        return value.astype(self.cast_outputs[name]) if name in self.cast_outputs else value

    def fetch_outputs(
        self, session: ort.InferenceSession, feed: Mapping[str, Value], session_names: Sequence[str]
    ) -> list[Value]:
        """Run `session` on a feed from `build_feed`, and return the outputs `session_names` on the host."""
        if self.bound_outputs:
            return run_with_binding(session, feed, session_names, {})
        results: list[Value] = session.run(session_names, feed)
        return results


def _is_numeric_tensor(value_type: TypeProto) -> bool:
    return value_type.tensor_type.elem_type not in (TensorProto.UNDEFINED, TensorProto.STRING)
