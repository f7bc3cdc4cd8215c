"""Files as each format version wrote them. They are never regenerated: every later release must open them.

The directory of a version holds the kinds of file that have that format version. `3` also has a checkpoint that was
written together with its training step.
"""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import autoparallel as ap
from autoparallel.cli import command
from autoparallel.formats.models import find_model_directories
from autoparallel.formats.states import StateSpec
from autoparallel.formats.tables import read_shardings
from autoparallel.runtime import run_in_process
from tests.support.graphs import assert_same, get_planned_layout, parse_test_model
from tests.support.training import get_weights

STORED = Path(__file__).parent
MODEL = "(float[2,8] a, float[8,8] w) => (float[2,8] o) { o = MatMul(a, w) }"


def parametrize_versions(name):
    paths = sorted(STORED.glob(f"[0-9]*/{name}"))
    assert paths, name
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.parent.name)


@parametrize_versions("folder")
def test_output_directory_runs_and_is_explained(path):
    feeds, expected = (np.load(path.with_name(name)) for name in ("in.npz", "out.npz"))
    assert_same(run_in_process(path, dict(feeds))["o"], expected["o"])
    with ap.Session(path, executor="native") as session:
        assert_same(session.run(["o"], dict(feeds))[0], expected["o"])
    assert "AllReduce" in CliRunner().invoke(command, ["explain", str(path)]).stdout


@parametrize_versions("models")
def test_directory_of_models_runs(path):
    directories, arrays = find_model_directories(path), np.load(path.with_suffix(".npz"))
    with ap.Session(directories["encoder"]) as first:
        for name, session in (("encoder", first), ("decoder", first.open(directories["decoder"]))):
            assert_same(session.run(None, {"a": arrays["a"]}), [arrays[name]])


@parametrize_versions("cache")
def test_cache_is_recognized_truncated_and_continued(path):
    """`o` is the negated cache after the step, as ONNX Runtime computes it for the unsplit model."""
    arrays, name = np.load(path.with_suffix(".npz")), "past_key_values.0.key"
    with ap.Session(path) as session:
        assert session.manifest.states == (StateSpec(name, "present.0.key", ("B", 2, "P", 4), 0, (2,)),)
        state = session.tie({"present.*": "past_key_values.*"})
        state.run(None, {"x": arrays["x"], name: np.zeros((2, 2, 0, 4), np.float32)})
        state.truncate(2)
        state.select([1, 0])
        assert_same(state.run(None, {"x": arrays["x"][::-1, 2:]}), [arrays["o"][::-1]])


@pytest.mark.parametrize(("step_version", "checkpoint_version"), [("2", "1"), ("2", "2"), ("3", "3")])
def test_training_resumes_from_a_checkpoint(step_version, checkpoint_version, tmp_path):
    """The checkpoint was saved after the first of three steps. The expected losses and weights are from PyTorch."""
    path, checkpoint = STORED / step_version / "training", STORED / checkpoint_version / "checkpoint"
    batch, expected = (dict(np.load(path.with_name(name))) for name in ("batch.npz", "trained.npz"))
    with ap.Trainer(path, threads=1) as trainer:
        losses = [trainer.step(batch, 0)]
        trainer.load(checkpoint)
        losses += [trainer.step(batch, 0.01) for _ in range(2)]
        trainer.export(tmp_path / "tuned.onnx")
        assert trainer.steps == 3
    actual = {"losses": np.float32(losses), **get_weights(onnx.load(tmp_path / "tuned.onnx"))}
    for name, array in expected.items():
        assert_same(actual[name], array, name)
    assert "adamw, ZeRO-1" in CliRunner().invoke(command, ["explain", str(path)]).stdout


def test_plan_without_backend_defaults_to_mpi():
    explained = CliRunner().invoke(command, ["explain", str(STORED / "1/folder"), "--json"])
    assert json.loads(explained.stdout)["backend"] == "mpi"


@parametrize_versions("shardings.toml")
def test_shardings_are_read(path):
    assert get_planned_layout(ap.partition(parse_test_model(MODEL), 2, shardings=read_shardings(path)), "w") == "_,tp"


@parametrize_versions("cluster.toml")
def test_cluster_is_read(path):
    summary = ap.partition(parse_test_model(MODEL), 2, cluster=path).summary
    assert summary.cluster == "devices of 35 TFLOP/s and 900 GB/s, links of 16 GB/s and 100 us"


def test_device_links_of_version_2_are_read():
    summary = ap.partition(parse_test_model(MODEL), 4, cluster=STORED / "2/cluster.toml", backend="nccl").summary
    assert summary.cluster.endswith("links of 56 GB/s and 10 us inside a host, 12.5 GB/s and 20 us between hosts")


@parametrize_versions("annotated.onnx")
def test_annotated_model_reproduces_its_programs(path):
    parts = ap.partition(path, "pp=2,tp=2")
    assert parts.summary.notes[-1] == "The plan is the one that the model is annotated with."
    assert f"{parts}\n" == path.with_suffix(".txt").read_text()


def test_version_1_falls_back_to_standard_annotations_if_node_order_differs():
    model = onnx.load(STORED / "1/annotated.onnx")
    exact = ap.partition(model, "pp=2,tp=2")
    (entry,) = (prop for prop in model.metadata_props if prop.key == "ai.autoparallel.plan")
    saved = json.loads(entry.value)
    entry.value = json.dumps(saved | {"sites": saved["sites"][::-1]})
    parts = ap.partition(model, "pp=2,tp=2")
    assert "cannot be restored" in parts.summary.warnings[0]
    nodes = model.graph.node
    named = {
        spec.tensor_name
        for node in nodes
        for configuration in node.device_configurations
        for spec in configuration.sharding_spec
    }
    weights = [tensor.name for tensor in model.graph.initializer if tensor.name in named]
    assert any("tp" in get_planned_layout(exact, name) for name in weights)
    assert [get_planned_layout(parts, name) for name in weights] == [
        get_planned_layout(exact, name) for name in weights
    ]
