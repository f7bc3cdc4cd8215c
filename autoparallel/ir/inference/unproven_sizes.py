"""Sizes that inference cannot prove: declared sizes, which are checked at run time, and estimates for planning."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from autoparallel.ir.op import TensorInfo
from autoparallel.sharding import Shape, Size
from autoparallel.sharding.sizes import maximum, product, quotient

DEFAULT_SIZE = 128
"""The estimate for a dim about which nothing is known. The value is not tuned."""

_MASK_PRESERVING_OPS = ("Cast", "Identity", "Reshape", "Squeeze", "Transpose")


def get_declared_sizes(value: ir.Value, input_sizes: Mapping[str, Size]) -> list[Size | None]:
    """Return the declared size of each dim of `value` if it is a number or a key of `input_sizes`, and else None."""
    dims = value.shape or ()
    return [input_sizes.get(str(dim)) if not isinstance(dim, int) else dim if dim > 0 else None for dim in dims]


def filter_declared_sizes(declared: Sequence[Size | None], operands: Sequence[TensorInfo | None]) -> list[Size | None]:
    """Return `declared` with None for each size that no input has, and for numbers where the first input is dynamic.

    Exporters often declare the sizes of the example that they traced.
    """
    input_sizes = {size for info in operands if info for size in info.shape or ()} - {1}
    first_shape = next((info.shape for info in operands if info and info.shape), ())
    dynamic = {dim for dim, size in enumerate(first_shape) if not isinstance(size, int)}
    may_be_traced = [isinstance(size, int) and dim in dynamic for dim, size in enumerate(declared)]
    return [None if may_be_traced[dim] or size not in input_sizes else size for dim, size in enumerate(declared)]


def estimate_sizes(
    node: ir.Node, shape: Shape, unknown_dims: Sequence[int], infos: Mapping[ir.Value, TensorInfo]
) -> dict[int, Size]:
    """Estimate the `unknown_dims` of an output of `node`, assuming that it is about as large as the first input."""
    source = node.inputs[0] if node.inputs else None
    input_shape = (infos[source].shape if source else None) or ()
    if source and node.op_type == "NonZero":
        nonzero_count = quotient(product(input_shape), _count_mask_slices(source, infos))
        return dict.fromkeys(unknown_dims, maximum(nonzero_count, 1))
    if len(input_shape) == len(shape):
        return {dim: DEFAULT_SIZE if input_shape[dim] == 1 else input_shape[dim] for dim in unknown_dims}
    first, *others = unknown_dims
    known = product(size for dim, size in enumerate(shape) if dim not in unknown_dims)
    return {first: maximum(quotient(product(input_shape), maximum(known, 1)), DEFAULT_SIZE)} | dict.fromkeys(others, 1)


def _count_mask_slices(mask: ir.Value, infos: Mapping[ir.Value, TensorInfo]) -> Size:
    """Return n if `mask` is one of n slices of a tensor that may be one-hot, such as an expert's mask, and else 1."""
    node = mask.producer()
    source = node.inputs[0] if node and node.inputs else None
    if node is None or source is None:
        return 1
    if node.op_type in _MASK_PRESERVING_OPS:
        return _count_mask_slices(source, infos)
    source_size, mask_size = (product(infos[value].shape or ()) for value in (source, mask))
    is_slice = node.op_type in ("Gather", "Slice", "Split")
    return maximum(quotient(source_size, maximum(mask_size, 1)), 1) if is_slice else 1
