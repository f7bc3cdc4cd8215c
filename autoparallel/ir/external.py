"""Weights that stay on disk. They are validated at load, and memory-mapped only while they are read."""

import mmap
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from autoparallel.errors import InputError
from autoparallel.ir.block import Block
from autoparallel.ir.files import INCOMPLETE_FILE_HINT
from autoparallel.ir.lazy_parser import MODEL_FILE_LOCATION
from autoparallel.ir.op import DATA_MISSING, INDEX_TYPES, MAX_TRACKED_ELEMENTS

CHUNK_BYTES = 2**23

type TensorReader = Callable[[onnx.TensorProto], ir.TensorProtocol]


class _ReadOnlyMapping(mmap.mmap):
    """A mapping whose pages can be dropped at any time, because it is read-only."""


@dataclass(frozen=True)
class _DataFile:
    path: Path
    size_and_mtime: tuple[int, int] | None  # at load; None if the file was missing

    def check(self, tensor: ir.ExternalTensor) -> None:
        if self.size_and_mtime is None:
            raise InputError(f"the external data {self.path} is missing; keep it next to the model")
        if self.size_and_mtime[0] < (tensor.offset or 0) + tensor.nbytes:
            raise InputError(f"the external data {self.path} is truncated at '{tensor.name}'.\n{INCOMPLETE_FILE_HINT}")

    def read(self, tensor: ir.ExternalTensor) -> ir.TensorProtocol:
        self.check(tensor)
        raw = self._map_range(tensor.offset or 0, tensor.nbytes) if tensor.nbytes else np.empty(0, np.uint8)
        if tensor.dtype.bitwidth < 8:
            return ir.PackedTensor(raw, tensor.dtype, shape=tensor.shape)
        return ir.Tensor(raw.view(tensor.dtype.numpy()).reshape(tensor.shape.numpy()), tensor.dtype)

    def _map_range(self, offset: int, length: int) -> NDArray[np.uint8]:
        start, end = offset - offset % mmap.ALLOCATIONGRANULARITY, offset + length
        try:
            with open(self.path, "rb") as file:
                if _get_size_and_mtime(os.fstat(file.fileno())) != self.size_and_mtime:
                    raise InputError(f"{self.path} has changed since the model was loaded; load it again")
                mapping = _ReadOnlyMapping(file.fileno(), end - start, access=mmap.ACCESS_READ, offset=start)
        except OSError as error:
            raise InputError(f"cannot read the weights in {self.path}: {error.strerror}") from None
        return np.ndarray(length, np.uint8, mapping, offset - start)


def _get_size_and_mtime(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def attach_external_data(model: ir.Model, source: Path | None, need_weights: bool = True) -> None:
    """Validate each tensor of `model`, and make external ones lazy.

    `source` is the model's file. Unless `need_weights` is true, data files may be missing.
    """
    attach = partial(_attach_tensor, cache(partial(_find_data_file, source)), need_weights)
    for block in Block(model.graph).walk():
        for value in block.graph.initializers.values():
            assert value.const_value is not None
            value.const_value = attach(value.const_value)
        for node in block:
            for name, attribute in node.attributes.data.items():
                if attribute.type == ir.AttributeType.TENSOR:
                    node.attributes[name] = ir.AttrTensor(name, attach(attribute.value))


def make_tensor_reader(source: Path | None, need_weights: bool = True) -> TensorReader:
    """Return a function that does the work of `attach_external_data` for one TensorProto."""
    find_file = cache(partial(_find_data_file, source))

    def read(proto: onnx.TensorProto) -> ir.TensorProtocol:
        try:
            return _attach_tensor(find_file, need_weights, ir.serde.deserialize_tensor(proto))
        except ir.serde.SerdeError:
            raise InputError(f"the weight '{proto.name}' is malformed") from None

    return read


def _find_data_file(source: Path | None, location: str) -> _DataFile:
    if source is None:
        raise InputError(f"the model has external data in '{location}': pass the model as a path, not a ModelProto")
    relative = PurePosixPath(location.replace("\\", "/"))
    path = source.absolute() if location == MODEL_FILE_LOCATION else source.absolute().parent / relative
    # In a model hub's cache, the model and its data are symbolic links into one directory of blobs.
    allowed_directories = source.parent.resolve(), source.resolve().parent
    is_inside = "\0" not in location and any(map(Path(os.path.realpath(path)).is_relative_to, allowed_directories))
    if relative.is_absolute() or ".." in relative.parts or not is_inside:
        raise InputError(f"the external data '{location}' is outside the model's directory")
    return _DataFile(path, _get_size_and_mtime(path.stat()) if os.path.isfile(path) else None)


def _attach_tensor(
    find_file: Callable[[str], _DataFile], need_weights: bool, tensor: ir.TensorProtocol
) -> ir.TensorProtocol:
    try:
        if not isinstance(tensor, ir.ExternalTensor):
            tensor.numpy()
            return tensor
        if min((tensor.offset or 0, *tensor.shape.numpy())) < 0 or tensor.length not in (None, 0, tensor.nbytes):
            raise ValueError
        tensor.dtype.bitwidth  # noqa: B018  (raises for strings)
    except ValueError, TypeError, AssertionError:
        raise InputError(f"the data of the weight '{tensor.name}' does not fit its type and shape") from None
    file = find_file(os.fspath(tensor.location))
    lazy = ir.LazyTensor(partial(file.read, tensor), tensor.dtype, tensor.shape, cache=False, name=tensor.name)
    try:
        file.check(tensor)
    except InputError:
        if need_weights:
            raise
        lazy.meta[DATA_MISSING] = True
    return lazy


def find_missing_constants(model: ir.Model) -> list[str]:
    """Return the names of the initializers whose data is missing and that may hold sizes or axes."""
    tensors = (value.const_value for block in Block(model.graph).walk() for value in block.graph.initializers.values())
    missing = (tensor for tensor in tensors if isinstance(tensor, ir.LazyTensor) and DATA_MISSING in tensor.meta)
    small = (tensor for tensor in missing if tensor.size <= MAX_TRACKED_ELEMENTS)
    return [tensor.name or "" for tensor in small if tensor.dtype in INDEX_TYPES]


def iter_chunks(array: NDArray[Any]) -> Iterator[memoryview]:
    """Yield the bytes of `array` in C order. If it is memory-mapped, only the current chunk's pages stay resident."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    for chunk in _split_into_chunks(array):
        yield np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data
        if isinstance(owner, _ReadOnlyMapping) and hasattr(mmap, "MADV_DONTNEED"):
            owner.madvise(mmap.MADV_DONTNEED)


def _split_into_chunks(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Split `array` by the address range that a chunk spans, not by its size: a few columns touch every page."""
    step = max(abs(array.strides[0]), array[:1].nbytes) if array.ndim and array.size else 0
    if not step:
        yield array
    elif step > CHUNK_BYTES and array.ndim > 1:
        for row in array:
            yield from _split_into_chunks(row)
    else:
        rows = max(CHUNK_BYTES // step, 1)
        yield from (array[start : start + rows] for start in range(0, len(array), rows))
