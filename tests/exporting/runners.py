"""Runs exports as a host program would, and compares them with ONNX Runtime on the unsplit model."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from autoparallel.exporting.ranks import build_rank_programs
from autoparallel.exporting.source import ExportSource
from autoparallel.runtime import run_ranks_in_process
from tests.support.graphs import assert_same, run_reference_model
from tests.support.launching import run_with_launcher


def get_names(values):
    return [value.name for value in values]


def assert_matches_reference(actual, model, feeds, min_scale=1e-6):
    expected = run_reference_model(model, feeds)
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_same(actual[name], expected[name], name, min_scale)


class InProcessExport:
    """Runs an export's rank programs on threads, before they are lowered to the op library."""

    def __init__(self, parts):
        with tempfile.TemporaryDirectory() as directory:
            parts.save(directory)
            source = ExportSource.read(Path(directory), len)
            self.mains, self._startups = list(build_rank_programs(source)), source.startups
            for main in self.mains:
                onnx.load_external_data_for_model(main, directory)

    def run(self, feeds):
        results = run_ranks_in_process(list(zip(self.mains, self._startups)), [feeds] * len(self.mains))
        assert not any(results[1:])
        return results[0]

    @property
    def inputs(self):
        return [get_names(main.graph.input) for main in self.mains]

    def list_messages(self):
        """Return the sender and the receiver of every Send."""
        sends = (node for main in self.mains for node in main.graph.node if node.op_type == "Send")
        return [tuple(onnx.helper.get_node_attr_value(node, "group")) for node in sends]


def run_stages(directory, feeds):
    """Run the stage files in order, and return all their outputs."""
    values, outputs = dict(feeds), {}
    for stage in range(len(list(directory.glob("stage*.onnx")))):
        session = ort.InferenceSession(directory / f"stage{stage}.onnx")
        results = session.run(None, {name: values[name] for name in get_names(session.get_inputs())})
        assert outputs.keys().isdisjoint(get_names(session.get_outputs()))
        outputs |= zip(get_names(session.get_outputs()), results)
        values |= outputs
    return outputs


def run_under_mpiexec(directory, rank_count, all_feeds):
    """Return the outputs of rank 0 for each of `all_feeds`, from processes that do not import autoparallel."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        steps = [Path(temporary_directory, f"{step}.npz") for step in range(len(all_feeds))]
        for step, feeds in zip(steps, all_feeds):
            np.savez(step, **feeds)
        result = run_with_launcher(
            "mpi", rank_count, [sys.executable, Path(__file__).with_name("host.py"), directory, *steps]
        )
        assert result.returncode == 0, result.stderr
        return [dict(np.load(step.with_suffix(".out.npz"))) for step in steps]
