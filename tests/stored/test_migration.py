"""Outputs of format versions 1 and 2, whose rank programs encode in names what is now in `metadata_props`."""

from pathlib import Path

import numpy as np
import pytest

import autoparallel as ap
from autoparallel.exporting.source import ExportSource
from autoparallel.formats.assumptions import AssumptionError
from autoparallel.formats.metadata import WIRE_TYPE
from autoparallel.onnx_graph.traversal import get_metadata
from autoparallel.runtime import run_in_process

VERSION_1, VERSION_2 = (Path(__file__).parent / version / "metadata" for version in "12")


def test_compressed_collective_sends_float16():
    """The model is `a @ [[1, 1, 1, 1], [0, 0, 0, 0]]` in float32, and 2049 is 2048 in float16."""
    results = run_in_process(VERSION_1 / "compressed", {"a": np.full((64, 2), 2049, np.float32)})
    assert set(results["o"].flat) == {2048}


def test_export_reads_migrated_programs():
    for main in ExportSource.read(VERSION_1 / "compressed", lambda step: None).mains:
        assert [get_metadata(node, WIRE_TYPE) for node in main.graph.node if node.domain] == ["FLOAT16"]


def test_partial_sum_is_not_rounded_between_iterations():
    """A loop adds `a @ [[300], [-299]]` to `b`. Each rank's term overflows float16."""
    feeds = {"n": np.array(3), "a": np.float16([[300, 300]]), "b": np.float16([[0]])}
    assert run_in_process(VERSION_1 / "partial", feeds)["o"].item() == 900


def test_cast_of_the_partitioner_does_not_round():
    """The model casts the float16 mean of `a * a` to float32."""
    results = run_in_process(VERSION_1 / "mean", {"a": np.full((2, 4), 300, np.float16)})
    assert set(results["o"].flat) == {90000}


@pytest.mark.parametrize("executor", ["native", "segments"])
def test_broken_assumption_is_reported(executor):
    """The model returns the shape of a loop's scan output."""
    a = np.zeros((3, 8), np.float32)
    with ap.Session(VERSION_1 / "assumption", executor=executor) as session:
        assert session.run(None, {"n": np.array(2), "a": a})[0].tolist() == [2, 3, 8]
        with pytest.raises(AssumptionError, match="the plan assumes that Loop 'last' makes a trip"):
            session.run(None, {"n": np.array(0), "a": a})


def test_master_weight_is_rounded():
    """The model is `x @ [[2048, 2048]]` in float16. A step moves each master by 0.2, which rounding undoes."""
    batch = {"x": np.float16([[1]]), "target": np.float32([[0, 0]])}
    with ap.Trainer(VERSION_2 / "master", threads=1) as trainer:
        assert [trainer.step(batch, 1e-4) for _ in range(2)] == [2048**2] * 2
