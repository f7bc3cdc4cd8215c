import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("optimum.exporters.onnx")

from transformers import GPT2Config, GPT2LMHeadModel  # noqa: E402

from examples import fine_tune  # noqa: E402
from tests.support.optimum_models import export_with_optimum  # noqa: E402
from tests.support.training import start_thread_trainer  # noqa: E402


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore:Exporting aten")
def test_tiny_gpt2_matches_pytorch_on_every_mesh_and_after_resume(tmp_path, monkeypatch):
    monkeypatch.setattr(fine_tune, "LEARNING_RATE", 1e-2)  # so that a lost step or moment shows within a few steps
    monkeypatch.setattr("autoparallel.Trainer", start_thread_trainer)
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=51, n_positions=32, n_embd=16, n_layer=1, n_head=2)).eval()
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    export_with_optimum(model, tmp_path, "text-generation-with-past")
    batches = fine_tune.sample_batches(list(range(51)), 5)

    curves = fine_tune.train_on_meshes(tmp_path / "model.onnx", batches, tmp_path)
    expected = fine_tune.train_in_pytorch(model, batches)
    assert list(curves) == ["dp=2", "tp=2", "pp=2", "resumed"]
    assert expected[-1] < expected[0] - 0.1
    assert fine_tune.compare_curves(curves, expected)
    assert not fine_tune.compare_curves(curves, [*expected[:-1], expected[-1] + 2e-3])
