"""Writes an export's directory atomically. It replaces a previous export, and no other file."""

import shutil
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from onnx import ModelProto

from autoparallel.compiler.output_files import ProgressCallback
from autoparallel.errors import InputError
from autoparallel.exporting.source import ExportSource
from autoparallel.formats.atomic_write import check_is_not_file, replace_files
from autoparallel.formats.export import EXPORT_FILE_NAME, format_export_listing, parse_exported_files
from autoparallel.formats.manifest import FILE_NAME, Manifest
from autoparallel.onnx_graph.traversal import get_model_graphs


def write_export(
    output: Path,
    source: ExportSource,
    programs: Mapping[str, ModelProto],
    library: Path | None,
    description: Mapping[str, str],
    progress: ProgressCallback,
) -> None:
    """Write `programs`, which maps file names to models in rank or stage order, with their weights and `library`."""
    ranks_by_file: dict[str, list[int]] = defaultdict(list)
    copies: dict[str, Path] = {}
    for rank, (name, program) in enumerate(programs.items()):
        needed = {file_name: source.directory / file_name for file_name in _list_data_files(program, source)}
        if library is not None:
            needed[library.name] = library
        copies |= needed
        for file_name in (name, *needed):
            ranks_by_file[file_name].append(rank)
    with replace_files(output, list_previous_export) as staging:
        for name, program in programs.items():
            progress(f"Writing {name}")
            (staging / name).write_bytes(program.SerializeToString(deterministic=True))
        for name, path in sorted(copies.items()):
            progress(f"Copying {name}")
            shutil.copyfile(path, staging / name)
            if path != library:
                source.check_copy(staging / name)
        listing = format_export_listing(source.manifest.mesh, ranks_by_file, description)
        (staging / EXPORT_FILE_NAME).write_bytes(listing.encode())


def _list_data_files(program: ModelProto, source: ExportSource) -> set[str]:
    tensors = (tensor for graph in get_model_graphs(program) for tensor in graph.initializer)
    entries = (entry for tensor in tensors for entry in tensor.external_data)
    names = {entry.value for entry in entries if entry.key == "location"}
    if unlisted := names - source.manifest.files.keys():
        raise InputError(f"The manifest of {source.directory} lacks '{min(unlisted)}'.\nPartition the model again.")
    return names


def list_previous_export(output: Path) -> list[str]:
    """Return the files in `output` that a previous export wrote. Raise InputError if it cannot be replaced."""
    check_is_not_file(output)
    if _is_partition(output):
        raise InputError(f"{output} holds a partition, which an export never replaces.\nChoose another directory.")
    try:
        listed = parse_exported_files((output / EXPORT_FILE_NAME).read_bytes())
    except FileNotFoundError, NotADirectoryError:
        return []
    except (OSError, InputError) as error:
        raise InputError(
            f"{output / EXPORT_FILE_NAME} already exists, and is not from an export that this release can replace.\n"
            "Delete the directory, or choose another."
        ) from error
    return [EXPORT_FILE_NAME, *sorted(path.name for path in output.iterdir() if path.name in listed and path.is_file())]


def _is_partition(directory: Path) -> bool:
    try:
        Manifest.from_json((directory / FILE_NAME).read_bytes())
    except OSError, InputError:
        return False
    return True
