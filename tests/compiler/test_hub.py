import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from click.testing import CliRunner

import autoparallel as ap
from autoparallel.cli import command
from autoparallel.errors import InputError
from tests.support.language_models import write_language_model

FILE_NAMES = ["config.json", "tokenizer.json", "model.safetensors", "onnx/model.onnx", "onnx/model_fp16.onnx"]


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """Replaces the Hub by two repositories, and lists the files that are downloaded."""
    source, downloaded = write_language_model(tmp_path / "source"), []
    repositories = {"owner/decoder": FILE_NAMES, "owner/checkpoint": FILE_NAMES[:3]}

    def get_model_info(repository_id):
        return SimpleNamespace(sha="0", siblings=[SimpleNamespace(rfilename=n) for n in repositories[repository_id]])

    def download_snapshot(repository_id, revision, allow_patterns):
        (tmp_path / revision / "onnx").mkdir(parents=True)
        for name in allow_patterns:
            shutil.copy(source / Path(name).name, tmp_path / revision / name)
        downloaded.extend(allow_patterns)
        return tmp_path / revision

    monkeypatch.setattr(huggingface_hub, "model_info", get_model_info)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    monkeypatch.chdir(tmp_path)
    return downloaded


def test_only_the_needed_files_are_downloaded(downloads):
    result = CliRunner().invoke(command, ["partition", "owner/decoder", "--mesh", "2"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert downloads == ["config.json", "tokenizer.json", "onnx/model.onnx"]
    assert Path("decoder.2/tokenizer.json").exists()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("owner/checkpoint", "optimum-cli export onnx --model owner/checkpoint"),
        ("owner/missing", "not a local path, and Hugging Face does not serve it"),
        ("source/missing", "cannot read the model"),
        ("owner/model.onnx", "cannot read the model"),
    ],
)
def test_name_without_a_model_is_rejected(downloads, model, message):
    with pytest.raises(InputError, match=message):
        ap.partition(model, "2")
    assert not downloads
