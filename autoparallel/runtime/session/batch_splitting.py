"""Runs a request that exceeds the memory limit in parts, each with some of its rows."""

import math
from dataclasses import replace

import numpy as np

from autoparallel.cluster.memory_limit import find_last
from autoparallel.formats.batching import Batching
from autoparallel.formats.manifest import IOSpec, get_io_layout
from autoparallel.formats.model_io import Request
from autoparallel.formats.values import Value
from autoparallel.runtime.session.model import Model, Placement
from autoparallel.sharding.factors import get_dim_axes

_ONE_ROW_EXCEEDS = "a single row exceeds the limit"


def needs_parts(model: Model, request: Request) -> bool:
    """Return True if `request` is to run in parts. Raise MemoryLimitError if it fits neither whole nor in parts."""
    if (limit := model.memory_limit) is None:
        return False
    sizes, peaks = request.io_plan.sizes, model.predict_peaks(request, model.full_placement)
    if limit.leaves_headroom(peaks):
        return False
    reason = model.manifest.concurrency.dependent_rows
    if reason is None and model.count_rows(request) > 1 and limit.allows(limit.predict_peaks(sizes, 1)):
        return True
    if limit.allows(peaks):
        return False
    raise limit.build_error(sizes, peaks, reason or _ONE_ROW_EXCEEDS)


class RowSplitter:
    """Splits a request that `needs_parts` in the client, so that the ranks hold only one part's inputs and outputs."""

    def __init__(self, model: Model, request: Request) -> None:
        self._model, self._request, self._row_count = model, request, model.count_rows(request)
        self._outputs: dict[str, Value] = {}
        self._start = 0

    @property
    def is_done(self) -> bool:
        return self._start == self._row_count

    def slice_feeds(self) -> dict[str, Value]:
        """Return the feeds of the first part that has no outputs yet."""
        values, rows = self._request.values, self._find_next_rows()
        axes = self._model.input_batch_axes
        return {**values, **{name: values[name][_build_index(dim, rows)] for name, dim in axes.items()}}

    def add_outputs(self, outputs: list[Value]) -> None:
        """Store `outputs`, the results for the feeds from `slice_feeds`, and advance to the next part."""
        plan, rows = self._request.io_plan, self._find_next_rows()
        for name, part in zip(plan.outputs, outputs):
            dim = self._model.output_batch_axes.get(name)
            is_last_row_only = name in plan.last_position and dim == part.ndim - 2
            if dim is None or is_last_row_only:  # the last part is the whole output
                self._outputs[name] = part
                continue
            if name not in self._outputs:
                shape = (*part.shape[:dim], self._row_count, *part.shape[dim + 1 :])
                self._outputs[name] = np.empty(shape, part.dtype)
            self._outputs[name][_build_index(dim, rows)] = part
        self._start = rows.stop

    def get_outputs(self) -> list[Value]:
        """Return the outputs of the whole request, once it `is_done`."""
        plan, outputs = self._request.io_plan, self._outputs
        return [outputs[name][None] if name in plan.widened_outputs else outputs[name] for name in plan.outputs]

    def _find_next_rows(self) -> slice[int, int, None]:
        limit, sizes = self._model.memory_limit, self._request.io_plan.sizes
        assert limit is not None
        remaining = self._row_count - self._start
        row_count = limit.find_max_rows(sizes, remaining)
        if not row_count:  # even one row leaves no headroom, so each replica gets at most one
            max_rows = min(self._model.batch_shard_count, remaining)
            row_count = find_last(lambda rows: limit.allows(limit.predict_peaks(sizes, rows)), max_rows)
        return slice(self._start, self._start + max(row_count, 1))


def plan_row_parts(model: Model, request: Request, placement: Placement) -> tuple[str, int]:
    """Return `row_parts` and `row_count` for a `RunStep`, with which the workers split `request` into parts that fit.

    This is for a step with a state, whose rows the client does not have. Raise MemoryLimitError if no split fits.
    """
    limit, sizes = model.memory_limit, request.io_plan.sizes
    assert limit is not None
    peaks, row_count = model.predict_peaks(request, placement), model.count_rows(request) * placement.batch_shard_count
    batching = model.manifest.concurrency.dependent_rows or _describe_rows(model)
    if isinstance(batching, str):
        raise limit.build_error(sizes, peaks, batching)
    shard_count = batching.shards
    # A rank holds the inputs and outputs of all rows, and the outputs twice while it concatenates them.
    io_bytes = limit.profile.predict_io_bytes(limit.replace_rows(sizes, row_count))

    def fits(shard_rows: int) -> bool:
        part_peaks = limit.predict_peaks(sizes, shard_rows * shard_count)
        return limit.allows([peak + 2 * size for peak, size in zip(part_peaks, io_bytes)])

    shard_rows = math.ceil(row_count / shard_count)
    max_rows = find_last(fits, shard_rows - 1)
    if not max_rows:
        reason = _ONE_ROW_EXCEEDS if model.count_rows(request) == 1 else "the ranks hold the state of all rows"
        raise limit.build_error(sizes, peaks, reason)
    batching = replace(batching, fixed_count=math.ceil(shard_rows / max_rows))
    return batching.to_json(), row_count


def _describe_rows(model: Model) -> Batching | str:
    """Return the batch axis and sharding of each input and output, or the reason why the ranks cannot split rows."""
    manifest, batch = model.manifest, str(model.batch_symbol)

    def find_row_axes(specs: tuple[IOSpec, ...]) -> dict[str, tuple[int, tuple[str, ...]]]:
        dims = ((spec, dim) for spec in specs if (dim := spec.find_axis(batch)) is not None)
        return {spec.name: (dim, get_dim_axes(get_io_layout(spec, manifest.mesh).dims[dim])) for spec, dim in dims}

    inputs, outputs = find_row_axes(manifest.inputs), find_row_axes(manifest.outputs)
    size_inputs = {name: feed for name, feed in manifest.size_inputs.items() if name == batch}
    batching = Batching.from_row_axes(manifest.mesh, batch, inputs, outputs)
    return batching if isinstance(batching, str) else replace(batching, size_inputs=size_inputs)


def _build_index(dim: int, rows: slice) -> tuple[slice, ...]:
    return (*[slice(None)] * dim, rows)
