"""Small models with equivalents in PyTorch, which is the oracle, and a `Trainer` whose ranks are threads."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper

import autoparallel as ap
from autoparallel.ir.tensor_protos import collect_named_tensors
from autoparallel.training import Trainer
from tests.support.graphs import make_random_feeds, parse_test_model, run_reference_model
from tests.support.thread_executor import patch_executor

LEARNING_RATES = (0.1, 0.3, 0.05)
ADAMW_LEARNING_RATES = (0.01, 0.03, 0.005)


@dataclass(frozen=True)
class TrainingTask:
    model: onnx.ModelProto
    loss: str
    forward: Callable  # computes the loss's output from `torch` and a namespace of the weights and inputs
    batches: list[dict]

    def partition(self, mesh=1, **options):
        return ap.partition(self.model, mesh, train=self.loss, **{"optimizer": "sgd", **options})


class TrainingResult(NamedTuple):
    losses: list[float]
    norms: list[float]
    weights: dict[str, np.ndarray]


def build_training_task(text, forward, loss="mse:y", sizes=({"B": 5}, {"B": 4}, {"B": 1}), **weights):
    """Return a task with one batch for each of `sizes`. Ignored labels are in one row, so a mean of means is wrong."""
    model, rng, batches = parse_test_model(text, **weights), np.random.default_rng(3), []
    for dims in sizes:
        feed = make_random_feeds(model, **dims)
        kind, _, name = loss.partition(":")
        shape = run_reference_model(model, feed)[name or kind].shape
        if kind == "mse":
            feed["target"] = rng.standard_normal(shape, np.float32)
        elif kind == "cross-entropy":
            feed["labels"] = rng.integers(0, shape[-1], shape[:-1])
            feed["labels"][np.s_[-1, 1:] if len(shape) > 2 else np.s_[1:2]] = -100
        batches.append(feed)
    return TrainingTask(model, loss, forward, batches)


def create_mlp_task(layers=2, width=16, batch="B", dtype="float", **options):
    """Return a task whose layers have two products, a bias and a residual connection."""
    weights = "".join(
        f", {dtype}[{width},{4 * width}] wu{n}, {dtype}[{4 * width}] wb{n}, {dtype}[{4 * width},{width}] wd{n}"
        for n in range(layers)
    )
    body = "".join(
        f"u{n} = MatMul(x{n}, wu{n})  b{n} = Add(u{n}, wb{n})  t{n} = Tanh(b{n})  d{n} = MatMul(t{n}, wd{n})  "
        f"{'y' if n == layers - 1 else f'x{n + 1}'} = Add(x{n}, d{n})  "
        for n in range(layers)
    )

    def forward(torch, values):
        x, weight = values.x0, vars(values)
        for n in range(layers):
            x = x + torch.tanh(x @ weight[f"wu{n}"] + weight[f"wb{n}"]) @ weight[f"wd{n}"]
        return x

    text = f"({dtype}[{batch},{width}] x0{weights}) => ({dtype}[{batch},{width}] y) {{ {body} }}"
    return build_training_task(text, forward, **options)


def create_language_model_task():
    """Return one attention layer whose packed projection has unequal parts. The embedding is tied to the head."""
    text = """(int64[B,T] ids, float[50,16] we, float[16] wg, float[16] wb, float[16,32] wqkv, float[32] wc,
               float[16,16] wo, float[16,64] wu, float[64,16] wd) => (float[B,T,50] logits) {
        parts = Constant<value=int64[3] {8,8,16}>()  heads = Constant<value=int64[4] {0,0,2,-1}>()
        joined = Constant<value=int64[3] {0,0,16}>()  half = Constant<value=float {0.5}>()
        e = Gather(we, ids)  n = LayerNormalization(e, wg, wb)  p = MatMul(n, wqkv)  packed = Add(p, wc)
        q, k, v = Split<axis=2>(packed, parts)  q4 = Reshape(q, heads)  k4 = Reshape(k, heads)  v4 = Reshape(v, heads)
        qt = Transpose<perm=[0,2,1,3]>(q4)  kt = Transpose<perm=[0,2,3,1]>(k4)  vt = Transpose<perm=[0,2,1,3]>(v4)
        s = MatMul(qt, kt)  scaled = Mul(s, half)  a = Softmax(scaled)  m = MatMul(a, vt)
        mt = Transpose<perm=[0,2,1,3]>(m)  j = Reshape(mt, joined)  o = MatMul(j, wo)  r = Add(e, o)
        u = MatMul(r, wu)  t = Tanh(u)  d = MatMul(t, wd)  h = Add(r, d)
        head = Transpose(we)  logits = MatMul(h, head) }"""

    def forward(torch, values):
        e = values.we[values.ids]
        packed = torch.nn.functional.layer_norm(e, [16], values.wg, values.wb) @ values.wqkv + values.wc
        q, k, v = (projection.unflatten(2, (2, -1)).transpose(1, 2) for projection in packed.split([8, 8, 16], 2))
        r = e + ((q @ k.mT / 2).softmax(-1) @ v).transpose(1, 2).flatten(2) @ values.wo
        return (r + torch.tanh(r @ values.wu) @ values.wd) @ values.we.T

    rng = np.random.default_rng(4)
    sizes = [{"ids": rng.integers(0, 50, shape)} for shape in ((5, 6), (4, 3), (1, 7))]
    return build_training_task(text, forward, "cross-entropy:logits", sizes)


def get_weights(model):
    tensors = ((name, numpy_helper.to_array(protos[0])) for name, protos in collect_named_tensors(model).items())
    return {name: array for name, array in tensors if name.startswith("w")}


def train_in_pytorch(task, rates=LEARNING_RATES, optimizer="sgd", clip_norm=None, frozen=(), **settings):
    """Train in float64, so that all rounding error is the trainer's."""
    torch = pytest.importorskip("torch")

    def convert_arrays(arrays):
        return {name: torch.tensor(a, dtype=None if a.dtype.kind in "ib" else torch.float64) for name, a in arrays}

    weights = convert_arrays(get_weights(task.model).items())
    trained = [weight.requires_grad_() for name, weight in weights.items() if name not in frozen]
    torch_optimizer = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[optimizer](trained, **settings)
    losses, norms = [], []
    for batch, rate in zip(task.batches, rates):
        values = SimpleNamespace(**weights, **convert_arrays(batch.items()))
        loss = task.forward(torch, values)
        if task.loss.startswith("mse:"):
            loss = torch.nn.functional.mse_loss(loss, values.target)
        elif task.loss.startswith("cross-entropy:"):
            loss = torch.nn.functional.cross_entropy(loss.flatten(0, -2), values.labels.flatten())
        torch_optimizer.zero_grad()
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(trained, clip_norm or np.inf).item())
        torch_optimizer.param_groups[0]["lr"] = rate
        torch_optimizer.step()
        losses.append(loss.item())
    return TrainingResult(losses, norms, {name: weight.detach().numpy() for name, weight in weights.items()})


def export_model(trainer):
    with tempfile.TemporaryDirectory() as directory:
        trainer.export(Path(directory, "tuned.onnx"))
        return onnx.load(Path(directory, "tuned.onnx"))


def run_steps(trainer, batches, rates=LEARNING_RATES):
    steps = [(trainer.step(batch, rate), trainer.gradient_norm) for batch, rate in zip(batches, rates)]
    return TrainingResult(*map(list, zip(*steps)), get_weights(export_model(trainer)))


def assert_same_result(actual, expected):
    np.testing.assert_allclose(actual.losses, expected.losses, rtol=1e-4)
    np.testing.assert_allclose(actual.norms, expected.norms, rtol=1e-4)
    assert actual.weights.keys() == expected.weights.keys()
    for name, weight in expected.weights.items():
        np.testing.assert_allclose(actual.weights[name], weight, 0, 1e-4 * np.abs(weight).max(), err_msg=name)


def assert_trains_like_pytorch(task, mesh=1, start_trainer=None, settings=(), frozen=(), **options):
    """Partition, train on the task's batches, and compare with PyTorch. `settings` are passed to the trainer."""
    parts, settings = task.partition(mesh, **options), dict(settings)
    optimizer_options = {name: options[name] for name in ("optimizer", "momentum") if name in options}
    rates = ADAMW_LEARNING_RATES if options.get("optimizer") == "adamw" else LEARNING_RATES
    with tempfile.TemporaryDirectory() as directory:
        parts.save(directory)
        with (start_trainer or start_thread_trainer)(directory, **settings) as trainer:
            actual = run_steps(trainer, task.batches, rates)
    assert_same_result(actual, train_in_pytorch(task, rates, frozen=frozen, **optimizer_options, **settings))
    return parts


def compute_reference_loss(model, loss, batch):
    """Return a cross-entropy or a mean squared error. Optimizations are off, since they would quantize activations."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.graph_optimization_level = 1, ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(model.SerializeToString(), options)
    kind, _, name = loss.partition(":")
    output = session.run([name], {value.name: batch[value.name] for value in model.graph.input})[0].astype(np.float64)
    if kind == "mse":
        return np.mean((output - batch["target"]) ** 2)
    counted = batch["labels"] != -100
    rows, labels = output[counted], batch["labels"][counted]
    return np.mean(np.log(np.exp(rows).sum(-1)) - rows[np.arange(len(rows)), labels])


def start_thread_trainer(directory, **settings):
    """Return a `Trainer` on threads, with the segments executor. It starts about 100 times faster than processes."""
    with patch_executor():
        return Trainer(directory, **settings)


def get_resident_bytes(trainer):
    """Return the bytes that each rank of a trainer on threads holds between steps."""
    return [
        sum(array.nbytes for tensors in store.values() for array in tensors.values())
        for store in trainer.executor.tensor_stores
    ]
