"""Determines the files of an export, and rejects a target path at which it would overwrite other data."""

import os
from pathlib import Path

from autoparallel.errors import InputError, report_write_error
from autoparallel.formats import models
from autoparallel.formats.atomic_write import replace_file
from autoparallel.formats.manifest import FILE_NAME, Manifest
from autoparallel.formats.models import ModelListing
from autoparallel.formats.training import SOURCE_FILE
from autoparallel.ir.external import make_tensor_reader
from autoparallel.ir.files import get_text_format
from autoparallel.ir.initializers import are_tensors_equal
from autoparallel.ir.tensor_protos import collect_named_tensors
from autoparallel.training.model_files import read_model_or_none


class ExportTargets:
    """The targets of exports from the training step in `directory`.

    If the step was partitioned from a directory with a config, a target that does not end in .onnx is a directory.
    """

    def __init__(self, directory: Path, manifest: Manifest) -> None:
        self._directory, self._manifest = directory.absolute(), manifest
        self._model_path: str | None = None  # within the source directory
        self._companions: dict[str, bytes] = {}  # read now, since `directory` may be replaced during training
        self._written: set[tuple[int, int, int]] = set()
        if listing := ModelListing.read(directory):
            self._model_path = next(iter(listing.models.values())).source
            paths = {name: directory / name for name in listing.companions}
            self._companions = {name: path.read_bytes() for name, path in paths.items() if path.is_file()}

    def get_model_file(self, target: Path) -> Path:
        return target / self._model_path if self._model_path and target.suffix.lower() != ".onnx" else target

    def check_target(self, target: Path) -> None:
        """Raise InputError unless an export can be written to `target`. Nothing is changed."""
        model_file = self.get_model_file(target)
        try:
            if not target.parent.is_dir():
                reason: str | None = f"the directory {target.parent} does not exist"
            elif model_file == target:
                reason = self._find_file_conflict(target)
            else:
                reason = self._find_file_conflict(model_file) or self._find_directory_conflict(target)
        except OSError as error:
            reason = error.strerror
        if reason:
            raise InputError(f"Cannot write {target}: {reason}.")

    def write_companions(self, target: Path) -> None:
        """Create the directory `target` with the source's config and tokenizer. Do nothing if `target` is a file."""
        if (model_file := self.get_model_file(target)) == target:
            return
        with report_write_error(target):
            model_file.parent.mkdir(parents=True, exist_ok=True)
            for name, content in self._companions.items():
                if not (path := target / name).exists():
                    path.parent.mkdir(exist_ok=True)
                    with replace_file(path) as temporary_path:
                        temporary_path.write_bytes(content)

    def record_export(self, model_file: Path) -> None:
        """Allow a later export to replace `model_file`, even if it equals the source, as it does before any step."""
        self._written.add(_get_file_identity(model_file))

    def _find_file_conflict(self, path: Path) -> str | None:
        parent = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
        if path.is_dir():
            return f"{path} is a directory, but the export is a file"
        if not parent.is_dir() or not os.access(parent, os.W_OK):
            return f"{parent} is not a writable directory"
        if path.parent.resolve() == self._directory.resolve() and path.name in (FILE_NAME, *self._manifest.files):
            return "it is a file of the directory that is being trained"
        if get_text_format(path):
            return "its suffix denotes a text format, but an export is binary; use .onnx"
        if not path.exists() or (path.is_file() and not path.stat().st_size):
            return None
        if read_model_or_none(path) is None:
            return "the file exists and is not an ONNX model"
        if _get_file_identity(path) not in self._written and _has_same_tensors(path, self._directory / SOURCE_FILE):
            return f"{path} is the source model or a copy of it, which resuming on another mesh needs.\nUse a new name"
        return None

    def _find_directory_conflict(self, target: Path) -> str | None:
        if any((target / name).exists() for name in (FILE_NAME, models.FILE_NAME)):
            return "it is an output directory of `partition`"
        for name, content in self._companions.items():
            if os.path.lexists(path := target / name) and path.read_bytes() != content:
                return f"{path} differs from the source's {name}.\nRemove it, or export to another directory"
        return None


def _get_file_identity(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_mtime_ns


def _has_same_tensors(path: Path, source_path: Path) -> bool:
    """Return True if every tensor of the model at `path` equals the one of its name in the model at `source_path`.

    Contents identify the source under any path or link, and after it was moved.
    """
    model, source = read_model_or_none(path), read_model_or_none(source_path)
    if model is None or source is None:
        return False
    tensors, source_tensors = collect_named_tensors(model), collect_named_tensors(source)
    if not tensors or not tensors.keys() <= source_tensors.keys():
        return False
    read, read_source = make_tensor_reader(path), make_tensor_reader(source_path)
    try:
        return all(
            are_tensors_equal(read(protos[0]), read_source(source_tensors[name][0])) for name, protos in tensors.items()
        )
    except InputError:  # its data is missing or damaged
        return False
