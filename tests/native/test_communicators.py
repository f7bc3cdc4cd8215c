"""A network error under NCCL, simulated by the mock, fails the step without a timeout and never returns its garbage."""

import pytest

import autoparallel as ap
from tests.support import builds
from tests.support.graphs import assert_same, make_random_feeds, parse_test_model, run_reference_model

OPTIONS = {"backend": "nccl", "provider": "cpu", "threads": 1, "timeout": None}
MODEL = parse_test_model("(float[B,8] x, float[8,4] w) => (float[B,4] y) { y = MatMul(x, w) }")


@pytest.fixture
def error_trigger(tmp_path, monkeypatch):
    path = tmp_path / "fault"
    for name, value in {**builds.build_with_nccl_mock(), "NCCL_MOCK_FAULT_FILE": str(path)}.items():
        monkeypatch.setenv(name, value)
    return path


@pytest.mark.parametrize("weight_layout", ["x,_", "_,x"], ids=["error at the end", "host blocked in a copy"])
def test_network_error_fails_one_step_and_the_session_recovers(error_trigger, tmp_path, weight_layout):
    ap.partition(MODEL, "x=2", shardings={"w": weight_layout, "y": "_,_"}, plan="propagate").save(tmp_path / "out")
    feeds = make_random_feeds(MODEL, B=3)
    with ap.Session(tmp_path / "out", **OPTIONS) as session:
        session.run(None, feeds)
        error_trigger.touch()
        with pytest.raises(ap.AutoParallelError, match="NCCL failed: remote error"):
            session.run(None, feeds)
        error_trigger.unlink()
        assert_same(session.run(None, feeds)[0], run_reference_model(MODEL, feeds)["y"])


def test_network_error_fails_a_training_step(error_trigger, tmp_path):
    ap.partition(MODEL, "dp=2", train="mse:y").save(tmp_path / "step")
    batch = make_random_feeds(MODEL, B=4)
    batch["target"] = batch["x"][:, :4]
    with ap.Trainer(tmp_path / "step", **OPTIONS) as trainer:
        trainer.step(batch, learning_rate=0.1)
        error_trigger.touch()
        with pytest.raises(ap.AutoParallelError, match="NCCL failed: remote error"):
            trainer.step(batch, learning_rate=0.1)
        assert trainer.steps == 1
