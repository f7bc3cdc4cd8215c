"""Finds and parses a model file. As in `onnx.load`, the file extension selects the format."""

import mmap
import os
from pathlib import Path

import onnx

from autoparallel.errors import InputError
from autoparallel.ir.lazy_parser import parse_without_weights

INCOMPLETE_FILE_HINT = "Is it a Git LFS pointer or an incomplete download?"


def find_model_file(path: str | os.PathLike[str]) -> Path:
    """Return `path` if it is not a directory, and else the only .onnx file in it or in its subdirectory `onnx`."""
    path = Path(path)
    if not os.path.isdir(path):
        return path
    for directory in (path, path / "onnx"):
        files = sorted(file for file in directory.glob("[!.]*.[oO][nN][nN][xX]") if not file.is_dir())
        if len(files) == 1:
            return files[0]
        if files:
            names = ", ".join(file.name for file in files[:6]) + ", ..." * (len(files) > 6)
            raise InputError(f"the directory {directory} contains {len(files)} models ({names}); name one of them")
    raise InputError(f"the directory {path} contains no .onnx file")


def get_text_format(path: Path) -> str | None:
    """Return ONNX's name for the text format that the extension of `path` selects, or None for the binary format."""
    name = onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower())
    return "onnxtxt" if path.suffix.lower() == ".txt" else None if name == "protobuf" else name


def read_model(path: Path, *, load_weights: bool = False) -> onnx.ModelProto:
    """Parse the model at `path`, without its external data. Raise InputError if that fails.

    Unless `load_weights` is true, the large tensors of a binary file stay on disk too: see `lazy_parser`.
    """
    text_format = get_text_format(path)
    try:
        if not path.stat().st_size or not path.is_file():
            raise ValueError("it is empty, or is not a regular file")
        if text_format == "onnxtxt":  # `load_model_from_string` would warn that this format is experimental
            return onnx.parser.parse_model(path.read_text("utf-8-sig"))
        if text_format:
            return onnx.load_model_from_string(path.read_text("utf-8-sig"), text_format)
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return onnx.ModelProto.FromString(data[:]) if load_weights else parse_without_weights(data)
    except OSError as error:
        raise InputError(f"cannot read the model {path}: {error.strerror}") from None
    except Exception as error:  # the parsers have no common exception type
        cause = error.args[0].decode(errors="replace") if isinstance(error, onnx.parser.ParseError) else str(error)
        message = f"{path} is not an ONNX model in {text_format or 'binary'} format: {' '.join(cause.split()):.300}"
        raise InputError(f"{message}\n{INCOMPLETE_FILE_HINT} A checkpoint must be exported to ONNX first.") from None
