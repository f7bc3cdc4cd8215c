"""Rounding has a zero derivative, so these gradients are compared with those of the unquantized model."""

import numpy as np
import pytest

from autoparallel.autodiff import NoGradientError
from tests.support.gradient_validator import build_backward_program, compute_gradients
from tests.support.onnx_cases import Sample

MS = "com.microsoft."
DY = np.random.default_rng(0).standard_normal((3, 5))
INPUTS = "float[3,6] a, int8[6,5] w, float[5] ws, int8[5] wz, float[5] wb"
QUANTIZE = "q, s, z = DynamicQuantizeLinear(a)"
WEIGHT_VALUES = {"w": np.arange(30).reshape(6, 5) % 13 - 6, "ws": np.linspace(0.1, 0.5, 5), "wz": [0, 1, -2, 3, 0]}


@pytest.mark.parametrize("domain", ["", MS])
@pytest.mark.parametrize(("zero", "low", "high"), [("uint8 z = {100}", -1, 1.55), ("int8 z = {0}", -1.28, 1.27)])
def test_quantize_dequantize_has_gradient_of_clip(domain, zero, low, high):
    x = np.linspace(-2, 2, 15).reshape(3, 5)
    nodes = f"q = {domain}QuantizeLinear(a, s, z)  o = {domain}DequantizeLinear(q, s, z)"
    sample = Sample.parse(f"(float[3,5] a) => (float[3,5] o) <float s = {{0.01}}, {zero}> {{ {nodes} }}", a=x)
    result = compute_gradients(sample.model, sample.feeds, ["a"], {"o": DY})
    np.testing.assert_allclose(result["a"], DY * ((low < x) & (x < high)), rtol=1e-5)


@pytest.mark.parametrize(
    "nodes",
    [
        f"{QUANTIZE}  i = MatMulInteger(q, w, z, wz)  f = Cast<to=1>(i)  t = Mul(s, ws)  p = Mul(f, t)  o = Add(p, wb)",
        f"{QUANTIZE}  o = {MS}MatMulIntegerToFloat(q, w, s, ws, z, wz, wb)",
        f"o = {MS}DynamicQuantizeMatMul(a, w, ws, wz, wb)",
        f"{QUANTIZE}  x = DequantizeLinear(q, s, z)  v = DequantizeLinear(w, ws, wz)  o = Gemm(x, v, wb)",
    ],
    ids=["MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "DequantizeLinear"],
)
def test_quantized_layer_has_gradient_of_float_layer(nodes):
    sample = Sample.parse(f"({INPUTS}) => (float[3,5] o) {{ {nodes} }}", **WEIGHT_VALUES)
    result = compute_gradients(sample.model, sample.feeds, ["a", "wb"], {"o": DY})
    np.testing.assert_allclose(
        result["a"], DY @ ((WEIGHT_VALUES["w"] - WEIGHT_VALUES["wz"]) * WEIGHT_VALUES["ws"]).T, rtol=1e-4
    )
    np.testing.assert_allclose(result["wb"], DY.sum(0), rtol=1e-4)


def test_per_channel_weight_uses_straight_through_estimator():
    """This is the pattern that quantization-aware training exports."""
    nodes = "q = QuantizeLinear<axis=0>(w, ws, wz)  o = DequantizeLinear<axis=0>(q, ws, wz)"
    w, scales = np.tile([-2, -0.3, 0, 0.7, 2], (3, 1)), np.array([0.1, 0.01, 0.001])
    text = f"(float[3,5] w, float[3] ws, int8[3] wz) => (float[3,5] o) {{ {nodes} }}"
    result = compute_gradients(Sample.parse(text, w=w, ws=scales, wz=[0] * 3).model, {}, ["w"], {"o": DY})
    np.testing.assert_allclose(result["w"], DY * (np.abs(w) < 127 * scales[:, None]), rtol=1e-5)


def test_scale_has_no_gradient():
    sample = Sample.parse(f"({INPUTS}) => (float[6,5] o) {{ o = DequantizeLinear(w, ws) }}")
    with pytest.raises(NoGradientError, match="DequantizeLinear 'o' has no gradient: input 1 is not differentiable"):
        build_backward_program(sample.model, ["ws"], ["o"])
