"""Computes embeddings with an encoder, in padded batches."""

import asyncio
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np

from autoparallel.errors import AutoParallelError, InputError, MemoryLimitError, RankDiedError
from autoparallel.formats.manifest import IOSpec, Manifest
from autoparallel.formats.values import Array
from autoparallel.runtime import Session
from autoparallel.serving.openai.errors import FieldError
from autoparallel.serving.openai.length_limit import LengthLimit
from autoparallel.serving.openai.pooling import read_embedding_config
from autoparallel.serving.openai.requests import EmbeddingRequest, list_inputs

_MAX_BATCH_TOKENS = 8192  # with padding
_MAX_REQUEST_TOKENS = 300_000  # OpenAI's limit

# The names that transformers and sentence-transformers give to the inputs and outputs.
_REQUIRED_INPUTS = ("input_ids", "attention_mask")
_OPTIONAL_INPUTS = ("token_type_ids", "position_ids")
_POOLED_OUTPUT = "sentence_embedding"
_OUTPUTS = (_POOLED_OUTPUT, "token_embeddings", "last_hidden_state")  # in order of preference


class Embedder:
    """The model of `session`, with the tokenizer and configs in `directory`. Raises InputError if it is no encoder."""

    def __init__(self, directory: Path, session: Session) -> None:
        from autoparallel.generation.tokenizer import Tokenizer

        self._session, self._inputs = session, _find_inputs(session.manifest)
        output_names = {spec.name for spec in session.manifest.outputs}
        if not (output_name := next((name for name in _OUTPUTS if name in output_names), None)):
            raise InputError(f"The model has none of the outputs {', '.join(_OUTPUTS)}.")
        self._output_name, self._config = output_name, read_embedding_config(directory, output_name == _POOLED_OUTPUT)
        self._tokenizer = Tokenizer(directory)
        self._limit = LengthLimit(self._tokenizer, self._config.max_length)

    async def build_response(self, request: EmbeddingRequest) -> dict[str, Any]:
        rows = await asyncio.to_thread(self._encode_inputs, request)
        batches, embeddings = _group_rows(rows), dict[int, Array]()
        while batches:
            indices = batches.popleft()
            batch = [rows[index] for index in indices]
            try:
                output = await self._run_batch(batch)
            except MemoryLimitError:
                if not (half := len(indices) // 2):
                    raise
                batches.extendleft([indices[:half], indices[half:]])
                continue
            embeddings.update(
                zip(indices, await asyncio.to_thread(self._pool_batch, output, batch, request.dimensions))
            )
        data = await asyncio.to_thread(_format_embeddings, embeddings, request.encoding_format)
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, rows)))
        return {"object": "list", "data": data, "model": request.model, "usage": usage}

    def _encode_inputs(self, request: EmbeddingRequest) -> list[list[int]]:
        rows, token_count, vocabulary_size = [], 0, self._tokenizer.backend.get_vocab_size()
        for row in list_inputs(request.input, "input"):
            if not row:
                raise FieldError("input", "input must not be empty, nor have an empty element.")
            if isinstance(row, str):
                self._limit.check_character_count(len(row), "input")
                text = self._config.prompt + row
                row = self._tokenizer.encode_text(text.lower() if self._config.lowercases else text)
            self._limit.check_token_count(len(row), "input")
            if min(row) < 0 or max(row) >= vocabulary_size:
                raise FieldError("input", f"input has a token id outside the vocabulary of {vocabulary_size}.")
            if (token_count := token_count + len(row)) > _MAX_REQUEST_TOKENS:
                raise FieldError("input", f"input may have at most {_MAX_REQUEST_TOKENS} tokens in total.")
            rows.append(row)
        return rows

    async def _run_batch(self, rows: list[list[int]]) -> Array:
        lengths = np.array([len(row) for row in rows])
        positions = np.tile(np.arange(lengths.max()), (len(rows), 1))
        mask, token_ids = positions < lengths[:, None], np.zeros_like(positions)
        token_ids[mask] = np.concatenate(rows)
        values = dict(zip((*_REQUIRED_INPUTS, *_OPTIONAL_INPUTS), (token_ids, mask, np.zeros_like(mask), positions)))
        feeds = {spec.name: values[spec.name].astype(spec.dtype) for spec in self._inputs}
        try:
            outputs = await asyncio.wrap_future(self._session.run_async([self._output_name], feeds))
        except RankDiedError:  # retry once: the rank may have died before this request arrived
            outputs = await asyncio.wrap_future(self._session.run_async([self._output_name], feeds))
        return np.asarray(outputs[0])

    def _pool_batch(self, output: Array, rows: list[list[int]], dimensions: int | None) -> list[Array]:
        embeddings = []
        for values, row in zip(output.astype(np.float32, copy=False), rows):
            pooled = values if self._output_name == _POOLED_OUTPUT else self._config.pool_tokens(values[: len(row)])
            embedding = self._config.finish_embedding(pooled, dimensions)
            if dimensions and len(embedding) < dimensions:
                raise FieldError("dimensions", f"dimensions must be at most {len(embedding)}, got {dimensions}.")
            if not np.isfinite(embedding).all():
                raise AutoParallelError("The model returned an embedding that is not finite.")
            embeddings.append(embedding)
        return embeddings


def _find_inputs(manifest: Manifest) -> list[IOSpec]:
    """Return the inputs to feed. Raise InputError unless they are a tokenizer's outputs for a batch of any shape."""
    specs = {spec.name: spec for spec in manifest.inputs}
    for name in _REQUIRED_INPUTS:
        if name not in specs:
            raise InputError(f"The model has no input '{name}'.")
    inputs = [specs.pop(name) for name in (*_REQUIRED_INPUTS, *_OPTIONAL_INPUTS) if name in specs]
    if names := [name for name, spec in specs.items() if spec.default is None]:
        raise InputError(f"The model has the input '{names[0]}', which a tokenizer does not provide.")
    for spec in inputs:
        if spec.shape is not None and (len(spec.shape) != 2 or any(isinstance(size, int) for size in spec.shape)):
            raise InputError(f"The input '{spec.name}' must have a dynamic batch size and length, got {spec.shape}.")
    return inputs


def _group_rows(rows: list[list[int]]) -> deque[list[int]]:
    """Return batches of indices into `rows`. Rows of similar lengths share a batch, which minimizes the padding."""
    indices, batches = sorted(range(len(rows)), key=lambda index: -len(rows[index])), deque[list[int]]()
    while indices:
        row_count = max(_MAX_BATCH_TOKENS // len(rows[indices[0]]), 1)
        batches.append(indices[:row_count])
        del indices[:row_count]
    return batches


def _format_embeddings(embeddings: dict[int, Array], encoding_format: str) -> list[dict[str, Any]]:
    vectors = (embeddings[index] for index in range(len(embeddings)))
    # msgspec writes bytes as base64.
    values = (vector.tobytes() if encoding_format == "base64" else vector.tolist() for vector in vectors)
    return [{"object": "embedding", "index": index, "embedding": value} for index, value in enumerate(values)]
