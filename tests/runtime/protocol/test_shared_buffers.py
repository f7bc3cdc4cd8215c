"""Large outputs are in shared buffers that the workers reuse. A returned result must never change."""

import os

import numpy as np
import pytest

import autoparallel as ap
from tests.support.programs import assert_same, make_numbers, parse_program, write_output_directory

WIDTH = 40_001


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    """The manifest predicts the shape of `y` correctly, and that of `z` incorrectly."""
    main = parse_program("g (float[b,n] x) => (float[b,n] y, float[c,n] z) { y = Neg(x) z = Concat<axis=0>(x, x) }")
    spec = ("float32", ("B", WIDTH), "_,tp")
    with ap.Session(
        write_output_directory(tmp_path_factory.mktemp("f"), [main] * 2, [("x", *spec)], [("y", *spec), ("z", *spec)])
    ) as session:
        yield session


def test_retained_results_keep_their_values(session):
    feeds = [make_numbers(rows, WIDTH, seed=seed) for seed, rows in enumerate([2, 2, 9, 1, 2, 2, 30])]
    results = [session.run(None, {"x": x}) for x in feeds]
    assert_same(results, [[-x, np.vstack([x, x])] for x in feeds])
    assert not results[0][0].flags.owndata


def test_a_view_retains_its_buffer_and_a_write_stays_private(session):
    x = make_numbers(2, WIDTH)
    row = session.run(["y"], {"x": x})[0][1]
    for step in range(4):
        (y,) = session.run(["y"], {"x": x + step})
        assert_same(y, -(x + step))
        y[...] = 99
    assert_same(row, -x[1])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_keeps_its_copy(session):
    x = make_numbers(2, WIDTH)
    (y,) = session.run(["y"], {"x": x})
    read_descriptor, write_descriptor = os.pipe()
    if (child := os.fork()) == 0:
        os.read(read_descriptor, 1)
        os._exit(int(not np.array_equal(y, -x)))
    del y
    session.run(["y"], {"x": x + 1})
    os.write(write_descriptor, b".")
    assert os.waitpid(child, 0)[1] == 0
