"""Tests /v1/embeddings for a tiny encoder, against the unsplit model on one input at a time."""

import asyncio
import base64
import json
from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from openai.types import CreateEmbeddingResponse

import autoparallel as ap
from autoparallel.errors import InputError, MemoryLimitError
from autoparallel.formats.manifest import Manifest
from autoparallel.serving.openai.embeddings import Embedder
from autoparallel.serving.openai.pooling import read_embedding_config
from autoparallel.serving.openai.requests import EmbeddingRequest
from tests.support.graphs import assert_same, parse_test_model, run_reference_model
from tests.support.language_models import build_tokenizer
from tests.support.openai_server import read_error, start_server, validate_strictly

# Each position depends on all unmasked ones, so a wrong mask changes every embedding.
MODEL = parse_test_model(
    """(int64[B, S] input_ids, int64[B, S] attention_mask, int32[B, S] token_type_ids, float[257, 8] w_tokens,
        float[2, 8] w_types) => (float[B, S, 8] last_hidden_state) {
    tokens = Gather(w_tokens, input_ids)
    types = Gather(w_types, token_type_ids)
    states = Add(tokens, types)
    axis = Constant<value_ints = [1]>()
    mask = Cast<to = 1>(attention_mask)
    weights = Unsqueeze(mask, axis)
    context = MatMul(weights, states)
    last_hidden_state = Add(states, context)
}"""
)
TOKENIZER = build_tokenizer()
TEXTS = ["b", "a longer text", "größe"]


def write_configs(directory, modules=("Transformer", "Pooling", "Normalize"), pooling=None):
    entries = [
        {"type": f"sentence_transformers.models.{name}", "path": f"{i}_{name}"} for i, name in enumerate(modules)
    ]
    (directory / "modules.json").write_text(json.dumps(entries))
    (directory / "1_Pooling").mkdir()
    (directory / "1_Pooling/config.json").write_text(json.dumps(pooling or {"pooling_mode_max_tokens": True}))
    (directory / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 64, "do_lower_case": True}))


def compute_expected(text, dimensions=None):
    row = np.array([TOKENIZER.encode(text).ids])
    feeds = {"input_ids": row, "attention_mask": np.ones_like(row), "token_type_ids": np.zeros(row.shape, np.int32)}
    pooled = run_reference_model(MODEL, feeds)["last_hidden_state"][0].max(axis=0)[:dimensions]
    return pooled / np.linalg.norm(pooled)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    source, output_directory = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("split")
    onnx.save(MODEL, source / "model.onnx")
    TOKENIZER.save(str(source / "tokenizer.json"))
    write_configs(source)
    ap.partition(source, "dp=2").save(output_directory)
    return output_directory


@pytest.fixture(scope="module")
def server(directory):
    with start_server(directory) as server:
        yield server


@pytest.mark.parametrize("fields", [{}, {"encoding_format": "float"}, {"dimensions": 3}])  # the client asks for base64
def test_ragged_inputs_match_unsplit_model(server, fields):
    result = server.client.embeddings.create(
        model="m", input=[text.upper() for text in TEXTS[:2]] + TEXTS[2:], **fields
    )
    result = validate_strictly(result, CreateEmbeddingResponse)
    assert [item.index for item in result.data] == [0, 1, 2] and result.usage.total_tokens == 21
    for item, text in zip(result.data, TEXTS):
        assert_same(np.float32(item.embedding), compute_expected(text, fields.get("dimensions")))


def test_token_ids_give_base64(server):
    result = server.client.embeddings.create(model="m", input=TOKENIZER.encode("abc").ids, encoding_format="base64")
    assert_same(np.frombuffer(base64.b64decode(result.data[0].embedding), "<f4"), compute_expected("abc"))


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"input": ["a", ""]}, "empty"),
        ({"input": []}, "length >= 1"),
        ({"input": "a" * 65}, "at most 64 tokens, got 65"),
        ({"input": [[257]]}, "outside the vocabulary"),
        ({"input": ["a"] * 2049}, "at most 2048"),
        ({"dimensions": 9}, "at most 8"),
        ({"encoding_format": "int8"}, "int8"),
    ],
)
def test_invalid_field_is_refused(server, fields, text):
    error = read_error(server.http.post("/v1/embeddings", json={"model": "m", "input": "a"} | fields), 400)
    assert [error.param] == list(fields) and text in error.message


def test_encoder_has_no_completions(server):
    assert (
        "no KV cache"
        in read_error(server.http.post("/v1/completions", json={"model": "m", "prompt": "a"}), 400).message
    )


@pytest.mark.parametrize(("max_rows", "expected_shapes"), [(3, [(3, 13)]), (2, [(2, 7), (1, 13)])])
def test_inputs_share_a_batch_within_the_memory_limit(directory, max_rows, expected_shapes):
    shapes = []

    def run_async(output_names, feeds):
        if len(feeds["input_ids"]) > max_rows:
            raise MemoryLimitError("The request exceeds the limit.")
        shapes.append(feeds["input_ids"].shape)
        (future := Future()).set_result([run_reference_model(MODEL, feeds)[name] for name in output_names])
        return future

    embedder = Embedder(directory, SimpleNamespace(manifest=Manifest.read(directory), run_async=run_async))
    response = asyncio.run(embedder.build_response(EmbeddingRequest(model="m", input=TEXTS)))
    assert shapes == expected_shapes
    assert_same(
        np.float32([item["embedding"] for item in response["data"]]), np.stack(list(map(compute_expected, TEXTS)))
    )


def test_model_without_hidden_states_is_refused(directory):
    manifest = Manifest.read(directory)
    manifest = replace(manifest, outputs=(replace(manifest.outputs[0], name="logits"),))
    with pytest.raises(InputError, match="none of the outputs"):
        Embedder(directory, SimpleNamespace(manifest=manifest))


@pytest.mark.parametrize(
    ("pooling", "expected"),
    [
        ({"pooling_mode": "cls"}, [1]),
        ({"pooling_mode": ["lasttoken", "max"]}, [2, 4]),
        ({"pooling_mode": "weightedmean"}, [2.6]),
        ({"pooling_mode_mean_sqrt_len_tokens": True, "pooling_mode_cls_token": True}, [1, 5]),
        ({"pooling_mode_cls_token": False}, [2.5]),
    ],
)
def test_pooling_follows_its_config(tmp_path, pooling, expected):
    write_configs(tmp_path, ("Transformer", "Pooling"), pooling)
    config = read_embedding_config(tmp_path, is_pooled=False)
    assert_same(
        config.finish_embedding(config.pool_tokens(np.float32([[1], [4], [3], [2]])), None), np.float32(expected)
    )


def test_unimplemented_module_is_refused_unless_the_graph_has_it(tmp_path):
    write_configs(tmp_path, ("Transformer", "Pooling", "Dense"))
    with pytest.raises(InputError, match="lists Transformer, Pooling, Dense"):
        read_embedding_config(tmp_path, is_pooled=False)
    assert read_embedding_config(tmp_path, is_pooled=True).max_length == 64
