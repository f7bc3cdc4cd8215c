import numpy as np
import pytest

from autoparallel.runtime.worker.ort_sessions import OrtSessionFactory
from tests.support.graphs import parse_test_model


@pytest.mark.parametrize(("seed", "is_equal"), [("", False), (", seed=3.0", True)])
def test_two_sessions_generate_equal_numbers_only_with_a_seed(seed, is_equal):
    text = f"() => (float[8] o) {{ o = RandomUniform<shape=[8]{seed}>() }}"
    first, second = (OrtSessionFactory().create_session(parse_test_model(text)).run(None, {})[0] for _ in range(2))
    assert np.array_equal(first, second) == is_equal


def test_a_dropout_of_an_opset_without_seeds_still_opens():
    session = OrtSessionFactory().create_session(
        parse_test_model("(float[2] a) => (float[2] o) { o = Dropout(a) }", 11)
    )
    assert session.run(None, {"a": np.ones(2, np.float32)})[0].tolist() == [1, 1]
