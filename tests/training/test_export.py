import shutil

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import autoparallel as ap
from autoparallel.errors import InputError
from autoparallel.training import source
from tests.support.graphs import parse_test_model
from tests.support.training import (
    assert_trains_like_pytorch,
    build_training_task,
    compute_reference_loss,
    create_mlp_task,
    export_model,
    get_weights,
    start_thread_trainer,
)


@pytest.fixture
def data_file_export(monkeypatch):
    monkeypatch.setattr(source, "MAX_EMBEDDED_BYTES", 0)


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_export_differs_from_source_only_in_weights(task, step_directory):
    with start_thread_trainer(step_directory) as trainer:
        assert export_model(trainer) == task.model
        trainer.step(task.batches[0], 0.1)
        model, loss = export_model(trainer), trainer.step(task.batches[1], 0)
    assert loss == pytest.approx(compute_reference_loss(model, task.loss, task.batches[1]), rel=1e-5)
    for old, new in zip(task.model.graph.initializer, model.graph.initializer, strict=True):
        assert new.raw_data != old.raw_data
        new.raw_data = old.raw_data
    assert model == task.model


def test_weights_in_branches_and_constant_nodes_are_exported():
    text = """(float[B,8] x, bool c, float[8,8] w0, float[8,8] w1) => (float[B,8] y) { h = MatMul(x, w0)
        y = If<then_branch=yes () => (float[B,8] p) { p = MatMul(h, w1) },
               else_branch=no () => (float[B,8] q) { t = Tanh(h)  q = MatMul(t, w1) }>(c) }"""
    sizes = [{"B": 3, "c": True}, {"B": 2, "c": False}]
    task = build_training_task(
        text,
        lambda torch, values: (values.x @ values.w0 if values.c else torch.tanh(values.x @ values.w0)) @ values.w1,
        sizes=sizes,
    )
    graph = task.model.graph
    for branch in graph.node[-1].attribute:
        branch.g.initializer.append(graph.initializer[1])
    graph.node.insert(0, helper.make_node("Constant", [], ["w0"], value=graph.initializer[0]))
    del graph.initializer[:]
    assert_trains_like_pytorch(task)


@pytest.mark.parametrize("name", ["tuned.onnx", "source"])
def test_export_with_data_file_is_self_contained(tmp_path, data_file_export, name):
    task = create_mlp_task()
    expected = compute_reference_loss(task.model, task.loss, task.batches[0])
    for subdirectory in ("original", "out"):
        (tmp_path / subdirectory).mkdir()
    onnx.save(create_mlp_task().model, tmp_path / "original/model.onnx", save_as_external_data=True, size_threshold=0)
    ap.partition(tmp_path / "original/model.onnx", 1, train=task.loss, freeze="wu0").save(tmp_path / "step")
    shutil.rmtree(tmp_path / "original")
    with start_thread_trainer(tmp_path / "step") as trainer:
        assert trainer.step(task.batches[0], 0.01) == pytest.approx(expected)
        trainer.export(tmp_path / "out" / name)
        loss = trainer.step(task.batches[0], 0)
    shutil.rmtree(tmp_path / "step")
    assert list_names(tmp_path / "out") == [name, f"{name}.data"]
    assert (tmp_path / "out" / name).stat().st_size < 4096
    assert compute_reference_loss(onnx.load(tmp_path / "out" / name), task.loss, task.batches[0]) == pytest.approx(loss)


@pytest.mark.parametrize("max_embedded_bytes", [0, 1 << 30])
def test_int4_weights_are_exported_unchanged(tmp_path, monkeypatch, max_embedded_bytes):
    monkeypatch.setattr(source, "MAX_EMBEDDED_BYTES", max_embedded_bytes)
    text = """(float[B,64] x, int4[64,65] w, float ws, float[65] wb) => (float[B,65] y) {
        d = DequantizeLinear(w, ws)  h = MatMul(x, d)  y = Add(h, wb) }"""
    model = parse_test_model(text, w=np.random.default_rng(0).integers(-8, 8, (64, 65)))
    ap.partition(model, 1, train="mse:y").save(tmp_path)
    with start_thread_trainer(tmp_path) as trainer:
        actual = export_model(trainer).graph.initializer[0]
    np.testing.assert_array_equal(numpy_helper.to_array(actual), numpy_helper.to_array(model.graph.initializer[0]))


def test_export_replaces_only_previous_export(task, step_directory, tmp_path, data_file_export):
    target, unrelated = tmp_path / "tuned.onnx", tmp_path / "tuned.onnx.data"
    unrelated.write_text("notes")
    with start_thread_trainer(step_directory) as trainer:
        for data in ("1", "2", "1"):
            trainer.step(task.batches[0], 0.1)
            trainer.export(target)
            assert list_names(tmp_path) == ["tuned.onnx", f"tuned.onnx.{data}.data", "tuned.onnx.data"]
        np.testing.assert_equal(get_weights(onnx.load(target)), get_weights(export_model(trainer)))
    assert unrelated.read_text() == "notes"


def test_failed_export_keeps_previous_export(task, step_directory, tmp_path, data_file_export, monkeypatch):
    def raise_disk_full(array):
        raise OSError(28, "No space left on device")

    with start_thread_trainer(step_directory) as trainer:
        trainer.export(tmp_path / "tuned.onnx")
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        trainer.step(task.batches[0], 0.1)
        monkeypatch.setattr("autoparallel.training.model_files.iter_chunks", raise_disk_full)
        with pytest.raises(InputError, match="No space left"):
            trainer.export(tmp_path / "tuned.onnx")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_conflicting_target_is_rejected(step_directory, tmp_path):
    np.savez(tmp_path / "data.npz", x=[1])
    (tmp_path / "notes").write_text("notes")
    targets = {
        tmp_path: "is a directory",
        tmp_path / "absent/tuned.onnx": "does not exist",
        tmp_path / "data.npz": "not an ONNX model",
        tmp_path / "notes": "not an ONNX model",
        tmp_path / "tuned.json": "an export is binary",
        step_directory / "source.onnx": "a file of the directory that is being trained",
    }
    with start_thread_trainer(step_directory) as trainer:
        for target, error in targets.items():
            with pytest.raises(InputError, match=error):
                trainer.export(target)
    assert list_names(tmp_path) == ["data.npz", "notes"]


def test_corrupt_source_is_rejected(step_directory, tmp_path):
    copy = shutil.copytree(step_directory, tmp_path / "copy")
    data = bytearray((copy / "source.data").read_bytes())
    data[100] ^= 1
    (copy / "source.data").write_bytes(data)
    with pytest.raises(InputError, match=r"source\.data"):
        ap.Trainer(copy)
