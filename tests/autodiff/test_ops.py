"""Checks every registered gradient on ONNX's node tests, the rule samples, and the samples of samples.py."""

import random
import re
from itertools import chain, cycle, islice

import numpy as np
import pytest

from autoparallel.autodiff import NoGradientError
from autoparallel.autodiff.registry import GRADIENT_RULES, GradientRule
from autoparallel.ops.random import RANDOM_OPS
from tests.autodiff.samples import SAMPLES
from tests.support.gradient_validator import (
    GradientTrial,
    build_backward_program,
    compute_gradients,
    convert_to_float16,
    validate_gradients,
)
from tests.support.onnx_cases import Sample, group_onnx_cases, load_project_samples, to_runnable_sample

OPSETS = (16, 18, 11, 23, 13, 17, 9, 19, 14, 20, 12, 21, 15, 22, 10)
MAX_CASE_ELEMENTS = 1500  # limits ONNX's test cases, because onnx.reference loops in Python

EXCLUDED_OPS = {
    *RANDOM_OPS,
    *("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"),  # see test_quantized.py
    *("MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul"),
    *("AsyncNetBarrier", "Expm1", "Log1p"),  # ONNX Runtime has no kernel
}

EXCLUDED_SAMPLES = re.compile(
    r"test_training_dropout(?!_zero)"  # nondeterministic
    r"|accuracy_level=4"  # it rounds its activations
    r"|mvn_zero_variance|logsoftmax_tied_maxima|sce_small_loss|simple_rnn_bidirectional"  # at the limits of float32
)

UNSUPPORTED_PATTERNS = {
    "Attention": "input 6|output [13]|start indices",
    "AveragePool": "pad its input differently",
    "BatchNormalization": "output [12]",
    "Conv": "kernel size is not static",
    "ConvTranspose": "kernel size is not static|shape of 'Y' is not known",
    "Einsum": "diagonal",
    "GridSample": "cubic",
    "GroupQueryAttention": "input 1[26]|output [123]|sliding_window_cache",
    "LayerNormalization": "other than output 0",
    "LinearAttention": "head count is not static",
    "LSTM": "clip, input_forget",
    "MoE": "not known to have the shape",
    "MultiHeadAttention": "start indices",
    "Resize": "tf_crop_and_resize",
    "ScatterElements": "the reduction .* is not supported",
    "ScatterND": "the reduction .* is not supported",
    "SimplifiedLayerNormalization": "other than output 0",
    "Squeeze": "shape of 'o' is not known",
}
"""By op type, the accepted reasons for a sample to have no gradient, possibly only with all dims dynamic."""


def is_checkable(sample):
    """Return False for excluded samples and non-NumPy dtypes, which ONNX's Cast and Identity tests often use."""
    return not re.search(
        "FLOAT[48]|BFLOAT|INT[24]|STRING|identity_(sequence|opt)", sample.name
    ) and not EXCLUDED_SAMPLES.search(sample.name)


def iter_trials(key, unsupported_reasons, use_all_cases):
    """Yield the differentiable trials of all project samples, and of some or all of ONNX's test cases."""

    def iter_differentiable(samples):
        for trial in map(GradientTrial, filter(is_checkable, samples)):
            yield from [trial] if trial.has_slopes else []
            unsupported_reasons.update(trial.unsupported_reasons)

    cases = [
        case for case in group_onnx_cases().get(key, ()) if sum(map(np.size, case.data_sets[0][0])) <= MAX_CASE_ELEMENTS
    ]
    random.Random(0).shuffle(cases)
    project_samples = [sample for sample in (*SAMPLES, *load_project_samples()) if sample.key == key]
    max_cases = None if use_all_cases else 1 if project_samples else 2
    return chain(
        iter_differentiable(project_samples),
        islice(iter_differentiable(filter(None, map(to_runnable_sample, cases))), max_cases),
    )


def check_gradient(key, all_variants=False):
    """Check the first sample in every variant and each other sample in one, unless `all_variants` is set."""
    unsupported_reasons, count, opsets = set(), 0, cycle(random.Random(key[1]).sample(OPSETS, len(OPSETS)))
    for count, trial in enumerate(iter_trials(key, unsupported_reasons, all_variants), 1):
        try:
            trial.check()
            if all_variants or count % 2:
                trial.check_with_dynamic_dims()
            if all_variants or count == 1 or not count % 2:
                for opset in OPSETS if all_variants else [next(opsets)]:
                    trial.check_at_opset(opset)
            if count == 1 and (half := convert_to_float16(trial.sample)):
                GradientTrial(half).check()
        except Exception as error:
            error.add_note(f"in {trial.sample.name}")
            raise
    assert count or GRADIENT_RULES.get(*key) == GradientRule(), "add a sample of this op"
    for reason in unsupported_reasons:
        assert reason.startswith(f"{key[1]} '")
        assert key[1] in UNSUPPORTED_PATTERNS, reason
        assert re.search(UNSUPPORTED_PATTERNS[key[1]], reason), reason


@pytest.mark.parametrize(
    "key",
    sorted(key for key in GRADIENT_RULES.entries if key[1] not in EXCLUDED_OPS),
    ids=lambda key: ".".join(key).lstrip("."),
)
def test_gradient_matches_finite_differences(key, request):
    check_gradient(key, request.config.getoption("all_layouts"))


@pytest.mark.parametrize(
    "wrong_rule",
    [
        GradientRule(lambda call, dy: [dy * call.input(1), dy * call.input(0) * 1.002]),
        GradientRule(lambda call, dy: [dy * call.input(0), dy * call.input(1)]),
        GradientRule(decomposition=lambda call: [call.input(0) + call.input(1)]),
        GradientRule(),
    ],
    ids=["scaled", "swapped", "decomposition", "zero gradient"],
)
def test_wrong_gradient_is_detected(wrong_rule, monkeypatch):
    monkeypatch.setitem(GRADIENT_RULES.entries, ("", "Mul"), wrong_rule)
    with pytest.raises(AssertionError, match="the gradient has the slope"):
        check_gradient(("", "Mul"))


def test_gradient_without_sample_is_detected(monkeypatch):
    monkeypatch.setitem(GRADIENT_RULES.entries, ("example", "Twice"), GradientRule(lambda call, dy: [dy * 2]))
    with pytest.raises(AssertionError, match="add a sample"):
        check_gradient(("example", "Twice"))


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("o = Det(a)", "Det 'o' has no gradient: no gradient is registered"),
        ('o = Einsum<equation="ii->">(a)', "Einsum 'o' has no gradient: .* selects a diagonal"),
        ("o = com.microsoft.Gelu<leak=0.1>(a)", "Gelu 'o' has no gradient: the attribute leak is not supported"),
    ],
)
def test_no_gradient_error_names_the_node(node, message):
    sample = Sample.parse(f"(float[2,2] a) => (float[] y) {{ {node}  y = Neg(o) }}")
    with pytest.raises(NoGradientError, match=message) as raised:
        build_backward_program(sample.model, ["a"], ["y"])
    assert raised.value.node.outputs[0].name == "o"


def test_inactive_op_needs_no_gradient():
    sample = Sample.parse("(float[2,2] a, float[3] w) => (float[3] o) { d = Det(a)  o = Mul(w, d) }")
    result = compute_gradients(sample.model, sample.feeds, ["w"], {"o": np.ones(3)})
    np.testing.assert_allclose(result["w"], np.linalg.det(sample.feeds["a"]), rtol=1e-5)


@pytest.mark.parametrize(
    "text",
    [
        "(float[2,6] a) => (float[] p, float[] o) { p, o = Split<axis=1, num_outputs=2>(a) }",
        """(float[3,4] a, float[3,4] s, float[4] w) => (float[] p, float[] o)
        { p, "", "", o = com.microsoft.SkipSimplifiedLayerNormalization(a, s, w) }""",
        """(float[3,2,2] a, float[1,8,2] w, float[1,8,2] wr) => (float[] o)
        { y, h, o = LSTM<hidden_size=2>(a, w, wr) }""",
    ],
    ids=["Split", "skip", "LSTM"],
)
def test_loss_depends_only_on_secondary_output(text):
    validate_gradients(Sample.parse(text), ["o"])


def test_reduce_prod_gradient_with_zeros():
    sample = Sample.parse("(float[3,3] a) => (float[] o) { o = ReduceProd<axes=[1], keepdims=0>(a) }", 16)
    result = compute_gradients(
        sample.model, {"a": np.array([[2, 3, 4], [0, 3, 4], [0, 0, 4]])}, ["a"], {"o": np.ones(3)}
    )
    np.testing.assert_array_equal(result["a"], [[12, 8, 6], [12, 0, 0], [0, 0, 0]])


def test_dropout_gradient_uses_forward_mask():
    """The gradient of the all-ones factor `b` equals the scaled mask of the forward pass."""
    text = (
        "(float[99] a, float[99] b, bool on) => (float[] o) <float p = {0.25}> { d = Dropout(a, p, on)  o = Mul(d, b) }"
    )
    for is_training, expected in ((True, {0, np.float32(4 / 3)}), (False, {1})):
        feeds = {"a": np.ones(99), "b": np.ones(99), "on": np.array(is_training)}
        result = compute_gradients(Sample.parse(text).model, feeds, ["a", "b"], {"o": np.ones(99)})
        np.testing.assert_allclose(result["a"], result["b"], rtol=1e-6)
        assert set(result["a"]) == expected


def test_barrier_forwards_each_cotangent():
    sample = Sample.parse(
        "(float[2] a, float[3] b) => (float[2] p, float[3] q) { p, q = ai.autoparallel.AsyncNetBarrier(a, b) }"
    )
    sample.model.opset_import.add(domain="ai.autoparallel", version=1)
    result = compute_gradients(sample.model, sample.feeds, ["a", "b"], {"q": np.arange(3)})
    assert (result["a"].tolist(), result["b"].tolist()) == ([0, 0], [0, 1, 2])


NAN_GUARDED_SOFTMAX = """(float[2,3] a, float[2,3] m) => (float[2,3] o) <float zero = {0}>
    { s = Add(a, m)  p = Softmax(s)  lost = IsNaN(p)  o = Where(lost, zero, p) }"""


def test_fully_masked_softmax_row_with_nan_guard_has_zero_gradient():
    sample = Sample.parse(NAN_GUARDED_SOFTMAX, m=[[0, 0, -np.inf], [-np.inf] * 3])
    dy, p = np.arange(6).reshape(2, 3), np.exp(sample.feeds["a"][0]) * [1, 1, 0]
    p /= p.sum()
    result = compute_gradients(sample.model, sample.feeds, ["a"], {"o": dy})
    np.testing.assert_allclose(result["a"], [p * (dy[0] - p @ dy[0]), [0, 0, 0]], atol=1e-6)
