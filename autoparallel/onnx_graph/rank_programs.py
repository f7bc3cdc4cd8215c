"""Reads a rank's stored programs, and binds the startup program's results into the main program."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto, numpy_helper

from autoparallel.errors import InputError
from autoparallel.formats.manifest import get_main_file_name, get_startup_file_name
from autoparallel.formats.values import Value
from autoparallel.onnx_graph.migration import migrate_program
from autoparallel.onnx_graph.traversal import resolve_data_symlinks, walk_initializers


def read_programs(output_directory: Path, rank: int) -> tuple[ModelProto, ModelProto]:
    """Return the main and the startup program of `rank`, without loading their external data."""
    main = _read_program(output_directory / get_main_file_name(rank))
    return main, _read_program(output_directory / get_startup_file_name(rank))


def bind_startup_results(main: ModelProto, results: Mapping[str, Value]) -> ModelProto:
    """Return a copy of `main` in which each input with a tensor in `results` is an initializer."""
    program = ModelProto()
    program.CopyFrom(main)
    del program.graph.input[:]
    for value in main.graph.input:
        if isinstance(results.get(value.name), np.ndarray):
            program.graph.initializer.append(numpy_helper.from_array(results[value.name], value.name))
        else:
            program.graph.input.append(value)
    return program


def _read_program(path: Path) -> ModelProto:
    try:
        program = onnx.load(path, load_external_data=False)
        if not program.HasField("graph"):
            raise DecodeError("the file contains no graph")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.\nCopy it to this rank's host.") from error
    except DecodeError as error:
        raise InputError(f"cannot read {path}: {error}.\nPartition the model again.") from error
    tensors = walk_initializers(program.graph)
    for name in {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}:
        if not (path.parent / name).is_file():
            raise InputError(f"{path.parent / name} is missing.\nCopy it to this rank's host.")
    resolve_data_symlinks(program.graph, path)
    migrate_program(program)
    return program
