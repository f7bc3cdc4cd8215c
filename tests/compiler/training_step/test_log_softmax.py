"""Losses whose decomposed forms are infinite in ONNX Runtime, and finite in PyTorch."""

import numpy as np
import pytest

from tests.support.graphs import parse_test_model
from tests.support.training import TrainingTask, assert_trains_like_pytorch

LOGITS = [[-20, 20, 0], [0.5, -30, 120]]
CONSTANTS = (
    "<float one = {1}, float half = {0.5}, float epsilon = {1e-12}, int64[1] last = {-1}, int64[2] shape = {-1,3}>"
)


def build_task(body, forward, loss="loss", logits=LOGITS, **feed):
    output = "float loss" if loss == "loss" else "float[B,3] y"
    ending = "loss = ReduceMean<keepdims=0>(y)" if loss == "loss" else ""
    text = f"(float[B,2] x, float[2,3] w) => ({output}) {CONSTANTS} {{ h = MatMul(x, w)  {body}  {ending} }}"
    return TrainingTask(parse_test_model(text, w=logits), loss, forward, [{"x": np.eye(2, dtype=np.float32), **feed}])


@pytest.mark.parametrize(
    ("body", "function"),
    [
        ("s = Sigmoid(h)  y = Log(s)", lambda ops, h: ops.logsigmoid(h)),
        ("s = Sigmoid(h)  r = Reshape(s, shape)  y = Log(r)", lambda ops, h: ops.logsigmoid(h)),
        ("s = Sigmoid(h)  c = Sub(one, s)  y = Log(c)", lambda ops, h: ops.logsigmoid(-h)),
        ("s = Sigmoid(h)  r = Flatten(s)  c = Sub(one, r)  y = Log(c)", lambda ops, h: ops.logsigmoid(-h)),
        ("s = Sigmoid(h)  n = Neg(s)  c = Add(n, one)  y = Log(c)", lambda ops, h: ops.logsigmoid(-h)),
        ("s = Sigmoid(h)  c = Add(s, epsilon)  y = Log(c)", lambda ops, h: (h.sigmoid() + 1e-12).log()),
        ("e = Exp(h)  c = Add(one, e)  y = Log(c)", lambda ops, h: ops.softplus(h)),
        ("s = Softplus(h)  y = Log(s)", lambda ops, h: ops.softplus(h).log()),
        ("s = Softmax(h)  y = Log(s)", lambda ops, h: h.log_softmax(-1)),
    ],
)
def test_logarithm_of_saturated_activation(body, function):
    assert_trains_like_pytorch(
        build_task(body, lambda torch, values: function(torch.nn.functional, values.x @ values.w).mean())
    )


@pytest.mark.parametrize(
    "body",
    [
        "s = ReduceSumSquare(h, last)  y = Sqrt(s)",
        "q = Mul(h, h)  s = ReduceSum(q, last)  y = Pow(s, half)",
        "y = ReduceL2(h, last)",
    ],
)
def test_norm_of_zero_vector(body):
    assert_trains_like_pytorch(
        build_task(body, lambda torch, values: (values.x @ values.w).norm(dim=-1).mean(), logits=[[0, 0, 0], [1, 2, 3]])
    )


@pytest.mark.parametrize(
    "body",
    [
        "y = Softmax(h)",
        "y = LogSoftmax(h)",
        "s = Softmax(h)  y = Log(s)",
        "l = LogSoftmax(h)  y = Exp(l)",
        "s = Softmax(h)  i = Identity(s)  d = Cast<to=11>(i)  r = Reshape(d, shape)  y = Cast<to=1>(r)",
        "t = Transpose(h)  s = Softmax<axis=0>(t)  y = Transpose(s)",
        """m = ReduceMax<keepdims=0>(x)  c = Greater(m, half)
            y = If<then_branch=a () => (float[B,3] p) { p = Softmax(h) },
            else_branch=b () => (float[B,3] q) { q = Softmax(h) }>(c)""",
    ],
)
def test_cross_entropy_applies_softmax_once(body):
    assert_trains_like_pytorch(
        build_task(body, lambda torch, values: values.x @ values.w, "cross-entropy:y", labels=np.array([0, 1]))
    )


@pytest.mark.parametrize(
    "average",
    [
        "y = Mean(a, b)",
        "s = Add(a, b)  two = Constant<value=float {2}>()  y = Div(s, two)",
        "c = Mul(half, a)  d = Mul(b, half)  y = Sum(c, d, epsilon)",
    ],
)
def test_cross_entropy_of_averaged_probabilities(average):
    def compute_log_probabilities(torch, values):
        logits = values.x @ values.w
        return ((logits.softmax(-1) + (logits * 2).softmax(-1)) / 2).log()

    body = f"a = Softmax(h)  g = Add(h, h)  b = Softmax(g)  {average}"
    assert_trains_like_pytorch(
        build_task(body, compute_log_probabilities, "cross-entropy:y", [[1, 2, 3], [4, 0, 1]], labels=np.array([0, 1]))
    )


def test_scaled_probabilities_are_logits():
    body = "s = Softmax(h)  y = Add(s, s)"
    assert_trains_like_pytorch(
        build_task(
            body,
            lambda torch, values: (values.x @ values.w).softmax(-1) * 2,
            "cross-entropy:y",
            [[1, 2, 3], [4, 0, 1]],
            labels=np.array([0, 1]),
        )
    )


def test_trained_scalar_is_not_treated_as_constant():
    text = """(float[B,2] x, float[2,3] w, float woffset) => (float loss) {
        h = MatMul(x, w)  e = Exp(h)  s = Add(woffset, e)  y = Log(s)  loss = ReduceMean<keepdims=0>(y) }"""
    batches = [{"x": np.eye(2, dtype=np.float32)}]
    task = TrainingTask(
        parse_test_model(text, woffset=1),
        "loss",
        lambda torch, values: (values.woffset + (values.x @ values.w).exp()).log().mean(),
        batches,
    )
    assert_trains_like_pytorch(task, trainable="w*")
