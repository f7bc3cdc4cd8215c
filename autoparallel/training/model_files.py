"""Writes an exported model and its data file. It deletes only data of an earlier export that no other model uses."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain, count
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from autoparallel.errors import AutoParallelError, InputError, report_write_error
from autoparallel.formats.atomic_write import lock_directory, replace_file
from autoparallel.formats.values import Array
from autoparallel.ir.external import iter_chunks
from autoparallel.ir.files import read_model
from autoparallel.ir.tensor_protos import ALIGNMENT, INLINE_BYTES, iter_tensors, set_external_data

type Tensors = Iterable[tuple[onnx.TensorProto, Array]]

_LOCK = ".autoparallel-export-lock"
_JOURNAL = ".autoparallel-export-journal"
"""Names the data files that an export in progress adds or replaces. If it is killed, the next one cleans them up."""
_DATA_SUFFIX = r"(\.\d+)?\.data"
_MODEL_PREFIX = b"\x08"  # the tag of `ir_version`, with which a serialized model starts


def write_model(target: Path, model: onnx.ModelProto, tensors: Tensors, with_data_file: bool) -> None:
    """Write `model` to `target`. `tensors` pairs tensors of `model` with their new values.

    With `with_data_file`, they are written to an external file under an unused name. The model file is replaced
    last and atomically, so either the earlier export or this one is complete at any moment.
    """
    directory = target.parent
    with report_write_error(target), lock_directory(directory, _LOCK):
        _remove_unused_data(directory)
        data_file = _choose_data_file(target)
        data_name_pattern = re.compile(re.escape(target.name) + _DATA_SUFFIX)
        earlier_names = filter(data_name_pattern.fullmatch, _read_data_locations(target))
        try:
            (directory / _JOURNAL).write_bytes(b"\0".join(map(os.fsencode, [*earlier_names, data_file.name])))
            if with_data_file:
                _write_data(data_file, tensors)
            else:
                for proto, array in tensors:
                    _embed(proto, array)
            with replace_file(target) as temporary_path:
                temporary_path.write_bytes(model.SerializeToString())
        finally:
            _remove_unused_data(directory)


def convert_weight(name: str, weight: Array, data_type: int) -> Array:
    """Return the trained `weight` in the ONNX type `data_type`. Raise AutoParallelError if a value overflows."""
    with np.errstate(over="ignore"):
        converted = weight.astype(helper.tensor_dtype_to_np_dtype(data_type), copy=False)
    if converted is not weight and (overflows := np.isfinite(weight) & ~np.isfinite(converted)).any():
        raise AutoParallelError(
            f"The weight '{name}' has reached {np.abs(weight[overflows]).max():.3g}, which overflows "
            f"{converted.dtype}, so no model was exported.\nLower the learning rate, or train the model in float32."
        )
    return converted


def read_model_or_none(path: Path) -> onnx.ModelProto | None:
    """Return the model at `path` without its weights, or None if there is none."""
    try:
        model = read_model(path)
    except InputError:
        return None
    return model if model.HasField("graph") else None


def _read_data_locations(path: Path) -> set[str]:
    model = read_model_or_none(path)
    entries = (entry for tensor in (iter_tensors(model) if model else ()) for entry in tensor.external_data)
    return {entry.value for entry in entries if entry.key == "location"}


def _find_used_data(directory: Path) -> set[str]:
    """Return the real paths of the data files of all models in `directory` and in its parent."""
    used: set[str] = set()
    for parent in (directory, directory.resolve().parent):
        with suppress(PermissionError):
            for path in filter(_may_be_model, parent.iterdir()):
                locations = (location for location in _read_data_locations(path) if "\0" not in location)
                used.update(os.path.realpath(parent / location) for location in locations)
    return used


def _may_be_model(path: Path) -> bool:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with suppress(FileNotFoundError), open(path, "rb") as file:
        return path.suffix.lower() == ".onnx" or file.read(1) == _MODEL_PREFIX
    return False


def _remove_unused_data(directory: Path) -> None:
    """Remove the journal of `directory`, and the data files that it names and no model uses."""
    if not (journal := directory / _JOURNAL).exists():
        return
    names = map(os.fsdecode, journal.read_bytes().split(b"\0"))
    data_files = [directory / name for name in names if re.fullmatch(f"[^/]+{_DATA_SUFFIX}", name)]
    if data_files := [path for path in data_files if path.is_file()]:
        used = _find_used_data(directory)
        for path in data_files:
            if os.path.realpath(path) not in used:
                path.unlink()
    journal.unlink()


def _choose_data_file(target: Path) -> Path:
    """Return a path beside `target` that no file has, and that no model refers to."""
    suffixes, used = chain([".data"], (f".{number}.data" for number in count(1))), _find_used_data(target.parent)
    paths = (target.with_name(target.name + suffix) for suffix in suffixes)
    return next(path for path in paths if not os.path.lexists(path) and os.path.realpath(path) not in used)


def _embed(proto: onnx.TensorProto, array: Array) -> None:
    proto.CopyFrom(numpy_helper.from_array(array, proto.name))


def _write_data(path: Path, tensors: Tensors) -> None:
    with replace_file(path) as temporary_path, open(temporary_path, "wb") as file:
        for proto, array in tensors:
            if array.nbytes < INLINE_BYTES:
                _embed(proto, array)
                continue
            file.write(bytes(-file.tell() % ALIGNMENT))
            start, is_packed = file.tell(), ir.DataType(proto.data_type).bitwidth < 8
            file.writelines([numpy_helper.from_array(array).raw_data] if is_packed else iter_chunks(array))
            set_external_data(proto, path.name, start, file.tell() - start)
