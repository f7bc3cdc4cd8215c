"""Seeded random ops in training."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import autoparallel as ap
from autoparallel.runtime.worker.stateless_random import RANDOM_COUNTER, make_random_ops_stateless
from tests.support.graphs import parse_test_model
from tests.support.training import start_thread_trainer

SIZE = 20_000
DROPOUT_OPERANDS = "ratio = Constant<value=float {0.25}>()  is_training = Constant<value=bool {1}>()"


def sample_output(body, x, counter):
    text = f'<ir_version: 8, opset_import: ["": 16]> main (float[R,N] x) => (float[A,B] y) {{ {body} }}'
    model = onnx.parser.parse_model(text)
    make_random_ops_stateless(model.graph)
    session = ort.InferenceSession(model.SerializeToString())
    return session.run(None, {"x": np.float32(x), RANDOM_COUNTER: np.array(counter)})[0]


@pytest.mark.parametrize(
    ("body", "x", "mean", "variance"),
    [
        (f"{DROPOUT_OPERANDS} y = Dropout<seed=1>(x, ratio, is_training)", np.ones((1, SIZE)), 1, 1 / 3),
        ("y = Bernoulli<seed=1.0>(x)", np.full((1, SIZE), 0.2), 0.2, 0.16),
        ("y = RandomUniformLike<seed=1.0, low=1.0, high=4.0>(x)", np.ones((1, SIZE)), 2.5, 0.75),
        (f"y = RandomUniform<seed=1.0, shape=[1,{SIZE}]>()", [[0]], 0.5, 1 / 12),
        ("y = RandomNormalLike<seed=1.0, mean=3.0, scale=2.0>(x)", np.ones((1, SIZE)), 3, 4),
        (f"y = RandomNormal<seed=1.0, shape=[1,{SIZE}]>()", [[0]], 0, 1),
        (f"m = Multinomial<seed=1.0, sample_size={SIZE}>(x)  y = Cast<to=1>(m)", np.log([[1, 2, 7]]), 1.6, 0.44),
    ],
)
def test_samples_have_expected_distribution_and_are_uncorrelated(body, x, mean, variance):
    first, repeated, second = (sample_output(body, x, counter) for counter in (0, 0, 1))
    assert first.shape == (1, SIZE)
    np.testing.assert_array_equal(first, repeated)
    assert first.mean() == pytest.approx(mean, abs=4 * (variance / SIZE) ** 0.5)
    assert first.var() == pytest.approx(variance, rel=0.05)
    for other in (second, np.roll(first, 1), np.roll(second, 1), sample_output(body.replace("seed=1", "seed=2"), x, 0)):
        assert abs(np.corrcoef(first, other)[0, 1]) < 4 / SIZE**0.5


@pytest.mark.parametrize(
    "body",
    [
        """count = Constant<value=int64 {3}>()  go = Constant<value=bool {1}>()
            y = Loop(count, go) <body = body (int64 i, bool c) => (bool d, float[4] r)
            { d = Identity(c)  r = RandomUniform<seed=1.0, shape=[4]>() }>""",
        """y = Scan(x) <num_scan_inputs=1, body = body (float[N] row) => (float[N] r)
            { r = RandomUniformLike<seed=1.0>(row) }>""",
    ],
)
def test_each_iteration_samples_different_numbers(body):
    assert len(np.unique([sample_output(body, np.ones((3, 4)), counter) for counter in (0, 1)])) == 24


def test_resumed_run_on_another_mesh_has_the_losses_of_an_uninterrupted_run(tmp_path):
    text = f"""(float[B,64] x, float[64,64] w) => (float[B,64] y) {{ {DROPOUT_OPERANDS}  h = MatMul(x, w)
        noise = RandomNormalLike<seed=2.0>(h)  s = Add(h, noise)  y = Dropout<seed=5>(s, ratio, is_training) }}"""
    for mesh in ("1", "dp=2"):
        ap.partition(parse_test_model(text), mesh, train="mse:y").save(tmp_path / mesh)
    feed = dict.fromkeys(("x", "target"), np.ones((5, 64), np.float32))
    with start_thread_trainer(tmp_path / "1") as trainer:
        expected = [trainer.step(feed, 0) for _ in range(3)]
    assert len(set(expected)) == 3
    with start_thread_trainer(tmp_path / "1") as trainer:
        losses = [trainer.step(feed, 0)]
        assert trainer.evaluate(feed) == trainer.evaluate(feed)
        trainer.save(tmp_path / "saved")
    with ap.Trainer(tmp_path / "dp=2", checkpoint=tmp_path / "saved", threads=1, executor="native") as trainer:
        for _ in range(2):
            trainer.evaluate(feed)
            losses.append(trainer.step(feed, 0))
    assert losses == pytest.approx(expected, rel=1e-5)
