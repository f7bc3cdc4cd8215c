import onnx_ir as ir
import pytest

import autoparallel as ap
from autoparallel.errors import InputError
from tests.support.graphs import parse_test_model, partition_and_check

BRANCHES = "If(c) <then_branch = t () => (float[4,64] p) { %s }, else_branch = e () => (float[4,64] q) { q = Neg(h) }>"


def build_matmul_model(nodes, opset=21):
    model = parse_test_model(
        f"(float[4,64] a, bool c, float[64,64] w) => (float[4,64] o) {{ h = MatMul(a, w) {nodes} }}", opset
    )
    model.opset_import.add(domain="mine", version=1)
    model.opset_import.add(domain="ai.onnx.preview", version=1)
    return model


@pytest.mark.parametrize(
    ("nodes", "opset", "cause"),
    [
        ("o = Unheard(h)", 21, "No Op registered for Unheard"),
        ("o = Relu<k=1>(h)", 21, "Unrecognized attribute: k"),
        ("o = Gelu(h)", 17, "Gelu"),
        ("o = Add(h, c)", 21, "bool"),
        ("i = Cast<to=12>(h)  j = CumSum(i, c)  o = Cast<to=1>(j)", 21, "CumSum"),
        ("o = " + BRANCHES % "p = Relu<k=1>(h)", 21, "Unrecognized attribute: k"),
        ("o = ai.onnx.preview.Unheard(h)", 21, "Unheard"),
        ("o = Relu(h)", 99, "99"),
    ],
)
def test_unloadable_model_is_rejected(nodes, opset, cause):
    with pytest.raises(InputError, match=f"cannot load the model, split or not: .*{cause}"):
        ap.partition(build_matmul_model(nodes, opset), 2)


@pytest.mark.parametrize(
    "nodes",
    [
        "m = mine.Op(h)  o = Relu(m)",
        "o = com.microsoft.OfAnotherBuild(h)",
        "o = " + BRANCHES % "m = mine.Op(h) p = Abs(m)",
    ],
)
def test_custom_ops_are_not_checked(nodes):
    assert not ap.partition(build_matmul_model(nodes), 2).summary.warnings


def test_gpu_only_op_gives_warning():
    model = build_matmul_model("b = Cast<to=16>(h)  e = Erf(b)  o = Cast<to=1>(e)")
    (warning,) = ap.partition(model, 2).summary.warnings
    assert "--provider" in warning and "Erf" in warning


def test_program_corrupted_by_pass_is_rejected():
    class Corrupt(ap.Pass):
        name = "corrupt"

        def run(self, parts):
            next(node for node in parts[1].main_block if node.op_type == "Relu").attributes.add(ir.AttrInt64("k", 1))
            return True

    with pytest.raises(ap.AutoParallelError, match=r"cannot load the program of rank 1: .*Relu"):
        ap.partition(build_matmul_model("o = Relu(h)"), 2, passes=[Corrupt()])


def test_large_split_sizes_stay_inline_for_shape_inference():
    results = ", ".join(f"o{index}" for index in range(200))
    text = f"(float[2,200] a, int64[200] w) => (float[2,1] o0) {{ {results} = Split<axis=1>(a, w) }}"
    partition_and_check(parse_test_model(text, w=[1] * 200), "a=x,_")


def test_no_weight_is_read(monkeypatch):
    monkeypatch.setattr(
        "autoparallel.partitioner.weights.WeightShard._materialize", lambda _: pytest.fail("a weight is read")
    )
    ap.partition(build_matmul_model("o = Relu(h)"), 2)
