"""NumPy float64 implementations of ops that onnx.reference lacks, computes in float32, or computes incorrectly."""

import math

import numpy as np
from onnx.reference.op_run import OpRun

from tests.support.definitions import MS


def _compute_erf(x):
    return np.vectorize(math.erf, [float])(x)


def _compute_gelu(x, bias=0, approximate="none"):
    x = x + bias
    tanh_term = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    return x / 2 * (1 + (tanh_term if approximate == "tanh" else _compute_erf(x / math.sqrt(2))))


def _compute_skip_norm(x, skip, scale, bias=0, input_bias=0, epsilon=1e-12, centered=True):
    total = x + skip + input_bias
    deviation = total - total.mean(-1, keepdims=True) * centered
    y = deviation / np.sqrt(np.mean(deviation**2, -1, keepdims=True) + epsilon) * scale + bias
    return y, np.zeros(()), np.zeros(()), total


def _compute_skip_rms_norm(x, skip, scale, input_bias=0, epsilon=1e-12):
    return _compute_skip_norm(x, skip, scale, 0, input_bias, epsilon, centered=False)


def _compute_conv_transpose(x, w, bias=None, *, group, auto_pad, **attributes):
    """Add each kernel element's contribution to the full output, then crop it."""
    spatial, taps = np.array(x.shape[2:]), np.array(w.shape[2:])
    strides, dilations = (np.array(attributes[name] or [1] * len(taps)) for name in ("strides", "dilations"))
    full = (spatial - 1) * strides + (taps - 1) * dilations + 1 + (attributes["output_padding"] or 0)
    before, after = np.reshape(attributes["pads"] or [0] * 2 * len(taps), (2, -1))
    output_shape = full - before - after
    if attributes["output_shape"] or auto_pad.startswith("SAME"):
        output_shape = np.array(attributes["output_shape"] or spatial * strides)
        before = (np.maximum(full - output_shape, 0) + (auto_pad != "SAME_UPPER")) // 2
    y = np.zeros((len(x), group, w.shape[1], *np.maximum(full, output_shape)))
    x, w = x.reshape(len(x), group, -1, *spatial), w.reshape(group, -1, *w.shape[1:])
    for tap in np.ndindex(*taps):
        first = tap * dilations
        slices = map(slice, first, first + (spatial - 1) * strides + 1, strides)
        y[(..., *slices)] += np.einsum("bgc...,gcm->bgm...", x, w[(..., *tap)])
    y = y[(..., *map(slice, before, before + output_shape))].reshape(len(y), -1, *output_shape)
    return y if bias is None else y + bias.reshape(-1, *[1] * len(taps))


def _make_op_class(domain, op_type, function):
    def run(self, *operands, **attributes):
        results = function(*operands, **attributes)
        return results[: len(self.output)] if isinstance(results, tuple) else (np.asarray(results),)

    return type(op_type, (OpRun,), {"op_domain": domain, "_run": run})


NUMPY_OPS = [
    _make_op_class("", "ConvTranspose", _compute_conv_transpose),
    _make_op_class(MS, "SkipLayerNormalization", _compute_skip_norm),
    _make_op_class(MS, "SkipSimplifiedLayerNormalization", _compute_skip_rms_norm),
    _make_op_class("", "Erf", _compute_erf),
    _make_op_class("", "Gelu", _compute_gelu),
    _make_op_class(MS, "Gelu", _compute_gelu),
    _make_op_class(MS, "BiasGelu", _compute_gelu),
    _make_op_class(MS, "FastGelu", lambda *operands: _compute_gelu(*operands, approximate="tanh")),
    _make_op_class(MS, "QuickGelu", lambda x, alpha=1.702: x / (1 + np.exp(-alpha * x))),
]
