"""Reads and writes ONNX's multi-device annotations (IR 11)."""

from autoparallel.interchange.reader import apply_annotations, find_annotated_mesh
from autoparallel.interchange.saved_plan import restore_context, restore_layouts
from autoparallel.interchange.writer import is_annotated_with, write_annotated

__all__ = [
    "apply_annotations",
    "find_annotated_mesh",
    "is_annotated_with",
    "restore_context",
    "restore_layouts",
    "write_annotated",
]
