"""Replaces a previous output with the files of one or several models. No other file is ever replaced."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath

from autoparallel.compiler.edited_configs import check_configs_match, get_companion_checksums
from autoparallel.compiler.source_directory import SourceDirectory
from autoparallel.errors import InputError
from autoparallel.formats import manifest, models
from autoparallel.formats.atomic_write import check_is_not_file, replace_files
from autoparallel.formats.manifest import Manifest, StoredFile
from autoparallel.formats.models import ListedModel, ModelListing

type DirectoryWriter = Callable[[Path], None]  # writes into an empty directory


def write_model(directory: Path, write: DirectoryWriter) -> None:
    with replace_files(directory, list_previous_output) as staging:
        write(staging)
        check_configs_match(directory, staging, _list_written_files(directory), None)


def write_models(directory: Path, writers: Mapping[str, DirectoryWriter], source: SourceDirectory) -> None:
    """Write each model to a subdirectory, or a single one to `directory`. Keep configs that the user edited."""
    with replace_files(directory, list_previous_output) as staging:
        replaced, listed, companions = list_previous_output(directory), {}, {}
        previous_crcs = get_companion_checksums(directory)
        for name, write in writers.items():
            subdir = name if len(writers) > 1 else "."
            listed[name] = ListedModel(subdir, source.models[name].relative_to(source.path).as_posix())
            (staging / subdir).mkdir(exist_ok=True)
            write(staging / subdir)
        for file in source.companions:
            path = file.relative_to(source.path)
            is_user_file = (directory / path.parts[0]).exists() and path.parts[0] not in replaced
            if not is_user_file:
                (staging / path).parent.mkdir(exist_ok=True)
                shutil.copyfile(file, staging / path)
                companions[path.as_posix()] = StoredFile.from_path(staging / path, ()).crc32
            elif path.as_posix() in previous_crcs:  # identifies the original of the user's edited file
                companions[path.as_posix()] = previous_crcs[path.as_posix()]
        (staging / models.FILE_NAME).write_bytes(ModelListing(listed, companions).to_json().encode())
        check_configs_match(directory, staging, _list_written_files(directory), source)


def list_previous_output(directory: Path) -> list[str]:
    """Return the entries of `directory` that a previous partition wrote. Raise InputError if one holds another file."""
    check_is_not_file(directory)
    written = _list_written_files(directory)
    entries = list(dict.fromkeys(PurePosixPath(path).parts[0] for path in written))
    for path in (path for entry in entries for path in (directory / entry).rglob("*")):
        if not path.is_dir() and path.relative_to(directory).as_posix() not in written:
            raise InputError(
                f"{path} already exists, and is not from an earlier output.\nMove it, or choose another directory."
            )
    return entries


def has_rank_programs(directory: Path) -> bool:
    return any(PurePosixPath(path).name == manifest.get_main_file_name(0) for path in _list_written_files(directory))


def _list_written_files(directory: Path) -> list[str]:
    path = directory / models.FILE_NAME
    try:
        written, subdirs = [], {"."}
        if path.is_file():
            listing = ModelListing.from_json(path.read_bytes())
            subdirs |= {model.folder for model in listing.models.values()}
            written.append(models.FILE_NAME)
            written += [name for name, crc in listing.companions.items() if _has_checksum(directory / name, crc)]
        for subdir in sorted(subdirs):
            if (path := directory / subdir / manifest.FILE_NAME).exists():
                names = (manifest.FILE_NAME, *Manifest.from_json(path.read_bytes()).files)
                written += [PurePosixPath(subdir, name).as_posix() for name in names if (path.parent / name).is_file()]
    except (InputError, OSError) as error:
        raise InputError(
            f"{path} already exists, and cannot be read: {error}.\nDelete the directory, or choose another."
        ) from error
    return written


def _has_checksum(path: Path, crc32: int) -> bool:
    return path.is_file() and StoredFile.from_path(path, ()).crc32 == crc32
