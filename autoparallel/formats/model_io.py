"""The caller's side of a step: validates global inputs, shards them among the ranks, and assembles the outputs."""

import copy
import mmap
import shlex
from base64 import b64decode
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from autoparallel.errors import AutoParallelError, InputError, suggest_name
from autoparallel.formats.buffer_layout import MIN_SHARED_BYTES, ShardRegion, get_aligned_size
from autoparallel.formats.manifest import IOSpec, Manifest, get_io_layout
from autoparallel.formats.values import Array, Value, is_ml_dtype, parse_dtype
from autoparallel.sharding import TensorDistAttr, assemble_shards
from autoparallel.sharding.attr import get_shard_slices
from autoparallel.sharding.factors import get_dim_axes
from autoparallel.sharding.sizes import evaluate, get_symbols

type Shapes = Mapping[str, tuple[int, ...] | None]  # None for a non-tensor value


_MAX_CACHED_PLANS = 256
_MAX_SHARED_BYTES = 1 << 36  # a predicted shape may be wrong, and must not exhaust the address space


@dataclass(frozen=True)
class IOPlan:
    """The routing of a call's inputs and outputs. It depends only on their names and shapes, so it is cached."""

    outputs: list[str]
    sizes: dict[str, int]  # the global size of each input symbol
    size_feeds: dict[str, Array]
    rank_inputs: list[list[tuple[str, TensorDistAttr | None]]]  # by rank: (input, its layout if it is sharded)
    rank_outputs: list[list[str]]  # by rank: the outputs whose shards it returns
    last_position: frozenset[str]  # the outputs of which only the last position is requested
    sliced_outputs: list[list[str]]  # by rank: the outputs that it slices to the last position
    predicted_shapes: dict[str, tuple[int, ...]]  # the global shapes of the large outputs, which use a shared buffer
    regions: list[dict[str, ShardRegion]]  # by rank: the regions of its shards in that buffer
    shared_bytes: int  # the size of that buffer
    vector_inputs: Sequence[str]  # the scalar inputs that are fed with the shape [1]
    widened_outputs: frozenset[str]  # the outputs that gain a leading dim as a result


class LocalTies(NamedTuple):
    """One rank's part of a step with a state."""

    ties: dict[str, str]  # from input to output, for the inputs that it stores
    measured_outputs: list[str]  # the outputs whose local shapes it reports


class Request(NamedTuple):
    io_plan: IOPlan
    feeds: list[dict[str, Value]]  # by rank
    values: Mapping[str, Value]  # the validated global inputs

    @property
    def outputs(self) -> list[str]:
        return self.io_plan.outputs


class ModelIO:
    """Shards the inputs and assembles the outputs of the model that `manifest` describes."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self._inputs = {spec.name: (spec, get_io_layout(spec, manifest.mesh)) for spec in manifest.inputs}
        self._outputs = {spec.name: (spec, get_io_layout(spec, manifest.mesh)) for spec in manifest.outputs}
        self._senders = {name: _map_senders(spec, attr) for name, (spec, attr) in self._outputs.items()}
        self._replicated_senders = {  # the one rank that returns each replicated tensor
            name: min(spec.ranks) for name, (spec, attr) in self._outputs.items() if spec.dtype and not attr.split_axes
        }
        self._defaults = {spec.name: decode_default(spec) for spec in manifest.inputs if spec.default}
        self._table_rows = {spec.name: spec.table_rows for spec in manifest.inputs if spec.table_rows is not None}
        self._input_symbols = {name: _find_symbols(attr) for name, (_, attr) in self._inputs.items() if attr.split_axes}
        self._output_symbols = {name: _find_symbols(attr) for name, (_, attr) in self._outputs.items()}
        self._local_ties: dict[Hashable, list[LocalTies]] = {}
        self._io_plans: dict[Hashable, IOPlan] = {}  # by the shapes of a call, and by the sizes that affect its layouts

    def split(
        self,
        feeds: Mapping[str, Value],
        outputs: Sequence[str] | None,
        resident_shapes: Shapes | None = None,
        default: Sequence[str] | None = None,
        last: Collection[str] = (),
    ) -> Request:
        """Validate the global `feeds` and shard them.

        Args:
            feeds: The inputs, by name.
            outputs: The requested outputs.
            resident_shapes: The global shapes of the inputs that are already on the ranks.
            default: The outputs to return if `outputs` is empty or None. By default, all.
            last: The outputs of which only the last position is requested.
        """
        resident_shapes = resident_shapes or {}
        requested = tuple(outputs or (self._outputs if default is None else default))
        if self._defaults:
            feeds = {**{name: value for name, value in self._defaults.items() if name not in resident_shapes}, **feeds}
        arrays = [(name, value.shape, value.dtype) for name, value in feeds.items() if type(value) is np.ndarray]
        key = (requested, tuple(last), len(feeds), *arrays, *resident_shapes.items())
        values, plan = feeds, self._io_plans.get(key)
        if plan is None:
            values = self._validate_feeds(feeds, resident_shapes)
            vectors = [name for name, value in values.items() if _is_scalar_as_vector(value, self._inputs[name][0])]
            values |= {name: values[name].reshape(()) for name in vectors}
            plan = self._build_io_plan(values, requested, resident_shapes, vectors, frozenset(last))
            if len(arrays) == len(values) and all(value is feeds.get(name) for name, value in values.items()):
                self._cache_plan(key, plan)  # a hit skips validation, so only if no input needed a conversion
        for name, rows in self._table_rows.items():
            if name in values:
                _check_indices(name, values[name], rows)
        shards = []
        for rank, rank_inputs in enumerate(plan.rank_inputs):
            shards.append(rank_feeds := plan.size_feeds.copy())
            for name, attr in rank_inputs:
                rank_feeds[name] = values[name] if attr is None else attr.get_shard(values[name], rank)
        return Request(plan, shards, values)

    def join(
        self, request: Request, results: Sequence[Mapping[str, Value]], buffer: mmap.mmap | None = None
    ) -> list[Value]:
        """Assemble the global outputs from each rank's `results`, and from the shards that the ranks wrote to `buffer`.

        The outputs share no memory with `results`, but may be views of `buffer`.
        """
        plan, values = request.io_plan, []
        for name in plan.outputs:
            if buffer is not None and name in plan.predicted_shapes:
                values.append(self._read_shared_output(name, plan, results, buffer))
            elif name in self._replicated_senders:
                values.append(results[self._replicated_senders[name]][name].copy())
            else:
                shards = {owner: results[rank][name] for owner, rank in self._senders[name].items()}
                value = _assemble_value(name, self._outputs[name][1], shards, plan.sizes)
                values.append(value[..., -1:, :].copy() if name in plan.last_position else value)
        if plan.widened_outputs:
            return [value[None] if name in plan.widened_outputs else value for name, value in zip(plan.outputs, values)]
        return values

    def get_tie_options(self, ties: Mapping[str, str]) -> list[LocalTies]:
        """Return, for each rank, the `ties` (input to output) that it stores and the outputs that it measures."""
        if (key := tuple(ties.items())) not in self._local_ties:
            tensors = [name for name in dict.fromkeys(ties.values()) if self._outputs[name][0].dtype is not None]
            self._local_ties[key] = [
                LocalTies(
                    {name: output for name, output in ties.items() if rank in self._inputs[name][0].ranks},
                    [name for name in tensors if rank in self._senders[name].values()],
                )
                for rank in range(self.manifest.mesh.size)
            ]
        return self._local_ties[key]

    def compute_global_shapes(self, ties: Mapping[str, str], local_shapes: Sequence[Shapes]) -> Shapes:
        """Return the global shapes of the tied inputs, from the shapes of the output shards that each rank reported."""
        shapes: dict[str, tuple[int, ...] | None] = dict.fromkeys(ties)
        previous = None  # the layers of a cache repeat one layout and shape
        for name, output in ties.items():
            spec, attr = self._outputs[output]
            if spec.dtype is not None:
                local = [local_shapes[rank][output] or () for rank in self._senders[output].values()]
                if (current := (attr, local)) != previous:
                    previous, shape = current, _compute_global_shape(attr, tuple(local))
                shapes[name] = shape
        return shapes

    def assign_senders(self, names: Iterable[str]) -> list[list[str]]:
        """Return, for each rank, those of the inputs `names` whose shards it must send."""
        senders = {name: _map_senders(*self._inputs[name]).values() for name in names}
        return [[name for name in senders if rank in senders[name]] for rank in range(self.manifest.mesh.size)]

    def assemble_inputs(
        self, names: Iterable[str], resident_shapes: Shapes, results: Sequence[Mapping[str, Value]]
    ) -> dict[str, Value]:
        """Assemble the global inputs `names` from the shards that `assign_senders` requested."""
        values = {}
        for name in names:
            spec, attr = self._inputs[name]
            shards = {owner: results[rank][name] for owner, rank in _map_senders(spec, attr).items()}
            value = _assemble_value(name, attr, shards, _bind_symbols([spec], resident_shapes))
            # A device stores the types of ml_dtypes as float32.
            values[name] = value if spec.dtype is None else value.astype(parse_dtype(spec.dtype), copy=False)
        return values

    def _cache_plan(self, key: Hashable, plan: IOPlan) -> None:
        if len(self._io_plans) >= _MAX_CACHED_PLANS:
            self._io_plans.clear()
        self._io_plans[key] = plan

    def _validate_feeds(self, feeds: Mapping[str, Value], resident_shapes: Shapes) -> dict[str, Value]:
        if weights := [name for name in self.manifest.listed_weights if name in feeds]:
            raise InputError(
                f"Cannot feed {_format_names(weights)}: the partitioned model stores it as a weight.\n"
                "Omit it, or remove the initializer from the model and partition again."
            )
        check_known_names(feeds, self._inputs, "input")
        fed_specs = [spec for spec in self.manifest.inputs if spec.name not in resident_shapes]
        if missing := [spec.name for spec in fed_specs if spec.name not in feeds and spec.dtype is not None]:
            hint = f"The inputs are {_format_names(self._inputs)}."
            raise InputError(f"No value is given for {_format_names(missing)}.\n{hint}")
        return {spec.name: convert_feed(spec, feeds.get(spec.name)) for spec in fed_specs}

    def _build_io_plan(
        self,
        values: Mapping[str, Value],
        requested: Sequence[str],
        resident_shapes: Shapes,
        vectors: Sequence[str],
        last: frozenset[str],
    ) -> IOPlan:
        check_known_names([*requested, *last], self._outputs, "output")
        for name in last:
            if len(self._outputs[name][0].shape or ()) < 3:
                raise InputError(f"The output '{name}' has no last position, as it is not [batch, ..., positions, n].")
        shapes = {name: value.shape for name, value in values.items() if self._inputs[name][0].dtype is not None}
        sizes = _bind_symbols(self.manifest.inputs, {**resident_shapes, **shapes})
        for assumption in self.manifest.assumptions:
            assumption.check(sizes)
        size_feeds = {name: np.array([sizes[key]], np.int64) for key, name in self.manifest.size_inputs.items()}
        # A growing cache changes `sizes` at every step, but rarely those of a sharded feed or a requested output.
        input_symbols = (symbol for name in values for symbol in self._input_symbols.get(name, ()))
        symbols = [*input_symbols, *(symbol for name in requested for symbol in self._output_symbols[name])]
        key = (last, tuple(requested), tuple(values), tuple(vectors), *map(sizes.get, symbols))
        if (plan := self._io_plans.get(key)) is not None:
            return replace(plan, sizes=sizes, size_feeds=size_feeds)
        ranks, size_items = range(self.manifest.mesh.size), tuple(sizes.items())
        rank_inputs: list[list[tuple[str, TensorDistAttr | None]]] = [[] for _ in ranks]
        for name in values:
            spec, attr = self._inputs[name]
            for rank in spec.ranks:
                rank_inputs[rank].append((name, _bind_layout(attr, size_items) if attr.split_axes else None))
        fetches: list[list[str]] = [[] for _ in ranks]
        regions: list[dict[str, ShardRegion]] = [{} for _ in ranks]
        large_shapes, shared_bytes = {}, 0
        for name in dict.fromkeys(requested):
            spec, attr = self._outputs[name]
            for rank in self._senders[name].values():
                fetches[rank].append(name)
            if spec.dtype and name not in last and (shape := _predict_large_shape(attr, spec.dtype, size_items)):
                large_shapes[name] = shape
                for owner, rank in self._senders[name].items():
                    factors, window, local = get_shard_slices(_bind_layout(attr, size_items), owner)
                    bounds = [(interval.start, interval.stop) for interval in window]
                    regions[rank][name] = ShardRegion(shared_bytes, spec.dtype, factors, bounds, local)
                shared_bytes += get_aligned_size(shape, spec.dtype)
        widened = frozenset(output for name in vectors for output in self._inputs[name][0].widens or ())
        # If a dim has several factors, a shard sliced to its last position would not match the layout.
        sliceable = {name for name in last if len(self._outputs[name][1].dims[-2]) == 1}
        sliced_outputs = [[name for name in names if name in sliceable] for names in fetches]
        plan = IOPlan(
            list(requested),
            sizes,
            size_feeds,
            rank_inputs,
            fetches,
            last,
            sliced_outputs,
            large_shapes,
            regions,
            shared_bytes,
            vectors,
            widened,
        )
        self._cache_plan(key, plan)
        return plan

    def _read_shared_output(
        self, name: str, plan: IOPlan, results: Sequence[Mapping[str, Value]], buffer: mmap.mmap
    ) -> Value:
        senders = self._senders[name]
        if not any(name in results[rank] for rank in senders.values()):
            region = plan.regions[senders[0]][name]
            return np.ndarray(plan.predicted_shapes[name], parse_dtype(region.dtype), buffer, region.offset)
        shards = {}
        for owner, rank in senders.items():
            region = plan.regions[rank][name]
            is_in_buffer = name not in results[rank]
            shards[owner] = region.get_view(buffer).reshape(region.shard_shape) if is_in_buffer else results[rank][name]
        return _assemble_value(name, self._outputs[name][1], shards, plan.sizes)


def _find_symbols(attr: TensorDistAttr) -> list[str]:
    return [symbol for dim in attr.dims for factor in dim for symbol in get_symbols(factor.size)]


def _map_senders(spec: IOSpec, attr: TensorDistAttr) -> dict[int, int]:
    """Map each shard owner in `attr` to its rank. A layout counts from 0, but a later stage's ranks have an offset."""
    return {owner: min(spec.ranks) + owner for owner in attr.owner_ranks}


def _assemble_value(name: str, attr: TensorDistAttr, shards: Mapping[int, Value], sizes: Mapping[str, int]) -> Value:
    if not attr.split_axes:
        return shards[0].copy() if isinstance(shards[0], np.ndarray) else copy.deepcopy(shards[0])
    try:
        return assemble_shards(attr, shards, sizes)
    except (ValueError, IndexError) as error:
        shapes = [list(shard.shape) for shard in shards.values()]
        raise AutoParallelError(f"The shards {shapes} of '{name}' do not fit its layout {attr}.") from error


@lru_cache(256)
def _bind_layout(attr: TensorDistAttr, sizes: tuple[tuple[str, int], ...]) -> TensorDistAttr:
    return attr.bind(dict(sizes))


@lru_cache(256)
def _predict_large_shape(
    attr: TensorDistAttr, dtype: str, sizes: tuple[tuple[str, int], ...]
) -> tuple[int, ...] | None:
    """Return the global shape of a numeric output if `sizes` determine it and it suits a shared buffer, else None."""
    known = dict(sizes)
    if dtype == "string" or not all(get_symbols(factor.size) <= known.keys() for dim in attr.dims for factor in dim):
        return None
    try:
        shape = tuple(evaluate(size, known) for size in attr.shape)
    except ZeroDivisionError:
        return None
    is_large = min(shape, default=0) > 0 and MIN_SHARED_BYTES <= get_aligned_size(shape, dtype) <= _MAX_SHARED_BYTES
    return shape if is_large else None


@lru_cache(256)
def _compute_global_shape(attr: TensorDistAttr, shapes: tuple[tuple[int, ...], ...]) -> tuple[int, ...]:
    """Return the global shape of a tensor whose shards on `attr.owner_ranks` have `shapes`."""
    local_shapes, global_shape = dict(zip(attr.owner_ranks, shapes)), list(shapes[0])
    for index, dim in enumerate(attr.dims):
        if axes := get_dim_axes(dim):
            global_shape[index] = sum(local_shapes[rank][index] for rank in attr.mesh.get_group(0, axes))
    return tuple(global_shape)


def _format_names(names: Iterable[str]) -> str:
    names = list(names)
    suffix = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return (", ".join(map(repr, names[:8])) + suffix) or "none"


def normalize_names(names: Collection[str] | None) -> tuple[str, ...]:
    """Return `names` as a tuple. A string counts as one name."""
    return () if names is None else (names,) if isinstance(names, str) else tuple(names)


def check_is_mapping(feeds: object) -> None:
    if type(feeds) is not dict and not isinstance(feeds, Mapping):  # the first test is a fast path
        raise InputError(f"input_feed must be a dict of arrays by name, got {type(feeds).__name__}.")


def check_known_names(names: Iterable[str], known: Collection[str], kind: str) -> None:
    """Raise InputError if one of `names` is not in `known`. `kind` is the noun for the message, such as "input"."""
    for name in names:
        if name not in known:
            raise InputError(f"The model has no {kind} {name!r}.\n{suggest_name(str(name), known)}")


def decode_default(spec: IOSpec) -> Array:
    assert spec.default is not None
    shape, elements = spec.default.shape, spec.default.elements
    try:
        if isinstance(elements, tuple):
            return np.array(elements, object).reshape(shape)
        return np.frombuffer(b64decode(elements), parse_dtype(str(spec.dtype))).reshape(shape)
    except (TypeError, ValueError) as error:
        raise InputError(f"The manifest's default of '{spec.name}' is damaged.\nPartition the model again.") from error


def _check_indices(name: str, indices: Array, row_count: int) -> None:
    """Reject an invalid index early. On the ranks it could fail one stage while the next waits, forcing a restart."""
    if indices.size and not -row_count <= indices.min() <= indices.max() < row_count:
        index = indices[(indices < -row_count) | (indices >= row_count)][0]
        raise InputError(f"The input '{name}' holds the index {index}, but the model's table has {row_count} entries.")


def _is_scalar_as_vector(value: Value, spec: IOSpec) -> bool:
    """Return True if `value` has shape [1] for a scalar input. ONNX Runtime accepts that, and it is common."""
    return spec.widens is not None and spec.dtype is not None and value.shape == (1,)


def convert_feed(spec: IOSpec, value: Value) -> Value:
    """Return `value` in the type of `spec`. As in ONNX Runtime, lists are converted, but arrays must match."""
    if type(value).__name__ == "OrtValue":  # the caller need not import ONNX Runtime
        if not value.is_tensor():
            raise InputError(f"The OrtValue for '{spec.name}' is not a dense tensor.\nGive a list of arrays or a dict.")
        value = value.numpy()
    if spec.dtype is None:
        return _validate_container(spec, value)
    try:
        dtype = parse_dtype(spec.dtype)
    except TypeError as error:
        raise InputError(f"The manifest gives '{spec.name}' the unknown type {spec.dtype!r}.") from error
    if type(value) is np.ndarray and value.dtype == dtype and spec.dtype != "string":
        return value
    if isinstance(value, list | tuple | int | float | str):
        try:
            value = np.array(value, dtype)
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"The input '{spec.name}' cannot be read as {spec.dtype}: {error}") from error
    if not isinstance(value, np.ndarray | np.generic):
        raise InputError(f"The input '{spec.name}' is a {type(value).__name__}; give a numpy array of {spec.dtype}.")
    array: Array = np.asarray(value)
    if spec.dtype == "string":
        if array.dtype.kind in "OU" and all(isinstance(item, str) for item in array.flat):
            return array.astype(object)
    elif array.dtype.newbyteorder("=") == dtype:
        return array.astype(dtype, copy=False)
    elif is_ml_dtype(dtype) and array.dtype == np.dtype((np.void, dtype.itemsize)):  # as stored in an .npz file
        return array.view(dtype)
    raise InputError(f"The input '{spec.name}' is {array.dtype}, but the model takes {spec.dtype}.\nConvert it.")


def _validate_container(spec: IOSpec, value: Value) -> Value:
    def validate_item(item: Value) -> Value:
        if isinstance(item, np.ndarray):
            if item.dtype.hasobject and not all(isinstance(element, str) for element in item.flat):
                raise InputError(f"The input '{spec.name}' holds an array of objects that are not strings.")
            return item
        if isinstance(item, dict):
            entries = {_to_python_scalar(key): _to_python_scalar(element) for key, element in item.items()}
            if all(isinstance(element, int | float | str) for element in (*entries, *entries.values())):
                return entries
        raise InputError(f"The input '{spec.name}' is not a tensor: give a list of arrays, an array, a dict or None.")

    if value is not None:
        return list(map(validate_item, value)) if isinstance(value, list) else validate_item(value)
    if not (spec.container or "optional").startswith("optional"):
        raise InputError(f"No value is given for '{spec.name}', which is a {spec.container}.")
    return None


def _to_python_scalar(scalar: Value) -> Value:
    return scalar.item() if isinstance(scalar, np.generic) else scalar


def _bind_symbols(specs: Iterable[IOSpec], shapes: Shapes) -> dict[str, int]:
    """Return the size of each symbol in `specs`, given `shapes`. Raise InputError if the shapes are inconsistent."""
    bindings: dict[str, tuple[int, str]] = {}
    checked = set()
    for spec in specs:
        shape = shapes.get(spec.name)
        if shape is None or spec.shape is None or (spec.shape, shape) in checked:
            continue
        checked.add((spec.shape, shape))
        if len(shape) != len(spec.shape) or any(isinstance(a, int) and a != b for a, b in zip(spec.shape, shape)):
            expected = ", ".join(map(str, spec.shape))
            raise InputError(f"The input '{spec.name}' has the shape {list(shape)}, but the model takes [{expected}].")
        for symbol, size in zip(spec.shape, shape):
            if isinstance(symbol, str):
                first_size, first_name = bindings.setdefault(symbol, (size, spec.name))
                if size != first_size:
                    raise InputError(
                        f"The dim '{symbol}' is {first_size} in the input '{first_name}' but {size} in '{spec.name}'.\n"
                        "Dims of one name must be equal. If these may differ, "
                        f"partition with --free-dim {shlex.quote(symbol)}."
                    )
    return {symbol: size for symbol, (size, _) in bindings.items()}
