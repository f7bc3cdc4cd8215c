"""Runs the decoder of an Optimum export, with its KV cache resident on the ranks."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from autoparallel.errors import InputError
from autoparallel.formats.states import PAST_PREFIX, find_named_caches, get_present_name
from autoparallel.formats.values import Array, parse_dtype
from autoparallel.runtime import Session, State


class RemoteCache:
    """Replaces `past_key_values`. Indexing it like Optimum's tuple of layers fetches the tensors from the ranks."""

    def __init__(self, state: State, host_arrays: Mapping[str, Array], names: Sequence[str]) -> None:
        """`host_arrays` are the tensors that the next step must feed. `names` lists all cache inputs."""
        self.state, self.host_arrays, self._names = state, dict(host_arrays), names

    def get_seq_length(self, layer_idx: int = 0) -> int:
        name = self._names[0]
        shape = self.host_arrays[name].shape if name in self.host_arrays else self.state.shapes[name]
        assert shape is not None
        return int(shape[-2])

    def reorder_cache(self, beam_idx: Any) -> None:
        rows = beam_idx.tolist()
        if self.state.shapes:
            self.state.select(rows)
        self.host_arrays = {name: array[rows] for name, array in self.host_arrays.items()}
        self.__dict__.pop("_layers", None)

    batch_select_indices = reorder_cache

    def crop(self, max_length: int) -> None:
        """Keep the first `max_length` positions. A negative value counts from the end."""
        length = len(range(self.get_seq_length())[:max_length])
        if self.state.shapes:
            self.state.truncate(length)
        self.host_arrays |= {
            name: array[..., :length, :] for name, array in self.host_arrays.items() if ".encoder." not in name
        }
        self.__dict__.pop("_layers", None)

    def __deepcopy__(self, memo: object) -> RemoteCache:
        return RemoteCache(self.state.copy(), self.host_arrays, self._names)

    def __len__(self) -> int:
        return len({_get_layer_name(name) for name in self._names})

    def __getitem__(self, layer: int) -> tuple[Any, ...]:
        return self._layers[layer]

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return iter(self._layers)

    @cached_property
    def _layers(self) -> list[tuple[Any, ...]]:
        arrays = (self.state.read() if self.state.shapes else {}) | self.host_arrays
        layers: dict[str, list[Any]] = {}
        for name in self._names:
            layers.setdefault(_get_layer_name(name), []).append(torch.from_numpy(arrays[name]))
        return list(map(tuple, layers.values()))


class CachedDecoder:
    """Runs decoding steps on `session`, and keeps the cache in a `State`."""

    def __init__(
        self, session: Session, prefill_session: Session | None, head_size: int | None, padding_position: int | None
    ) -> None:
        """Prepare to decode.

        Args:
            session: The decoder that takes a cache.
            prefill_session: The decoder for the first step, if the export has no merged decoder.
            head_size: The head size from the model's config, used if the cache's shape does not state it.
            padding_position: If given, the default `position_ids` count unmasked tokens, and padding gets this value.
        """
        self._padding_position = padding_position
        self._session, self._prefill_session, self._head_size = session, prefill_session, head_size
        self._past_inputs = {spec.name: spec for spec in session.get_inputs() if spec.name.startswith(PAST_PREFIX)}
        self._empty_state = session.tie({output: name for name, output in find_named_caches(session.manifest).items()})
        manifests = (prefill_session or session).manifest, session.manifest
        self._dtypes = {spec.name: parse_dtype(str(spec.dtype)) for manifest in manifests for spec in manifest.inputs}

    def run_step(self, inputs: Mapping[str, Any], past: Any, last_only: bool) -> tuple[Any, RemoteCache]:
        """Return the logits and the updated cache. `inputs` may have unused names, and None for default values."""
        cache, names = self._convert_cache(past), list(self._past_inputs)
        last_position = ["logits"] if last_only else []
        values = _build_default_inputs(inputs["input_ids"], cache)
        values |= {name: value for name, value in inputs.items() if value is not None}
        if self._padding_position is not None and inputs.get("position_ids") is None:
            mask = np.asarray(values["attention_mask"]) != 0
            positions = np.where(mask, mask.cumsum(1) - 1, self._padding_position)
            values["position_ids"] = positions[:, -inputs["input_ids"].shape[1] :]
        if cache is None and self._prefill_session is not None:
            output_names = ["logits", *map(get_present_name, names)]
            feeds = self._build_feeds(self._prefill_session, values)
            logits, *present = self._prefill_session.run(output_names, feeds, last_position=last_position)
            next_cache = RemoteCache(self._empty_state.copy(), dict(zip(names, present)), names)
        else:
            cache = cache or RemoteCache(self._empty_state, self._build_empty_cache(len(inputs["input_ids"])), names)
            state, feeds = cache.state.copy(), self._build_feeds(self._session, values) | cache.host_arrays
            (logits,) = state.run(["logits"], feeds, last_position=last_position)
            untied = {name: array for name, array in cache.host_arrays.items() if name not in state.shapes}
            next_cache = RemoteCache(state, untied, names)
        return torch.from_numpy(logits) if isinstance(inputs["input_ids"], torch.Tensor) else logits, next_cache

    def _convert_cache(self, past: Any) -> RemoteCache | None:
        """Convert `past`, which may also be a tuple of layers or a transformers cache. Return None if it is empty."""
        if past is None or isinstance(past, RemoteCache):
            return past
        tensors = [tensor for layer in past for tensor in layer if tensor is not None]
        names = list(self._past_inputs)
        if tensors and len(tensors) != len(names):
            raise InputError(f"past_key_values has {len(tensors)} tensors, but the model takes {len(names)}.")
        arrays = {name: self._convert_tensor(name, tensor) for name, tensor in zip(names, tensors)}
        return RemoteCache(self._empty_state.copy(), arrays, names) if arrays else None

    def _build_feeds(self, session: Session, values: Mapping[str, Any]) -> dict[str, Array]:
        names = (spec.name for spec in session.manifest.inputs if spec.name in values and spec.default is None)
        return {name: self._convert_tensor(name, values[name]) for name in names}

    def _convert_tensor(self, name: str, tensor: Any) -> Array:
        return np.asarray(tensor.numpy(force=True) if isinstance(tensor, torch.Tensor) else tensor, self._dtypes[name])

    def _build_empty_cache(self, row_count: int) -> dict[str, Array]:
        """Return an empty cache, whose tensors are [batch, heads, positions, head size]."""
        zeros, state_shapes = {}, {state.input: state.shape for state in self._empty_state.specs}
        for name, spec in self._past_inputs.items():
            *heads, length, head_size = (state_shapes.get(name) or spec.shape)[1:]
            length = length if isinstance(length, int) else 0
            shape: Any = row_count, *heads, length, head_size if isinstance(head_size, int) else self._head_size
            if not all(isinstance(size, int) for size in shape):
                raise InputError(f"Cannot build an empty '{name}' of the shape {spec.shape}.\nExport the model again.")
            zeros[name] = np.zeros(shape, self._dtypes[name])
        return zeros


def _build_default_inputs(input_ids: Any, cache: RemoteCache | None) -> dict[str, Any]:
    (row_count, token_count), past_length = input_ids.shape, cache.get_seq_length() if cache else 0
    positions = np.arange(past_length, past_length + token_count)
    return {
        "attention_mask": np.ones((row_count, past_length + token_count)),
        "position_ids": np.tile(positions, (row_count, 1)),
        "cache_position": positions,
        "use_cache_branch": [cache is not None],
    }


def _get_layer_name(name: str) -> str:
    return name.split(".")[1]
