"""Upgrading a model to the minimum opset of the gradient rules preserves its results."""

import onnx
import onnx_ir as ir
import pytest

import autoparallel as ap
from autoparallel.autodiff.builder import MIN_OPSET
from autoparallel.compiler.training_step.opset_upgrade import upgrade_opset
from autoparallel.errors import InputError
from tests.support.gradient_oracle import make_ort_runner
from tests.support.graphs import assert_same
from tests.support.onnx_cases import Sample, load_project_samples

IF_MODEL = """(float[B,3,2] a, bool c) => (float[] o) { o = If(c) <
    then_branch = yes () => (float[] p) { u = Unsqueeze<axes=[0]>(a)  p = Softmax<axis=2>(u) },
    else_branch = no () => (float[] q) { q = Unsqueeze<axes=[1]>(a) }> }"""


def create_sample(body, opset=11, inputs="float[B,3,4] a", **values):
    return Sample.parse(f"({inputs}) => (float[] o) {{ {body} }}", opset, B=2, **values)


SAMPLES = [
    create_sample("o = ReduceSum<axes=[0,-1], keepdims=0>(a)"),
    create_sample("o = ReduceSum(a)", 12),
    create_sample("p, o = Split<axis=2, split=[1,3]>(a)", 9),
    create_sample("p, o = Split<axis=2>(a)"),
    create_sample("p = Unsqueeze<axes=[0,4]>(a)  o = Squeeze<axes=[0]>(p)", 10),
    *(
        create_sample(f"o = {name}(a)", 12)
        for name in ("Softmax", "LogSoftmax", "Hardmax", "Softmax<axis=0>", "Softmax<axis=2>")
    ),
    create_sample("p = Softmax(a)  o = Add(p, p)"),
    create_sample("o = Softmax<axis=1>(a)", 13),
    create_sample("o = Dropout<ratio=0.3>(a)", 10),
    create_sample("o = Clip<min=-0.5, max=0.5>(a)", 9),
    create_sample("o = Pad<pads=[0,1,0,0,0,2], value=1.0>(a)", 9),
    create_sample("o = Scatter<axis=1>(a, i, u)", 10, "float[B,3] a, int64[B,1] i, float[B,1] u"),
    create_sample("o = BatchNormalization(a, w, w, w, wv)", 9, "float[B,3,4] a, float[3] w, float[3] wv", wv=[1, 2, 3]),
    create_sample("o = RoiAlign(a, r, i)", 15, "float[B,1,4,4] a, float[1,4] r, int64[1] i", r=[[0, 0, 2, 3]], i=[1]),
    Sample.parse("(float[1,1,2,3] a) => (float[] o) <float[4] s = {1,1,2,2}> { o = Upsample(a, s) }", 9),
    Sample.parse(
        """(float[1,1,2,3] a) => (float[] o) <float[0] none = {}, int64[4] s = {1,1,5,4}>
        { o = Resize<mode="linear">(a, none, none, s) }""",
        11,
    ),
    Sample.parse(IF_MODEL, 11, B=2, c=True),
    *(sample for sample in load_project_samples() if sample.model.opset_import[0].version < MIN_OPSET),
]


def load_and_upgrade(model):
    program = ap.load(model)
    upgrade_opset(program)
    return program


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.key[1])
def test_upgrade_preserves_outputs_and_names(sample):
    program = load_and_upgrade(sample.model)
    assert program.opset == MIN_OPSET
    actual, expected = (make_ort_runner(model)(sample.feeds) for model in (ir.to_proto(program.model), sample.model))
    assert list(actual) == list(expected)
    for name in expected if "Random" not in sample.key[1] else ():
        assert_same(actual[name], expected[name], name)


def test_recent_opset_is_unchanged():
    model = create_sample("o = Softmax(a)", 18).model
    assert onnx.printer.to_text(ir.to_proto(load_and_upgrade(model).model)) == onnx.printer.to_text(
        ir.to_proto(ap.load(model).model)
    )


def test_training_mode_batch_norm_before_opset_14_is_rejected():
    sample = create_sample("o, m, v, sm, sv = BatchNormalization(a, w, w, w, w)", 13, "float[B,3,4] a, float[3] w")
    with pytest.raises(InputError, match="in training mode at opset 13"):
        load_and_upgrade(sample.model)
