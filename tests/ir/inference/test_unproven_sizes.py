"""Shapes after ops that inference does not know, and sizes that can only be estimated."""

import onnx
import pytest

import autoparallel as ap
from autoparallel.errors import InputError
from tests.support.graphs import count_collectives, get_planned_layout, parse_test_model, partition_and_check


def make_model_with_unknown_op(declared, op="Inverse(a)", a="float[B,4,4] a"):
    model = parse_test_model(
        f"({a}, float[4,4] w) => (float[] o) {{ u = com.microsoft.{op}  p = MatMul(u, w)  o = Add(p, a) }}"
    )
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("u", onnx.TensorProto.FLOAT, declared))
    return model


def test_declared_sizes_are_used_after_an_unknown_op():
    parts = partition_and_check(make_model_with_unknown_op(["B", 4, 4]), mesh="dp=2", feeds=[{"B": 1}, {"B": 3}])
    assert get_planned_layout(parts, "o") == "dp,_,_"


@pytest.mark.parametrize("traced", [4, 7])
def test_declared_size_of_a_traced_example_is_ignored(traced):
    partition_and_check(make_model_with_unknown_op([traced, 4, 4]), mesh="dp=2", feeds=[{"B": 3}])


def test_feed_that_contradicts_the_declared_shape_is_rejected():
    model = make_model_with_unknown_op(["B", "B", 4], "CDist(a, b)", "float[B,4] a, float[C,4] b")
    model.graph.value_info[0].CopyFrom(onnx.helper.make_tensor_value_info("u", onnx.TensorProto.FLOAT, ["C", 4]))
    partition_and_check(model, mesh="dp=2", feeds=[{"B": 4, "C": 4}])
    with pytest.raises(InputError, match="the shape that the model declares"):
        partition_and_check(model, mesh="dp=2", feeds=[{"B": 1, "C": 4}])


@pytest.mark.parametrize(
    "scales", ["s = Cast<to=1>(wh)", "two = Cast<to=1>(wi)  s = Concat<axis=0>(wf, two)", "s = Identity(wall)"]
)
def test_resize_shape_is_inferred_from_computed_scales(scales):
    text = f"""(float[B,3,H,5] a, float16[4] wh, int64[2] wi, float[2] wf, float[4] wall) => (float[] o) {{
        {scales}  o = Resize(a, "", s) }}"""
    program = ap.load(parse_test_model(text, wh=[1, 1, 2, 2], wi=[2, 2], wf=[1, 1], wall=[1, 1, 2, 2]))
    assert str(program.facts.infos[program.main_block.outputs[0]].shape) == "(B, 3, 2*H, 10)"


COMPRESS_MODEL = """(float[4096,256] a, bool[4096] c) => (float o) {
    s = Compress<axis=0>(a, c)  t = Transpose(s)  p = MatMul(s, t)
    o = Det(p) }"""


def test_estimated_size_is_reported_and_does_not_alone_exceed_the_memory_limit():
    summary = ap.partition(parse_test_model(COMPRESS_MODEL), "2", memory_limit="8 MiB").summary
    assert summary.assumptions == ["a guess of 4096 for dim 0 of 's'"]
    assert "were guessed" in summary.warnings[0]
    with pytest.raises(ap.AutoParallelError, match="does not fit"):
        ap.partition(parse_test_model(COMPRESS_MODEL), "2", memory_limit="1 MiB")


def test_attribute_at_its_default_does_not_force_replication():
    text = """(float[B,6,4] a, float[6,1,3] w) => (float[] o, float[] state) {{
        o, state = com.microsoft.CausalConvWithState<input_channels={}, ndim=1>(a, w) }}"""
    assert not count_collectives(partition_and_check(text.format(0), "a=x,_,_", feeds=[{"B": 3}]))
    assert (
        "input_channels"
        in ap.partition(parse_test_model(text.format(6)), "2", plan_only=True).summary.replicated[0].reason
    )


def test_rank_of_adapter_inputs_is_not_taken_for_the_batch_dim():
    text = """(float[B,8] a, float[8,R] down1, float[R,8] up1, float[8,R] down2, float[R,8] up2) => (float[B,8] o) {
        p = MatMul(a, down1)  q = MatMul(p, up1)  r = MatMul(q, down2)  o = MatMul(r, up2) }"""
    parts = partition_and_check(text, mesh="dp=2", feeds=[{"B": 3, "R": 2}])
    assert (get_planned_layout(parts, "a"), count_collectives(parts)) == ("dp,_", {})
