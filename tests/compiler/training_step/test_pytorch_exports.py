"""An exported module trains as it does in PyTorch."""

import numpy as np
import pytest

import autoparallel as ap
from autoparallel.errors import PartitionWarning
from tests.support.graphs import run_reference_model
from tests.support.training import export_model, start_thread_trainer

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
nn = torch.nn


class Network(nn.Module):
    """Has buffers, learned scalars, a tied embedding, untrained norms, and a layer that is called twice."""

    def __init__(self, has_persistent_buffer):
        super().__init__()
        self.embedding, self.head = nn.Embedding(12, 8), nn.Linear(8, 12, bias=False)
        self.head.weight = self.embedding.weight
        self.first_norm, self.second_norm = nn.LayerNorm(8), nn.LayerNorm(8)
        self.plain_norm = nn.LayerNorm(8, elementwise_affine=False)
        self.group_norm, self.batch_norm = nn.GroupNorm(2, 8), nn.BatchNorm1d(8)
        self.identity, self.repeated = nn.Linear(8, 8), nn.Linear(8, 8)
        nn.init.eye_(self.identity.weight)
        nn.init.zeros_(self.identity.bias)
        self.temperature, self.gate = nn.Parameter(torch.tensor(0.7)), nn.Parameter(torch.zeros(1))
        self.register_buffer("offset", torch.randn(8), persistent=has_persistent_buffer)

    def forward(self, ids):
        x = self.embedding(ids) + self.offset
        x = x + self.gate * self.identity(self.first_norm(x))
        x = self.repeated(self.repeated(self.second_norm(x)).tanh())
        x = self.batch_norm(self.group_norm(self.plain_norm(x).transpose(1, 2))).transpose(1, 2)
        return self.head(x * 0.3) * self.temperature


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("options", "is_training"),
    [
        ({"dynamo": True, "optimize": False}, True),
        ({"dynamo": True, "optimize": True}, True),
        ({"dynamo": False}, False),
    ],
    ids=["documented", "optimized", "torchscript"],
)
def test_export_trains_as_the_module_does(options, is_training, tmp_path):
    torch.manual_seed(0)
    module, (ids, labels) = Network(options["dynamo"]).train(is_training), torch.randint(0, 12, (2, 4, 5))
    initial_state = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    torch.onnx.export(module, (ids,), tmp_path / "model.onnx", input_names=["ids"], output_names=["y"], **options)
    module.load_state_dict(initial_state)
    ap.partition(tmp_path / "model.onnx", 1, train="cross-entropy:y", optimizer="sgd").save(tmp_path / "step")
    optimizer = torch.optim.SGD(module.parameters(), 0.3)
    with start_thread_trainer(tmp_path / "step") as trainer:
        for _ in range(4):
            optimizer.zero_grad()
            expected_loss = nn.functional.cross_entropy(module(ids).flatten(0, 1), labels.flatten())
            expected_loss.backward()
            optimizer.step()
            loss = trainer.step({"ids": ids.numpy(), "labels": labels.numpy()}, 0.3)
            assert loss == pytest.approx(expected_loss.item(), rel=1e-5)
        model = export_model(trainer)
    np.testing.assert_allclose(
        run_reference_model(model, {"ids": ids.numpy()})["y"], module.eval()(ids).detach(), atol=1e-4
    )


@pytest.mark.filterwarnings("ignore")
def test_bias_that_the_exporter_removed_is_reported(tmp_path):
    module = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Tanh(), nn.Linear(4, 4))
    nn.init.zeros_(module[2].bias)
    torch.onnx.export(module, (torch.ones(2, 4),), tmp_path / "model.onnx", output_names=["y"], dynamo=True)
    with pytest.warns(PartitionWarning, match="'2.bias' cannot be trained.*optimize=False"):
        ap.partition(tmp_path / "model.onnx", 1, train="mse:y", plan_only=True)
