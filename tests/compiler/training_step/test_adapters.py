"""LoRA adapters train as in PyTorch, and are exported."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import autoparallel as ap
from autoparallel.errors import InputError
from autoparallel.formats.manifest import Manifest
from autoparallel.training.source import StoredSource
from tests.support.graphs import parse_test_model, run_reference_model
from tests.support.training import (
    LEARNING_RATES,
    build_training_task,
    compute_reference_loss,
    create_mlp_task,
    export_model,
    get_weights,
    start_thread_trainer,
    train_in_pytorch,
)

CHAIN = """(float[B,8] x, float[8,8] w0, float[6,8] w1, float[8,6] w2) => (float[B,8] y) {
    a = MatMul(x, w0)  b = Gemm<transB=1>(a, w1)  y = Gemm<alpha=0.5, transB=1>(b, w2) }"""
QUANTIZED_LAYERS = {
    "MatMulNBits": (
        "uint8[16,1,8] w{n}, float[16] ws{n}",
        "{y} = com.microsoft.MatMulNBits<K=16, N=16, bits=4, block_size=16>({x}, w{n}, ws{n})",
    ),
    "QDQ": ("int8[16,16] w{n}, float[16] ws{n}", "d{n} = DequantizeLinear(w{n}, ws{n})  {y} = MatMul({x}, d{n})"),
    "dynamic": (
        "int8[16,16] w{n}, float[16] ws{n}",
        "q{n}, s{n}, z{n} = DynamicQuantizeLinear({x})  i{n} = MatMulInteger(q{n}, w{n}, z{n})  "
        "c{n} = Cast<to=1>(i{n})  m{n} = Mul(s{n}, ws{n})  {y} = Mul(c{n}, m{n})",
    ),
}


def create_quantized_task(kind):
    declarations, layer = QUANTIZED_LAYERS[kind]
    body = f"{layer.format(n=0, x='x', y='h')}  t = Tanh(h)  {layer.format(n=1, x='t', y='y')}"
    text = f"(float[B,16] x, {declarations.format(n=0)}, {declarations.format(n=1)}) => (float[B,16] y) {{ {body} }}"
    scales = np.full(16, 0.05 if kind == "MatMulNBits" else 0.005)
    return build_training_task(text, None, ws0=scales, ws1=scales)


def train_and_export(task, directory, mesh=1, trainable="*", **options):
    """Return the losses and the export, after checking that it gives the trainer's loss in ONNX Runtime."""
    task.partition(mesh, lora=2, trainable=trainable, **options).save(directory)
    with start_thread_trainer(directory) as trainer:
        losses = [trainer.step(batch, rate) for batch, rate in zip(task.batches, LEARNING_RATES)]
        model, final_loss = export_model(trainer), trainer.step(task.batches[0], 0)
    onnx.checker.check_model(model)
    assert losses[0] == pytest.approx(compute_reference_loss(task.model, task.loss, task.batches[0]), rel=1e-5)
    assert final_loss == pytest.approx(compute_reference_loss(model, task.loss, task.batches[0]), rel=1e-5)
    assert final_loss != pytest.approx(losses[0], rel=1e-4)
    return losses, model


def add_initial_adapters(task, directory, forward):
    """Return `task` for PyTorch, with the trainer's initial adapters as the weights `wd0`, `wu0` and so on."""
    manifest, model = Manifest.read(directory, allow_training=True), onnx.ModelProto()
    source = StoredSource(directory, manifest, manifest.training)
    model.CopyFrom(task.model)
    for weight in manifest.training.weights:
        base, _, side = weight.name.partition(".lora_")
        model.graph.initializer.append(
            numpy_helper.from_array(source.get_initial_value(weight), f"w{side[0]}{base[1:]}")
        )
    return replace(task, model=model, forward=forward)


@pytest.mark.parametrize(("mesh", "options"), [(1, {}), ("dp=2", {"zero": 3, "lora_alpha": 3})])
def test_adapters_on_adjacent_float_layers_train_as_in_pytorch(tmp_path, mesh, options):
    scale = options.get("lora_alpha", 2) / 2

    def forward(torch, values):
        b = values.x @ (values.w0 + scale * values.wd0 @ values.wu0) @ (values.w1.T + scale * values.wd1 @ values.wu1)
        return b @ (values.w2.T / 2 + scale * values.wd2 @ values.wu2)

    task = build_training_task(CHAIN, None)
    losses, model = train_and_export(task, tmp_path, mesh, **options)
    expected = train_in_pytorch(add_initial_adapters(task, tmp_path, forward), frozen=["w0", "w1", "w2"])
    np.testing.assert_allclose(losses, expected.losses, rtol=1e-5)
    actual, values = get_weights(model), expected.weights
    assert sorted(actual) == ["w0", "w1", "w2", "w2.lora_down", "w2.lora_up"]  # a scaled product is not merged
    np.testing.assert_allclose(actual["w0"], values["w0"] + scale * values["wd0"] @ values["wu0"], atol=1e-6)
    np.testing.assert_allclose(actual["w1"], values["w1"] + scale * (values["wd1"] @ values["wu1"]).T, atol=1e-6)
    np.testing.assert_allclose(actual["w2.lora_up"], values["wu2"], atol=1e-6)


@pytest.mark.parametrize("kind", QUANTIZED_LAYERS)
def test_adapters_on_quantized_weights(tmp_path, kind):
    task = create_quantized_task(kind)
    _, model = train_and_export(task, tmp_path, "dp=2")
    actual, initial = get_weights(model), get_weights(task.model)
    assert all(np.array_equal(actual[name], initial[name]) for name in initial)

    def dequantize(n):
        """Return the matrix of layer `n`, computed by ONNX Runtime from unit vectors."""
        declarations, layer = (template.format(n=n, x="x", y="y") for template in QUANTIZED_LAYERS[kind])
        layer_model = parse_test_model(f"(float[B,16] x, {declarations}) => (float[B,16] y) {{ {layer} }}", **initial)
        return run_reference_model(layer_model, {"x": np.eye(16, dtype=np.float32)})["y"]

    def forward(torch, values):
        first, second = (torch.tensor(dequantize(n), dtype=torch.float64) for n in (0, 1))
        return torch.tanh(values.x @ (first + values.wd0 @ values.wu0)) @ (second + values.wd1 @ values.wu1)

    expected = train_in_pytorch(add_initial_adapters(task, tmp_path, forward), frozen=initial).weights
    tolerance = 0.03 if kind == "dynamic" else 1e-4  # the PyTorch reference does not round the activations to 8 bits
    for n in (0, 1):
        np.testing.assert_allclose(
            actual[f"w{n}.lora_up"], expected[f"wu{n}"], 0, tolerance * np.abs(expected[f"wu{n}"]).max()
        )


def test_quantized_weights_are_frozen_without_lora():
    with pytest.raises(InputError, match="give --lora RANK"):
        create_quantized_task("QDQ").partition()
    text = """(float[B,16] x, int8[16,16] w, float ws, float[16] wb) => (float[B,16] y) {
        d = DequantizeLinear(w, ws)  h = MatMul(x, d)  y = Add(h, wb) }"""
    assert "only --lora can adapt: 'w', 256 numbers" in str(build_training_task(text, None).partition().summary)


@pytest.mark.parametrize(
    "body",
    ["a = MatMul(x, w)  i = ArgMax<axis=1, keepdims=0>(x)  e = Gather(w, i)", "a = MatMul(x, w)  e = MatMul(wk, w)"],
    ids=["a table", "a product that has no adapter"],
)
def test_adapter_is_not_merged_into_weight_with_other_consumers(tmp_path, body):
    text = f"(float[B,8] x, float[8,8] w, float[1,8] wk) => (float[B,8] y) {{ {body}  y = Mul(a, e) }}"
    task = build_training_task(text, None)
    np.testing.assert_array_equal(get_weights(train_and_export(task, tmp_path)[1])["w"], get_weights(task.model)["w"])


def test_globs_select_adapted_layers():
    trained = create_mlp_task().partition(lora=3, trainable="wu*", freeze="wu0").summary.training.trained
    assert (trained.names, trained.elements) == (["wu1.lora_down", "wu1.lora_up"], 3 * (16 + 64))
    with pytest.raises(InputError, match="'wb0' matches no weight or node of a matrix product"):
        create_mlp_task().partition(lora=3, trainable="wb0")


def list_adapted_weights(model, **options):
    names = ap.partition(model, 1, train="mse:y", lora=2, **options).summary.training.trained.names
    return [name.removesuffix(".lora_up") for name in names if name.endswith(".lora_up")]


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("y = MatMul(h, w1)", ["w0"]),
        ("t = Transpose(w1)  p = MatMul(h, t)  b = Add(wb, p)  c = Tanh(b)  y = Mul(c, wb)", ["w0"]),
        ("p = MatMul(h, w1)  y = Add(h, p)", ["w0", "w1"]),
        ("y = Relu(h)", ["w0"]),
    ],
    ids=["head", "transposed head with bias and softcap", "residual", "only layer"],
)
def test_output_projection_has_no_adapter_by_default(ending, expected):
    inputs = "float[B,8] x, float[8,8] w0, float[8,8] w1, float[8] wb"
    assert (
        list_adapted_weights(parse_test_model(f"({inputs}) => (float[B,8] y) {{ h = MatMul(x, w0)  {ending} }}"))
        == expected
    )


def test_globs_match_node_names_and_module_paths():
    model = parse_test_model(CHAIN)
    first, second, head = model.graph.node
    first.name, head.name = "/layers.0/q_proj/MatMul", "/lm_head/MatMul"
    second.metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['', 'layers.0', 'layers.0.v_proj', 'linear']")
    assert list_adapted_weights(model, trainable=["*q_proj*", "*lm_head*"]) == ["w0", "w2"]
    assert list_adapted_weights(model, freeze="*q_proj*") == ["w1"]
    assert list_adapted_weights(model, trainable="*.v_proj") == ["w1"]


@pytest.mark.parametrize(("rank", "alpha"), [(2, 0), (2, float("nan")), (2, "8"), (None, 8)])
def test_invalid_alpha_is_rejected(rank, alpha):
    with pytest.raises(InputError, match=r"lora.alpha"):
        ap.partition(parse_test_model(CHAIN), 1, train="mse:y", lora=rank, lora_alpha=alpha)
