"""Reads how a sentence-transformers model turns a text into an embedding, and implements its pooling."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from autoparallel.errors import InputError
from autoparallel.formats.values import Array
from autoparallel.generation.model_config import read_json, read_model_config

_DEFAULT_MAX_LENGTH = 8192
_MIN_NORM = 1e-12  # as in torch.nn.functional.normalize

# Each reduces [tokens, width] to [width]. Several modes are concatenated.
_POOLING_MODES: dict[str, Callable[[Array], Any]] = {
    "cls": lambda states: states[0],
    "max": lambda states: states.max(axis=0),
    "mean": lambda states: states.mean(axis=0),
    "mean_sqrt_len_tokens": lambda states: states.sum(axis=0) / math.sqrt(len(states)),
    "weightedmean": lambda states: np.average(states, axis=0, weights=np.arange(1, len(states) + 1)),
    "lasttoken": lambda states: states[-1],
}
# Before sentence-transformers had the key `pooling_mode`, each mode had a flag.
_MODE_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class _Module(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def class_name(self) -> str:
        """The path of a built-in class depends on the release. Any other class keeps its full name."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class _Settings(msgspec.Struct):
    """The keys of interest in the config files of transformers and sentence-transformers."""

    architectures: list[str] | None = None
    model_max_length: float | None = None
    max_seq_length: int | None = None
    do_lower_case: bool | None = None
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: int | None = None
    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True


@dataclass(frozen=True)
class EmbeddingConfig:
    """The steps before and after the ONNX model.

    Attributes:
        prompt: Is prepended to each text.
        lowercases: Whether a text is converted to lower case.
        max_length: The maximum number of tokens of an input.
        pooling_modes: Keys of `_POOLING_MODES`.
        normalizes: Whether an embedding has the length 1.
        max_dimensions: The size to which an embedding is truncated at the end, if any.
    """

    prompt: str
    lowercases: bool
    max_length: int
    pooling_modes: tuple[str, ...]
    normalizes: bool
    max_dimensions: int | None

    def pool_tokens(self, states: Array) -> Array:
        """Return the embedding for `states` [tokens, width], which has no padding."""
        return np.concatenate([_POOLING_MODES[mode](states) for mode in self.pooling_modes])

    def finish_embedding(self, embedding: Array, dimensions: int | None) -> Array:
        """Normalize and truncate `embedding`. As in OpenAI's API, it is truncated to `dimensions` first."""
        embedding = embedding[:dimensions]
        if self.normalizes:
            embedding = embedding / max(float(np.linalg.norm(embedding)), _MIN_NORM)
        return embedding[: self.max_dimensions].astype("<f4")


def read_embedding_config(directory: Path, is_pooled: bool) -> EmbeddingConfig:
    """Return the config in `directory`, with the defaults of sentence-transformers for files that are missing.

    If `is_pooled`, the ONNX model contains all modules. Otherwise, raise InputError for one that is not implemented.
    """
    transformer = read_json(directory / "sentence_bert_config.json", _Settings)
    general = read_json(directory / "config_sentence_transformers.json", _Settings)
    prompt = (general.prompts or {}).get(general.default_prompt_name or "") or ""
    modules = read_json(path, list[_Module]) if (path := directory / "modules.json").exists() else []
    class_names = [module.class_name for module in modules]
    if is_pooled:
        modes = tuple[str, ...]()
    elif not modules:
        architectures = read_json(directory / "config.json", _Settings).architectures or ()
        modes = ("lasttoken" if any(name.endswith("ForCausalLM") for name in architectures) else "mean",)
    elif class_names in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        modes = _read_pooling_modes(directory / modules[1].path / "config.json", prompt)
    else:
        raise InputError(
            f"modules.json lists {', '.join(class_names)}, and the server implements only Transformer, Pooling and "
            "optionally Normalize, in that order.\nExport the model with its modules, or use from_pretrained."
        )
    length = transformer.max_seq_length or read_json(directory / "tokenizer_config.json", _Settings).model_max_length
    position_count = max(read_model_config(directory).context_length or 0, 0)  # -1 means no limit
    max_length = min(length or math.inf, position_count or _DEFAULT_MAX_LENGTH)
    normalizes = class_names[-1:] == ["Normalize"]
    return EmbeddingConfig(
        prompt, bool(transformer.do_lower_case), int(max_length), modes, normalizes, general.truncate_dim
    )


def _read_pooling_modes(path: Path, prompt: str) -> tuple[str, ...]:
    if not path.exists():
        raise InputError(f"The pooling config {path} is missing.")
    settings, flags = read_json(path, _Settings), read_json(path, dict[str, Any])
    modes = settings.pooling_mode or [mode for flag, mode in _MODE_FLAGS.items() if flags.get(flag)] or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    for mode in set(modes) - _POOLING_MODES.keys():
        raise InputError(f"{path} has the unknown pooling_mode '{mode}'.")
    if prompt and not settings.include_prompt:
        raise InputError(f"{path} excludes the default prompt from pooling, which the server does not implement.")
    return tuple(modes)
