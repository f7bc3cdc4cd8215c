"""Training data whose types differ from those of the model's inputs."""

import numpy as np
import pytest

import autoparallel as ap
from autoparallel.errors import InputError
from tests.support.graphs import parse_test_model
from tests.support.training import start_thread_trainer

FEED = {"ids": np.array([1, 5], np.int32), "x": np.full((2, 4), 0.1, np.float16), "labels": np.array([3, -100])}


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    model = parse_test_model("""(int32[B] ids, float16[B,4] x, float16[6,4] w) => (float16[B,4] y) {
        e = Gather(w, ids)  y = Mul(e, x) }""")
    ap.partition(model, 1, train="cross-entropy:y").save(directory := tmp_path_factory.mktemp("step"))
    with start_thread_trainer(directory) as trainer:
        yield trainer


@pytest.mark.parametrize(
    ("name", "dtype"), [("ids", "int64"), ("ids", "uint8"), ("x", "float64"), ("labels", ">i4"), ("labels", "float32")]
)
def test_data_is_converted(trainer, name, dtype):
    assert trainer.step(FEED | {name: FEED[name].astype(dtype)}, 0) == trainer.step(FEED, 0)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("ids", np.array([1, 2**32 + 1])),
        ("x", np.full((2, 4), 1e5)),
        ("x", np.full((2, 4), 2049)),
        ("labels", [1, 1.5]),
        ("labels", np.array([1, np.nan])),
        ("labels", np.array([1, 2**64 - 100], np.uint64)),
    ],
)
def test_lossy_conversion_is_rejected(trainer, name, value):
    with pytest.raises(InputError, match=f"'{name}' is .* cannot represent"):
        trainer.step(FEED | {name: value}, 0)
