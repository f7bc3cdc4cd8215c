"""Writes a model's files into an empty directory. The same input gives the same bytes."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import onnx
import onnx_ir as ir

from autoparallel.compiler.training_step import SourceModel
from autoparallel.errors import AutoParallelError, get_root_cause
from autoparallel.formats.manifest import (
    FILE_NAME,
    FORMAT_VERSION,
    PLAN_FILE,
    Manifest,
    StoredFile,
    get_main_file_name,
    get_startup_file_name,
)
from autoparallel.formats.metadata import PARTIAL, PROGRAM_VERSION
from autoparallel.formats.training import SOURCE_DATA, SOURCE_FILE
from autoparallel.ir import maps
from autoparallel.ir.tensor_protos import ALIGNMENT, INLINE_BYTES, iter_tensors, set_external_data
from autoparallel.partitioner import RankProgram
from autoparallel.partitioner.meta import LAYOUT
from autoparallel.partitioner.weights import iter_raw_data

_SPLITS = ("Split", "SplitToSequence")  # their `split` operand may be large, and shape inference must read it

type ProgressCallback = Callable[[str], None]
type _Locations = Mapping[int, tuple[str, int]]  # id(tensor) -> (file name, offset)


def write_files(
    directory: Path,
    programs: Sequence[RankProgram],
    manifest: Manifest,
    plan: str,
    progress: ProgressCallback,
    source: SourceModel | None = None,
) -> None:
    """Write the programs, weights and `manifest`, whose `files` this fills in.

    No rank reads `plan`, the JSON for `explain`, or `source`, the original model for `Trainer`.
    """
    try:
        files: dict[str, StoredFile] = {}

        def append(name: str, ranks: tuple[int, ...], chunks: Iterable[bytes | memoryview]) -> int:
            offset, files[name] = _append(directory / name, files.get(name, StoredFile(0, 0, ranks)), chunks)
            return offset

        locations = {}
        weights = _assign_weight_files(programs)
        for number, (tensor, name, ranks) in enumerate(weights, 1):
            progress(f"Writing weight {number} of {len(weights)}")
            locations[id(tensor)] = name, append(name, ranks, iter_raw_data(tensor))
        for program in programs:
            rank = program.rank_id
            progress(f"Writing the program of rank {rank}")
            append(get_main_file_name(rank), (rank,), [_serialize_program(program.main, locations)])
            append(get_startup_file_name(rank), (rank,), [_serialize_program(program.startup, {})])
        if source:
            progress("Writing the source model")
            append(SOURCE_FILE, (), [_serialize_source(source, partial(append, SOURCE_DATA, ()))])
        append(PLAN_FILE, (), [plan.encode()])
        (directory / FILE_NAME).write_bytes(replace(manifest, files=files).to_json().encode())
    except ir.serde.SerdeError as error:
        raise AutoParallelError(f"cannot store the programs as ONNX: {get_root_cause(error)}") from error


def _append(path: Path, stored: StoredFile, chunks: Iterable[bytes | memoryview]) -> tuple[int, StoredFile]:
    """Append `chunks` at an aligned offset. Return that offset, and the file's new size and checksum."""
    padding, crc = bytes(-stored.bytes % ALIGNMENT), stored.crc32
    with open(path, "ab") as file:
        for chunk in chain([padding], chunks):
            file.write(chunk)
            crc = zlib.crc32(chunk, crc)
        return stored.bytes + len(padding), StoredFile(file.tell(), crc, stored.ranks)


def _serialize_source(source: SourceModel, append: Callable[[Iterable[bytes | memoryview]], int]) -> bytes:
    """Return the serialized model. Its large tensors are passed to `append`, which returns the offset of each."""
    model, read = deepcopy(source.proto), source.create_reader()
    append([])
    for proto in iter_tensors(model):
        if proto.data_type == onnx.TensorProto.STRING:
            continue
        tensor = read(proto)
        if tensor.nbytes >= INLINE_BYTES:
            set_external_data(proto, SOURCE_DATA, append(iter_raw_data(tensor)), tensor.nbytes)
        elif proto.external_data:
            inline = onnx.TensorProto(dims=proto.dims, data_type=proto.data_type, raw_data=tensor.tobytes())
            inline.name = proto.name
            proto.CopyFrom(inline)
    return bytes(model.SerializeToString(deterministic=True))


def _iterate_external_weights(model: ir.Model) -> Iterator[tuple[ir.Value, ir.TensorProtocol]]:
    for value in (value for graph in model.graphs() for value in graph.initializers.values()):
        tensor = value.const_value
        if tensor is not None and tensor.dtype != ir.DataType.STRING and tensor.nbytes >= INLINE_BYTES:
            is_read_by_inference = any(node.op_type in _SPLITS and index == 1 for node, index in value.uses())
            if not is_read_by_inference:
                yield value, tensor


def _assign_weight_files(programs: Sequence[RankProgram]) -> list[tuple[ir.TensorProtocol, str, tuple[int, ...]]]:
    """Return each shard with its file and ranks. There is one file per set of ranks, so a rank reads only its shards.

    The shards of a weight are consecutive, so a model larger than memory is read from disk only once.
    """
    shards: dict[str | None, list[ir.TensorProtocol]] = defaultdict(list)  # by weight name
    ranks_by_shard: dict[int, list[int]] = defaultdict(list)  # id(shard) -> the ranks that hold it
    for program in programs:
        for value, tensor in _iterate_external_weights(program.main):
            if id(tensor) not in ranks_by_shard:
                shards[value.name].append(tensor)
            if ranks_by_shard[id(tensor)][-1:] != [program.rank_id]:
                ranks_by_shard[id(tensor)].append(program.rank_id)
    files: dict[tuple[int, ...], str] = {}
    assignments = []
    for tensor in chain.from_iterable(shards.values()):
        ranks = tuple(ranks_by_shard[id(tensor)])
        assignments.append((tensor, files.setdefault(ranks, f"weights{len(files)}.data"), ranks))
    return assignments


def _serialize_program(model: ir.Model, locations: _Locations) -> bytes:
    """Return `model` serialized, with external data references in place of the weights in `locations`."""
    model.metadata_props[PROGRAM_VERSION] = str(FORMAT_VERSION)
    _mark_partial_values(model)
    with ExitStack() as restore:
        for value, tensor in _iterate_external_weights(model):
            if id(tensor) in locations:
                restore.callback(setattr, value, "const_value", tensor)
                location, shape = (*locations[id(tensor)], tensor.nbytes), ir.Shape(tensor.shape.numpy())
                value.const_value = ir.ExternalTensor(*location, tensor.dtype, shape=shape, name=value.name or "")
        return bytes(maps.to_proto(model).SerializeToString(deterministic=True))


def _mark_partial_values(model: ir.Model) -> None:
    """Mark partial float16 values. A CPU worker rounds a subgraph's inputs and outputs, but must not round these."""
    for value in (value for body in model.graph.subgraphs() for value in (*body.inputs, *body.outputs)):
        if value.dtype == ir.DataType.FLOAT16 and LAYOUT in value.meta and value.meta[LAYOUT].partial:
            value.metadata_props[PARTIAL] = "true"
