"""Helpers that the shape functions and contents functions of several op families share."""

import numpy as np

from autoparallel.ir.inference.registry import UNKNOWN_SIZE
from autoparallel.ir.op import Op, TensorInfo, Unknown
from autoparallel.sharding import Array, Shape


def infer_like_input(op: Op) -> list[TensorInfo]:
    """Return one output with the type and the shape of the first input."""
    return [TensorInfo(op.input().dtype, op.input().shape)]


def make_unknown_shape(op: Op, index: int) -> Shape:
    """Return a shape with one unknown size per element of the input at `index`, which is a shape vector."""
    if op.rank(index) != 1 or not isinstance(count := op.shape(index)[0], int):
        raise Unknown(f"the length of its input {index} is not known")
    return (UNKNOWN_SIZE,) * count


def make_size_array(sizes: Shape) -> Array:
    return np.array(sizes, object)


def get_contents_array(op: Op, index: int = 0) -> Array:
    """Return the contents of the small input at `index` as an array of that input's shape."""
    return make_size_array(op.contents(index)).reshape([size for size in op.shape(index) if isinstance(size, int)])


def get_flat_contents(op: Op) -> Array:
    """Return the flattened contents of the first input: the contents function of ops that only change the shape."""
    return make_size_array(op.contents(0))
