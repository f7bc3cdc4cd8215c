"""Finds the models in a directory written by Optimum or onnxruntime-genai, and their config and tokenizer files."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from autoparallel.errors import InputError
from autoparallel.formats import manifest, models

CONFIG_FILES = ("config.json", "genai_config.json", "model_index.json", "modules.json")
_ONNX_FILES = "[!.]*.[oO][nN][nN][xX]"
_MODEL_GLOBS = (_ONNX_FILES, f"onnx/{_ONNX_FILES}", f"[!.]*/{_ONNX_FILES}")  # the first glob with a match is used
_VARIANT = re.compile(r"[._-](b?f(p?16)|u?int[48]|qu?int8\w*|q[48]\w*|bnb4|quant(ized)?|optimized|O[1-4])$")
_COMPANION_SUFFIXES = {".json", ".txt", ".jinja", ".model", ".spm", ".tiktoken", ".vocab", ".codes", ".yaml", ".py"}
_SENTENCE_MODULE = re.compile(r"\d+_\w+")  # such as 2_Dense, whose weights are in no ONNX file
_LISTINGS = (manifest.FILE_NAME, models.FILE_NAME, "export.json")


@dataclass(frozen=True)
class SourceDirectory:
    path: Path
    models: Mapping[str, Path]  # by name
    companions: Sequence[Path]  # config and tokenizer files
    variants: Sequence[Path]  # other precisions of the same models, which are skipped


def find_source_directory(model: object, patterns: Sequence[str]) -> SourceDirectory | None:
    """Return the models in the directory `model`, or None for a file or if there is neither a config nor a pattern."""
    if not isinstance(model, str | os.PathLike) or not os.path.isdir(model):
        if patterns:
            raise InputError("--file selects among the models of a directory.\nGive a directory, or omit --file.")
        return None
    path = Path(model)
    if not patterns and not any((path / name).is_file() for name in CONFIG_FILES):
        return None
    by_glob = [sorted(filter(_is_source_model, path.glob(glob))) for glob in _MODEL_GLOBS]
    if not (candidates := next(filter(None, by_glob), None)):
        raise InputError(f"the directory {path} holds no .onnx file")
    if patterns:
        files, variants = _match_files(path, [*by_glob[0], *by_glob[2]], patterns), []
    else:
        variants = [file for file in candidates if _is_variant(file, candidates)]
        files = [file for file in candidates if file not in variants]
    named = {_get_model_name(path, file): file for file in files}
    if len(named) < len(files):
        raise InputError(f"two models in {path} have the same name; choose one with --file")
    return SourceDirectory(path, named, sorted(_find_companions(path)), variants)


def _is_source_model(file: Path) -> bool:
    is_rank_program = re.match(r"(rank|stage)\d+\.", file.name) and _is_output_directory(file.parent)
    return not file.is_dir() and not is_rank_program


def _is_output_directory(directory: Path) -> bool:
    return any((directory / name).exists() for name in _LISTINGS)


def _is_variant(file: Path, files: Sequence[Path]) -> bool:
    base_file = file.with_name(_VARIANT.sub("", file.stem) + file.suffix)
    return base_file != file and base_file in files


def _match_files(directory: Path, files: Sequence[Path], patterns: Sequence[str]) -> list[Path]:
    selected = set()
    for pattern in patterns:
        names = {file: (file.stem, file.name, file.relative_to(directory).as_posix()) for file in files}
        if not (matches := {file for file in files if any(fnmatchcase(name, pattern) for name in names[file])}):
            listed = ", ".join(name for _, _, name in names.values())
            raise InputError(f"no model in {directory} matches '{pattern}'; it has {listed}")
        selected |= matches
    return sorted(selected)


def _get_model_name(directory: Path, file: Path) -> str:
    """Return the file's stem, or its subdirectory's name: a diffusion pipeline has a `model.onnx` in each."""
    if file.parent in (directory, directory / "onnx"):
        return file.stem
    return file.parent.name if file.stem == "model" else f"{file.parent.name}.{file.stem}"


def _find_companions(directory: Path) -> Iterator[Path]:
    subdirectories = (path for path in directory.glob("[!.]*") if path.is_dir() and not _is_output_directory(path))
    for parent in (directory, *subdirectories):
        is_sentence_module = parent != directory and _SENTENCE_MODULE.fullmatch(parent.name)
        for file in parent.glob("[!.]*"):
            is_output_file = file.name in (*_LISTINGS, manifest.PLAN_FILE)
            if file.is_file() and not is_output_file and (is_sentence_module or file.suffix in _COMPANION_SUFFIXES):
                yield file
