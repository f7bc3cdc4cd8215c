"""A training step beyond the planned sizes gets more micro-batches, or is rejected."""

import numpy as np
import pytest

import autoparallel as ap
from autoparallel.errors import MemoryLimitError
from tests.support.graphs import make_random_feeds, parse_test_model
from tests.support.training import start_thread_trainer

MLP = """(float[b,n,16] x, float[16,256] w1, float[256,16] w2) => (float[b,n,16] y) {{
    h = MatMul(x, w1)  g = Softmax<axis={}>(h)  y = MatMul(g, w2) }}"""
INDEPENDENT, DEPENDENT = parse_test_model(MLP.format(-1)), parse_test_model(MLP.format(0))


def start_trainer(directory, model, mesh, **options):
    ap.partition(model, mesh, train="mse:y", optimizer="sgd", dims={"b": 2, "n": 16}, **options).save(directory)
    return start_thread_trainer(directory)


def make_feed(row_count, length):
    x = make_random_feeds(INDEPENDENT, b=row_count, n=length)["x"]
    return {"x": x, "target": np.tanh(x)}


def test_step_gets_more_micro_batches_and_the_same_gradient(tmp_path):
    feed = make_feed(21, 64)
    with start_trainer(tmp_path / "unlimited", INDEPENDENT, "1") as trainer:
        expected = [(trainer.step(feed, 10.0), trainer.gradient_norm) for _ in range(2)]
    with start_trainer(tmp_path / "limited", INDEPENDENT, "dp=2", memory_limit="1.5MiB") as trainer:
        assert len(trainer._batches.split(make_feed(2, 16))) == 1
        assert 1 < len(trainer._batches.split(feed)) < 11
        with pytest.raises(MemoryLimitError, match=r"b=2, n=4096(.|\n)*one row on each replica"):
            trainer.step(make_feed(2, 4096), 10.0)
        actual = [(trainer.step(feed, 10.0), trainer.gradient_norm) for _ in range(2)]
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_plan_does_not_accumulate_if_only_that_exceeds_the_limit(tmp_path):
    def predict_peak(**options):
        parts = ap.partition(INDEPENDENT, "1", train="mse:y", optimizer="sgd", dims={"b": 2, "n": 16}, **options)
        return parts.summary.peak_bytes

    limit = predict_peak(memory_limit="1GiB", micro_batches=1) + 1
    assert predict_peak() < limit < predict_peak(memory_limit="1GiB")
    with start_trainer(tmp_path, INDEPENDENT, "1", memory_limit=limit, recompute=False) as trainer:
        trainer.step(make_feed(2, 16), 1.0)
        with pytest.raises(MemoryLimitError, match="one micro-batch"):
            trainer.step(make_feed(4, 16), 1.0)
        assert trainer.steps == 1


@pytest.mark.parametrize(("model", "options"), [(DEPENDENT, {}), (INDEPENDENT, {"micro_batches": 1})])
def test_step_that_cannot_be_split_is_rejected(tmp_path, model, options):
    with start_trainer(tmp_path, model, "1", memory_limit="1.5MiB", **options) as trainer:
        with pytest.raises(MemoryLimitError, match="b=21, n=64"):
            trainer.step(make_feed(21, 64), 1.0)
        trainer.step(make_feed(2, 16), 1.0)
        assert trainer.steps == 1
