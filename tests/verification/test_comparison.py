import math

import numpy as np
import pytest

from autoparallel.verification.comparison import compare, compare_random
from autoparallel.verification.tolerance import DEFAULT

NAN, INF = math.nan, math.inf


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([1001.0, 0.0], [1000.0, 0.0], 1e-3),
        ([2e-9], [1e-9], 1.0),
        ([1e-6], [0.0], 1e-6),
        ([NAN, -INF, 3.0], [NAN, -INF, 2.0], 0.5),
        ([NAN], [1.0], INF),
        ([1.0], [NAN], INF),
        ([INF], [-INF], INF),
        ([1.0, 1.0], [[1.0, 1.0]], INF),
        ([1], [1.0], INF),
        ([2**60 + 1], [2**60], INF),
        (["a"], ["b"], INF),
        ([], [], 0.0),
    ],
)
def test_error_is_relative_and_mismatch_is_infinite(actual, expected, error):
    assert compare("", "y", np.array(actual), np.array(expected), DEFAULT).error == pytest.approx(error)


def test_sequences_maps_and_optionals_are_compared_item_by_item():
    first, second = np.array([1.0]), np.array([2.0])
    assert compare("", "y", [first, first], [first, second], DEFAULT).error == 0.5
    assert compare("", "y", [{"a": 1.0}], [{"a": 2.0}], DEFAULT).error == 0.5
    assert compare("", "y", None, None, DEFAULT).ok
    assert not compare("", "y", [first], [first, first], DEFAULT).ok
    assert not compare("", "y", {"b": 1.0}, {"a": 1.0}, DEFAULT).ok
    assert not compare("", "y", None, first, DEFAULT).ok


def test_a_random_output_must_keep_the_dims_that_are_not_random():
    samples = [np.zeros((2, 5)), np.ones((2, 7))]
    assert compare_random("", "y", np.ones((2, 9)), samples, DEFAULT).error is None
    assert not compare_random("", "y", np.ones((1, 5)), samples, DEFAULT).ok


@pytest.mark.parametrize("masked_logits", [[-1e9], [-500], [-1e4] * 50, [-3e38, -1e9, -1e4]])
def test_masked_logits_do_not_set_scale(masked_logits):
    assert (
        compare("", "y", np.array([*masked_logits, 1, 3.0]), np.array([*masked_logits, 1, 2.0]), DEFAULT).error == 0.5
    )


def test_large_values_that_are_no_outliers_set_the_scale():
    assert compare("", "y", np.array([4000, 100, 1.0]), np.array([4000, 100, 0.0]), DEFAULT).error == 1 / 4000


def test_error_in_zeros_of_mask_is_detected():
    assert compare("", "y", np.array([-1e9, 0.5]), np.array([-1e9, 0]), DEFAULT).error == 0.5
