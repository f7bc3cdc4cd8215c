"""Models that amplify rounding are compared in segments, and a wrong partition is traced to its first wrong op."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic

import autoparallel as ap
from autoparallel.verification.instrumented_copies import DirectoryCopy
from tests.support.graphs import make_random_feeds, parse_test_model, run_reference_model
from tests.support.mutants import apply_mutant, generate_mutants, save_unchecked

AMPLIFIER = "p = MatMul({x}, w1)  f = Mul(p, k)  s = Sin(f)  b = Add(s, wb)  {y} = MatMul(b, w2)"
INPUTS = "float[B,64] a, bool c, int64 n, float[64,64] w1, float[64,64] w2, float[64] wb"
SIGNATURE = f"({INPUTS}) => (float[B,64] o) <float k = {{1e5}}>"
BODIES = {
    "main": AMPLIFIER.format(x="a", y="o"),
    "branch": f"""o = If(c) <then_branch = yes () => (float[B,64] t) {{ {AMPLIFIER.format(x="a", y="t")} }},
        else_branch = no () => (float[B,64] t) {{ p = Neg(a)  t = Tanh(p) }}>""",
    "loop": f"""o, all = Loop(n, "", a) <body = step (int64 i, bool go, float[B,64] h)
        => (bool on, float[B,64] t, float[B,64] u) {{
            on = Identity(go)  {AMPLIFIER.format(x="h", y="t")}  u = Neg(t) }}>""",
}


def partition_amplifying_model(body, mesh="dp=2,tp=2", opset=11):
    """Return a model and its parts. The sine of a large number amplifies that number's last bit."""
    model = parse_test_model(f"{SIGNATURE} {{ {BODIES[body]} }}", opset)
    return model, ap.partition(model, mesh, shardings={"w1": "tp,_"})


@pytest.mark.parametrize(("body", "mesh"), [("main", "pp=2,tp=2"), ("branch", "dp=2,tp=2"), ("loop", "dp=2,tp=2")])
def test_correct_partition_passes_at_tight_tolerance(body, mesh, tmp_path):
    model, parts = partition_amplifying_model(body, mesh)
    parts.save(tmp_path)
    report = ap.verify(model, tmp_path, threads=1)
    assert report.ok, report
    assert max(item.end_to_end_error or 0 for item in report.comparisons) > 1e-3
    assert report.errors["o"] < 1e-5
    assert "in segments" in str(report)


@pytest.mark.parametrize(("body", "kind", "op"), [("main", "bias", "Add 'b'"), ("loop", "collective", "Mul 'f'")])
def test_a_wrong_split_is_reported_with_the_first_op_that_differs(body, kind, op, tmp_path):
    model, parts = partition_amplifying_model(body, "tp=2")
    with apply_mutant(next(item for item in generate_mutants(parts) if item.kind == kind)):
        save_unchecked(parts, tmp_path)
    report = ap.verify(model, tmp_path, threads=1)
    assert report.verdict == "failed"
    assert f"The first op that differs is {op}" in str(report)


def test_a_class_may_flip_beside_amplified_floats(tmp_path):
    nodes = "p = MatMul(a, w)  f = Mul(p, k)  s = Sin(f)  i = ArgMax<axis=1>(s)"
    model = parse_test_model(
        f"(float[B,64] a, float[64,64] w) => (float[B,64] s, int64[B,1] i) <float k={{1e5}}> {{{nodes}}}"
    )
    ap.partition(model, "tp=2", shardings={"w": "tp,_"}).save(tmp_path)
    report = ap.verify(model, tmp_path, dims={"B": 3}, threads=1)
    assert report.ok, report


def test_float16_output_does_not_loosen_other_segments(tmp_path):
    def build_model(factor):
        nodes = "p = MatMul(a, w)  f = Mul(p, k)  s = Sin(f)  o = Mul(s, scale)  h = Cast<to=10>(a)"
        constants = f"<float k = {{1e5}}, float value = {{{factor}}}>"
        outputs = "float[3,64] o, float16[3,64] h"
        return parse_test_model(
            f"(float[3,64] a, float[64,64] w) => ({outputs}) {constants} {{ scale = Abs(value) {nodes} }}"
        )

    ap.partition(build_model(1.005), "tp=2", shardings={"w": "tp,_"}).save(tmp_path)
    assert "Mul 'o'" in ap.verify(build_model(1.0), tmp_path, threads=1).first_difference


def test_failed_instrumentation_keeps_verdict(tmp_path, monkeypatch):
    def fail_to_write(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(DirectoryCopy, "write", fail_to_write)
    model, parts = partition_amplifying_model("main", "tp=2")
    parts.save(tmp_path)
    report = ap.verify(model, tmp_path, dims={"B": 3}, threads=1)
    assert report.verdict == "failed" and "Cannot compare in segments. No space left" in str(report)


@pytest.fixture(scope="module")
def quantized_model(tmp_path_factory):
    """A model whose last bias moves the output by less than quantization can."""
    layers = " ".join(f"h{k} = MatMul(v{k}, w{k})  v{k + 1} = Tanh(h{k})" for k in range(2))
    inputs = "float[B,32] v0, float[32,32] w0, float[32,32] w1, float[32] wb"
    text = f"({inputs}) => (float[B,32] o) {{ {layers}  o = Add(v2, wb) }}"
    path = tmp_path_factory.mktemp("quantized") / "model.onnx"
    quantize_dynamic(parse_test_model(text, 17, wb=np.linspace(-0.01, 0.01, 32)), path, reduce_range=True)
    return path


def test_every_mutant_of_quantized_model_is_detected(quantized_model, tmp_path):
    parts = ap.partition(quantized_model, 2)
    mutant_by_kind = {item.kind: item for item in generate_mutants(parts)}
    assert len(mutant_by_kind) == 3
    for mutant in mutant_by_kind.values():
        with apply_mutant(mutant):
            save_unchecked(parts, tmp_path)
        assert ap.verify(quantized_model, tmp_path, dims={"B": 3}, threads=1).verdict == "failed", mutant


def test_small_quantized_difference_is_inconclusive_without_model(quantized_model, tmp_path):
    model = onnx.load(quantized_model)
    ap.partition(model, 2).save(tmp_path)
    feeds = make_random_feeds(model, B=3)
    expected = {"o": run_reference_model(model, feeds)["o"] + np.float32(0.01)}
    assert ap.verify(None, tmp_path, inputs=feeds, expected=expected).verdict == "inconclusive"
