"""Opens the reference model as a graph to inspect, and as an ONNX Runtime session to run."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime

from autoparallel.errors import InputError, format_error
from autoparallel.ir import files, maps
from autoparallel.ir.barriers import remove_barriers
from autoparallel.ir.limits import check_limits
from autoparallel.ir.loader import deserialize_model
from autoparallel.onnx_graph.traversal import resolve_data_symlinks
from autoparallel.verification.cases import Run, Values

type FilePath = str | os.PathLike[str]


def read_graph(model: FilePath | onnx.ModelProto) -> ir.Graph:
    return read_model(model).graph


def read_model(model: FilePath | onnx.ModelProto) -> ir.Model:
    """Return the model sorted and with functions inlined. External weights are not read."""
    proto = model if isinstance(model, onnx.ModelProto) else files.read_model(Path(model), load_weights=True)
    check_limits(proto)
    try:
        loaded = deserialize_model(proto)
        loaded.graph.sort()
    except Exception as error:  # protobuf, onnx and onnx-ir have no common base for their errors
        message = f"Cannot read {_describe_model(model)}: {format_error(error)}\nGive a complete ONNX file."
        raise InputError(message) from error
    return loaded


def start_session(model: FilePath | onnx.ModelProto, custom_ops: Sequence[FilePath] = ()) -> Run:
    """Return a function that runs `model` on the CPU."""
    try:
        session = _create_session(model, custom_ops, None)
    except Exception:
        # ONNX Runtime rejects text formats, barriers, and stale value_info that the partitioner ignores.
        origin = None if isinstance(model, onnx.ModelProto) else model
        cleaned = _clean_model(read_model(model))
        try:
            session = _create_session(cleaned, custom_ops, origin)
        except Exception as error:
            raise InputError(
                f"ONNX Runtime cannot load {_describe_model(model)}: {format_error(error)}\n"
                "For custom operators give --custom-ops; for a model too large to run unsplit, --input and --expected."
            ) from error
    names = [output.name for output in session.get_outputs()]

    def run(inputs: Values) -> dict[str, Any]:
        try:
            return dict(zip(names, session.run(None, dict(inputs))))
        except Exception as error:
            raise InputError(f"The unsplit model rejects the inputs: {format_error(error)}") from error

    return run


def _create_session(
    model: FilePath | onnx.ModelProto, custom_ops: Sequence[FilePath], origin: FilePath | None
) -> onnxruntime.InferenceSession:
    """Create a session. For a `ModelProto`, external data is relative to the file `origin`."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # rejected candidates are expected, and would each be logged
    if origin is not None and isinstance(model, onnx.ModelProto):
        directory = resolve_data_symlinks(model.graph, Path(origin))
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.fspath(directory))
    for library in custom_ops:
        options.register_custom_ops_library(os.path.abspath(library))
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else os.fspath(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def _clean_model(model: ir.Model) -> onnx.ModelProto:
    for node in remove_barriers(model).graph.all_nodes():
        for value in node.outputs:
            value.type, value.shape = value.type if value.is_graph_output() else None, None
    return maps.to_proto(model)


def _describe_model(model: FilePath | onnx.ModelProto) -> str:
    return "the model" if isinstance(model, onnx.ModelProto) else os.fspath(model)
