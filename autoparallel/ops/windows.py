"""The sliding-window geometry of convolutions and pooling ops. A tap is one element of the kernel."""

from dataclasses import dataclass

import numpy as np

from autoparallel.autodiff import Dim, SymbolicTensor
from autoparallel.ir import Op, Unknown
from autoparallel.ir.inference import UNKNOWN_SIZE
from autoparallel.sharding import Shape, Size
from autoparallel.sharding.sizes import maximum, quotient

POOLS = ("MaxPool", "AveragePool", "LpPool")


@dataclass(frozen=True)
class Window:
    """The window along one spatial dim of input `size`.

    `extent` is the dilated kernel size. `before` and `after` are the leading and trailing pads.
    """

    size: Size
    extent: int
    stride: int
    before: Size
    after: Size
    output_size: Size


def get_kernel_input_index(op: Op) -> int:
    return 3 if op.type == "QLinearConv" else 1


def get_first_spatial_dim(op: Op) -> int:
    """Return the first spatial axis of the input and of the kernel. In NhwcConv, both have channels last."""
    return 1 if op.type == "NhwcConv" else 2


def _get_spatial_shape(op: Op, index: int) -> Shape:
    return op.shape(index)[get_first_spatial_dim(op) :][: op.rank(index) - 2]


def get_kernel_shape(op: Op) -> tuple[int, ...]:
    shape = op.attributes.get("kernel_shape") or _get_spatial_shape(op, get_kernel_input_index(op))
    static = tuple(size for size in shape if isinstance(size, int))
    if len(static) != op.rank() - 2:
        raise Unknown("its kernel size is not static")
    return static


def get_windows(op: Op) -> list[Window]:
    """Return one window per spatial dim. `output_size` is `UNKNOWN_SIZE` where ONNX Runtime and ONNX may disagree."""
    attributes, count = op.attributes, op.rank() - 2
    strides, dilations = (attributes.get(name) or (1,) * count for name in ("strides", "dilations"))
    pads = attributes.get("pads") if attributes.get("auto_pad", "NOTSET") in ("NOTSET", "") else None
    pads = pads or (0,) * 2 * count
    if (len(strides), len(dilations), len(pads)) != (count, count, 2 * count) or min(strides, default=0) < 1:
        raise Unknown(f"its strides, dilations or pads are not valid for {count} spatial dims")
    result = []
    for dim, (size, taps) in enumerate(zip(_get_spatial_shape(op, 0), get_kernel_shape(op))):
        geometry = size, (taps - 1) * dilations[dim] + 1, strides[dim], pads[dim], pads[dim + count]
        if op.type == "ConvTranspose":
            result.append(_build_transposed_window(op, dim, *geometry))
        else:
            result.append(_build_window(op, taps, *geometry))
    return result


def has_same_padding(op: Op) -> bool:
    return op.attributes.get("auto_pad") in ("SAME_UPPER", "SAME_LOWER")


def _split_padding(op: Op, total: Size) -> tuple[Size, Size]:
    before = quotient(total + int(op.attributes.get("auto_pad") != "SAME_UPPER"), 2)
    return before, total - before


def _build_window(op: Op, taps: int, size: Size, extent: int, stride: int, before: int, after: int) -> Window:
    if has_same_padding(op):
        result = quotient(size + (stride - 1), stride)
        total = maximum((result - 1) * stride + extent - size, 0)
        is_ambiguous = op.type in POOLS and (extent != taps or extent < stride)
        return Window(size, extent, stride, *_split_padding(op, total), UNKNOWN_SIZE if is_ambiguous else result)
    slack = before + after - extent
    if op.attributes.get("ceil_mode"):
        # The last window may overhang the padding, but it must start before it.
        slack = min(slack + stride - 1, before - 1)
    elif op.type in POOLS and slack < -1:
        # ONNX Runtime rounds toward zero, so it also pools an input that is slightly shorter than the kernel.
        return Window(size, extent, stride, before, after, maximum(quotient(size + slack, stride) + 1, 0))
    result = quotient(maximum(size + slack + stride, 0), stride)
    return Window(size, extent, stride, before, after, result)


def _build_transposed_window(op: Op, dim: int, size: Size, extent: int, stride: int, before: int, after: int) -> Window:
    """The pads of a ConvTranspose crop its output."""
    extra = op.attributes["output_padding"][dim] if op.attributes.get("output_padding") else 0
    uncropped = (size - 1) * stride + extent + extra
    if output_shape := op.attributes.get("output_shape"):
        result = output_shape[dim - (op.rank() - 2)]
        return Window(size, extent, stride, *_split_padding(op, maximum(uncropped - result, 0)), result)
    pads = _split_padding(op, max(extent + extra - stride, 0)) if has_same_padding(op) else (before, after)
    return Window(size, extent, stride, *pads, maximum(uncropped - sum(pads), 0))


def compute_pads(op: Op, inner: SymbolicTensor, outer: SymbolicTensor) -> dict[int, tuple[Dim, Dim]]:
    """Return, by axis, the pads that make `outer` cover exactly the windows, of which `inner` has one per element.

    A pad is negative if no window reaches that end of `outer`.
    """
    pads = {}
    for axis, window in enumerate(get_windows(op), 2):
        symbolic_total = (inner.shape[axis] - 1) * window.stride + window.extent - outer.shape[axis]
        if isinstance(symbolic_total, int):
            total: Dim = symbolic_total
        else:
            total = (inner.dim(axis) - 1) * window.stride + window.extent - outer.dim(axis)
        before: Dim = 0
        if isinstance(window.before, int):
            before = window.before
        elif isinstance(total, SymbolicTensor):
            before = (total.op("Max", 0) + int(op.attributes.get("auto_pad") != "SAME_UPPER")) // 2
        pads[axis] = before, total - before
    return pads


def _compute_tap_indices(op: Op, inner: SymbolicTensor) -> list[SymbolicTensor]:
    """Return, per spatial dim, the index in the padded input of each tap of each window."""
    builder = inner.builder
    return [
        builder.constant(np.linspace(0, window.extent - 1, taps)[:, None].round())
        + builder.range(inner.dim(axis)) * window.stride
        for axis, (window, taps) in enumerate(zip(get_windows(op), get_kernel_shape(op)), 2)
    ]


def extract_patches(op: Op, inner: SymbolicTensor, outer: SymbolicTensor) -> SymbolicTensor:
    """Return the window contents of `outer`. Each spatial dim becomes two dims: taps and windows."""
    result = outer.pad(compute_pads(op, inner, outer))
    for axis, indices in reversed(list(enumerate(_compute_tap_indices(op, inner), 2))):
        result = result.gather(indices, axis)
    return result


def flatten_windows(op: Op, inner: SymbolicTensor, outer: SymbolicTensor) -> tuple[SymbolicTensor, SymbolicTensor]:
    """Return `outer` padded and with flattened spatial dims, and a (windows, taps) matrix of indices into it."""
    padded, spatial = outer.pad(compute_pads(op, inner, outer)), range(2, outer.rank)
    flat, *others = (indices.swapaxes() for indices in _compute_tap_indices(op, inner))
    for axis, indices in enumerate(others, 3):
        combined = flat.unsqueeze(1, 3) * padded.dim(axis) + indices.unsqueeze(0, 2)
        flat = combined.reshape(combined.count_elements([0, 1]), combined.count_elements([2, 3]))
    return padded.reshape(*outer.dims[:2], padded.count_elements(spatial)), flat
