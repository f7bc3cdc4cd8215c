"""The original model, which a training output directory stores and from which an export is built."""

import copy
import os
from dataclasses import dataclass
from pathlib import Path

import onnx

from autoparallel.ir import Program, maps
from autoparallel.ir.external import TensorReader, make_tensor_reader
from autoparallel.ir.files import find_model_file, read_model


@dataclass(frozen=True)
class SourceModel:
    proto: onnx.ModelProto  # large tensors may refer to a file
    path: Path | None

    @classmethod
    def from_model(cls, model: str | os.PathLike[str] | onnx.ModelProto | Program) -> SourceModel:
        if isinstance(model, Program):
            return cls(maps.to_proto(model.model), None)
        if isinstance(model, onnx.ModelProto):
            return cls(copy.deepcopy(model), None)
        return cls(read_model(path := find_model_file(model)), path)

    def create_reader(self) -> TensorReader:
        return make_tensor_reader(self.path)
