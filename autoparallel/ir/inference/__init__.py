"""Symbolic shape inference.

An inferred size is exact under the assumptions that inference records. Any other size gets a new symbol.
"""

from autoparallel.ir.inference.assumptions import Assumption, assume_broadcastable, assumes, equal
from autoparallel.ir.inference.common_shapes import (
    get_contents_array,
    get_flat_contents,
    infer_like_input,
    make_size_array,
    make_unknown_shape,
)
from autoparallel.ir.inference.program_inference import Facts, infer_program
from autoparallel.ir.inference.registry import UNKNOWN_SIZE, infer_op, register_contents, register_shapes

__all__ = [
    "UNKNOWN_SIZE",
    "Assumption",
    "Facts",
    "assume_broadcastable",
    "assumes",
    "equal",
    "get_contents_array",
    "get_flat_contents",
    "infer_like_input",
    "infer_op",
    "infer_program",
    "make_size_array",
    "make_unknown_shape",
    "register_contents",
    "register_shapes",
]
