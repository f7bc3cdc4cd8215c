"""Every supported way to store a model gives the same results. Any other file gets an error that names the cause."""

import os
import random

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx import TensorProto, helper

import autoparallel as ap
from autoparallel.cli import command
from autoparallel.errors import InputError
from autoparallel.runtime import run_in_process
from autoparallel.verification import reference
from tests.support.graphs import assert_same, make_random_feeds, parse_test_model, run_reference_model

MLP = """(float[B,64] x, bool c, float[64,128] w1, float[128,64] w2) => (float[B,64] y) {
    h = MatMul(x, w1)
    a = If(c) <then_branch = t () => (float[B,128] p) { r = Relu(h)  p = Neg(r) },
               else_branch = e () => (float[B,128] q) { q = Abs(h) }>
    y = MatMul(a, w2)
}"""
FEEDS = make_random_feeds(parse_test_model(MLP), B=3, c=True)
EXPECTED = run_reference_model(parse_test_model(MLP), FEEDS)["y"]


def save_model(path, model=None, data=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model or parse_test_model(MLP), path, save_as_external_data=bool(data), location=data)
    return path


def save_in_hub_cache(directory, data="model.onnx_data", edit=lambda graph: None):
    edit((source := parse_test_model(MLP)).graph)
    snapshot = directory / "snapshots" / "1f" / "onnx"
    model = save_model(snapshot / "model.onnx", source, data)
    (directory / "blobs").mkdir()
    for index, file in enumerate(list(snapshot.iterdir())):
        file.rename(directory / "blobs" / f"{index}")
        file.symlink_to(f"../../../blobs/{index}")
    return model


def save_as_text(directory, name, text):
    (directory / name).write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    return directory / name


def make_editing_writer(edit):
    def write(directory):
        edit((model := parse_test_model(MLP)).graph)
        return save_model(directory / "model.onnx", model)

    return write


def reverse_nodes(graph):
    for attribute in graph.node[1].attribute:
        attribute.g.node.reverse()
    graph.node.reverse()


def list_weights_as_inputs(graph):
    graph.input.extend(helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in graph.initializer)


def convert_weights_to_nodes(graph):
    for weight in graph.initializer:
        graph.node.insert(0, helper.make_node("Constant", [], [weight.name], value=weight))
    del graph.initializer[:]


def make_value_info_editor(dtype, shape):
    return lambda graph: graph.value_info.extend(helper.make_tensor_value_info(n, dtype, shape) for n in "ha")


MODEL_WRITERS = {
    "a hub's cache": save_in_hub_cache,
    "a hub's cache, one file": lambda directory: save_in_hub_cache(directory, None),
    "a hub's cache, wrong types": lambda directory: save_in_hub_cache(
        directory, edit=make_value_info_editor(TensorProto.INT8, [])
    ),
    "a hub's snapshot": lambda directory: save_in_hub_cache(directory).parent.parent,
    "a directory": lambda directory: save_model(directory / "m" / "Model.ONNX", data="weights").parent,
    "spaces and accents": lambda directory: save_model(
        directory / "Mes modèles [1]" / "Été 2.onnx", data="Été 2.onnx data"
    ),
    "no suffix": lambda directory: save_model(directory / "model"),
    "text": lambda directory: save_as_text(directory, "m.ONNXTXT", onnx.printer.to_text(parse_test_model(MLP))),
    "protobuf text": lambda directory: save_as_text(directory, "m.textproto", str(parse_test_model(MLP))),
    "json with data": lambda directory: save_model(directory / "m.json", data="m.data"),
    "unsorted": make_editing_writer(reverse_nodes),
    "weights as inputs": make_editing_writer(list_weights_as_inputs),
    "weights as nodes": make_editing_writer(convert_weights_to_nodes),
    "wrong shapes": make_editing_writer(make_value_info_editor(TensorProto.FLOAT, [7, 7, 7])),
    "wrong types": make_editing_writer(make_value_info_editor(TensorProto.INT8, ["B", 128])),
}


@pytest.mark.parametrize("form", MODEL_WRITERS)
def test_partition_and_verify_accept_each_storage_form(form, tmp_path):
    path = MODEL_WRITERS[form](tmp_path)
    parts = ap.partition(path, "2")
    assert parts.summary.weight_bytes == [64 * 128 * 4] * 2
    parts.save(tmp_path / "out")
    assert_same(run_in_process(tmp_path / "out", FEEDS)["y"], EXPECTED)
    if path.is_dir():
        assert ap.verify(path, tmp_path / "out").ok
    else:
        assert_same(reference.start_session(path)(FEEDS)["y"], EXPECTED)


def test_default_output_directory_is_named_after_the_model_file(tmp_path, monkeypatch):
    monkeypatch.chdir(save_model(tmp_path / "My model.onnx").parent)
    assert CliRunner().invoke(command, ["partition", ".", "--mesh", "2 X 2"]).exit_code == 0
    assert (tmp_path / "My model.2x2" / "rank3.onnx").is_file()


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
MODEL_BYTES = parse_test_model(MLP).SerializeToString()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.onnx", None, "No such file"),
        ("m.onnx", b"", "empty"),
        ("m.onnx", MODEL_BYTES[: len(MODEL_BYTES) // 2], "in binary format: .* truncated\n.*incomplete download"),
        ("m.onnx", MODEL_BYTES[:2], "truncated"),
        ("m.onnx", b"name,size\nw,3\n", "not an ONNX model"),
        ("m.onnx", LFS_POINTER, "Git LFS pointer"),
        ("m.safetensors", b'\x08\0\0\0\0\0\0\0{"w":{}}', "not an ONNX model in binary format"),
        ("config.json", b'{"n_layer": 12}', "not an ONNX model in json format"),
        ("m.onnxtxt", b"main (float[2] x) => (", r"not an ONNX model in onnxtxt format: \[ParseError"),
        ("m.txt", MODEL_BYTES, "in onnxtxt format: 'utf-8' codec"),
        ("m.onnx", os.mkfifo, "not a regular file"),
        ("m", os.mkdir, "contains no .onnx file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_is_rejected_with_its_path_and_the_cause(tmp_path, name, content, message):
    path = tmp_path / name
    if content is not None:
        content(path) if callable(content) else path.write_bytes(content)
    result = CliRunner().invoke(command, ["partition", str(path), "--mesh", "2", "-o", str(tmp_path / "out")])
    assert result.exit_code == 2 and str(path) in result.stderr and not (tmp_path / "out").exists()
    with pytest.raises(InputError, match=message):
        ap.load(path)


def test_directory_with_several_models_is_rejected(tmp_path):
    save_model(tmp_path / "encoder.onnx"), save_model(tmp_path / "decoder.onnx")
    with pytest.raises(InputError, match=r"2 models \(decoder.onnx, encoder.onnx\)"):
        ap.load(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"), [(None, "missing"), (bytes(40000), "truncated"), (LFS_POINTER, "truncated.*\n.*Git LFS")]
)
def test_missing_or_truncated_external_data_is_rejected(tmp_path, content, message):
    path = save_model(tmp_path / "m.onnx", data="m.data")
    (tmp_path / "m.data").write_bytes(content) if content else (tmp_path / "m.data").unlink()
    with pytest.raises(InputError, match=rf"m\.data is .*{message}"):
        ap.load(path)


@pytest.mark.parametrize("location", ["../m.data", "..\\m.data", "{}/m.data", "link.data", "up/m.data"])
def test_external_data_outside_the_model_directory_is_rejected(tmp_path, location):
    model = onnx.load(save_model(tmp_path / "m.onnx", data="m.data"), load_external_data=False)
    for weight in model.graph.initializer:
        weight.external_data[0].value = location.format(tmp_path)
    (inner := tmp_path / "inner").mkdir()
    (inner / "link.data").symlink_to(tmp_path / "m.data")
    (inner / "up").symlink_to(tmp_path)
    (inner / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="outside the model's directory"):
        ap.load(inner / "m.onnx", need_weights=False)


@pytest.mark.parametrize("length", [8, 20000, 40000])
def test_weight_data_must_match_its_shape(tmp_path, length):
    model = parse_test_model(MLP)
    model.graph.initializer[0].raw_data = bytes(length)
    with pytest.raises(InputError, match="'w1' does not fit"):
        ap.load(save_model(tmp_path / "m.onnx", model))


def test_save_fails_if_the_model_file_changed_after_loading(tmp_path):
    parts = ap.partition(path := save_model(tmp_path / "m.onnx"), "2")
    save_model(path, parse_test_model(MLP, w1=np.ones((64, 128))))
    os.utime(path, (1, 1))
    with pytest.raises(InputError, match="has changed since"):
        parts.save(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_corrupt_bytes_raise_only_input_errors(tmp_path):
    original = parse_test_model(MLP.replace("128", "2").replace("64", "2")).SerializeToString()
    rng, rejected_count = random.Random(0), 0
    for _ in range(400):
        data = bytearray(original)
        data[rng.randrange(len(data))] = rng.choice([0, 1, 2, 8, 65, rng.randrange(256)])
        (tmp_path / "m.onnx").write_bytes(data)
        try:
            str(ap.load(tmp_path / "m.onnx"))
        except InputError:
            rejected_count += 1
    assert rejected_count > 100
