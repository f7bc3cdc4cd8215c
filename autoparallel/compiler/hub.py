"""Downloads the ONNX models of a Hugging Face repository, with their config and tokenizer."""

import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from autoparallel.compiler.source_directory import find_source_directory
from autoparallel.errors import InputError, format_error

_REPOSITORY_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.onnx)", re.ASCII | re.IGNORECASE)


def is_repository_id(model: str | os.PathLike[str]) -> bool:
    """Return True if `model` has the form OWNER/NAME and cannot be a mistyped path, as no directory OWNER exists."""
    return bool(_REPOSITORY_ID.fullmatch(Path(model).as_posix())) and not Path(model).parent.exists()


def download_repository(repository_id: str, patterns: Sequence[str]) -> Path:
    """Download the files that `partition` would read with the globs `patterns`, and return their directory."""
    try:
        import huggingface_hub
    except ModuleNotFoundError:
        raise InputError(
            f"{repository_id} is not a file or directory.\nTo download it from Hugging Face, install the extra 'hub'."
        ) from None
    try:
        repository = huggingface_hub.model_info(repository_id)
        names = _select_files(repository_id, [file.rfilename for file in repository.siblings or ()], patterns)
        return Path(huggingface_hub.snapshot_download(repository_id, revision=repository.sha, allow_patterns=names))
    except InputError:
        raise
    except Exception as error:  # the types of network errors depend on the library's HTTP client
        cause = format_error(error)
        raise InputError(f"{repository_id} is not a local path, and Hugging Face does not serve it: {cause}") from None


def _select_files(repository_id: str, names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """Return those of the repository's file `names` that are needed, which excludes other precisions of a model."""
    if not any(name.lower().endswith(".onnx") for name in names):
        raise InputError(
            f"The repository {repository_id} has no ONNX file. Export it, and partition the result:\n"
            f"  optimum-cli export onnx --model {repository_id} exported/\n"
            "On Python 3.14, run scripts/optimum_export.py of autoparallel's repository with the same arguments."
        )
    with tempfile.TemporaryDirectory() as directory:  # empty files, so that the choice is the same as on disk
        root = Path(directory).resolve()
        for path in (path for name in names if (path := (root / name).resolve()).is_relative_to(root)):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        try:
            source = find_source_directory(root, patterns)
        except InputError as error:
            raise InputError(str(error).replace(str(root), repository_id)) from None
    if source is None:
        return [name for name in names if ".onnx" in name.lower()]
    # External data is named after its model, as in model.onnx_data.
    prefixes = tuple(path.relative_to(root).as_posix() for path in (*source.models.values(), *source.companions))
    return [name for name in names if name.startswith(prefixes)]
