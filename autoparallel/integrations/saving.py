"""Refuses to save a loaded model: Optimum and sentence-transformers would copy one ONNX file, and there is none."""

import shlex
from pathlib import Path
from typing import Any, NoReturn

from autoparallel.errors import InputError

_SAVE_METHODS = ("save", "save_pretrained", "push_to_hub")


def disable_saving[T](model: T, output_directory: Path) -> T:
    """Make the save methods of `model`, which was loaded from `output_directory`, raise before they write a file."""
    copy_command = shlex.join(["cp", "-r", str(output_directory.absolute()), "DESTINATION"])

    def raise_save_error(*arguments: Any, **keywords: Any) -> NoReturn:
        raise InputError(f"A split model cannot be saved as one model.\nCopy its directory: {copy_command}")

    for name in _SAVE_METHODS:
        if hasattr(model, name):
            setattr(model, name, raise_save_error)
    return model
