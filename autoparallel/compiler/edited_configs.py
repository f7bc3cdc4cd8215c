"""Prevents a config that the user edited for one model from describing another model in the same output directory."""

from collections.abc import Collection, Mapping
from pathlib import Path

from autoparallel.compiler.source_directory import CONFIG_FILES, SourceDirectory
from autoparallel.errors import InputError
from autoparallel.formats import manifest, models
from autoparallel.formats.manifest import Manifest, StoredFile
from autoparallel.formats.model_metadata import SourceDescription
from autoparallel.formats.models import ModelListing

# The files that transformers and sentence-transformers load from a model's directory.
_LOADED_FILE_PATTERNS = (*CONFIG_FILES, "*_config.json", "tokenizer.*", "*_tokens*.json", "chat_template.*")


def get_companion_checksums(output_directory: Path) -> Mapping[str, int]:
    """Return the crc32 that each copied config or tokenizer file had in its source directory."""
    listing = _read_listing(output_directory)
    return listing.companions if listing else {}


def check_configs_match(
    output_directory: Path, staging_directory: Path, replaced_files: Collection[str], source: SourceDirectory | None
) -> None:
    """Raise InputError if a file that stays in `output_directory` was written for another model than the staged one.

    Args:
        output_directory: the destination, which may hold an earlier output.
        staging_directory: the new output.
        replaced_files: the files of the earlier output that the user has not changed, as relative paths.
        source: the directory from which the new output was made, if any.
    """
    previous = get_companion_checksums(output_directory)
    companions = {path.relative_to(source.path).as_posix(): path for path in source.companions} if source else {}
    loaded = (path.name for pattern in _LOADED_FILE_PATTERNS for path in output_directory.glob(pattern))
    candidates = {*previous, *companions, *loaded}.difference(replaced_files)
    user_files = sorted(name for name in candidates if (output_directory / name).is_file())
    if not user_files:
        return
    current = {name: _compute_checksum(path) for name, path in companions.items()}
    changed = {name for name in previous.keys() & current.keys() if previous[name] != current[name]}
    has_other_config = not changed.isdisjoint(CONFIG_FILES)
    is_another_model = has_other_config or _have_different_models(output_directory, staging_directory)
    for name in user_files:
        path = output_directory / name
        if (is_another_model or name in changed) and _compute_checksum(path) != current.get(name):
            raise InputError(
                f"{path} was edited or added for the earlier model in {output_directory}, and would now describe "
                "another one.\nMove the file, or choose another output directory."
            )


def _have_different_models(first_directory: Path, second_directory: Path) -> bool:
    first, second = _read_descriptions(first_directory), _read_descriptions(second_directory)
    return bool(first and second) and not any(_is_same_architecture(a, b) for a in first for b in second)


def _read_listing(directory: Path) -> ModelListing | None:
    """Unlike `ModelListing.read`, this does not wait for the write lock, which the caller holds."""
    path = directory / models.FILE_NAME
    return ModelListing.from_json(path.read_bytes()) if path.is_file() else None


def _read_descriptions(directory: Path) -> list[SourceDescription]:
    listing = _read_listing(directory)
    subdirectories = [model.folder for model in listing.models.values()] if listing else ["."]
    paths = (directory / subdirectory / manifest.FILE_NAME for subdirectory in subdirectories)
    manifests = (Manifest.from_json(path.read_bytes()) for path in paths if path.is_file())
    return [stored.description for stored in manifests if stored.description.metadata]


def _is_same_architecture(first: SourceDescription, second: SourceDescription) -> bool:
    names = first.initializer_names, second.initializer_names
    has_same_size = first.initializer_element_count == second.initializer_element_count
    has_same_initializers = None in names or (names[0] == names[1] and has_same_size)
    has_same_shapes = (first.input_shapes, first.output_shapes) == (second.input_shapes, second.output_shapes)
    return has_same_initializers and has_same_shapes


def _compute_checksum(path: Path) -> int:
    return StoredFile.from_path(path, ()).crc32
