"""The op library: collectives as ONNX Runtime custom ops, in C. `pip install` builds it, if there is a compiler."""

import os
from pathlib import Path

FILE_NAME = "libautoparallel_ops.so"
LIBRARY_VARIABLE = "AUTOPARALLEL_OPS_LIBRARY"  # the path of another build, such as one with a sanitizer


def find_library() -> Path | None:
    """Return the path of the op library, or None if it was not built."""
    path = Path(os.environ.get(LIBRARY_VARIABLE) or Path(__file__).with_name(FILE_NAME))
    return path.absolute() if path.is_file() else None
