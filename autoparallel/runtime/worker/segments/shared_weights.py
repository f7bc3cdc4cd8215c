"""Keeps only one copy in memory of a weight that several segments consume."""

import hashlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import mkdtemp

import onnx
import onnxruntime as ort

from autoparallel.onnx_graph.traversal import walk_initializers
from autoparallel.runtime.worker.ort_sessions import OrtSessionFactory


@dataclass(frozen=True)
class WeightPacker:
    """Creates sessions that share their packed weights.

    Each kernel would pack a private copy of its weight. So ONNX Runtime first saves the optimized model with its packed
    weights, duplicates are redirected to one file range, and the session maps that range. The packed format is specific
    to the machine, so `partition` cannot do this. The files may be deleted once all sessions are created.
    """

    factory: OrtSessionFactory
    temp_directory: Path
    _stored: dict[tuple[object, ...], onnx.TensorProto] = field(default_factory=dict)

    def create_session(self, model: onnx.ModelProto) -> ort.InferenceSession:
        saved = Path(mkdtemp(dir=self.temp_directory), "model.onnx")
        options = self.factory.build_options()
        options.optimized_model_filepath = str(saved)
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        options.add_session_config_entry("session.save_external_prepacked_constant_initializers", "1")
        self.factory.create_session(model, options)

        packed = onnx.load(saved, load_external_data=False)
        for tensor in walk_initializers(packed.graph):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                self._deduplicate(tensor, saved.parent)
        packed_factory = replace(self.factory, data_directory=self.temp_directory)
        options = packed_factory.build_options()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        return packed_factory.create_session(packed, options)

    def _deduplicate(self, tensor: onnx.TensorProto, directory: Path) -> None:
        entries = {entry.key: entry for entry in tensor.external_data}
        path = directory / entries["location"].value
        entries["location"].value = path.relative_to(self.temp_directory).as_posix()
        with path.open("rb") as file:
            file.seek(int(entries["offset"].value))
            digest = hashlib.sha256(file.read(int(entries["length"].value))).digest()
        # A packed format is listed as "kernel+hash|offset;length;checksum".
        formats = frozenset(entries[key].value.partition("|")[0] for key in entries if key.startswith("prepack"))
        first = self._stored.setdefault((digest, formats), tensor)
        if first is not tensor:
            del tensor.external_data[:]
            tensor.external_data.extend(first.external_data)
