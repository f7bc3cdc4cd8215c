"""Reads the settings for generation from the config files that `partition` copied beside a model."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from autoparallel.errors import InputError

type _TokenIds = int | list[int] | None


class _Settings(msgspec.Struct):
    """The keys of interest in config.json, generation_config.json and genai_config.json."""

    eos_token_id: _TokenIds = None
    original_max_position_embeddings: int | None = None
    max_position_embeddings: int | None = None
    n_positions: int | None = None
    context_length: int | None = None
    text_config: _Settings | None = None
    model: _Settings | None = None


@dataclass(frozen=True)
class ModelConfig:
    end_token_ids: frozenset[int]
    context_length: int | None


def read_model_config(directory: Path) -> ModelConfig:
    """Return the end tokens of all config files in `directory`, and the context length. Files may be missing."""
    files = [
        read_json(directory / name, _Settings)
        for name in ("config.json", "generation_config.json", "genai_config.json")
    ]
    sections = [section for file in files for section in (file, file.text_config, file.model) if section]
    end_token_ids = set[int]()
    for ids in (section.eos_token_id for section in sections if section.eos_token_id is not None):
        end_token_ids.update([ids] if isinstance(ids, int) else ids)
    # LongRoPE changes its frequencies once a step's longest row exceeds the original length. That would invalidate
    # the cached keys, also those of the shorter rows.
    lengths = [section.original_max_position_embeddings for section in sections]
    lengths += (
        section.max_position_embeddings or section.n_positions or section.context_length for section in sections
    )
    return ModelConfig(frozenset(end_token_ids), next(filter(None, lengths), None))


def read_json[T](path: Path, schema: type[T]) -> T:
    """Decode the file `path` as `schema`. A missing file counts as an empty object."""
    try:
        document: Any = json.loads(path.read_text("utf-8-sig")) if path.exists() else {}  # configs may hold Infinity
        return msgspec.convert(document, schema)
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise InputError(f"Cannot read {path}: {error}.") from None
