"""An export destroys no source and no other model's data, and a directory is exported as one."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

import autoparallel as ap
from autoparallel.errors import AutoParallelError, InputError
from autoparallel.training import source
from tests.support.graphs import parse_test_model
from tests.support.training import create_mlp_task, export_model, get_weights, start_thread_trainer

KILLED_EXPORT = """
import os, pathlib, sys
import onnx
from autoparallel.training.model_files import write_model

replace, remaining = pathlib.Path.replace, [int(sys.argv[2])]

def replace_then_exit(path, target):
    if remaining[0]:
        replace(path, target)
    remaining[0] -= 1
    if remaining[0] <= 0:
        os._exit(9)

pathlib.Path.replace = replace_then_exit
model = onnx.load(sys.argv[1])
tensors = [(proto, onnx.numpy_helper.to_array(proto)) for proto in model.graph.initializer]
write_model(pathlib.Path(sys.argv[1]), model, tensors, with_data_file=True)
"""


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def data_file_export(monkeypatch):
    monkeypatch.setattr(source, "MAX_EMBEDDED_BYTES", 0)


@pytest.mark.parametrize("options", [{}, {"lora": 2}])
def test_source_model_is_never_replaced(tmp_path, options):
    task, original = create_mlp_task(), tmp_path / "original"
    original.mkdir()
    onnx.save(task.model, original / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    ap.partition(original / "model.onnx", 1, train=task.loss, **options).save(tmp_path / "step")
    moved = original.rename(tmp_path / "moved")
    (tmp_path / "link").symlink_to(moved)
    (moved / "symbolic.onnx").symlink_to("model.onnx")
    os.link(moved / "model.onnx", moved / "hard.onnx")
    expected = read_files(moved)
    with start_thread_trainer(tmp_path / "step") as trainer:
        trainer.step(task.batches[0], 0.1)
        for name in ("moved/model.onnx", "link/model.onnx", "moved/symbolic.onnx", "moved/hard.onnx"):
            with pytest.raises(InputError, match="is the source model"):
                trainer.export(tmp_path / name)
        with pytest.raises(InputError, match="not an ONNX model"):
            trainer.export(moved / "model.onnx.data")
    assert read_files(moved) == expected


def test_export_before_the_first_step_can_be_replaced(task, step_directory, tmp_path):
    with start_thread_trainer(step_directory) as trainer:
        trainer.export(tmp_path / "tuned.onnx")
        trainer.step(task.batches[0], 0.1)
        trainer.export(tmp_path / "tuned.onnx")
        assert onnx.load(tmp_path / "tuned.onnx") == export_model(trainer) != task.model


@pytest.mark.parametrize(("name", "keep_model"), [("best.onnx", shutil.copy), ("backup", os.rename)])
def test_data_file_of_another_model_is_kept(task, step_directory, tmp_path, data_file_export, name, keep_model):
    target = tmp_path / "tuned.onnx"
    with start_thread_trainer(step_directory) as trainer:
        trainer.export(target)
        keep_model(target, tmp_path / name)
        for _ in range(3):
            trainer.step(task.batches[0], 0.1)
            trainer.export(target)
    np.testing.assert_equal(get_weights(onnx.load(tmp_path / name)), get_weights(task.model))
    assert len(list(tmp_path.iterdir())) == 4


@pytest.mark.parametrize("rename_count", [0, 1, 2])
def test_next_export_removes_the_files_of_a_killed_one(task, step_directory, tmp_path, data_file_export, rename_count):
    target = tmp_path / "tuned.onnx"
    with start_thread_trainer(step_directory) as trainer:
        trainer.step(task.batches[0], 0.1)
        trainer.export(target)
        expected = get_weights(onnx.load(target))
        assert subprocess.run([sys.executable, "-c", KILLED_EXPORT, target, str(rename_count)]).returncode == 9
        np.testing.assert_equal(get_weights(onnx.load(target)), expected)
        trainer.export(target)
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".data", ".onnx"]


@pytest.mark.parametrize("options", [{}, {"lora": 2}])
def test_float16_overflow_is_an_error(tmp_path, options):
    model = parse_test_model("(float16[B,4] x, float16[4,4] w) => (float16[B,4] y) { y = MatMul(x, w) }")
    ap.partition(model, 1, train="mse:y", optimizer="sgd", **options).save(tmp_path / "step")
    with start_thread_trainer(tmp_path / "step") as trainer:
        trainer.step({"x": np.ones((2, 4)), "target": np.full((2, 4), 100.0)}, 1e6)
        with pytest.raises(AutoParallelError, match=r"'w' has reached .* overflows float16"):
            trainer.export(tmp_path / "tuned.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["step"]


@pytest.mark.parametrize("model_path", ["decoder.onnx", "onnx/model.onnx"])
def test_directory_is_exported_with_its_config_and_file_names(task, tmp_path, model_path):
    original, tuned = tmp_path / "original", tmp_path / "tuned"
    (original / model_path).parent.mkdir(parents=True)
    onnx.save(task.model, original / model_path)
    (original / "genai_config.json").write_text(json.dumps({"model": {"decoder": {"filename": model_path}}}))
    (original / "tokenizer.json").write_text("{}")
    ap.partition(original, 1, train=task.loss).save(tmp_path / "step")
    with start_thread_trainer(tmp_path / "step") as trainer:
        for _ in range(2):
            trainer.step(task.batches[0], 0.1)
            trainer.export(tuned)
        expected = {tuned / path.relative_to(original): content for path, content in read_files(original).items()}
        assert read_files(tuned) == expected | {tuned / model_path: export_model(trainer).SerializeToString()}
        (tuned / "tokenizer.json").write_text("edited")
        errors = {original: "source model", tuned: "differs", tmp_path / "step": "output directory"}
        for target, error in errors.items():
            with pytest.raises(InputError, match=error):
                trainer.export(target)
