"""Instrumented copies of the reference model and of the output directory, in a temporary directory."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from autoparallel.formats.batching import METADATA_KEY
from autoparallel.formats.concurrency import Concurrency
from autoparallel.formats.manifest import FILE_NAME, IOSpec, Manifest, StoredFile, get_main_file_name
from autoparallel.ir import Program, load, maps
from autoparallel.ir.files import read_model
from autoparallel.verification import reference
from autoparallel.verification.cases import Run, Values
from autoparallel.verification.reference import FilePath

_MIN_EXTERNAL_BYTES = 1 << 16


class ReferenceModel:
    """The unsplit model as the compiler loads it, so its values have the same names as in the rank programs."""

    def __init__(
        self, model: FilePath | onnx.ModelProto, custom_ops: Sequence[FilePath], temporary_directory: Path
    ) -> None:
        self.program = load(model)
        self._custom_ops, self._directory = custom_ops, temporary_directory

    def copy(self) -> tuple[Program, dict[ir.Value, ir.Value]]:
        """Return a copy to instrument and pass to `start`, and the copy of each value."""
        copy = self._with_external_weights.copy()
        return copy, dict(zip(self.program.values(), copy.values(), strict=True))

    def start(self, program: Program) -> Run:
        path = self._directory / "reference.onnx"
        path.write_bytes(maps.to_proto(program.model).SerializeToString())
        run, defaults = reference.start_session(path, self._custom_ops), self.defaults
        return lambda inputs: run({**defaults, **inputs})

    @cached_property
    def defaults(self) -> Values:
        """The default values of optional inputs. The loader removes them from the graph, so a copy must be fed them."""
        return {name: _to_array(tensor) for name, tensor in self.program.defaults.items()}

    @cached_property
    def _with_external_weights(self) -> Program:
        copy = self.program.copy()
        weights = {
            value: value.const_value
            for value in copy.values()
            if value.const_value is not None and value.const_value.dtype != ir.DataType.STRING
            if value.const_value.nbytes >= _MIN_EXTERNAL_BYTES
        }
        stored = ir.external_data.convert_tensors_to_external(list(weights.values()), self._directory, "reference.data")
        for value, tensor in zip(weights, stored):
            value.const_value = tensor
        return copy


def _to_array(tensor: ir.TensorProtocol) -> np.ndarray:
    return onnx.numpy_helper.to_array(ir.to_proto(tensor)) if tensor.dtype == ir.DataType.STRING else tensor.numpy()


class DirectoryCopy:
    """A copy of the output directory. It has no micro-batches or replicas, because a probe's trace cannot be split."""

    def __init__(self, directory: FilePath, manifest: Manifest, temporary_directory: Path) -> None:
        self.path, self._directory, self._manifest = temporary_directory / "ranks", Path(directory), manifest

    def read_programs(self) -> list[ir.Model]:
        """Return each rank's main program, to instrument and pass to `write`."""
        paths = (self._directory / get_main_file_name(rank) for rank in range(self._manifest.mesh.size))
        return [maps.from_proto(read_model(path, load_weights=True)) for path in paths]

    def write(self, programs: Sequence[ir.Model], inputs: Sequence[IOSpec], outputs: Sequence[IOSpec]) -> None:
        """Write `programs`, and a manifest with the additional `inputs` and `outputs`."""
        manifest, files = self._manifest, dict(self._manifest.files)
        if not self.path.exists():
            self.path.mkdir()
            for name in files:
                shutil.copyfile(self._directory / name, self.path / name)
        for rank, program in enumerate(programs):
            program.metadata_props.pop(METADATA_KEY, None)
            path = self.path / get_main_file_name(rank)
            path.write_bytes(maps.to_proto(program).SerializeToString())
            files[path.name] = StoredFile.from_path(path, [rank])
        inputs, outputs = (*manifest.inputs, *inputs), (*manifest.outputs, *outputs)
        changed = replace(manifest, inputs=inputs, outputs=outputs, files=files, concurrency=Concurrency())
        (self.path / FILE_NAME).write_bytes(changed.to_json().encode())
